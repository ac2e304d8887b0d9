"""What the report shows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

import dagster as dg

from kfm_dagster.cli.report import attention, heat
from kfm_dagster.cli.report.heat import Condition, Strip
from kfm_dagster.engine.admission import why_frozen
from kfm_dagster.engine.plan import Action
from kfm_dagster.engine.queries import health, versions
from kfm_dagster.engine.queries.exposure import notices
from kfm_dagster.model import clock
from kfm_dagster.model.journal import CONTROLS, Waiting
from kfm_dagster.model.labels import strictest
from kfm_dagster.model.records import Attempt, Outcome, Slot
from kfm_dagster.plugin.planning import quick_plans
from kfm_dagster.plugin.project import Project


@dataclass(frozen=True, slots=True)
class Overview:
    at: datetime
    attention: list[attention.Item]
    pipelines: list[health.Pipeline]
    strips: Mapping[str, list[Strip]]
    published: int
    partitions: int
    approvals: list[tuple[Slot, Waiting]]
    backlog: list[health.Backlog]
    events: list[health.GovernanceEvent]


def overview(project: Project, instance: dg.DagsterInstance, names: Sequence[str]) -> Overview:
    engine = project.engine
    controls, planned = versions.state(engine, CONTROLS), quick_plans(project, instance)
    plans = {
        each.slot: each for found in planned.values() for each in found if each.action is not Action.ORPHAN
    }
    troubles: dict[Slot, Attempt] = {}
    conditions: dict[Slot, Condition] = {}
    strips = defaultdict(list)
    for dataset in project.keys:
        own = [each for each in planned[dataset] if each.slot in plans]
        troubles |= health.failed_attempts(engine, dataset)
        conditions |= {each.slot: heat.condition(each, troubles.get(each.slot)) for each in own}
        label = strictest(*(each.state.head.protection.label for each in own if each.state.head))
        by_key = {each.slot.partition: conditions[each.slot] for each in own}
        strip = heat.strip(dataset, label, by_key, frozen=why_frozen(controls, dataset) is not None)
        strips[project.definition(dataset).pipeline].append(strip)
    pipelines, backlog = [health.pipeline(engine, name) for name in names], list(health.backlog(engine))
    items = [
        *attention.freezes(controls),
        *map(attention.notice, notices(engine, project.keys)),
        *(item for each in pipelines for item in attention.budget(each.standing, each.override)),
        *attention.slots(conditions, plans, troubles),
        *(attention.sink(each.sink, each.last_error) for each in backlog if each.failed or each.last_error),
    ]
    waiting = ((slot, each.state.undecided) for slot, each in plans.items())
    return Overview(
        at=clock.now(),
        attention=items,
        pipelines=pipelines,
        strips=strips,
        published=sum(1 for each in plans.values() if each.state.head),
        partitions=len(plans),
        approvals=[(slot, each) for slot, each in waiting if each and each.outcome is Outcome.HELD],
        backlog=backlog,
        events=health.recent_events(
            engine, {each.slot: each.state for found in planned.values() for each in found}
        ),
    )
