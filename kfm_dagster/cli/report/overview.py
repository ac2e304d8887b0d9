"""What the report shows."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from kfm_dagster.cli.report import heat
from kfm_dagster.cli.survey import Survey
from kfm_dagster.engine.admission import why_frozen
from kfm_dagster.engine.plan import Action
from kfm_dagster.engine.queries import health, versions
from kfm_dagster.engine.queries.attention import Item
from kfm_dagster.model import clock
from kfm_dagster.model.journal import CONTROLS, Waiting
from kfm_dagster.model.labels import strictest
from kfm_dagster.model.records import Outcome, Slot


@dataclass(frozen=True, slots=True)
class Overview:
    at: datetime
    attention: list[Item]
    notes: list[str]
    # Some failures would not show.
    blind: bool
    pipelines: list[health.Pipeline]
    strips: Mapping[str, list[heat.Strip]]
    published: int
    partitions: int
    approvals: list[tuple[Slot, Waiting]]
    backlog: list[health.Backlog]
    events: list[health.GovernanceEvent]


def overview(survey: Survey) -> Overview:
    project, engine = survey.workspace.project, survey.workspace.engine
    controls, strips = versions.state(engine, CONTROLS), defaultdict(list)
    for dataset in project.keys:
        own = [each for each in survey.planned[dataset] if each.action is not Action.ORPHAN]
        label = strictest(*(each.state.head.protection.label for each in own if each.state.head))
        by_key = {each.slot.partition: survey.findings[each.slot].condition for each in own}
        strip = heat.strip(dataset, label, by_key, frozen=why_frozen(controls, dataset) is not None)
        strips[project.definition(dataset).pipeline].append(strip)
    plans = [each for each in survey.plans if each.action is not Action.ORPHAN]
    waiting = ((each.slot, each.state.undecided) for each in plans)
    return Overview(
        at=clock.now(),
        attention=survey.attention,
        notes=list(survey.notes()),
        blind=bool(survey.unseen),
        pipelines=survey.pipelines,
        strips=strips,
        published=sum(1 for each in plans if each.state.head),
        partitions=len(plans),
        approvals=[(slot, each) for slot, each in waiting if each and each.outcome is Outcome.HELD],
        backlog=list(health.backlog(engine)),
        events=health.recent_events(engine, {each.slot: each.state for each in survey.plans}),
    )
