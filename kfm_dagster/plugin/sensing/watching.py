"""One tick of the sensor that asks for runs. The planner says what is due; this says what can start now."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import dagster as dg

from kfm_dagster.engine.plan import Action, Block, Plan
from kfm_dagster.engine.planner import Planner
from kfm_dagster.engine.source_check import remember
from kfm_dagster.model.errors import UsageError, describe
from kfm_dagster.model.keys import recipe_key, sha256
from kfm_dagster.model.records import Artifact, Slot
from kfm_dagster.plugin.planning import ProjectGraph
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.sensing.active_runs import busy
from kfm_dagster.plugin.sensing.backoff import Backoff
from kfm_dagster.plugin.sensing.run_requests import Shape, batches, selection

MOST_RUNS = 50
# How many of a dataset's slots have their bytes checked, each tick.
SPOT_CHECKS = 10
_MOST_PROBLEMS = 5


class Tick:
    """`datasets` come upstream first."""

    def __init__(
        self,
        *,
        project: Project,
        datasets: Sequence[str],
        instance: dg.DagsterInstance,
        repository: dg.RepositoryDefinition,
        run_config: Mapping[str, Any],
        backoff: Backoff,
    ) -> None:
        self.project, self.datasets, self.instance, self.repository = project, datasets, instance, repository
        self.run_config, self.backoff = run_config, backoff
        self.problems: list[str] = []
        # Before the ledger is read, so that a run which ends meanwhile shows in one or the other.
        self._busy = busy(project, instance, repository)
        self._graph = ProjectGraph(
            project,
            instance,
            {
                "resources": {
                    name: each
                    for name, each in run_config.get("resources", {}).items()
                    if name != project.io_manager_key
                }
            },
        )
        self._shapes = {each: Shape.of(project, project.keys[each]) for each in datasets}
        self._planner = Planner(
            engine=project.engine, graph=self._graph, quick=True, expects=self._wants, stored=self._stored
        )
        self._wanted: dict[Slot, Plan] = {}
        self._checked: set[str] = set()

    def requests(self) -> list[dg.RunRequest]:
        self._planner.check_sources(self.datasets)
        self._graph.add_assumed_partitions()
        for dataset in self.datasets:
            try:
                self._plan(dataset)
            except Exception as error:
                self.problems.append(f"{dataset}: {describe(error)}")
                self._wanted = {slot: each for slot, each in self._wanted.items() if slot.dataset != dataset}
                self._planner.forget(dataset)
        chosen = list(islice(batches(self.project, self.instance, self._wanted), MOST_RUNS))
        for plan in (self._wanted[slot] for batch in chosen for slot in batch.slots):
            # One that only follows its inputs' run has not been tried by itself.
            if plan.tightens or not plan.after:
                self.backoff.note(plan.slot, self._work(plan), plan.last)
        return [batch.request(self.project, self.run_config) for batch in chosen]

    def _plan(self, dataset: str) -> None:
        engine, defined = self.project.engine, self._graph.partitions(dataset)
        self._checked = {
            *self.backoff.partitions(dataset),
            *random.sample(defined, min(SPOT_CHECKS, len(defined))),
        }
        plans = self._planner.plan(dataset)
        if source := self._planner.sources.get(dataset):
            remember(engine, source)
        stuck = [
            " ".join(each.reasons) if each.blocked_by is Block.DOUBT else each.reasons[-1]
            for each in plans
            if each.blocked_by in (Block.SOURCE, Block.DECLARATION, Block.DOUBT)
        ]
        stuck += [describe(source.error)] if source and source.error else []
        self.problems += [f"{dataset}: {each}" for each in list(dict.fromkeys(stuck))[:_MOST_PROBLEMS]]
        unfinished = {each.slot.partition for each in plans if each.due or each.tightens}
        self.backoff.keep_only(dataset, unfinished | self._busy[dataset])
        if any(each.slot in self._wanted for each in plans):
            self._check_config(dataset)

    def _stored(self, slot: Slot, artifact: Artifact) -> bool:
        return slot.partition not in self._checked or self.project.engine.store.intact(artifact)

    def _wants(self, plan: Plan) -> bool:
        if wanted := self._can_start(plan):
            self._wanted[plan.slot] = plan
        return wanted

    def _can_start(self, plan: Plan) -> bool:
        slot = plan.slot
        if not (plan.due or plan.tightens) or slot.partition in self._busy[slot.dataset]:
            return False
        allowed = self.backoff.allows(slot, self._work(plan))
        if plan.tightens and allowed:
            return True
        inputs = plan.recipe.inputs if plan.recipe else ()
        if not plan.due or any(each.slot.partition in self._busy[each.slot.dataset] for each in inputs):
            return False
        if not plan.after:
            # A worker may see other files, variables or code than this process does. Its word is final.
            ours_alone = plan.seen or (
                plan.head and plan.recipe and plan.head.recipe.code_version != plan.recipe.code_version
            )
            return allowed and not (
                ours_alone and self.backoff.is_answered(slot, self._work(plan), plan.last)
            )
        # It joins its inputs' run, if a step that finds nothing new would end well and run no body.
        cheap = plan.action is not Action.ALWAYS and (plan.last is None or plan.last.outcome.ok)
        shape = self._shapes[slot.dataset]
        return cheap and all(
            each.partition == slot.partition and self._shapes[each.dataset] == shape for each in plan.after
        )

    def _work(self, plan: Plan) -> str:
        """Names what a run is asked to do. It stays the same when a run that fails has read the file."""
        source, recipe = self._planner.sources.get(plan.slot.dataset), plan.recipe
        file = source.files.get(plan.slot.partition) if source else None
        if recipe and recipe.source:
            recipe = replace(recipe, source=replace(recipe.source, snapshot=None))
        key = recipe and recipe_key(replace(recipe, config={}))
        return sha256(f"{key} {file and file.seen} {plan.tightens} {plan.seen}")[-16:]

    def _check_config(self, dataset: str) -> None:
        """Dagster drops all of a tick's requests after one whose config is wrong."""
        keys = selection(self.project, [dataset])
        job = self.repository.get_implicit_job_def_for_assets(keys)
        assert job
        try:
            dg.validate_run_config(job.get_subset(asset_selection=keys), self.run_config)
        except dg.DagsterInvalidConfigError as error:
            # Dagster's own messages quote the values.
            places = sorted({":".join(["root", *each.stack.levels]) for each in error.errors})
            raise UsageError(
                f"Its run config is missing or wrong at {', '.join(places)}. "
                "Give it with kfm.sensors(..., run_config=...)."
            ) from None
