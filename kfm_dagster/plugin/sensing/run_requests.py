"""Packing slots into as few runs as their assets allow."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import dagster as dg

from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.carrying import Given, with_carried
from kfm_dagster.plugin.checks.ordering import check_selection
from kfm_dagster.plugin.internals import RANGE_END, RANGE_START
from kfm_dagster.plugin.project import Project


@dataclass(frozen=True, slots=True)
class Shape:
    """Assets of one shape can share a run. `span` is the most partitions that it may take.

    An op that reads its own earlier partitions is a `chain`, and shares its runs with no other.
    """

    partitions: dg.PartitionsDefinition[str] | None
    span: int
    chain: str | None = None

    @classmethod
    def of(cls, project: Project, key: dg.AssetKey) -> "Shape":
        graph = project.graph
        partitions, assets = graph.spec(key).partitions_def, graph.assets(key)
        chain = assets.node_def.name if project.is_chain(key) else None
        # A range of keys with two dimensions is a rectangle, not a stretch of their list.
        if partitions is None or isinstance(partitions, dg.MultiPartitionsDefinition):
            return cls(partitions, 1, chain)
        if policy := assets.backfill_policy:
            return cls(partitions, policy.max_partitions_per_run or sys.maxsize, chain)
        # Its partitions cannot run side by side, so nothing is gained by a run for each.
        return cls(partitions, sys.maxsize if chain and project.walks_ranges(key) else 1, chain)


@dataclass(frozen=True, slots=True)
class Batch:
    """`given` has the config that is carried on for each of the run's datasets."""

    given: Mapping[str, Given]
    partitions: Sequence[str]

    @property
    def slots(self) -> list[Slot]:
        return [Slot(dataset, partition) for dataset in self.given for partition in self.partitions]

    def request(self, project: Project, run_config: Mapping[str, Any]) -> dg.RunRequest:
        first, last = self.partitions[0], self.partitions[-1]
        for dataset, given in self.given.items():
            run_config = with_carried(run_config, project.op_name(dataset), given)
        keys = selection(project, self.given)
        return dg.RunRequest(
            asset_selection=sorted(keys),
            asset_check_keys=check_selection(project.graph, keys),
            partition_key=first if first and first == last else None,
            tags={RANGE_START: first, RANGE_END: last} if first != last else None,
            run_config=run_config,
        )


def selection(project: Project, datasets: Iterable[str]) -> set[dg.AssetKey]:
    """The datasets' assets, with those that cannot be left out of the same op."""
    return {key for dataset in datasets for key in project.graph.inseparable(project.keys[dataset])}


def outputs_of(project: Project, dataset: str) -> list[str]:
    """The dataset, with those of ours that the same op makes."""
    made = map(project.graph.dataset, project.graph.inseparable(project.keys[dataset]))
    return [each for each in made if each in project.keys]


def for_resources(given: Given) -> str:
    """All the steps of a run have the same resources, so slots share one only if this is the same."""
    return repr({part: each for part, each in given.items() if part})


def batches(project: Project, instance: dg.DagsterInstance, slots: Mapping[Slot, Given]) -> Iterator[Batch]:
    shapes = {each: Shape.of(project, project.keys[each]) for each in {slot.dataset for slot in slots}}
    outputs = {each: outputs_of(project, each) for each in shapes}
    alike: dict[tuple[Shape, str], dict[str, dict[str, Given]]] = defaultdict(lambda: defaultdict(dict))
    for slot, given in slots.items():
        datasets = alike[shapes[slot.dataset], for_resources(given)][slot.partition]
        # An op's outputs are all made, whichever of them are due.
        for each in outputs[slot.dataset]:
            datasets.setdefault(each, given)
    for (shape, _), wanted in alike.items():
        first, *_ = next(iter(wanted.values()))
        for together, stretch in groupby(project.partitions(first, instance), key=wanted.get):
            keys = list(stretch) if together else []
            for at in range(0, len(keys), shape.span):
                yield Batch(together or {}, keys[at : at + shape.span])
