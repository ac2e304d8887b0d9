"""The arguments and flags that commands share, so that each is spelt one way."""

from pathlib import Path

import click

from kfm_dagster.cli.workspace import Workspace

workspace = click.make_pass_decorator(Workspace)
dataset = click.argument("dataset")
optional_dataset = click.argument("dataset", required=False)
datasets = click.argument("datasets", metavar="[DATASET]...", nargs=-1)
config = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Dagster run config, as YAML or JSON.",
)
partition = click.option("--partition", metavar="P", help="One partition of the dataset.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
reason = click.option("--reason", required=True, help="Why, for the record.")
yes = click.option("--yes", is_flag=True, help="Do it without asking.")
# A version's number. The ledger holds it in 32 bits.
SEQUENCE = click.IntRange(1, 2**31 - 1)
