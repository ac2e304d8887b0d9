"""`kfm history`."""

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, print_table, short
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.records import Slot


@click.command("history")
@options.dataset
@options.partition
@options.as_json
@options.workspace
def history_command(workspace: Workspace, dataset: str, partition: str | None, as_json: bool) -> None:
    """List a dataset's versions, oldest first."""
    found = versions.versions(workspace.engine, workspace.slots(dataset, partition))
    if as_json:
        print_json(found)
        return
    rows = (
        (
            v.slot,
            v.sequence,
            v.at,
            v.outcome,
            short(v.checksum) + " (revoked)" * v.revoked,
            v.label,
            v.run_id,
            v.reason,
        )
        for v in found
    )
    headers = ("Slot", "Version", "When", "Outcome", "Checksum", "Label", "Run", "Reason")
    print_table(headers, rows, empty=f"{Slot(dataset, partition or '')} has no version yet.")
