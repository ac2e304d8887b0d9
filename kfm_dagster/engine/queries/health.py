"""How the pipelines are doing: budgets, deliveries and recent decisions."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from kfm_dagster.engine.admission import override_of, spent_budget
from kfm_dagster.engine.budgets import measure, objectives_of, window_of
from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import attempts, journal, outbox, slots, statistics
from kfm_dagster.model.journal import Decided
from kfm_dagster.model.records import Attempt, Outcome, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.telemetry.budget import Standing

_MOST_EVENTS = 20


@dataclass(frozen=True, slots=True)
class Pipeline:
    """`stopped` says which budget stops it, if one does."""

    name: str
    standing: Standing
    override: Decided | None
    stopped: str | None
    savings: statistics.Savings


@dataclass(frozen=True, slots=True)
class Backlog:
    sink: str
    pending: int
    failed: int
    last_error: str | None


@dataclass(frozen=True, slots=True)
class GovernanceEvent:
    at: datetime
    action: str
    subject: str
    who: str
    reason: str


def pipeline(engine: Engine, name: str) -> Pipeline:
    objectives = objectives_of(engine, name)
    with engine.session() as session:
        controls, saved = slots.controls(session), statistics.savings(session, window_of(objectives))
        stopped = spent_budget(engine, session, controls, name)
        return Pipeline(name, measure(session, objectives), override_of(controls, name), stopped, saved)


def failed_attempts(engine: Engine, dataset: str) -> dict[Slot, Attempt]:
    """The latest attempt at each slot, replays included, where that failed its step."""
    with engine.session() as session:
        return {slot: each for slot, each in attempts.latest(session, dataset).items() if not each.outcome.ok}


def backlog(engine: Engine) -> Iterator[Backlog]:
    by_sink = defaultdict(list)
    with engine.session() as session:
        for queue in outbox.queues(session):
            by_sink[queue.sink].append(queue)
        for sink, queues in sorted(by_sink.items()):
            errors = (row.last_error for row in outbox.rows(session, ("pending", "failed"), sink))
            error = queues[0].breaker.last_error or next(filter(None, errors), None)
            yield Backlog(
                sink, sum(each.pending for each in queues), sum(each.failed for each in queues), error
            )


def recent_events(engine: Engine, states: Mapping[Slot, SlotState]) -> list[GovernanceEvent]:
    """The latest decisions, and the relabels that still stand. The newest come first."""
    found = []
    with engine.session() as session:
        for slot, each in journal.recent_decisions(session, _MOST_EVENTS):
            subject = slot if slot.dataset else each.target or each.subject or "everything"
            until = f" (until {each.until:%Y-%m-%d %H:%M} UTC)" if each.until else ""
            found.append(GovernanceEvent(each.at, each.action, str(subject), each.who, each.reason + until))
    for slot, state in states.items():
        if (head := state.head) and head.outcome is Outcome.RELABELLED:
            reason = f"The label is now {head.protection.label or 'none'}."
            found.append(GovernanceEvent(head.at, "relabel", str(slot), "a run", reason))
    return sorted(found, key=lambda each: each.at, reverse=True)[:_MOST_EVENTS]
