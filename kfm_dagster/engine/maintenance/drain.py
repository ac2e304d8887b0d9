"""Finish what steps have left: attempts whose process died, and the outbox."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from kfm_dagster.engine import delivery
from kfm_dagster.engine.core import QUICKLY, Engine
from kfm_dagster.engine.declare import declare
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.project import BaseProject
from kfm_dagster.engine.promotion_checks import Checks
from kfm_dagster.engine.writer import close_interrupted
from kfm_dagster.ledger import outbox, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.errors import LockBusy, UsageError
from kfm_dagster.model.journal import Run
from kfm_dagster.outbox import filling
from kfm_dagster.outbox.dispatcher import due_at
from kfm_dagster.outbox.sender import BACKOFF
from kfm_dagster.outbox.sinks.heads import HeadSink
from kfm_dagster.outbox.sinks.registry import KeyRegistry

_SHORT_BACKOFF = 10.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Drained:
    """`interrupted` counts attempts that were closed. The last three count the rows that remain."""

    interrupted: int
    delivered: int
    pending: int
    failed: int
    waiting: int


def drain(
    engine: Engine,
    seconds: float | None = None,
    *,
    end_pauses: bool = False,
    project: BaseProject | None = None,
) -> Drained:
    """Deliver all that is due, waiting out short backoffs but no open breaker, for at most `seconds`.

    With `end_pauses`, every sink whose breaker is open is tried once more. The definitions of `project`
    apply first to the datasets that are owed anything, and judge the heads that are to be promoted.
    """

    @cache
    def lookup(dataset: str) -> Definition | None:
        return project.definition(dataset) if project and dataset in project.keys else None

    deadline = math.inf if seconds is None else time.monotonic() + seconds
    with engine.session() as session:
        session.guard(True)
        if end_pauses:
            outbox.end_pauses(session)
        interrupted = _close_dead(engine, session)
        delivery.fill_registries(engine, session, gaps=True)
        if project:
            _declare_owed(engine, session, project)
        checks = Checks(engine, lookup)
        delivered = _deliver_all(checks, session, deadline)
        if resumed := delivery.resume(checks, session, None, gates_until=deadline):
            # A slow collector or gate may have taken all the time, and would do so at each call.
            delivered += _deliver_all(resumed, session, max(deadline, time.monotonic() + QUICKLY))
        queues = outbox.queues(session)
    return Drained(
        interrupted=interrupted,
        delivered=delivered,
        pending=sum(each.pending for each in queues),
        failed=sum(each.failed for each in queues),
        waiting=sum(each.waiting for each in queues),
    )


def _declare_owed(engine: Engine, session: Session, project: BaseProject) -> None:
    """What is sent cannot be taken back, so it must not go out under looser rules than today's."""
    if owed := {each.slot.dataset for each in outbox.queues(session)} & project.keys.keys():
        named = owed | project.ancestors(owed)
        declare(engine, session, [project.definition(each) for each in project.keys if each in named], Run())


def _deliver_all(checks: Checks, session: Session, deadline: float) -> int:
    delivered = idle_rounds = 0
    while True:
        began = clock.now().timestamp()
        left = None if deadline == math.inf else max(0.0, deadline - time.monotonic())
        done = delivery.dispatch_under(checks, session, None, left)
        delivered += done
        idle_rounds = 0 if done else idle_rounds + 1
        queues = outbox.queues(session)
        # After a round that delivered, more may have come in meanwhile.
        wait = 0.0 if done and queues else _next_wait(checks.engine, queues, began)
        if wait is None or idle_rounds > BACKOFF.attempts or time.monotonic() + wait >= deadline:
            return delivered
        time.sleep(wait)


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
    """Give failed entries their attempts back. With `heads`, also send every head and key again."""
    named = [each for each in engine.receivers if heads and sink in (None, each.name)]
    holders = [each.name for each in named if isinstance(each, HeadSink)]
    registries = [each for each in named if isinstance(each, KeyRegistry)]
    if heads and not (holders or registries):
        raise UsageError(
            "--heads is for an ExportSink, a LakeFSSink or a KeyRegistry. Add one, or name it with --sink."
        )
    with engine.session() as session:
        queued = outbox.retry(session, sink)
        queued += sum(filling.refill(session, engine.store, each) for each in registries)
        return queued + sum(outbox.owe_every_slot(session, name) for name in holders)


def forget(engine: Engine, sink: str) -> int:
    """Drop what is owed to a sink that is no longer defined."""
    if any(each.name == sink for each in engine.receivers):
        raise UsageError(f"The sink {sink} is in use, so its entries stay. Take it out of `sinks` first.")
    with engine.session() as session:
        filling.forget(engine.store, sink)
        return outbox.forget_sink(session, sink)
