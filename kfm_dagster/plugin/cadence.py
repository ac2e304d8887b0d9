"""Which partitions of a pipeline's assets are due at a tick of its schedule."""

from datetime import datetime
from functools import lru_cache, partial
from itertools import product
from typing import TYPE_CHECKING

import dagster as dg

from kfm_dagster.model.cadence import Cadence, Due

if TYPE_CHECKING:
    from kfm_dagster.plugin.graph import Graph


def cadences(graph: "Graph", key: dg.AssetKey) -> dict[str, Cadence]:
    """For each dataset that shares the asset's group and IO manager."""

    def pipeline(of: dg.AssetKey) -> tuple[str | None, str | None]:
        return graph.spec(of).group_name, graph.io_manager_key(of)

    members = (each for each in graph.materializable() if pipeline(each) == pipeline(key))
    return {graph.dataset(each): _cadence(graph, each) for each in members}


def _cadence(graph: "Graph", key: dg.AssetKey) -> Cadence:
    own, edges = graph.spec(key).partitions_def, [each for each in graph.edges(key) if each.key != key]
    if own is None:
        return Cadence(gathers={each.dataset for each in edges if each.fans_in or each.partitions is None})
    alike = (each for each in edges if each.partitions == own)
    same = (dg.IdentityPartitionMapping(), dg.TimeWindowPartitionMapping())
    follows = {each.dataset for each in alike if each.mapping in same}
    if isinstance(own, dg.TimeWindowPartitionsDefinition):
        return Cadence(due=partial(_due, own), follows=follows)
    if isinstance(own, dg.MultiPartitionsDefinition):
        kinds = {type(each.partitions_def) for each in own.partitions_defs}
        timed = any(issubclass(each, dg.TimeWindowPartitionsDefinition) for each in kinds)
        # Nothing tells which keys a dynamic dimension had at an earlier tick.
        if timed and dg.DynamicPartitionsDefinition not in kinds:
            return Cadence(due=partial(_due_combined, own), follows=follows)
    return Cadence(follows=follows)


@lru_cache(maxsize=2**16)
def _due(partitions: dg.TimeWindowPartitionsDefinition, last: datetime, tick: datetime) -> Due:
    before, newest = (_newest(partitions, at) for at in (last, tick))
    if newest is None or newest == before:
        return Due([newest] if newest else [], new=False)
    start = partitions.time_window_for_partition_key(before).end if before else partitions.start
    window = dg.TimeWindow(start, partitions.time_window_for_partition_key(newest).end)
    return Due(partitions.get_partition_keys_in_time_window(window), new=True)


def _newest(partitions: dg.TimeWindowPartitionsDefinition, at: datetime) -> str | None:
    with dg.partition_loading_context(effective_dt=at):
        return partitions.get_last_partition_key()


def _due_combined(partitions: dg.MultiPartitionsDefinition, last: datetime, tick: datetime) -> Due:
    dimensions, new = {}, False
    for each in partitions.partitions_defs:
        if isinstance(each.partitions_def, dg.TimeWindowPartitionsDefinition):
            due = _due(each.partitions_def, last, tick)
            dimensions[each.name], new = due.partitions, new or due.new
        else:
            dimensions[each.name] = each.partitions_def.get_partition_keys()
    combined = (dict(zip(dimensions, keys, strict=True)) for keys in product(*dimensions.values()))
    return Due([str(dg.MultiPartitionKey(each)) for each in combined], new)
