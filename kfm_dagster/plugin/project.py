"""A code location's datasets, for those who work on them outside a step: commands, sensors and jobs."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.stages.tighten import tighten_dataset
from kfm_dagster.engine.work import Definition
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.journal import Run
from kfm_dagster.plugin.graph import Graph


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

    def tighten(self, dataset: str) -> None:
        with self.engine.session() as session:
            tighten_dataset(self.engine, session, self.definition(dataset), Run())

    def partitions(self, dataset: str, instance: dg.DagsterInstance) -> Sequence[str]:
        """The dataset's partition keys in order, or `[""]` if it has none."""
        return self.graph.partition_keys(self.keys[self.dataset(dataset)], instance)
