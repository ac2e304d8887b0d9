"""What a partition mapping gives: how many partitions, in which order, and which are still to come."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import dagster as dg

from kfm_dagster.model import clock

Partitions = dg.PartitionsDefinition[str]
# Any part of a window that is still to come makes its reader wait, so this need not cover a longer one.
_AHEAD = timedelta(days=800)
# Enough windows to meet every way in which days, weeks and months overlap.
_SAMPLED = 62


def typed_key(partitions: Partitions | None, key: str) -> str:
    """The key as Dagster would give it. One of several dimensions has `keys_by_dimension`."""
    if isinstance(partitions, dg.MultiPartitionsDefinition):
        return partitions.get_partition_key_from_str(key)
    return key


def in_order(keys: Iterable[str], all_keys: Sequence[str]) -> list[str]:
    wanted = set(map(str, keys))
    return [*(str(each) for each in all_keys if each in wanted), *sorted(wanted.difference(all_keys))]


def is_window(mapping: dg.PartitionMapping | None) -> bool:
    """Whether it names upstream partitions by time, and does not allow any of them to be missing."""
    if isinstance(mapping, dg.MultiPartitionMapping):
        return any(
            is_window(each.partition_mapping)
            for each in mapping.downstream_mappings_by_upstream_dimension.values()
        )
    return (
        isinstance(mapping, dg.TimeWindowPartitionMapping)
        and not mapping.allow_nonexistent_upstream_partitions
    )


def is_to_come(partitions: Partitions, key: str) -> bool:
    """Whether a partition that was found by `looking_ahead` does not exist yet."""
    if isinstance(partitions, dg.MultiPartitionsDefinition):
        keys = partitions.get_partition_key_from_str(key).keys_by_dimension
        timed = partitions.time_window_dimension
        return not timed.partitions_def.has_partition_key(keys[timed.name])
    return not partitions.has_partition_key(key)


@contextmanager
def looking_ahead() -> Iterator[None]:
    """Inside this, time partitions that have yet to begin exist."""
    with dg.partition_loading_context(effective_dt=clock.now() + _AHEAD):
        yield


def gives_several(
    mapping: dg.PartitionMapping | None, own: Partitions | None, upstream: Partitions | None
) -> bool:
    """Whether any partition of an asset can have more than one of this upstream's."""
    match mapping:
        case dg.AllPartitionMapping():
            return upstream is not None
        case dg.SpecificPartitionsPartitionMapping():
            return len(mapping.partition_keys) > 1
        case dg.StaticPartitionMapping():
            targets = mapping.downstream_partition_keys_by_upstream_partition_key.values()
            named = [key for each in targets for key in ([each] if isinstance(each, str) else each)]
            return len(named) > len(set(named))
        case dg.MultiToSingleDimensionPartitionMapping():
            return isinstance(upstream, dg.MultiPartitionsDefinition)
        case dg.MultiPartitionMapping():
            ours, by_dimension = _dimensions(own), mapping.downstream_mappings_by_upstream_dimension
            return any(
                name not in by_dimension
                or gives_several(
                    by_dimension[name].partition_mapping, ours[by_dimension[name].dimension_name], theirs
                )
                for name, theirs in _dimensions(upstream).items()
            )
        case dg.TimeWindowPartitionMapping():
            return mapping.start_offset != mapping.end_offset or _spans_several(own, upstream)
    return False


def _dimensions(partitions: Partitions | None) -> dict[str, Partitions]:
    return {each.name: each.partitions_def for each in getattr(partitions, "partitions_defs", ())}


def _spans_several(own: Partitions | None, upstream: Partitions | None) -> bool:
    kind = dg.TimeWindowPartitionsDefinition
    if not (isinstance(own, kind) and isinstance(upstream, kind)):
        return False
    if (own.cron_schedule, own.timezone) == (upstream.cron_schedule, upstream.timezone):
        return False
    ours, theirs = (
        kind(start="2001-01-01", fmt="%Y-%m-%d", cron_schedule=each.cron_schedule, timezone=each.timezone)
        for each in (own, upstream)
    )
    window = ours.get_first_partition_window()
    for _ in range(_SAMPLED):
        assert window
        following = theirs.get_next_partition_window(
            window.start + timedelta(seconds=1), respect_bounds=False
        )
        if following and following.start.timestamp() < window.end.timestamp():
            return True
        window = ours.get_next_partition_window(window.end, respect_bounds=False)
    return False
