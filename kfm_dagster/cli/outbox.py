"""`kfm outbox`: seeing and delivering what is owed to the sinks."""

from datetime import UTC, datetime
from typing import Any

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, print_table, say
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.admin.skipping import skip
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.drain import drain, forget, retry
from kfm_dagster.engine.queries import records
from kfm_dagster.model import clock
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.text import to_data

_sink = click.option("--sink", metavar="NAME", help="Only this sink.")


@click.group("outbox")
def outbox_command() -> None:
    """See and deliver what is owed to the sinks."""


@outbox_command.command("list")
@_sink
@click.option("--all", "everything", is_flag=True, help="Dispatched announcements too.")
@options.as_json
@options.workspace
def list_command(workspace: Workspace, sink: str | None, everything: bool, as_json: bool) -> None:
    """List the entries that are pending or have failed."""
    engine = workspace.engine
    _require_known(engine, sink)
    statuses = ["pending", "failed", *(["dispatched"] if everything else [])]
    rows = records.outbox_rows(engine, statuses, sink)
    if as_json:
        print_json([_record(row) for row in rows])
        return
    print_table(
        ["Sink", "Slot", "Event", "Status", "Attempts", "Last error"],
        ((row.sink, row.slot, _event(row), row.status, row.attempt, row.last_error) for row in rows),
        empty="Nothing is waiting in the outbox.",
    )
    for line in _obstacles(engine, sink):
        say(line)


@outbox_command.command("drain")
@click.option("--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="Stop after about so long.")
@options.as_json
@options.workspace
def drain_command(workspace: Workspace, timeout: float | None, as_json: bool) -> None:
    """Deliver all that is due. Exits 1 if anything is left."""
    engine = workspace.engine
    drained = drain(engine, timeout, end_pauses=True)
    if as_json:
        print_json(drained)
    else:
        say(f"Delivered: {drained.delivered}. Pending: {drained.pending}. Failed: {drained.failed}.")
        if drained.interrupted:
            say(f"Attempts closed because their process had died: {drained.interrupted}.")
        for line in _obstacles(engine, None):
            say(line)
    if drained.pending or drained.failed:
        if not as_json:
            say("See: kfm outbox list")
        raise click.exceptions.Exit(1)


@outbox_command.command("retry")
@_sink
@click.option("--heads", is_flag=True, help="Also bring every slot's head to the export and lakeFS sinks.")
@options.as_json
@options.workspace
def retry_command(workspace: Workspace, sink: str | None, heads: bool, as_json: bool) -> None:
    """Give failed entries their attempts back, and close the breakers."""
    engine = workspace.engine
    _require_known(engine, sink)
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
    _require_known(workspace.engine, sink)
    row = skip(workspace.engine, sink, workspace.slot(dataset, partition), asked)
    if as_json:
        print_json({"skipped": _record(row)})
    else:
        say(f"{sink} will not get {_event(row)} of {row.slot}. For what is left, see: kfm outbox list")


@outbox_command.command("forget")
@click.argument("sink")
@options.as_json
@options.workspace
def forget_command(workspace: Workspace, sink: str, as_json: bool) -> None:
    """Drop what is still owed to a sink that is no longer in the definitions."""
    engine = workspace.engine
    _require_known(engine, sink)
    forgotten = forget(engine, sink)
    if as_json:
        print_json({"forgotten": forgotten})
    else:
        say(f"Dropped: {forgotten}.")


def _require_known(engine: Engine, sink: str | None) -> None:
    known = {each.name for each in engine.receivers}
    if sink is None or sink in known:
        return
    known |= {each.sink for each in records.outbox_queues(engine)}
    if sink not in known:
        raise UsageError(f"There is no sink named {sink}. There are: {', '.join(sorted(known))}.")


def _event(row: records.Row) -> str:
    return row.announcement().event_name if row.announces else f"journal entry {row.position}"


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


def _obstacles(engine: Engine, sink: str | None) -> list[str]:
    """For each sink that cannot go on by itself just now, why, and what to do."""
    queues = records.outbox_queues(engine, sink)
    declared = {each.name for each in engine.receivers}
    stopped = {each.sink for each in queues if each.failed}
    lines = []
    for name, breaker in sorted({each.sink: each.breaker for each in queues}.items()):
        if name not in declared:
            lines.append(f"{name} is not in the definitions. Put it back, or run: kfm outbox forget {name}")
            continue
        if breaker.open_until > clock.now().timestamp():
            until = datetime.fromtimestamp(breaker.open_until, UTC)
            lines.append(f"The breaker of {name} is open until {until:%H:%M:%S}Z. {breaker.last_error}")
        if name in stopped:
            lines.append(f"{name} has failed entries. Mend the cause, then run: kfm outbox retry")
            lines.append("To give one up instead, see: kfm outbox skip --help")
    return lines
