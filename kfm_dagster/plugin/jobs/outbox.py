"""Jobs that show and mend what is owed to the sinks."""

import dagster as dg
from pydantic import Field

from kfm_dagster.engine.admin import skipping
from kfm_dagster.engine.maintenance import drain
from kfm_dagster.engine.queries import records, sinks
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.plugin.jobs.call import Call, Decision, blank

_DRAIN_SECONDS = 300


class _Outbox(dg.Config):
    sink: str | None = blank("Default: all of them.")
    retry: bool = Field(False, description="Give failed entries their attempts back, and deliver them.")
    heads: bool = Field(False, description="With `retry`, bring every head to the export and lakeFS sinks.")
    drain: bool = Field(False, description="Deliver all that is due.")
    forget: bool = Field(False, description="Drop what is owed to `sink`, which is no longer defined.")


class _Skip(Decision):
    sink: str = Field(description="The sink that keeps refusing an entry.")
    dataset: str = Field(description="The entry's dataset.")
    partition: str | None = blank("Its partition, if it has any.")


def outbox(call: Call, form: _Outbox) -> None:
    """List the entries that are pending or have failed. It can also retry and deliver them."""
    engine, sink = call.engine, form.sink or None
    engine.require_ledger()
    if (form.forget and not sink) or (form.heads and not form.retry):
        raise UsageError("`forget` needs `sink`, and `heads` needs `retry`.")
    if form.forget and sink:
        call.say(f"Entries that were owed to {sink}, and are dropped: {drain.forget(engine, sink):,}.")
        return
    sinks.require_known(engine, sink)
    if form.retry:
        call.say(f"Queued again: {drain.retry(engine, sink, heads=form.heads):,}.")
    if delivers := form.retry or form.drain:
        drained = drain.drain(engine, _DRAIN_SECONDS, end_pauses=True, project=call.project)
        call.say(f"Delivered: {drained.delivered:,}.")
    rows = records.outbox_rows(engine, ["pending", "failed"], sink)
    call.say(f"Entries that are pending or have failed: {len(rows):,}.", *sinks.obstacles(engine, sink))
    if delivers and rows:
        first = next((each for each in rows if each.last_error), rows[0])
        raise Refused(
            f"Not all was delivered, such as {sinks.event_of(first)} of {first.slot} to {first.sink}. "
            f"{first.last_error or ''} See: kfm outbox list"
        )
    call.table(
        "entries",
        ("Sink", "Slot", "Event", "Status", "Attempts", "Last error"),
        (
            (each.sink, each.slot, sinks.event_of(each), each.status, each.attempt, each.last_error)
            for each in (*rows, *records.outbox_rows(engine, ["waiting"], sink))
        ),
    )


def skip(call: Call, form: _Skip) -> None:
    """Give up the entry that holds up a slot for one sink. The same form never gives up a second."""
    asked, slot = call.asked(form), call.slot(form.dataset, form.partition)
    sinks.require_known(call.engine, form.sink)
    if not call.is_repeat(stands=True):
        row = skipping.skip(call.engine, form.sink, slot, asked)
        call.say(f"{form.sink} will not get {sinks.event_of(row)} of {slot}.")
    if any(each.slot == slot for each in records.outbox_queues(call.engine, form.sink)):
        call.say(
            f"{slot} owes it more. To give up the next entry too, give another reason. See: kfm outbox list"
        )
