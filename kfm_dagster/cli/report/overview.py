"""What the report shows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

import dagster as dg

from kfm_dagster.cli.report import attention, heat
from kfm_dagster.cli.report.heat import Condition, Strip
from kfm_dagster.engine.budgets import measure, objectives_of, window_of
from kfm_dagster.engine.operators.promotion import undecided
from kfm_dagster.engine.stages.admission import override_of, why_frozen
from kfm_dagster.ledger import attempts, decisions, outbox, slots, tallies
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.journal import CONTROLS, Decided, Waiting
from kfm_dagster.model.labels import strictest
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.plugin.project import Project
from kfm_dagster.telemetry.budget import Standing

_MOST_EVENTS = 20


@dataclass(frozen=True, slots=True)
class Pipeline:
    name: str
    standing: Standing
    override: Decided | None
    savings: tallies.Savings
    strips: list[Strip]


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


@dataclass(frozen=True, slots=True)
class Overview:
    at: datetime
    attention: list[attention.Item]
    pipelines: list[Pipeline]
    published: int
    partitions: int
    approvals: list[tuple[Slot, Waiting]]
    backlog: list[Backlog]
    events: list[GovernanceEvent]


def overview(project: Project, instance: dg.DagsterInstance, names: Sequence[str]) -> Overview:
    engine = project.engine
    with engine.session() as session:
        controls, states = slots.controls(session), slots.states(session)
        troubles = {each.slot: each for each in attempts.troubled(session)}
        conditions: dict[Slot, Condition] = {}
        strips = defaultdict(list)
        for dataset in project.keys:
            own = [Slot(dataset, key) for key in project.partitions(dataset, instance)]
            known = [states.get(slot) or SlotState() for slot in own]
            for slot, state in zip(own, known, strict=True):
                conditions[slot] = heat.condition(state, troubles.get(slot))
            label = strictest(*(state.head.protection.label for state in known if state.head))
            by_key = {slot.partition: conditions[slot] for slot in own}
            strip = heat.strip(dataset, label, by_key, frozen=why_frozen(controls, dataset) is not None)
            strips[project.definition(dataset).pipeline].append(strip)
        pipelines = []
        for name in names:
            objectives = objectives_of(engine, name)
            standing, saved = measure(session, objectives), tallies.savings(session, window_of(objectives))
            pipelines.append(Pipeline(name, standing, override_of(controls, name), saved, strips[name]))
        backlog = list(_backlog(session))
        events = sorted(_events(session, states), key=lambda each: each.at, reverse=True)
    items = [
        *attention.freezes(controls),
        *(item for each in pipelines for item in attention.budget(each.standing, each.override)),
        *attention.slots(conditions, states, troubles),
        *(attention.sink(each.sink, each.last_error) for each in backlog if each.failed or each.last_error),
    ]
    waiting = ((slot, undecided(states[slot])) for slot in conditions if slot in states)
    return Overview(
        at=clock.now(),
        attention=items,
        pipelines=pipelines,
        published=sum(1 for slot in conditions if slot in states and states[slot].head),
        partitions=len(conditions),
        approvals=[(slot, each) for slot, each in waiting if each and each.outcome is Outcome.HELD],
        backlog=backlog,
        events=events[:_MOST_EVENTS],
    )


def _backlog(session: Session) -> Iterator[Backlog]:
    by_sink = defaultdict(list)
    for queue in outbox.queues(session):
        by_sink[queue.sink].append(queue)
    for sink, queues in sorted(by_sink.items()):
        errors = (row.last_error for row in outbox.rows(session, ("pending", "failed"), sink))
        error = queues[0].breaker.last_error or next(filter(None, errors), None)
        yield Backlog(sink, sum(each.pending for each in queues), sum(each.failed for each in queues), error)


def _events(session: Session, states: Mapping[Slot, SlotState]) -> Iterator[GovernanceEvent]:
    for slot, each in decisions.recent(session, _MOST_EVENTS):
        subject = (each.target or each.subject or "everything") if slot == CONTROLS else slot
        until = f" (until {each.until:%Y-%m-%d %H:%M} UTC)" if each.until else ""
        yield GovernanceEvent(each.at, each.action, str(subject), each.who, each.reason + until)
    for slot, state in states.items():
        if (head := state.head) and head.outcome is Outcome.RELABELLED:
            reason = f"The label is now {head.protection.label or 'none'}."
            yield GovernanceEvent(head.at, "relabel", str(slot), "a run", reason)
