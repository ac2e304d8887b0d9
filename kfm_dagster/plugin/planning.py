"""A Dagster project as the planner sees it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import dagster as dg

from kfm_dagster.engine import project_plans
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.expected_inputs import Dependencies, Requirement
from kfm_dagster.engine.plan import Plan
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin import internals
from kfm_dagster.plugin.carrying import Carrier, Given
from kfm_dagster.plugin.declaration import LAZY, declaration_of
from kfm_dagster.plugin.graph import Edge
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.steps import config
from kfm_dagster.plugin.upstreams import Upstreams


class ProjectGraph:
    """The planner's `Graph`. An asset on another IO manager is in it as a plain one, which always runs."""

    def __init__(
        self, project: Project, instance: dg.DagsterInstance, run_config: Mapping[str, Any] | None = None
    ) -> None:
        self._project, self._graph, self._instance = project, project.graph, instance
        self._ops, self._resources = ((run_config or {}).get(each, {}) for each in ("ops", "resources"))
        if self._ops:
            keys = self._graph.materializable()
            names = {self._graph.assets(key).node_def.name for key in keys}
            names |= {each.definition.node_def.name for key in keys for each in self._graph.checks(key)}
            if unknown := sorted(set(self._ops) - names):
                raise UsageError(
                    f"The config names the op {unknown[0]}. There is: {', '.join(sorted(names))}."
                )
        if project.io_manager_key in (run_config or {}).get("resources", ()):
            raise UsageError(f"Configure {project.io_manager_key} in the definitions, not in the run config.")
        self._definitions: dict[str, Definition] = {}
        self._configs: dict[tuple[str, str], Mapping[str, Any]] = {}
        self._carrier = Carrier(project, instance, self.partitions)
        self.store = internals.AssumedPartitions(instance)
        # A temporary instance knows no dynamic partition, but the ledger does.
        for dataset in filter(self.is_dynamic, project.keys if instance.is_ephemeral else ()):
            self.assume_partitions(
                dataset, [slot.partition for slot in versions.states(project.engine, dataset)]
            )

    @cached_property
    def keys(self) -> dict[str, dg.AssetKey]:
        """Every asset that the project builds, upstream first."""
        return {self._graph.dataset(key): key for key in self._graph.materializable()} | self._project.keys

    def definition(self, dataset: str) -> Definition:
        if dataset not in self._definitions:
            ours = dataset in self._project.keys
            self._definitions[dataset] = (
                self._graph.definition(self.keys[dataset], self._resources, self._instance)
                if ours
                else Definition(dataset=dataset, plain=True)
            )
        return self._definitions[dataset]

    def parents(self, dataset: str) -> Collection[str]:
        return {
            self._graph.dataset(key) for key in self._graph.readable(self.keys[dataset])
        } & self.keys.keys()

    def partitions(self, dataset: str) -> Sequence[str]:
        if dataset in self._project.keys:
            return self._project.partitions(dataset, self.store)
        return self._graph.partition_keys(self.keys[dataset], self.store)

    def is_dynamic(self, dataset: str) -> bool:
        return self._project.is_dynamic(dataset)

    def assume_partitions(self, dataset: str, partitions: Collection[str]) -> None:
        for name, keys in self._project.dynamic_keys(dataset, partitions).items():
            self.store.assume(name, keys)

    def add_assumed_partitions(self) -> None:
        """Tell Dagster, so that runs can name them."""
        for dataset in filter(self.is_dynamic, self._project.keys):
            self._project.add_partitions(self._instance, dataset, self.partitions(dataset))

    def dependencies(self, dataset: str, partitions: Sequence[str]) -> dict[str, Dependencies]:
        graph, key = self._graph, self.keys[dataset]
        assets = graph.assets(key)
        inputs = {each.name: each for each in assets.node_def.input_defs}
        # As a step finds out from what it is handed.
        promised = {}
        for edge in (each for each in graph.edges(key) if each.argument):
            ours = graph.io_manager_key(edge.key) == self._project.io_manager_key
            if declaration_of(assets):
                promised[edge.argument] = ours and LAZY in inputs[edge.argument].metadata
            elif ours:
                promised[edge.argument] = True
        upstreams = Upstreams(
            engine=self._project.engine, graph=graph, instance=self._instance, key=key, promised=promised
        )
        # What no asset here makes may well exist without a version.
        optional = {
            (edge.argument, edge.key): not (
                edge.dataset in self._project.keys and (edge.argument or graph.is_decorated(edge.key))
            )
            for edge in upstreams.edges
            if edge.dataset in self.keys
        }

        def of_edge(edge: Edge, along: Sequence[Upstream]) -> Dependencies:
            if (edge.argument, edge.key) not in optional or not (along or edge.fans_in):
                return Dependencies(tuple(along))
            needed = Requirement(
                [each.slot for each in along] or [Slot(edge.dataset)],
                whole=bool(edge.argument)
                and not inputs[edge.argument].metadata.get("allow_missing_partitions"),
                optional=optional[edge.argument, edge.key],
            )
            return Dependencies(tuple(along), [needed])

        by_partition = upstreams.of_all(partitions, self.store)
        lists = {id(along): (edge, along) for edges in by_partition.values() for edge, along in edges}
        parts = {name: of_edge(*each) for name, each in lists.items()}
        together = cache(Dependencies.together)
        return {
            partition: together(tuple(parts[id(along)] for _, along in edges))
            for partition, edges in by_partition.items()
        }

    def config(self, dataset: str, partition: str | None) -> Mapping[str, Any]:
        if dataset not in self._project.keys:
            return {}
        assets = self._graph.assets(self.keys[dataset])
        if (declared := declaration_of(assets)) is None:
            return {}
        carried = {} if partition is None else self.carried(Slot(dataset, partition))
        given = {"config": carried[""]} if "" in carried else self._ops.get(assets.node_def.name) or {}
        if (name := (dataset, repr(given))) not in self._configs:
            self._configs[name] = config.planned(assets, declared.config_type, given)
        return self._configs[name]

    def carried(self, slot: Slot) -> Given:
        """What a command carries on for the slot: all but the op and resources that its config names."""
        if slot.dataset not in self._project.keys:
            return {}
        op = self._project.op_name(slot.dataset)
        named = [*self._resources, *([""] if op in self._ops else [])]
        return self._carrier.carried(slot, lambda part, _: part in named)


def plan_project(
    project: Project,
    instance: dg.DagsterInstance,
    datasets: Collection[str] = (),
    *,
    partition: str | None = None,
    run_config: Mapping[str, Any] | None = None,
) -> list[Plan]:
    return project_plans.full(
        project,
        lambda engine: ProjectGraph(replace(project, engine=engine), instance, run_config),
        datasets,
        partition,
    )


def quick_plans(
    project: Project, instance: dg.DagsterInstance, datasets: Collection[str] = ()
) -> dict[str, list[Plan]]:
    return project_plans.quick(project, ProjectGraph(project, instance), datasets)
