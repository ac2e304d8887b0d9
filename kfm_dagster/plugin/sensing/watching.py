"""One tick of the sensor that asks for runs."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import dagster as dg

from kfm_dagster.engine.watch.outlook import Outlook
from kfm_dagster.engine.watch.survey import Seen, survey
from kfm_dagster.engine.work import Definition
from kfm_dagster.model.errors import SourceError, UsageError, describe
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.dynamic import add_partitions, dynamic_name
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.sensing.active_runs import busy
from kfm_dagster.plugin.sensing.backoff import Backoff
from kfm_dagster.plugin.sensing.readiness import Readiness
from kfm_dagster.plugin.sensing.run_requests import Shape, batches, selection

MOST_RUNS = 50
# Dagster gives up on a tick after a minute.
SURVEY_SECONDS = 25.0


@dataclass(kw_only=True)
class Tick:
    """`datasets` come upstream first."""

    project: Project
    datasets: Sequence[str]
    instance: dg.DagsterInstance
    repository: dg.RepositoryDefinition
    run_config: Mapping[str, Any]
    backoff: Backoff
    problems: list[str] = field(default_factory=list)
    # The slots to ask for, with their triggers. One that only follows its inputs' run has none.
    _wanted: dict[Slot, str | None] = field(default_factory=dict)
    _shapes: dict[str, Shape] = field(default_factory=dict)

    def requests(self) -> list[dg.RunRequest]:
        project = self.project
        # Before the ledger is read, so that a run which ends meanwhile shows in one or the other.
        self._busy = busy(project, self.instance, self.repository)
        definitions = [project.definition(dataset) for dataset in self.datasets]
        sightings = self._survey([each for each in definitions if each.source])
        for definition in definitions:
            try:
                self._plan(definition, sightings.get(definition.dataset, {}))
            except Exception as error:
                self.problems.append(f"{definition.dataset}: {describe(error)}")
        chosen = list(islice(batches(project, self.instance, self._wanted), MOST_RUNS))
        for slot in (slot for batch in chosen for slot in batch.slots):
            if trigger := self._wanted[slot]:
                self.backoff.note(slot, trigger)
        return [batch.request(project, self.run_config) for batch in chosen]

    def _survey(self, definitions: Sequence[Definition]) -> dict[str, dict[str, Seen]]:
        """Each source has a thread, so that one which hangs holds up no other."""
        pool = ThreadPoolExecutor(len(definitions) or 1)
        looks = {each.dataset: self._look(pool, each) for each in definitions}
        wait(looks.values(), SURVEY_SECONDS)
        pool.shutdown(wait=False)
        found = {}
        for dataset, look in looks.items():
            late = SourceError(f"Its source did not answer within {SURVEY_SECONDS:g} s.")
            if error := look.exception() if look.done() else late:
                self.problems.append(f"{dataset}: {describe(error)}")
            else:
                found[dataset] = look.result()
                add_partitions(self.project, self.instance, dataset, list(found[dataset]))
        return found

    def _look(self, pool: ThreadPoolExecutor, definition: Definition) -> Future[dict[str, Seen]]:
        assert definition.source
        project, dataset = self.project, definition.dataset
        known = project.partitions(dataset, self.instance)
        discover = dynamic_name(project, dataset) is not None
        return pool.submit(survey, project.engine, dataset, definition.source, known, discover=discover)

    def _plan(self, definition: Definition, sightings: Mapping[str, Seen]) -> None:
        project, dataset = self.project, definition.dataset
        self._shapes[dataset] = Shape.of(project, project.keys[dataset])
        outlook = Outlook(project.engine, definition, self.backoff.partitions(dataset))
        defined = project.partitions(dataset, self.instance)
        if {slot.partition for slot in outlook.states} - set(defined):
            # No run can be asked for there.
            project.tighten(dataset)
        partitions = [
            key
            for key in defined
            if key not in self._busy[dataset]
            and (key in sightings or not definition.source or Slot(dataset, key) in outlook.states)
        ]
        needs = Readiness(project, self.instance, dataset)
        wanted: dict[Slot, str | None] = {}
        unfinished = set(self._busy[dataset])
        for slot, inputs in needs.inputs(partitions):
            need = outlook.need(slot, sightings.get(slot.partition), inputs)
            allowed = need is not None and self.backoff.allows(slot, need.trigger)
            coming = {each.slot for each in inputs if each.slot in self._wanted or each.slot in wanted}
            if need:
                unfinished.add(slot.partition)
            if need and need.urgent and allowed:
                wanted[slot] = need.trigger
            elif any(
                each.slot.partition in self._busy[each.slot.dataset] for each in inputs
            ) or not needs.met(inputs, coming):
                continue
            elif coming:
                sourced = slot.partition in sightings or not definition.source
                if sourced and outlook.cheap_to_repeat(slot) and self._share_a_run(slot, coming):
                    wanted[slot] = None
            elif need and allowed:
                # Nothing tells when the partitions of an asset that reads nothing are due.
                fed = definition.source or any(each.version for each in inputs) or not slot.partition
                if fed or slot in outlook.states:
                    wanted[slot] = need.trigger
        self.backoff.keep_only(dataset, unfinished)
        if wanted:
            self._check_config(dataset)
        self._wanted |= wanted

    def _share_a_run(self, slot: Slot, upstreams: set[Slot]) -> bool:
        shape = self._shapes[slot.dataset]
        return all(
            each.partition == slot.partition and self._shapes[each.dataset] == shape for each in upstreams
        )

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
