"""Delivery by those who know the definitions: it also fills key registries, and ends promotions' waits."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import chain

from kfm_dagster.engine.core import QUICKLY, Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.promotion_checks import Checks, telemetry
from kfm_dagster.engine.tighten import audit
from kfm_dagster.engine.writer import open_writer
from kfm_dagster.ledger import outbox, slots
from kfm_dagster.ledger.outbox import Row
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import KfmError
from kfm_dagster.model.journal import Run
from kfm_dagster.model.records import Slot
from kfm_dagster.outbox import filling
from kfm_dagster.outbox.dispatcher import dispatch
from kfm_dagster.outbox.sinks.promoting import PromotingSink
from kfm_dagster.outbox.sinks.registry import KeyRegistry


def deliver(
    engine: Engine, definitions: Iterable[Definition], some: Collection[Slot], on: Session | None = None
) -> None:
    """What a step does for its slots once it has unlocked them."""
    with nullcontext(on) if on else engine.session() as session:
        fill_registries(engine, session, gaps=False)
        engine.deliver(some, QUICKLY, session)
        checks = Checks(engine, {each.dataset: each for each in definitions}.get)
        # The step has just asked its gates, so they are not run again.
        if resumed := resume(checks, session, some, gates_until=0):
            dispatch_under(resumed, session, some, QUICKLY)


def fill_registries(engine: Engine, session: Session, *, gaps: bool) -> None:
    for registry in (each for each in engine.receivers if isinstance(each, KeyRegistry)):
        filling.fill(session, engine.store, registry, gaps=gaps)


def dispatch_under(
    checks: Checks, session: Session, some: Collection[Slot] | None, seconds: float | None
) -> int:
    """`Engine.dispatch`, with these checks before each promotion."""
    engine = checks.engine
    session.guard(False)
    receivers = [
        each.under(checks.why_not) if isinstance(each, PromotingSink) else each for each in engine.receivers
    ]
    return dispatch(session, engine.store, receivers, slots=some, seconds=seconds, retry=engine.retry)


def resume(
    checks: Checks, session: Session, some: Collection[Slot] | None, *, gates_until: float
) -> Checks | None:
    """Make due the promotions whose cause has ended. If any may be due, gives the checks to deliver under.

    Call it after a dispatch, so that no removal waits for the collector or for a gate. No gate is started
    after the monotonic time `gates_until`.
    """
    sinks = {each.name: each for each in checks.engine.receivers if isinstance(each, PromotingSink)}
    if not sinks or not (waiting := _waiting(session, sinks, some)):
        return None
    if any(sinks[row.sink].require_telemetry for row in waiting):
        checks = replace(checks, exported=telemetry())
    states = slots.states_of(session, (row.slot for row in waiting))
    answers = {row: checks.ask(sinks[row.sink], session, row.slot, states[row.slot]) for row in waiting}
    # Gates that take a head down leave an entry of their own to deliver.
    judged = False
    for row in [row for row, (_, unsure) in answers.items() if unsure]:
        if time.monotonic() < gates_until:
            _run_gates(checks, row.slot)
            judged = True
            answers[row] = checks.ask(sinks[row.sink], session, row.slot, slots.state(session, row.slot))
    changed: dict[str | None, list[Row]] = defaultdict(list)
    for row, (cause, _) in answers.items():
        if cause != row.last_error:
            changed[cause].append(row)
    for cause, rows in changed.items():
        for start in range(0, len(rows), outbox.PAGE):
            outbox.mark(
                session, rows[start : start + outbox.PAGE], "waiting" if cause else "pending", 0, cause
            )
    return checks if None in changed or judged else None


def _waiting(
    session: Session, sinks: Mapping[str, PromotingSink], some: Collection[Slot] | None
) -> Sequence[Row]:
    if some is None or len(some) > outbox.PAGE:
        wanted = None if some is None else set(some)
        rows = outbox.rows(session, ["waiting"])
        return [row for row in rows if row.sink in sinks and (wanted is None or row.slot in wanted)]
    pages = outbox.undelivered(session, list(sinks), some)
    return [row for row in chain.from_iterable(pages) if row.status == "waiting"]


def _run_gates(checks: Checks, slot: Slot) -> None:
    """As `kfm gate` does. A locked slot is left to its step, and other trouble to the next try."""
    definition, impatient = checks.lookup(slot.dataset), replace(checks.engine, lock_timeout=0)
    assert definition
    with suppress(KfmError), open_writer(impatient, definition, slot, Run()) as unlocked:
        audit(*unlocked.lock())
