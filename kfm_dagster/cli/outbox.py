"""`kfm outbox`: seeing and delivering the events that the sinks have not had."""

from typing import Any

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, print_table, say
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.admin.skipping import skip
from kfm_dagster.engine.maintenance.drain import drain, forget, retry
from kfm_dagster.engine.queries import records, sinks
from kfm_dagster.model.text import to_data

_sink = click.option("--sink", metavar="NAME", help="Only this sink.")


@click.group("outbox")
def outbox_command() -> None:
    """See and deliver the events that the sinks have not had."""


@outbox_command.command("list")
@_sink
@click.option("--all", "everything", is_flag=True, help="Dispatched announcements too.")
@options.as_json
@options.workspace
def list_command(workspace: Workspace, sink: str | None, everything: bool, as_json: bool) -> None:
    """List the entries that are pending, waiting or failed."""
    engine = workspace.engine
    sinks.require_known(engine, sink)
    statuses = ["pending", "waiting", "failed", *(["dispatched"] if everything else [])]
    rows = records.outbox_rows(engine, statuses, sink)
    if as_json:
        print_json([_record(row) for row in rows])
        return
    print_table(
        ["Sink", "Slot", "Event", "Status", "Attempts", "Last error"],
        ((row.sink, row.slot, sinks.event_of(row), row.status, row.attempt, row.last_error) for row in rows),
        empty="Nothing is waiting in the outbox.",
    )
    for line in sinks.obstacles(engine, sink):
        say(line)


@outbox_command.command("drain")
@click.option("--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="Stop after about so long.")
@options.as_json
@options.workspace
def drain_command(workspace: Workspace, timeout: float | None, as_json: bool) -> None:
    """Deliver all that is due. Exits 1 if anything is left, other than promotions that wait."""
    engine = workspace.engine
    drained = drain(engine, timeout, end_pauses=True, project=workspace.project)
    if as_json:
        print_json(drained)
    else:
        say(f"Delivered: {drained.delivered}. Pending: {drained.pending}. Failed: {drained.failed}.")
        if drained.waiting:
            say(f"Promotions that wait: {drained.waiting}.")
        if drained.interrupted:
            say(f"Attempts closed because their process had died: {drained.interrupted}.")
        for line in sinks.obstacles(engine, None):
            say(line)
    if drained.pending or drained.failed:
        if not as_json:
            say("See: kfm outbox list")
        raise click.exceptions.Exit(1)


@outbox_command.command("retry")
@_sink
@click.option(
    "--heads", is_flag=True, help="Also send every head to exports and lakeFS, every key to registries."
)
@options.as_json
@options.workspace
def retry_command(workspace: Workspace, sink: str | None, heads: bool, as_json: bool) -> None:
    """Give failed entries their attempts back, and close the breakers."""
    engine = workspace.engine
    sinks.require_known(engine, sink)
    queued = retry(engine, sink, heads=heads)
    if as_json:
        print_json({"queued": queued})
    else:
        say(f"Queued again: {queued}. The sensor will deliver them, or run: kfm outbox drain")


@outbox_command.command("skip")
@click.argument("sink")
@options.dataset
@options.partition
@options.reason
@options.as_json
@options.workspace
def skip_command(
    workspace: Workspace, sink: str, dataset: str, partition: str | None, reason: str, as_json: bool
) -> None:
    """Give up the entry that holds up a slot for one sink, and deliver the later ones.

    An entry that withdraws, restricts or erases data is never skipped. The audit has the decision.
    """
    asked = workspace.asked(reason)
    sinks.require_known(workspace.engine, sink)
    row = skip(workspace.engine, sink, workspace.slot(dataset, partition), asked)
    if as_json:
        print_json({"skipped": _record(row)})
    else:
        say(
            f"{sink} will not get {sinks.event_of(row)} of {row.slot}. For what is left, see: kfm outbox list"
        )


@outbox_command.command("forget")
@click.argument("sink")
@options.as_json
@options.workspace
def forget_command(workspace: Workspace, sink: str, as_json: bool) -> None:
    """Drop the undelivered entries of a sink that is no longer in the definitions."""
    engine = workspace.engine
    sinks.require_known(engine, sink)
    forgotten = forget(engine, sink)
    if as_json:
        print_json({"forgotten": forgotten})
    else:
        say(f"Dropped: {forgotten}.")


def _record(row: records.Row) -> dict[str, Any]:
    return (to_data(row.announcement()) if row.announces else {}) | {
        "sink": row.sink,
        "dataset_id": row.slot.dataset,
        "partition": row.slot.partition or None,
        "position": row.position,
        "status": row.status,
        "attempt": row.attempt,
        "last_error": row.last_error,
    }
