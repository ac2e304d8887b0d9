"""One tick of the sensor that asks for runs. The planner says what is due; this says what can start now."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any

import dagster as dg

from kfm_dagster.engine.plan import Action, Block, Plan
from kfm_dagster.engine.planner import Planner
from kfm_dagster.engine.source_check import SourceCheck, SourceFile, remember
from kfm_dagster.model.errors import KfmError, Outage, UsageError, describe
from kfm_dagster.model.keys import recipe_key, recipe_key_of, sha256
from kfm_dagster.model.records import Artifact, Recipe, Slot
from kfm_dagster.model.snapshots import unread
from kfm_dagster.plugin.carrying import Carrier, Given, with_carried
from kfm_dagster.plugin.checks.ordering import check_selection
from kfm_dagster.plugin.planning import ProjectGraph
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.sensing.active_runs import busy
from kfm_dagster.plugin.sensing.backoff import Backoff
from kfm_dagster.plugin.sensing.run_requests import Shape, batches, for_resources, outputs_of, selection
from kfm_dagster.plugin.sensing.telling import Notes, Wait
from kfm_dagster.plugin.sensing.terminated import Terminated

MOST_RUNS = 50
# How many of a dataset's slots have their bytes checked, each tick.
SPOT_CHECKS = 10
# These leave the tick unable to tell what a slot needs. Other blocks are answers.
_PROBLEMS = (Block.SOURCE, Block.DECLARATION)


class Tick:
    """`datasets` come upstream first. `notes` gathers what waits, and what the tick could not do."""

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
        self.project, self.instance, self.repository = project, instance, repository
        self.run_config, self.backoff = run_config, backoff
        self.datasets = [each for each in datasets if project.is_automatic(each)]
        self._left_alone = [each for each in datasets if each not in self.datasets]
        self.notes = Notes(left_alone=self._left_alone)
        # Before the ledger is read, so that a run which ends meanwhile shows in one or the other.
        self._busy = busy(project, instance, repository)
        self._terminated = Terminated(project, instance, repository, backoff)
        resources = run_config.get("resources", {}).items()
        self._graph = ProjectGraph(
            project,
            instance,
            {"resources": {name: each for name, each in resources if name != project.io_manager_key}},
        )
        self._carrier = Carrier(project, instance, self._graph.partitions)
        self._shapes = {each: Shape.of(project, project.keys[each]) for each in self.datasets}
        self._planner = Planner(
            engine=project.engine, graph=self._graph, quick=True, expects=self._wants, stored=self._stored
        )
        self._wanted: dict[Slot, Plan] = {}
        self._failed_check = cache(self._find_failed_check)
        self._given: dict[Slot, Given] = {}
        self._config_errors: dict[tuple[str, str], str | None] = {}
        # Of the dataset that is being planned: the slots to check, those whose files have not rested, and the
        # last range of a chain.
        self._arriving: set[str] = set()
        self._checked: set[str] = set()
        self._previous: dict[str, str] = {}
        self._range: dict[Slot, None] = {}

    def requests(self) -> list[dg.RunRequest]:
        # Whatever starts the others needs the partitions that their files name.
        self._planner.check_sources([*self.datasets, *filter(self._graph.is_dynamic, self._left_alone)])
        self._graph.add_assumed_partitions()
        for dataset, source in self._planner.sources.items():
            if source.error:
                self.notes.problem(dataset, describe(source.error))
        for dataset in self._left_alone:
            self.backoff.keep_only(dataset, ())
        for dataset in self.datasets:
            try:
                self._plan(dataset)
            except Exception as error:
                if isinstance(error, Outage) and error.down:
                    raise
                self.notes.problem(dataset, describe(error))
                self._wanted = {slot: each for slot, each in self._wanted.items() if slot.dataset != dataset}
                self._planner.forget(dataset)
        given = {slot: self._given[slot] for slot in self._wanted}
        chosen = list(islice(batches(self.project, self.instance, given), MOST_RUNS))
        for plan in (self._wanted[slot] for batch in chosen for slot in batch.slots if slot in self._wanted):
            self.backoff.cover(plan.slot, self._own_work(plan))
            # One that only follows its inputs' run has not been tried by itself.
            if plan.tightens or not plan.after:
                self.backoff.note(plan.slot, self._work(plan), plan.last)
        return [batch.request(self.project, self.run_config) for batch in chosen]

    def _plan(self, dataset: str) -> None:
        defined = self._graph.partitions(dataset)
        self._checked = {
            *self.backoff.partitions(dataset),
            *random.sample(defined, min(SPOT_CHECKS, len(defined))),
        }
        self._previous, self._range = dict(zip(defined[1:], defined, strict=False)), {}
        source = self._planner.sources.get(dataset, SourceCheck())
        # Also those of slots that are blocked now, so that a chain does not wait a tick for each day.
        stamps = {key: each for key in defined if (each := self._file(Slot(dataset, key)).arriving)}
        self._arriving = {
            key for key in stamps if not self.backoff.has_rested(Slot(dataset, key), stamps[key])
        }
        plans = self._planner.plan(dataset)
        remember(self.project.engine, source)
        unfinished = {each.slot.partition for each in plans if each.due or each.tightens}
        self.backoff.keep_only(dataset, unfinished | self._busy[dataset] | stamps.keys())

    def _stored(self, slot: Slot, artifact: Artifact) -> bool:
        return slot.partition not in self._checked or self.project.engine.store.intact(artifact)

    def _wants(self, plan: Plan) -> bool:
        slot = plan.slot
        if plan.blocked_by in _PROBLEMS:
            self.notes.problem(slot.dataset, plan.reasons[-1])
        if not (plan.due or plan.tightens):
            if plan.blocked_by not in _PROBLEMS:
                self.notes.not_due(plan)
            return False
        if not self._can_start(plan):
            return False
        try:
            self._given[slot] = self._config(slot)
        except Outage:
            raise
        except KfmError as error:
            self.notes.problem(slot.dataset, describe(error))
            return False
        if not self._fits_in_a_run(plan):
            return self._wait(plan, Wait.INPUT)
        self._wanted[slot] = plan
        return True

    def _wait(self, plan: Plan, why: Wait, **details: object) -> bool:
        self.notes.wait(plan.slot, why, **details)
        return False

    def _can_start(self, plan: Plan) -> bool:
        slot, work = plan.slot, self._work(plan)
        inputs = plan.recipe.inputs if plan.recipe else ()
        if slot.partition in self._busy[slot.dataset]:
            if self.backoff.covered(slot) is None:
                self.backoff.cover(slot, self._own_work(plan))
            return self._wait(plan, Wait.RUNNING)
        allowed = self.backoff.allows(slot, work)
        if plan.tightens and allowed:
            return True
        if not plan.due:
            return self._wait(plan, Wait.BACKOFF, until=self.backoff.ends(slot))
        if slot.partition in self._arriving:
            return self._wait(plan, Wait.ARRIVING)
        if any(each.slot.partition in self._busy[each.slot.dataset] for each in inputs):
            return self._wait(plan, Wait.INPUT)
        coming = {each.dataset for each in plan.after}
        for dataset in sorted({each.slot.dataset for each in inputs} - coming):
            if check := self._failed_check(dataset):
                return self._wait(plan, Wait.CHECK, input=dataset, check=check)
        if plan.after:
            return True
        if run := self._terminated.run_of(plan, self._own_work(plan)):
            return self._wait(plan, Wait.TERMINATED, run=run[:8])
        if self._is_another_runs_failure(plan):
            return self._wait(plan, Wait.OTHER_CONFIG)
        # A worker may see other files, variables or code than this process does. Its word is final.
        ours_alone = plan.seen or (
            plan.head and plan.recipe and plan.head.recipe.code_version != plan.recipe.code_version
        )
        if ours_alone and self.backoff.is_answered(slot, work, plan.last):
            return False
        return allowed or self._wait(plan, Wait.BACKOFF, until=self.backoff.ends(slot))

    def _find_failed_check(self, dataset: str) -> str | None:
        """A blocking check that judges only after publication stops readers in its own run alone."""
        graph, key = self.project.graph, self._graph.keys.get(dataset)
        if key is None or (self.project.graph.is_decorated(key) and not graph.checks(key)):
            return None
        gates = {each.name for each in self._graph.definition(dataset).gates}
        own = [] if graph.is_decorated(key) else graph.assets(key).check_specs
        for spec in (*own, *(each.spec for each in graph.checks(key))):
            if spec.blocking and spec.asset_key == key and spec.name not in gates:
                record = self.instance.get_latest_asset_check_evaluation_record(spec.key)
                said: Any = record and record.event and record.evaluation
                if (
                    said
                    and getattr(said, "passed", True) is False
                    and said.severity is dg.AssetCheckSeverity.ERROR
                ):
                    return spec.name
        return None

    def _is_another_runs_failure(self, plan: Plan) -> bool:
        """Whether only a failed run's config is new. A run with the head's would only hide that."""
        head, last, recipe = plan.head, plan.last, plan.recipe
        if not (head and last and recipe) or last.outcome.ok or plan.seen or plan.state.unfinished:
            return False
        if recipe.config == head.recipe.config or plan.action is Action.MAYBE:
            return False
        if recipe_key(replace(recipe, config=head.recipe.config)) != recipe_key_of(head):
            return False
        return not last.default_config or bool(self._carrier.of_head(plan.slot))

    def _fits_in_a_run(self, plan: Plan) -> bool:
        """Whether the inputs that must be built first are in the run that the slot would get."""
        slot, shape, given = plan.slot, self._shapes[plan.slot.dataset], self._given[plan.slot]
        after = () if plan.tightens else plan.after
        if shape.chain:
            before = Slot(slot.dataset, self._previous.get(slot.partition, ""))
            goes_on = before in self._range and len(self._range) < shape.span and self._given[before] == given
            # The outputs of one op are built together.
            op = outputs_of(self.project, slot.dataset)
            if not all(
                goes_on and each.dataset in op and Slot(slot.dataset, each.partition) in self._range
                for each in after
            ):
                return False
            self._range = self._range if goes_on else {}
            self._range[slot] = None
            return True
        # It joins its inputs' run, if a step that finds nothing new would end well and run no body.
        cheap = plan.action is not Action.ALWAYS and (plan.last is None or plan.last.outcome.ok)
        return all(
            cheap
            and each.partition == slot.partition
            and self._shapes[each.dataset] == shape
            and for_resources(self._given[each]) == for_resources(given)
            for each in after
        )

    def _file(self, slot: Slot) -> SourceFile:
        source = self._planner.sources.get(slot.dataset)
        return (source and source.files.get(slot.partition)) or SourceFile()

    def _work(self, plan: Plan) -> str:
        """Names what a run is asked to do. It stays the same when a run that fails has read the file."""
        return self._digest(plan, plan.recipe)

    def _own_work(self, plan: Plan) -> str:
        """The same without the inputs that have heads here, which the slot's own run may yet move."""
        recipe = plan.recipe
        others = (
            tuple(each for each in recipe.inputs if each.slot.dataset not in self.project.keys)
            if recipe
            else ()
        )
        return self._digest(plan, recipe and replace(recipe, inputs=others, loaded=()))

    def _digest(self, plan: Plan, recipe: Recipe | None) -> str:
        if recipe and recipe.source:
            recipe = replace(recipe, source=unread(recipe.source))
        key = recipe and recipe_key(replace(recipe, config={}))
        return sha256(f"{key} {self._file(plan.slot).seen} {plan.tightens} {plan.seen}")[-16:]

    def _config(self, slot: Slot) -> Given:
        """What the slot's run carries on. Dagster drops all of a tick's requests after a wrong config."""
        given = self._carrier.carried(slot, partial(self._states, slot.dataset))
        if (name := (slot.dataset, repr(given))) not in self._config_errors:
            self._config_errors[name] = self._config_error(slot.dataset, given)
        if error := self._config_errors[name]:
            raise UsageError(error)
        return given

    def _states(self, dataset: str, part: str, field: str | None) -> bool:
        """Whether the sensor's own run config has the field."""
        section, name = ("resources", part) if part else ("ops", self.project.op_name(dataset))
        own = ((self.run_config.get(section) or {}).get(name) or {}).get("config")
        return own is not None and (field is None or not isinstance(own, Mapping) or field in own)

    def _config_error(self, dataset: str, given: Given) -> str | None:
        keys = selection(self.project, [dataset])
        job = self.repository.get_implicit_job_def_for_assets(keys)
        assert job
        run_config = with_carried(self.run_config, self.project.op_name(dataset), given)
        checks = check_selection(self.project.graph, keys)
        job = job.get_subset(
            asset_selection=keys, asset_check_selection=None if checks is None else set(checks)
        )
        try:
            dg.validate_run_config(job, run_config)
        except dg.DagsterInvalidConfigError as error:
            # Dagster's own messages quote the values.
            places = sorted({":".join(["root", *each.stack.levels]) for each in error.errors})
            carried = ", with what was given for its last version," if given else ""
            return (
                f"Its run config{carried} is missing or wrong at {', '.join(places)}. "
                "Give it with kfm.sensors(..., run_config=...), or run it once with the right one."
            )
        return None
