"""A code location's datasets, for those who work on them outside a step: commands, sensors and jobs."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.declare import declare_project
from kfm_dagster.engine.work import Definition
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.model.rules import Owner
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.internals import Partitions
from kfm_dagster.sources.order import natural

if TYPE_CHECKING:
    from kfm_dagster.engine.maintenance.faults import Fault


@dataclass(frozen=True)
class Project:
    engine: Engine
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

    def dataset(self, name: str) -> str:
        """The dataset that a user means by its id or its asset key."""
        names = {key.to_user_string(): dataset for dataset, key in self.keys.items()} | {
            each: each for each in self.keys
        }
        if name not in names:
            close = difflib.get_close_matches(name, names) or list(self.keys)[:10]
            raise UsageError(f"There is no dataset {name!r}. There is: {', '.join(close) or 'none at all'}.")
        return names[name]

    def definition(self, dataset: str) -> Definition:
        return self.graph.definition(self.keys[self.dataset(dataset)])

    def declared_or_bare(self, dataset: str) -> Definition:
        """A dataset that has left the definitions has no gate, and is not public."""
        return self.definition(dataset) if dataset in self.keys else Definition(dataset=dataset)

    def definitions(self) -> dict[str, Definition]:
        return {name: self.definition(name) for name in self.keys}

    def owner(self, location: str | None = None) -> Owner:
        return self.engine.owner(self.io_manager_key, location)

    def apply(self, location: str | None = None) -> list[Slot]:
        """Bring all that is public in line with the definitions. Gives the slots that this changed."""
        return declare_project(self.engine, list(self.definitions().values()), self.owner(location))

    def apply_to(self, datasets: Collection[str]) -> list[Slot]:
        """The same for some datasets, and those that they are built from."""
        named = {*datasets, *self.ancestors(datasets)}
        definitions = [self.definition(each) for each in self.keys if each in named]
        return declare_project(self.engine, definitions, self.owner(), whole=False) if named else []

    def ancestors(self, datasets: Collection[str]) -> set[str]:
        """The governed datasets that these are built from."""
        return {each.dataset for name in datasets for each in self.definition(name).find_ancestors()}

    def verify(self, dataset: str | None, *, deep: bool) -> list["Fault"]:
        from kfm_dagster.engine.maintenance.verify import verify

        definitions = list(self.definitions().values())
        owner = self.owner() if self.keys else None
        return verify(self.engine, dataset=dataset, deep=deep, definitions=definitions, owner=owner)

    def beyond(self, datasets: Collection[str]) -> list[str]:
        """The assets on other IO managers that read these datasets, and all that is built from those."""
        named, ours = {self.keys[each] for each in datasets if each in self.keys}, set(self.keys.values())
        found: dict[dg.AssetKey, str] = {}
        for key in self.graph.materializable():
            parents = self.graph.readable(key)
            if parents & found.keys() or (key not in ours and parents & named):
                found[key] = self.graph.dataset(key)
        return list(found.values())

    def stored_elsewhere(self, datasets: Collection[str]) -> list[str]:
        """The assets on other IO managers that are built from these datasets."""
        return [each for each in self.beyond(datasets) if each not in self.keys]

    def partitions(self, dataset: str, store: Partitions) -> Sequence[str]:
        """The dataset's partition keys in order, or `[""]` if it has none."""
        return self.graph.partition_keys(self.keys[self.dataset(dataset)], store)

    def dynamic_name(self, dataset: str) -> str | None:
        partitions = self.graph.spec(self.keys[dataset]).partitions_def if dataset in self.keys else None
        return partitions.name if isinstance(partitions, dg.DynamicPartitionsDefinition) else None

    def add_partitions(self, instance: dg.DagsterInstance, dataset: str, keys: Iterable[str]) -> None:
        """Tell Dagster of the dynamic partitions that files, envelopes or the ledger name."""
        name = self.dynamic_name(dataset)
        if name and (new := set(keys) - {"", *instance.get_dynamic_partitions(name)}):
            instance.add_dynamic_partitions(name, sorted(new, key=natural))
