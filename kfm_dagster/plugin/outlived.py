"""Slots that Dagster shows as failed, though they are up to date: no run would ever clear them."""

import dagster as dg

from kfm_dagster.engine.plan import Action, Plan
from kfm_dagster.engine.queries import pages
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.records import Publication, Slot
from kfm_dagster.plugin import internals
from kfm_dagster.plugin.planning import quick_plans
from kfm_dagster.plugin.project import Project

REASON = "The last run failed before it had anything to do here, and version {} is up to date."


def heads(project: Project, instance: dg.DagsterInstance, latest: list[Publication]) -> list[Publication]:
    """Those among one dataset's heads. While the store is down, this raises its error."""
    if not latest or not project.graph.is_decorated(key := project.keys[dataset := latest[0].slot.dataset]):
        return []
    partitions = [each.slot.partition for each in latest if each.artifact]
    failed = internals.failed_partitions(instance, project.graph.spec(key), partitions)
    last = pages.last_attempts(project.engine, dataset) if failed else {}
    doubtful = [
        each for each in latest if each.slot.partition in failed and not _failed_itself(last.get(each.slot))
    ]
    if not doubtful:
        return []
    current = _current(project, instance, dataset)
    return [
        each
        for each in doubtful
        if each.slot in current and each.artifact and project.engine.store.has_size(each.artifact)
    ]


def _failed_itself(last: Attempt | None) -> bool:
    """The failure of a body or a gate is worth seeing, even that of a replay or of other config."""
    return last is not None and not last.outcome.ok and (last.body_ran or last.validated is False)


def _current(project: Project, instance: dg.DagsterInstance, dataset: str) -> set[Slot]:
    """The slots that need nothing, and that are built on none which does."""
    wanted = {project.keys[dataset]}
    for key in reversed(project.keys.values()):
        wanted |= project.graph.parents(key) if key in wanted else set()
    planned = quick_plans(project, instance, [name for name, key in project.keys.items() if key in wanted])
    current, unsettled = set[Slot](), set[Slot]()
    for plan in (plan for name in project.keys for plan in planned.get(name, ())):
        inputs = plan.recipe.inputs if plan.recipe else ()
        if _is_unsettled(plan) or any(each.slot in unsettled for each in inputs):
            unsettled.add(plan.slot)
        elif plan.action is Action.CURRENT:
            current.add(plan.slot)
    return current


def _is_unsettled(plan: Plan) -> bool:
    return bool(
        plan.due or plan.blocked_by or plan.action not in (Action.CURRENT, Action.ALWAYS, Action.ABSENT)
    )
