"""The state of a project, as the report, `status` and `slo` all see it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.plan import Action, Plan
from kfm_dagster.engine.queries import attention, health
from kfm_dagster.engine.queries.conditions import Condition, FailedRun, Finding, findings
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.names import counted, listed
from kfm_dagster.model.records import Slot
from kfm_dagster.telemetry.budget import Band
from kfm_dagster.telemetry.objectives import by_pipeline


def pipelines(workspace: Workspace) -> list[str]:
    project = workspace.project
    found = sorted({project.definition(dataset).pipeline for dataset in project.keys})
    if unknown := sorted(by_pipeline(project.engine.objectives).keys() - set(found)):
        raise UsageError(
            f"There are Objectives for {', '.join(unknown)}, but no such asset group. "
            f"There is: {', '.join(found) or 'none at all'}."
        )
    return found


@dataclass
class Survey:
    """Of the whole project, or of `only` one dataset. Nothing is read until it is asked for."""

    workspace: Workspace
    only: str | None = None

    @cached_property
    def planned(self) -> Mapping[str, list[Plan]]:
        return self.workspace.quick_plans([self.only] if self.only else ())

    @cached_property
    def plans(self) -> list[Plan]:
        return [each for found in self.planned.values() for each in found]

    @cached_property
    def _failed(self) -> Mapping[Slot, FailedRun]:
        return self.workspace.orchestrator.failed_runs(self.only)

    @cached_property
    def findings(self) -> Mapping[Slot, Finding]:
        """An asset on another IO manager is among them only if its run failed."""
        project, runs = self.workspace.project, self._failed
        elsewhere = {
            slot: run.finding(slot) for slot, run in runs.items() if slot.dataset not in project.keys
        }
        return elsewhere | findings(project.engine, self.plans, runs)

    @cached_property
    def pipelines(self) -> list[health.Pipeline]:
        project = self.workspace.project
        planned = health.as_planned(project.engine, self.plans)
        members = {each.pipeline: each for each in project.definitions().values()}
        failed = {
            slot: run.at.timestamp()
            for slot, run in self._failed.items()
            if slot in self.findings and self.findings[slot].condition is Condition.FAILED
        }
        found = []
        for name in sorted(members):
            own = project.members(name)
            seen = replace(planned, failed={slot: at for slot, at in failed.items() if slot.dataset in own})
            found.append(health.pipeline(project.engine, members[name], seen))
        return found

    @cached_property
    def attention(self) -> list[attention.Item]:
        project = self.workspace.project
        return attention.items(project.engine, project.keys, self.findings, self.pipelines)

    def notes(self) -> Iterator[str]:
        """What needs nobody but is not well either, and what cannot be seen from here."""
        calm = [
            each for each in self.plans if each.slot in self.findings and not self.findings[each.slot].command
        ]
        stale = {each.slot for each in calm if self.findings[each.slot].condition is Condition.STALE}
        if behind := [each.slot for each in calm if each.due or each.blocked_by or each.slot in stale]:
            yield f"Still to be brought up to date: {listed(behind)}. See: kfm plan"
        if warned := [each for each in self.plans if each.warning]:
            yield f"The source of {counted(len(warned), 'slot')} is amiss. {warned[0].warning}"
        if orphans := [each.slot for each in self.plans if each.action is Action.ORPHAN]:
            yield f"Not judged, since the definitions do not have them: {listed(orphans)}."
        for pipeline in () if self.only else self.pipelines:
            red = [each.name for each in pipeline.standing.budgets if each.band is Band.RED]
            if red and not pipeline.promised:
                yield (
                    f"Pipeline {pipeline.name} has no objectives of its own. By the default ones, the "
                    f"last 30 days' failures leave its budget for {listed(red)} red. See: kfm slo"
                )
        if self.unseen:
            yield (
                f"A failure in the body of {listed(self.unseen)} cannot be seen from here, since only "
                "Dagster hears of it. Set DAGSTER_HOME to read its instance."
            )

    @cached_property
    def unseen(self) -> list[str]:
        """The assets whose failures only Dagster's instance has, if there is none to ask."""
        return list(self.workspace.orchestrator.unseen(self.only))
