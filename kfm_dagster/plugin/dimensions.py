"""Dagster's partitions, as a source's pattern needs to know them."""

from collections.abc import Collection
from itertools import product
from typing import Any

import dagster as dg

from kfm_dagster.model.errors import UsageError
from kfm_dagster.sources.dimensions import BETWEEN, Dimension
from kfm_dagster.sources.named import AnySource, partitioned, patterns

Partitions = dg.PartitionsDefinition[Any]


def source_for(source: AnySource | None, partitions: Partitions | None) -> AnySource | None:
    """The source with what it needs to fill its patterns."""
    return source and partitioned(source, [_dimension(*each) for each in _by_name(partitions).items()])


def check_patterns(asset: str, source: AnySource | None, partitions: Partitions | None) -> None:
    for each in patterns(source_for(source, partitions)):
        if each.problem:
            raise UsageError(f"{asset}: {each.problem}")


def rival_keys(partitions: Partitions, keys: Collection[str]) -> list[str]:
    """The keys that a file's name might belong to instead of these. One time is not taken for another."""
    dimensions = _by_name(partitions).values()
    values = [
        {key.split(BETWEEN)[at] for key in keys}
        if isinstance(each, dg.TimeWindowPartitionsDefinition)
        else each.get_partition_keys()
        for at, each in enumerate(dimensions)
    ]
    return list(map(BETWEEN.join, product(*values)))


def _by_name(partitions: Partitions | None) -> dict[str, Partitions]:
    if isinstance(partitions, dg.MultiPartitionsDefinition):
        return dict(sorted((each.name, each.partitions_def) for each in partitions.partitions_defs))
    return {} if partitions is None else {"partition": partitions}


def _dimension(name: str, partitions: Partitions) -> Dimension:
    if isinstance(partitions, dg.TimeWindowPartitionsDefinition):
        window = partitions.time_window_for_partition_key
        return Dimension(name=name, keys=partitions.get_partition_keys, start=lambda key: window(key).start)
    dynamic = isinstance(partitions, dg.DynamicPartitionsDefinition)
    return Dimension(name=name, keys=None if dynamic else partitions.get_partition_keys)
