"""`kfm events`: the envelopes and files on record."""

from collections import Counter
from typing import Any, BinaryIO

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, print_table, say
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.admin import intake
from kfm_dagster.engine.admin.reception import Reception
from kfm_dagster.engine.queries import records
from kfm_dagster.model.envelopes import MAX_FILE_BYTES, read_envelopes
from kfm_dagster.model.errors import BadEnvelope
from kfm_dagster.model.urls import redacted

_COLUMNS = ("id", "dataset_id", "partition", "version", "status", "duplicates", "event_id", "source_uri")


@click.group("events")
def events_command() -> None:
    """Submit, list and withdraw the revisions of sources."""


@events_command.command("submit")
@click.argument("file", type=click.File("rb"))
@options.as_json
@options.workspace
def submit(workspace: Workspace, file: BinaryIO, as_json: bool) -> None:
    """Put the envelopes in FILE on record, all or none.

    FILE is one JSON object, an array or JSON Lines. Give - for standard input.
    """
    envelopes = read_envelopes(file.read(MAX_FILE_BYTES + 1))
    reception, admitted = Reception(workspace.orchestrator), []
    for position, envelope in enumerate(envelopes, 1):
        try:
            admitted.append(reception.admit(envelope))
        except BadEnvelope as error:
            raise BadEnvelope(f"Envelope {position}: {error} Nothing was submitted.") from None
    receipts = intake.submit(workspace.engine, admitted)
    rows = [
        (each.id, each.slot.dataset, each.slot.partition or None, each.version, each.status)
        for each in receipts
    ]
    if as_json:
        print_json([dict(zip(_COLUMNS, row, strict=False)) for row in rows])
        return
    print_table(_COLUMNS[:5], rows)
    counts = Counter(each.status for each in receipts)
    say(", ".join(f"{count} {status}" for status, count in counts.items()) + ".")
    if counts["withdrawn"]:
        say("A withdrawn envelope stays withdrawn. To have its file read, send it with a greater version.")


@events_command.command("list")
@options.optional_dataset
@options.partition
@options.as_json
@options.workspace
def list_revisions(workspace: Workspace, dataset: str | None, partition: str | None, as_json: bool) -> None:
    """Show the envelopes and files on record. Without DATASET, also the messages that were set aside."""
    name = workspace.dataset(dataset) if dataset else None
    found, aside = records.on_record(workspace.engine, name)
    shown = [_shown(each) for each in found if partition in (None, each.revision.slot.partition)]
    if as_json:
        print_json({"revisions": shown, "set_aside": aside})
        return
    print_table(_COLUMNS, ([each[key] for key in _COLUMNS] for each in shown), empty="Nothing is on record.")
    if aside:
        say("\nSet aside (--json shows the messages):")
        print_table(("id", "at", "reason"), ((each.id, each.at, each.reason) for each in aside))


@events_command.command("withdraw")
@click.argument("name", metavar="ID")
@options.reason
@options.as_json
@options.workspace
def withdraw(workspace: Workspace, name: str, reason: str, as_json: bool) -> None:
    """Take an envelope or a file off the record permanently.

    ID is its id, the start of that, or its event_id. The next run takes the greatest revision that is left.
    """
    found = intake.withdraw(workspace.engine, name, workspace.asked(reason))
    if as_json:
        print_json(_shown(found))
        return
    revision = found.revision
    say(f"Withdrew {revision.revision} of {revision.slot} ({redacted(revision.uri)}).")
    say("The published version stays until a run replaces it, or you roll it back.")


def _shown(found: records.OnRecord) -> dict[str, Any]:
    """Parameters are left out, since they may be as private as config."""
    revision, envelope = found.revision, found.revision.envelope
    return {
        "id": found.id,
        "dataset_id": revision.slot.dataset,
        "partition": revision.slot.partition or None,
        "version": revision.revision,
        "status": "withdrawn" if found.withdrawn else "received" if envelope else "seen",
        "duplicates": found.duplicates,
        "event_id": envelope.event_id if envelope else None,
        "source_uri": redacted(revision.uri),
        "care_label": envelope.care_label if envelope else None,
    }
