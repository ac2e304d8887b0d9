"""Packing slots into as few runs as their assets allow."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import dagster as dg

from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.internals import RANGE_END, RANGE_START
from kfm_dagster.plugin.project import Project


@dataclass(frozen=True, slots=True)
class Shape:
    """Assets of one shape can share a run. `span` is the most partitions that it may take."""

    partitions: dg.PartitionsDefinition[str] | None
    span: int

    @classmethod
    def of(cls, project: Project, key: dg.AssetKey) -> "Shape":
        partitions, policy = project.graph.spec(key).partitions_def, project.graph.assets(key).backfill_policy
        # A range of keys with two dimensions is a rectangle, not a stretch of their list.
        if policy is None or partitions is None or isinstance(partitions, dg.MultiPartitionsDefinition):
            return cls(partitions, 1)
        return cls(partitions, policy.max_partitions_per_run or sys.maxsize)


@dataclass(frozen=True, slots=True)
class Batch:
    datasets: Sequence[str]
    partitions: Sequence[str]

    @property
    def slots(self) -> list[Slot]:
        return [Slot(dataset, partition) for dataset in self.datasets for partition in self.partitions]

    def request(self, project: Project, run_config: Mapping[str, Any]) -> dg.RunRequest:
        first, last = self.partitions[0], self.partitions[-1]
        return dg.RunRequest(
            asset_selection=sorted(selection(project, self.datasets)),
            partition_key=first if first and first == last else None,
            tags={RANGE_START: first, RANGE_END: last} if first != last else None,
            run_config=run_config,
        )


def selection(project: Project, datasets: Iterable[str]) -> set[dg.AssetKey]:
    """The datasets' assets, with those that cannot be left out of the same op."""
    return {key for dataset in datasets for key in project.graph.inseparable(project.keys[dataset])}


def batches(project: Project, instance: dg.DagsterInstance, slots: Iterable[Slot]) -> Iterator[Batch]:
    by_dataset: dict[str, set[str]] = defaultdict(set)
    for slot in slots:
        by_dataset[slot.dataset].add(slot.partition)
    by_shape = defaultdict(list)
    for dataset in by_dataset:
        by_shape[Shape.of(project, project.keys[dataset])].append(dataset)
    for shape, datasets in by_shape.items():
        wanted = {
            key: [dataset for dataset in datasets if key in by_dataset[dataset]]
            for key in project.partitions(datasets[0], instance)
        }
        for together, stretch in groupby(wanted, key=wanted.__getitem__):
            keys = list(stretch) if together else []
            yield from (Batch(together, keys[at : at + shape.span]) for at in range(0, len(keys), shape.span))
