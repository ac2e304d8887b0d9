"""A code location's datasets, for those who work on them outside a step: commands, sensors and jobs."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

import dagster as dg

from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.project import BaseProject
from kfm_dagster.model.records import Slot
from kfm_dagster.model.rules import Owner
from kfm_dagster.plugin.declaration import declaration_of
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.internals import Partitions, partitions_of
from kfm_dagster.sources.order import natural


@dataclass(frozen=True)
class Project(BaseProject):
    graph: Graph
    io_manager_key: str

    @cached_property
    def keys(self) -> dict[str, dg.AssetKey]:
        """The asset behind each dataset on this IO manager, upstream ones first."""
        found: dict[str, dg.AssetKey] = {}
        for key in self.graph.materializable():
            if self.graph.io_manager_key(key) == self.io_manager_key:
                self.graph.refuse_shared_dataset(key)
                found[self.graph.dataset(key)] = key
        return found

    def names(self) -> dict[str, str]:
        return {key.to_user_string(): dataset for dataset, key in self.keys.items()} | super().names()

    def definition(self, dataset: str) -> Definition:
        return self.graph.definition(self.keys[self.dataset(dataset)])

    def owner(self, location: str | None = None) -> Owner:
        return self.engine.owner(self.io_manager_key, location)

    def owners(self, location: str | None = None) -> dict[Owner, Collection[str]]:
        return {self.owner(location): self.keys}

    def members(self, pipeline: str) -> set[str]:
        """Also those on other IO managers."""
        graph = self.graph
        return {
            graph.dataset(key) for key in graph.materializable() if graph.spec(key).group_name == pipeline
        }

    def chains(self) -> Collection[str]:
        return {name for name, key in self.keys.items() if self.is_chain(key)}

    def beyond(self, datasets: Collection[str]) -> list[str]:
        """The assets on other IO managers that read these datasets, and all that is built from those."""
        named, ours = {self.keys[each] for each in datasets if each in self.keys}, set(self.keys.values())
        found: dict[dg.AssetKey, str] = {}
        for key in self.graph.materializable():
            parents = self.graph.readable(key)
            if parents & found.keys() or (key not in ours and parents & named):
                found[key] = self.graph.dataset(key)
        return list(found.values())

    def op_name(self, dataset: str) -> str:
        return self.graph.assets(self.keys[dataset]).node_def.name

    def is_automatic(self, dataset: str) -> bool:
        """Whether our sensor may start it. It leaves alone what the user has said how to start."""
        assets = self.graph.assets(key := self.keys[dataset])
        declared = declaration_of(assets)
        conditions = (assets.specs_by_key[each].automation_condition for each in self.graph.inseparable(key))
        return (declared is None or declared.definition.auto) and all(each is None for each in conditions)

    def is_chain(self, key: dg.AssetKey) -> bool:
        """Whether the asset's op reads its own earlier partitions, as a running total does."""
        outputs = self.graph.inseparable(key)
        return any(edge.key in outputs for each in outputs for edge in self.graph.edges(each))

    def walks_ranges(self, key: dg.AssetKey) -> bool:
        """Whether a run can take a range of the asset's partitions, whatever its backfill policy.

        Other bodies and other IO managers may not expect one, and one in two dimensions is a rectangle.
        """
        return (
            self.graph.is_decorated(key)
            and not isinstance(self.graph.spec(key).partitions_def, dg.MultiPartitionsDefinition)
            and all(edge.dataset in self.keys for edge in self.graph.edges(key) if edge.argument)
        )

    def partitions(self, dataset: str, store: Partitions) -> Sequence[str]:
        """The dataset's partition keys in order, or `[""]` if it has none."""
        key = self.keys.get(dataset) or self.keys[self.dataset(dataset)]
        partitions = self.graph.spec(key).partitions_def
        if not isinstance(partitions, dg.MultiPartitionsDefinition):
            return self.graph.partition_keys(key, store)
        # Dagster caches these by the time, which stands still for a whole tick while we add keys.
        with partitions_of(store):
            return [str(each) for each in partitions.get_partition_keys(datetime.now(UTC))]

    def is_partitioned(self, dataset: str) -> bool:
        return bool(self._dimensions(dataset))

    def can_add(self, slot: Slot) -> bool:
        return bool(self.dynamic_keys(slot.dataset, [slot.partition]))

    def is_dynamic(self, dataset: str) -> bool:
        """Whether its partitions, or one of their dimensions, can be added to."""
        return any(map(_dynamic_name, self._dimensions(dataset)))

    def dynamic_keys(self, dataset: str, keys: Iterable[str]) -> dict[str, list[str]]:
        """What each dynamic definition needs, in order, for those of the keys that can be partitions."""
        dimensions = self._dimensions(dataset)
        names, found = [_dynamic_name(each) for each in dimensions], defaultdict[str, set[str]](set)
        if not any(names):
            return {}
        fixed = [
            None if name else set(each.get_partition_keys())
            for name, each in zip(names, dimensions, strict=True)
        ]
        for parts in (key.split("|") if len(dimensions) > 1 else [key] for key in keys):
            if len(parts) == len(fixed) and all(
                part if known is None else part in known for part, known in zip(parts, fixed, strict=True)
            ):
                for name, part in zip(names, parts, strict=True):
                    found[name or ""].add(part)
        return {name: sorted(each, key=natural) for name, each in found.items() if name}

    def add_partitions(self, instance: dg.DagsterInstance, dataset: str, keys: Iterable[str]) -> None:
        """Tell Dagster of the dynamic partitions that files, envelopes or the ledger name."""
        for name, needed in self.dynamic_keys(dataset, keys).items():
            known = set(instance.get_dynamic_partitions(name))
            if new := [each for each in needed if each not in known]:
                instance.add_dynamic_partitions(name, new)

    def _dimensions(self, dataset: str) -> list[dg.PartitionsDefinition[str]]:
        """In the order in which a key names them."""
        partitions = self.graph.spec(self.keys[dataset]).partitions_def if dataset in self.keys else None
        if isinstance(partitions, dg.MultiPartitionsDefinition):
            return [each.partitions_def for each in partitions.partitions_defs]
        return [partitions] if partitions else []


def _dynamic_name(partitions: dg.PartitionsDefinition[str]) -> str | None:
    return partitions.name if isinstance(partitions, dg.DynamicPartitionsDefinition) else None
