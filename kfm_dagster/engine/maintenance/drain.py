"""Finish what steps have left: attempts whose process died, and the outbox."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.writer import close_interrupted
from kfm_dagster.ledger import outbox, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.errors import LockBusy, UsageError
from kfm_dagster.outbox.dispatcher import due_at
from kfm_dagster.outbox.sender import BACKOFF
from kfm_dagster.outbox.sinks.heads import HeadSink

_SHORT_BACKOFF = 10.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Drained:
    """`interrupted` counts attempts that were closed. `pending` and `failed` are the rows that remain."""

    interrupted: int
    delivered: int
    pending: int
    failed: int


def drain(engine: Engine, seconds: float | None = None, *, end_pauses: bool = False) -> Drained:
    """Deliver all that is due, waiting out short backoffs but no open breaker, for at most `seconds`.

    With `end_pauses`, every sink whose breaker is open is tried once more.
    """
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    with engine.session() as session:
        session.guard(True)
        if end_pauses:
            outbox.end_pauses(session)
        interrupted = _close_dead(engine, session)
        delivered = idle_rounds = 0
        while True:
            began = clock.now().timestamp()
            left = None if seconds is None else max(0.0, deadline - time.monotonic())
            done = engine.dispatch(session, None, left)
            delivered += done
            idle_rounds = 0 if done else idle_rounds + 1
            queues = outbox.queues(session)
            # After a round that delivered, more may have come in meanwhile.
            wait = 0.0 if done and queues else _next_wait(engine, queues, began)
            if wait is None or idle_rounds > BACKOFF.attempts or time.monotonic() + wait >= deadline:
                break
            time.sleep(wait)
    return Drained(
        interrupted=interrupted,
        delivered=delivered,
        pending=sum(each.pending for each in queues),
        failed=sum(each.failed for each in queues),
    )


def _next_wait(engine: Engine, queues: list[outbox.Queue], began: float) -> float | None:
    """Seconds until every short backoff that the last round could not serve is over."""
    receivers = {each.name: each for each in engine.receivers}
    now = clock.now().timestamp()
    times = [
        due_at(each, receivers[each.sink])
        for each in queues
        if each.sink in receivers and each.breaker.open_until <= now
    ]
    soon = [at for at in times if at is not None and began < at <= now + _SHORT_BACKOFF]
    return max(0.0, max(soon) - now) if soon else None


def _close_dead(engine: Engine, session: Session) -> int:
    closed = 0
    for slot in slots.running(session):
        with suppress(LockBusy), session.locked([str(slot)], 0), session.transaction():
            # A holder that has lost its lock without knowing it must not commit after this.
            _, state = slots.raise_fence(session, slot)
            close_interrupted(engine, session, slot, state)
            closed += state.running is not None
    return closed


def retry(engine: Engine, sink: str | None, *, heads: bool) -> int:
    """Give failed entries their attempts back. With `heads`, also send every head to its sinks again."""
    holders = [
        each.name for each in engine.receivers if isinstance(each, HeadSink) and sink in (None, each.name)
    ]
    if heads and not holders:
        raise UsageError("--heads is for an ExportSink or a LakeFSSink. Add one, or name it with --sink.")
    with engine.session() as session:
        queued = outbox.retry(session, sink)
        return queued + sum(outbox.owe_every_slot(session, name) for name in (holders if heads else ()))


def forget(engine: Engine, sink: str) -> int:
    """Drop what is owed to a sink that is no longer defined."""
    if any(each.name == sink for each in engine.receivers):
        raise UsageError(f"The sink {sink} is in use, so its entries stay. Take it out of `sinks` first.")
    with engine.session() as session:
        return outbox.forget_sink(session, sink)
