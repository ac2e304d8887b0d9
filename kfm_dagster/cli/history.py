"""`kfm history`."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, print_table, short
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.ledger import journal, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.labels import Label
from kfm_dagster.model.records import Outcome, Slot


@dataclass(frozen=True, slots=True, kw_only=True)
class _Version:
    slot: Slot
    sequence: int
    at: datetime
    outcome: Outcome
    reason: str
    key: str | None
    checksum: str | None
    revoked: bool
    label: Label | None
    run_id: str | None


@click.command("history")
@options.dataset
@options.partition
@options.as_json
@options.workspace
def history_command(workspace: Workspace, dataset: str, partition: str | None, as_json: bool) -> None:
    """List a dataset's versions, oldest first."""
    targets = workspace.slots(dataset, partition)
    with workspace.engine.session() as session:
        found = [version for slot in targets for version in _versions(session, slot)]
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


def _versions(session: Session, slot: Slot) -> Iterator[_Version]:
    revoked = slots.state(session, slot).revoked
    for _, event in journal.endings(session, slot):
        if made := event.publication:
            checksum = made.artifact.checksum if made.artifact else None
            yield _Version(
                slot=slot,
                sequence=made.sequence,
                at=made.at,
                outcome=made.outcome,
                reason=event.reason,
                key=made.key,
                checksum=checksum,
                revoked=checksum in revoked,
                label=made.protection.label,
                run_id=made.run_id,
            )
