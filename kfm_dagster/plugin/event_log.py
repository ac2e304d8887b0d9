"""What Dagster's event log knows of an asset."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import dagster as dg

from kfm_dagster.plugin.declaration import text

CHECKSUM = "kfm/checksum"
_VERSION = "dagster/data_version"
_INPUT = "dagster/input_data_version/"
_PAGE = 500


@dataclass(frozen=True, slots=True)
class Logged:
    """A materialization, or an observation that has a data version."""

    run_id: str
    at: float
    tags: Mapping[str, str]
    metadata: Mapping[str, Any]
    observed: bool

    @property
    def checksum(self) -> str:
        """Empty unless one of our IO managers stored the value."""
        return text(self.metadata, CHECKSUM)

    @property
    def has_own_version(self) -> bool:
        return _VERSION in self.tags and (self.observed or f"{_VERSION}_is_user_provided" in self.tags)

    @property
    def version(self) -> str:
        """The data version if its author supplied it. Dagster's own follows the code and not the data."""
        if self.has_own_version:
            return f"version:{self.tags[_VERSION]}"
        return self.checksum or f"materialization:{self.run_id}:{self.at!r}"

    @property
    def inputs(self) -> set[dg.AssetKey]:
        return {
            dg.AssetKey.from_user_string(tag.removeprefix(_INPUT))
            for tag in self.tags
            if tag.startswith(_INPUT)
        }


def materializations(
    instance: dg.DagsterInstance, key: dg.AssetKey, partitions: Collection[str]
) -> dict[str, Logged]:
    """The latest of each partition. The partition "" stands for the latest of any."""
    return _latest(instance.fetch_materializations, key, partitions)


def versions(
    instance: dg.DagsterInstance, key: dg.AssetKey, partitions: Collection[str]
) -> dict[str, Logged]:
    """The latest word on each partition, be it a materialization or an observation."""
    found = materializations(instance, key, partitions)
    for partition, seen in _latest(instance.fetch_observations, key, partitions).items():
        if partition not in found or seen.at > found[partition].at:
            found[partition] = seen
    return found


def _latest(fetch: Callable[..., Any], key: dg.AssetKey, partitions: Collection[str]) -> dict[str, Logged]:
    found: dict[str, Logged] = {}
    wanted = list(partitions)
    for start in range(0, len(wanted), _PAGE):
        missing, cursor = set(wanted[start : start + _PAGE]), None
        while missing:
            chosen = dg.AssetRecordsFilter(key, asset_partitions=None if "" in missing else list(missing))
            page = fetch(chosen, limit=_PAGE if cursor else len(missing), cursor=cursor)
            for record in page.records:
                event = record.asset_materialization or record.asset_observation
                partition = "" if "" in missing else event.partition
                observed, tags = record.asset_materialization is None, event.tags or {}
                if partition in missing and (_VERSION in tags or not observed):
                    missing.remove(partition)
                    found[partition] = Logged(record.run_id, record.timestamp, tags, event.metadata, observed)
            if not page.has_more:
                break
            cursor = page.cursor
    return found
