"""The arguments and flags that commands share, so that each is spelt one way."""

import click

from kfm_dagster.cli.workspace import Workspace

workspace = click.make_pass_decorator(Workspace)
dataset = click.argument("dataset")
optional_dataset = click.argument("dataset", required=False)
partition = click.option("--partition", metavar="P", help="One partition of the dataset.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
reason = click.option("--reason", required=True, help="Why, for the record.")
yes = click.option("--yes", is_flag=True, help="Do it without asking.")
# A version's number. The ledger holds it in 32 bits.
SEQUENCE = click.IntRange(1, 2**31 - 1)
