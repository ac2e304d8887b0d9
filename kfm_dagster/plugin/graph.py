"""The asset graph, as far as the ledger needs it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from graphlib import TopologicalSorter
from typing import Any

import dagster as dg

from kfm_dagster.engine.definition import Definition, made_from
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.plugin import internals, windows
from kfm_dagster.plugin.cadence import cadences
from kfm_dagster.plugin.checks.adopted import with_checks
from kfm_dagster.plugin.checks.given import AssetCheck
from kfm_dagster.plugin.declaration import (
    COPY_TO,
    DATASET_VERSION,
    dataset_id,
    declaration_of,
    definition_of,
    output_of,
    protection_in,
    shown,
)
from kfm_dagster.plugin.internals import Partitions, partitions_of
from kfm_dagster.plugin.resources import resources_of, settings_of

# Dagster gives an op that can run in part such an input for each output that another depends on.
_SUBSET_INPUT = "__subset_input__"
# The job of `dagster.materialize`, which has only the assets that it was given.
_AD_HOC = "__ephemeral_asset_job__"


@dataclass(frozen=True, slots=True)
class Edge:
    """An upstream asset. `argument` is empty for one that is only in `deps`."""

    argument: str
    key: dg.AssetKey
    dataset: str
    partitions: dg.PartitionsDefinition[str] | None
    mapping: dg.PartitionMapping | None
    # The partitions of the asset that reads it.
    own: dg.PartitionsDefinition[str] | None

    @property
    def fans_in(self) -> bool:
        return isinstance(self.mapping, dg.AllPartitionMapping)

    @property
    def gives_several(self) -> bool:
        """Whether its value is a dict by partition, however few a slot has."""
        return windows.gives_several(self.mapping, self.own, self.partitions)


class Graph:
    def __init__(self, *graphs: Any, whole: bool = True, step: internals.StepInfo | None = None) -> None:
        """The first of Dagster's graphs that has an asset answers for it. It may be the `whole` project's.

        Asset checks get their config from the `step`.
        """
        self._graphs, self._whole, self.step = graphs, whole, step
        self._specs: dict[dg.AssetKey, dg.AssetSpec] = {}
        self._places: dict[dg.AssetKey, dict[str, int]] = {}
        self._origins: dict[dg.AssetKey, str] = {}
        self._incremental: dict[dg.AssetKey, bool] = {}

    @classmethod
    def of_job(cls, job: dg.JobDefinition, step: internals.StepInfo | None = None) -> "Graph":
        return cls(*internals.graphs_of_job(job), whole=job.name != _AD_HOC, step=step)

    @classmethod
    def of_assets(cls, assets: list[dg.AssetsDefinition]) -> "Graph":
        return cls(internals.graph_of_assets(assets))

    @staticmethod
    def fans_in(context: dg.InputContext) -> bool:
        """Whether a step's input can be several partitions, however few it is now."""
        step = internals.step_of(context)
        if not (step and step.assets and context.has_asset_partitions):
            return context.has_asset_partitions and not (step and step.partitioned)
        reader = next(
            (each for each in step.assets.specs if context.asset_key in {dep.asset_key for dep in each.deps}),
            None,
        )
        if reader is None:
            return not step.partitioned
        upstream = context.asset_partitions_def
        mapping = step.assets.infer_partition_mapping(reader.key, context.asset_key, upstream)
        return windows.gives_several(mapping, reader.partitions_def, upstream)

    def _node(self, key: dg.AssetKey) -> Any:
        return next((graph.get(key) for graph in self._graphs if graph.has(key)), None)

    def materializable(self) -> list[dg.AssetKey]:
        """Upstream assets first."""
        return [key for key in self._graphs[0].toposorted_asset_keys if self._node(key).is_materializable]

    def spec(self, key: dg.AssetKey) -> dg.AssetSpec:
        if key not in self._specs:
            node = self._node(key)
            self._specs[key] = node.to_asset_spec() if node else dg.AssetSpec(key)
        return self._specs[key]

    def assets(self, key: dg.AssetKey) -> dg.AssetsDefinition:
        assets: dg.AssetsDefinition = self._node(key).assets_def
        return assets

    def inseparable(self, key: dg.AssetKey) -> list[dg.AssetKey]:
        """The asset, with those that cannot run without it."""
        assets = self.assets(key)
        return [key] if assets.can_subset and not declaration_of(assets) else sorted(assets.keys)

    def has_checks_or_hooks(self, key: dg.AssetKey) -> bool:
        """Whether a run of the asset does more than its own step."""
        assets = self.assets(key)
        return bool(assets.hook_defs or set(self._node(key).check_keys) - set(assets.check_keys))

    def checks(self, key: dg.AssetKey) -> list[AssetCheck]:
        """Those of the asset's checks that have steps of their own."""
        graph = next(each for each in self._graphs if each.has(key))
        made = {each: graph.assets_def_for_key(each) for each in sorted(graph.get(key).check_keys)}
        return [
            AssetCheck(spec, each)
            for name, each in made.items()
            if not each.keys
            for spec in each.check_specs
            if spec.key == name
        ]

    def has(self, key: dg.AssetKey) -> bool:
        return self._node(key) is not None

    def partition_keys(self, key: dg.AssetKey, store: Partitions) -> list[str]:
        """In order, or `[""]` if the asset has no partitions."""
        partitions = self.spec(key).partitions_def
        with partitions_of(store):
            return [str(each) for each in partitions.get_partition_keys()] if partitions else [""]

    def dataset(self, key: dg.AssetKey) -> str:
        return dataset_id(key, self.spec(key).metadata)

    def io_manager_key(self, key: dg.AssetKey) -> str | None:
        node = self._node(key)
        return str(node.io_manager_key) if node else None

    def is_made_here(self, key: dg.AssetKey) -> bool:
        return bool((node := self._node(key)) and node.is_materializable) or self.is_decorated(key)

    def allows_missing(self, key: dg.AssetKey, edge: Edge) -> bool:
        inputs = self.assets(key).node_def.input_dict
        return bool(edge.argument and inputs[edge.argument].metadata.get("allow_missing_partitions"))

    def is_decorated(self, key: dg.AssetKey) -> bool:
        return DATASET_VERSION in self.spec(key).metadata

    def parents(self, key: dg.AssetKey) -> set[dg.AssetKey]:
        return {dep.asset_key for dep in self.spec(key).deps}

    def readable(self, key: dg.AssetKey) -> set[dg.AssetKey]:
        """The asset's parents and, for a multi-asset, all else that its op is given."""
        node = self._node(key)
        given = node.assets_def.node_keys_by_input_name.values() if node and node.is_executable else ()
        return {*self.parents(key), *given}

    def passes_labels_on(self, key: dg.AssetKey) -> bool:
        """Only a gated asset with a label of its own can be looser than its inputs."""
        return not (self.is_decorated(key) and protection_in(self.spec(key).metadata).label)

    def declared(self, keys: Iterable[dg.AssetKey]) -> Protection:
        """What is declared on the assets and, where they pass labels on, on those behind them."""
        seen = set(waiting := list(keys))
        while waiting:
            if self.passes_labels_on(key := waiting.pop()):
                waiting += (new := self.readable(key) - seen)
                seen |= new
        return combined(protection_in(self.spec(key).metadata) for key in seen)

    def definition(
        self,
        key: dg.AssetKey,
        resources: Mapping[str, Any] | None = None,
        instance: dg.DagsterInstance | None = None,
    ) -> Definition:
        """`resources` is the run config's part for them."""
        assets = self.assets(key)
        found = replace(
            definition_of(assets, self.spec(key)),
            find_declared_upstream=lambda: self.declared(self.readable(key) - {key}),
            find_ancestors=lambda: [self.definition(each) for each in self._governed_ancestors(key)],
            find_fillers=partial(self._fillers, key),
            find_beyond=partial(self._beyond, key),
            find_feeds=partial(self._feeds, key),
            find_made_from=partial(self._made_from, key),
            find_pipeline=partial(cadences, self, key),
            knows_project=self._whole,
            find_project=lambda: self._project,
        )
        found = with_checks(found, self, key)
        if (declared := declaration_of(assets)) is None:
            return found
        find = partial(
            resources_of, assets, declared.resource_keys, declared.function, resources or {}, instance
        )
        found = replace(found, find_resources=find)
        if found.copy_to:
            found = replace(found, find_target=partial(self._target, key, found.copy_to, resources or {}))
        if len(declared.outputs) == 1:
            return found
        return replace(
            found,
            find_outputs=lambda: [self.definition(each, resources, instance) for each in self.outputs(key)],
            built_on=[self.dataset(each) for each in self.parents(key) & assets.keys - {key}],
        )

    @cached_property
    def _project(self) -> Mapping[str, str]:
        return {self.dataset(each): self._made_from(each) for each in self.materializable()}

    def outputs(self, key: dg.AssetKey) -> list[dg.AssetKey]:
        """All that the asset's op makes, each after those that it is said to be built on."""
        keys = self.assets(key).keys
        return list(
            TopologicalSorter(
                {each: sorted(self.parents(each) & keys - {each}) for each in sorted(keys)}
            ).static_order()
        )

    def _target(self, key: dg.AssetKey, resource: str, given: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """An IO manager may take its table or folder from the asset's key and metadata."""
        settings = settings_of(self.assets(key).resource_defs.get(resource), given.get(resource) or {})
        asset = {"the asset": key.to_user_string(), "its metadata": shown(self.spec(key))["metadata"]}
        return None if settings is None else {**settings, **asset}

    def _made_from(self, key: dg.AssetKey) -> str:
        known, waiting = self._origins, [key]
        while waiting:
            parents = self.parents(last := waiting[-1]) - {last}
            if unknown := [each for each in parents if each not in known]:
                waiting += unknown
                continue
            node = self._node(waiting.pop())
            declared = declaration_of(node.assets_def) if node and node.is_materializable else None
            source = declared.definition.source if declared else None
            known[last] = made_from(self.dataset(last), source, [known[each] for each in parents])
        return known[key]

    def _ancestors(self, key: dg.AssetKey) -> set[dg.AssetKey]:
        seen = set(waiting := [key])
        while waiting:
            waiting += (new := self.readable(waiting.pop()) - seen)
            seen |= new
        return seen - {key}

    def _fillers(self, key: dg.AssetKey) -> list[str]:
        def fills(one: dg.AssetKey) -> bool:
            node = self._node(one)
            output = node and node.is_materializable and output_of(node.assets_def, one)
            return bool(self.spec(one).metadata.get(COPY_TO) or (output and output.definition.on_publish))

        return sorted(self.dataset(each) for each in self._ancestors(key) if fills(each))

    def _governed_ancestors(self, key: dg.AssetKey) -> list[dg.AssetKey]:
        """Those on the same IO manager whose own declarations are at hand, upstream first."""
        nodes = {each: self._node(each) for each in self._ancestors(key)}
        found = {
            each
            for each, node in nodes.items()
            if node and node.is_materializable and node.io_manager_key == self.io_manager_key(key)
            if (output := output_of(node.assets_def, each)) and output.definition.governance
        }
        return [each for each in self._graphs[0].toposorted_asset_keys if each in found] if found else []

    def _beyond(self, key: dg.AssetKey) -> list[str]:
        """The datasets on the asset's IO manager that read what other IO managers hold of it."""
        ours, built, found = self.io_manager_key(key), {key}, []
        for each in self._graphs[0].toposorted_asset_keys:
            if parents := self.readable(each) & built:
                built.add(each)
                if self.io_manager_key(each) == ours and any(
                    self.io_manager_key(up) != ours for up in parents
                ):
                    found.append(self.dataset(each))
        return found

    def _feeds(self, key: dg.AssetKey) -> bool:
        """Whether an incremental body is given the asset's value, directly or by way of our other bodies."""
        seen = set(waiting := [key])
        while waiting:
            given = waiting.pop()
            for child in self._node(given).child_keys - seen:
                if self._takes(child, given):
                    if self._is_incremental(child):
                        return True
                    seen.add(child)
                    waiting.append(child)
        return False

    def _takes(self, key: dg.AssetKey, upstream: dg.AssetKey) -> bool:
        if not (self._node(key).is_materializable and declaration_of(assets := self.assets(key))):
            return False
        inputs = assets.node_def.input_dict
        return upstream not in assets.keys and any(
            each == upstream and not inputs[name].dagster_type.is_nothing
            for name, each in assets.node_keys_by_input_name.items()
        )

    def _is_incremental(self, key: dg.AssetKey) -> bool:
        if key not in self._incremental:
            declared = declaration_of(assets := self.assets(key))
            self._incremental[key] = bool(
                declared and declared.step_argument and definition_of(assets, self.spec(key)).is_incremental
            )
        return self._incremental[key]

    def refuse_shared_dataset(self, key: dg.AssetKey) -> None:
        dataset, manager = self.dataset(key), self.io_manager_key(key)
        for other in self.materializable() if dataset != key.to_user_string() else ():
            if other != key and self.dataset(other) == dataset and self.io_manager_key(other) == manager:
                both = f"{key.to_user_string()} and {other.to_user_string()}"
                raise UsageError(
                    f"The assets {both} are both the dataset {dataset}. Change one's dataset_id."
                )

    def edges(self, key: dg.AssetKey) -> Iterator[Edge]:
        """All that the asset's op can read, which for a multi-asset is more than its own parents."""
        assets = self.assets(key)
        arguments = {each.name for each in assets.node_def.input_defs if not each.dagster_type.is_nothing}
        named = {
            (name if name in arguments else "", up)
            for name, up in assets.node_keys_by_input_name.items()
            if not (declaration_of(assets) and name.startswith(_SUBSET_INPUT))
        }
        # The outputs of one of our bodies are made together, so none is an input of another.
        together = assets.keys if declaration_of(assets) else set()
        named |= {("", parent) for parent in self.parents(key) - {up for _, up in named} - together}
        for argument, upstream in sorted(named):
            partitions = self.spec(upstream).partitions_def
            mapping = assets.infer_partition_mapping(key, upstream, partitions) if partitions else None
            yield Edge(
                argument, upstream, self.dataset(upstream), partitions, mapping, self.spec(key).partitions_def
            )

    def upstream_partitions(
        self, key: dg.AssetKey, partition: str, edge: Edge, store: Partitions
    ) -> list[str]:
        if edge.partitions is None or edge.mapping is None:
            return [""]
        own = self.spec(key).partitions_def
        if partition and own == edge.partitions and isinstance(edge.mapping, dg.IdentityPartitionMapping):
            return [partition]
        with (
            partitions_of(store),
            windows.looking_ahead() if windows.is_window(edge.mapping) else nullcontext(),
        ):
            subset = own.subset_with_partition_keys([partition]) if own and partition else None
            mapped = edge.mapping.get_upstream_mapped_partitions_result_for_partitions(
                subset, own, edge.partitions
            )
            found = [str(each) for each in mapped.partitions_subset.get_partition_keys()]
            if windows.is_window(edge.mapping):
                found += map(str, mapped.required_but_nonexistent_subset.get_partition_keys())
        # Time windows come in order. Other subsets are sets, whose order would follow the hash seed.
        if isinstance(edge.partitions, dg.TimeWindowPartitionsDefinition) or len(found) < 2:
            return found
        if not (places := self._places.get(edge.key, {})).keys() >= set(found):
            places = self._places[edge.key] = {
                each: at for at, each in enumerate(self.partition_keys(edge.key, store))
            }
        return sorted(found, key=lambda each: (places.get(each, len(places)), each))
