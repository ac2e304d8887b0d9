"""A Dagster project together with its instance: the `Orchestrator` that commands and jobs work through."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.queries.conditions import FailedRun
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.failed_runs import failed_runs
from kfm_dagster.plugin.planning import ProjectGraph
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.sensing.unreported import report_heads
from kfm_dagster.sources.order import natural

_UNFINISHED = ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")


@dataclass(frozen=True)
class Location:
    project: Project
    instance: dg.DagsterInstance

    def graph(self, engine: Engine, run_config: Mapping[str, Any]) -> ProjectGraph:
        project = self.project if engine is self.project.engine else replace(self.project, engine=engine)
        return ProjectGraph(project, self.instance, run_config)

    def partitions(self, dataset: str) -> Sequence[str]:
        """A temporary instance knows no dynamic partition, so the ledger's count then."""
        defined = self.project.partitions(dataset, self.instance)
        if not (self.project.is_dynamic(dataset) and self.instance.is_ephemeral):
            return defined
        return sorted((each.partition for each in versions.states(self.project.engine, dataset)), key=natural)

    def failed_runs(self, only: str | None) -> Mapping[Slot, FailedRun]:
        graph, instance = self.project.graph, self.instance
        return {} if instance.is_ephemeral else failed_runs(graph, instance, self._keys(only))

    def unseen(self, only: str | None) -> Sequence[str]:
        graph, keys = self.project.graph, self._keys(only) if self.instance.is_ephemeral else []
        return [graph.dataset(key) for key in keys if not graph.is_decorated(key)]

    def run_ids(self) -> Collection[str]:
        return self.instance.get_run_ids()

    def active_runs(self) -> Collection[str]:
        unfinished = dg.RunsFilter(statuses=[dg.DagsterRunStatus(each) for each in _UNFINISHED])
        runs = [] if self.instance.is_ephemeral else self.instance.get_runs(unfinished)
        # A re-execution loads what its earlier runs put out.
        return {each for run in runs for each in (run.run_id, run.parent_run_id, run.root_run_id) if each}

    def report(self, slots: Collection[Slot]) -> None:
        report_heads(self.project, self.instance, self.project.with_outputs(slots))

    def _keys(self, only: str | None) -> list[dg.AssetKey]:
        graph = self.project.graph
        return [key for key in graph.materializable() if only in (None, graph.dataset(key))]
