"""`kfm plan`."""

from collections.abc import Sequence
from pathlib import Path

import click

from kfm_dagster.cli import collector, options
from kfm_dagster.cli.output import print_json, print_table, say
from kfm_dagster.cli.runs import read_run_config
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.queries import plans


@click.command("plan")
@options.datasets
@options.partition
@options.config
@click.option("--check", is_flag=True, help="Exit with 1 if any slot is run, reuse or check.")
@options.as_json
@options.workspace
def plan_command(
    workspace: Workspace,
    datasets: Sequence[str],
    partition: str | None,
    config: Path | None,
    check: bool,
    as_json: bool,
) -> None:
    """Show what each slot needs, and why.

    It runs no body and no gate, and changes nothing.
    """
    run_config = read_run_config(config)
    with collector.seldom():
        found = workspace.plan(datasets, partition=partition, run_config=run_config)
    if as_json:
        print_json({"slots": [plans.PlannedSlot.of(each) for each in found]})
    else:
        print_table(plans.HEADERS, plans.rows(found), empty="There is no slot to plan.")
        if found:
            say(f"\n{plans.summary(found)}")
    if check and any(each.action in plans.NEEDS_WORK for each in found):
        raise SystemExit(1)
