"""Work that a person has stopped by terminating its run. A sensor asks for it again only after a change."""

from datetime import UTC, datetime
from functools import cache, cached_property

import dagster as dg

from kfm_dagster.engine.plan import Action, Plan
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.sensing.active_runs import slots_of
from kfm_dagster.plugin.sensing.backoff import Backoff, Covered

# SQLite keeps some of a run's times in whole seconds.
_ROUNDING = 1.0


class Terminated:
    """Make one for each tick. Where it is not known what a run was to do, the work counts as new."""

    def __init__(
        self,
        project: Project,
        instance: dg.DagsterInstance,
        repository: dg.RepositoryDefinition,
        backoff: Backoff,
    ) -> None:
        self._project, self._instance, self._repository = project, instance, repository
        self._backoff, self._since = backoff, backoff.first_covered()
        self._latest = cache(lambda dataset: versions.latest(project.engine, dataset))

    def run_of(self, plan: Plan, own: str) -> str | None:
        """The id of the terminated run that had this very work. `own` is the work apart from its inputs."""
        covered = self._backoff.covered(plan.slot)
        return self._in_its_step(plan, own, covered) or (
            self._before_its_step(plan, covered) if covered and covered.own == own else None
        )

    def _in_its_step(self, plan: Plan, own: str, covered: Covered | None) -> str | None:
        began, last = plan.state.running, plan.last
        if began and not began.replay:
            run_id, same = began.run.id, began.key == plan.recipe_key or not plan.runs_body
        elif last and not last.outcome.ok:
            run_id, same = last.run_id, last.recipe_key == plan.recipe_key
        else:
            return None
        # A recipe shows neither a changed read nor a file that has not been read yet.
        if plan.seen or plan.action is Action.MAYBE:
            same = same and covered is not None and covered.own == own
        return run_id if same and run_id in self._ids else None

    def _before_its_step(self, plan: Plan, covered: Covered) -> str | None:
        if (record := self._records.get(plan.slot)) is None:
            return None
        run_id, last = record.dagster_run.run_id, plan.last
        ended = record.end_time or record.update_timestamp.timestamp()
        if ended < covered.at or (last and last.run_id != run_id and last.at.timestamp() > ended):
            return None
        inputs = (each.slot for each in plan.recipe.all_inputs) if plan.recipe else ()
        heads = filter(None, (self._latest(each.dataset).get(each) for each in inputs))
        moved = any(each.at.timestamp() > covered.at and each.run_id != run_id for each in heads)
        return None if moved else run_id

    @cached_property
    def _ids(self) -> set[str]:
        return set(self._instance.get_run_ids(dg.RunsFilter(statuses=[dg.DagsterRunStatus.CANCELED])))

    @cached_property
    def _records(self) -> dict[Slot, dg.RunRecord]:
        """Each slot's latest terminated run, since the first that may matter."""
        since = datetime.fromtimestamp((self._since or 0) - _ROUNDING, UTC)
        chosen = dg.RunsFilter(statuses=[dg.DagsterRunStatus.CANCELED], updated_after=since)
        return {
            slot: record
            for record in self._instance.get_run_records(chosen, ascending=True)
            for slot in slots_of(record.dagster_run, self._project, self._instance, self._repository)
        }
