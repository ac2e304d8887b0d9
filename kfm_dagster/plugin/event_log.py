"""What Dagster's event log knows of an asset."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import dagster as dg

from kfm_dagster.plugin.declaration import text

CHECKSUM = "kfm/checksum"
SEQUENCE = "kfm/sequence"
PUBLIC_COPY = "kfm/public_copy"
VERSION, OWN_VERSION = "dagster/data_version", "dagster/data_version_is_user_provided"
CODE_VERSION = "dagster/code_version"
INPUT_VERSION, INPUT_EVENT = "dagster/input_data_version/", "dagster/input_event_pointer/"
_PAGE, _RECENT = 500, 50


@dataclass(frozen=True, slots=True)
class Logged:
    """A materialization, or an observation that has a data version."""

    run_id: str
    at: float
    tags: Mapping[str, str]
    metadata: Mapping[str, Any]
    observed: bool
    id: int

    @property
    def sequence(self) -> int | None:
        return int(found) if (found := text(self.metadata, SEQUENCE)).isdecimal() else None

    @property
    def data_version(self) -> str:
        return self.tags.get(VERSION, "")

    @property
    def checksum(self) -> str:
        """Empty unless one of our IO managers stored the value."""
        return text(self.metadata, CHECKSUM)

    @property
    def has_own_version(self) -> bool:
        return VERSION in self.tags and (self.observed or OWN_VERSION in self.tags)

    @property
    def version(self) -> str:
        """The data version if its author supplied it. Dagster's own follows the code and not the data."""
        if self.has_own_version:
            return f"version:{self.data_version}"
        return self.checksum or f"materialization:{self.run_id}:{self.at!r}"

    @property
    def inputs(self) -> set[dg.AssetKey]:
        return {
            dg.AssetKey.from_user_string(tag.removeprefix(INPUT_VERSION))
            for tag in self.tags
            if tag.startswith(INPUT_VERSION)
        }


def materializations(
    instance: dg.DagsterInstance, key: dg.AssetKey, partitions: Collection[str]
) -> dict[str, Logged]:
    """The latest of each partition. The partition "" stands for the latest of any."""
    return _latest(instance.fetch_materializations, key, partitions)


def observations(
    instance: dg.DagsterInstance, key: dg.AssetKey, partitions: Collection[str]
) -> dict[str, Logged]:
    """The latest of each partition that has a data version."""
    return _latest(instance.fetch_observations, key, partitions)


def recent(instance: dg.DagsterInstance, key: dg.AssetKey, partition: str) -> list[Logged]:
    """The last few materializations of one partition, newest first, and then its last few observations."""
    chosen = dg.AssetRecordsFilter(key, asset_partitions=[partition] if partition else None)
    fetches = (instance.fetch_materializations, instance.fetch_observations)
    return [_logged(record) for fetch in fetches for record in fetch(chosen, limit=_RECENT).records]


def versions(
    instance: dg.DagsterInstance, key: dg.AssetKey, partitions: Collection[str], before: float | None = None
) -> dict[str, Logged]:
    """The latest word on each partition, be it a materialization or an observation."""
    found = _latest(instance.fetch_materializations, key, partitions, before)
    for partition, seen in _latest(instance.fetch_observations, key, partitions, before).items():
        if partition not in found or seen.at > found[partition].at:
            found[partition] = seen
    return found


def _logged(record: Any) -> Logged:
    event, observed = (
        record.asset_materialization or record.asset_observation,
        not record.asset_materialization,
    )
    return Logged(
        record.run_id, record.timestamp, event.tags or {}, event.metadata, observed, record.storage_id
    )


def _latest(
    fetch: Callable[..., Any], key: dg.AssetKey, partitions: Collection[str], before: float | None = None
) -> dict[str, Logged]:
    found: dict[str, Logged] = {}
    wanted = list(partitions)
    for start in range(0, len(wanted), _PAGE):
        missing, cursor = set(wanted[start : start + _PAGE]), None
        while missing:
            chosen = dg.AssetRecordsFilter(
                key, asset_partitions=None if "" in missing else list(missing), before_timestamp=before
            )
            page = fetch(chosen, limit=_PAGE if cursor else len(missing), cursor=cursor)
            for record in page.records:
                event = record.asset_materialization or record.asset_observation
                partition = "" if "" in missing else event.partition
                logged = _logged(record)
                if partition in missing and (logged.data_version or not logged.observed):
                    missing.remove(partition)
                    found[partition] = logged
            if not page.has_more:
                break
            cursor = page.cursor
    return found
