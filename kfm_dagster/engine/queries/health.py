"""How the pipelines are doing: budgets, deliveries and recent decisions."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from kfm_dagster.engine.admission import override_of, spent_budget
from kfm_dagster.engine.budgets import measure, objectives_of, window_of
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.deadlines import Planned
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.plan import Action, Plan
from kfm_dagster.ledger import journal, outbox, slots, statistics
from kfm_dagster.model.journal import Decided
from kfm_dagster.model.keys import source_content
from kfm_dagster.model.names import counted
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.snapshots import each_file
from kfm_dagster.model.state import SlotState
from kfm_dagster.telemetry.budget import Standing

_MOST_EVENTS = 20


@dataclass(frozen=True, slots=True)
class Pipeline:
    """It is `promised` if it has objectives of its own. `stopped` says which budget stops it, if one does."""

    name: str
    datasets: Collection[str]
    promised: bool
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
    waiting: int
    # Why the first of those promotions waits.
    cause: str | None

    @property
    def waits(self) -> str:
        return (
            f"{counted(self.waiting, 'promotion')} to {self.sink} {'waits' if self.waiting == 1 else 'wait'}"
        )


@dataclass(frozen=True, slots=True)
class GovernanceEvent:
    at: datetime
    action: str
    subject: str
    who: str
    reason: str


def pipeline(engine: Engine, definition: Definition, planned: Planned) -> Pipeline:
    """The one that this dataset belongs to."""
    name, objectives = definition.pipeline, objectives_of(engine, definition.pipeline)
    with engine.session() as session:
        controls = slots.controls(session)
        return Pipeline(
            name=name,
            datasets=definition.members.keys(),
            promised=objectives in engine.objectives,
            standing=measure(session, objectives, definition.members, planned),
            override=override_of(controls, name),
            stopped=spent_budget(engine, session, controls, definition),
            savings=statistics.savings(session, window_of(objectives)),
        )


def as_planned(engine: Engine, plans: Iterable[Plan]) -> Planned:
    """What the plans add to the record of attempts, for judging deadlines."""
    current, waiting = {}, {}
    for plan in plans:
        source = plan.recipe.source if plan.recipe else None
        had = plan.head.recipe.source if plan.head else None
        if plan.action is Action.CURRENT:
            current[plan.slot] = plan.last.at.timestamp() if plan.last else -math.inf
        elif plan.due and source and (had is None or source_content(had) != source_content(source)):
            # Only a file on a disk tells when it came.
            with suppress(OSError, ValueError):
                places = (Path(engine.folder or "", each.uri) for each in each_file(source))
                waiting[plan.slot] = max(each.stat().st_ctime for each in places)
    return Planned(current, waiting)


def backlog(engine: Engine) -> Iterator[Backlog]:
    by_sink = defaultdict(list)
    with engine.session() as session:
        for queue in outbox.queues(session):
            by_sink[queue.sink].append(queue)
        for sink, queues in sorted(by_sink.items()):
            errors = (row.last_error for row in outbox.rows(session, ("pending", "failed"), sink))
            error = queues[0].breaker.last_error or next(filter(None, errors), None)
            pending, failed = sum(each.pending for each in queues), sum(each.failed for each in queues)
            cause = next((row.last_error for row in outbox.rows(session, ("waiting",), sink)), None)
            yield Backlog(sink, pending, failed, error, sum(each.waiting for each in queues), cause)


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
