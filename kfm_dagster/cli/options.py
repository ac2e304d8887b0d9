"""The arguments and flags that commands share, so that each is spelt one way."""

from collections.abc import Sequence
from pathlib import Path

import click

from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.model.errors import UsageError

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
partition_range = click.option(
    "--partition-range", metavar="FIRST...LAST", help="These partitions and all between."
)
optional_reason = click.option("--reason", help="Why, for the record. Only --request needs none.")

# The first and last partition that were asked for.
Span = tuple[str, str]


def required(reason: str | None) -> str:
    if reason is None:
        raise click.UsageError("Missing option '--reason'.")
    return reason


def span(partition: str | None, partition_range: str | None) -> Span | None:
    if partition_range is None:
        return None if partition is None else (partition, partition)
    first, _, last = partition_range.partition("...")
    if partition is not None or not (first and last):
        raise UsageError("Give either --partition P or --partition-range FIRST...LAST, with three dots.")
    return first, last


def between(dataset: str, known: Sequence[str], ends: Span) -> list[str]:
    if missing := [end for end in ends if not end or end not in known]:
        has = f"Its partitions run from {known[0]} to {known[-1]}." if any(known) else "It has none."
        raise UsageError(f"{dataset} has no partition {missing[0]!r}. {has}")
    if not (found := known[known.index(ends[0]) : known.index(ends[1]) + 1]):
        raise UsageError(f"In {dataset}, {ends[0]} comes after {ends[1]}. Name the earlier one first.")
    return list(found)
