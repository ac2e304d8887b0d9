"""The tags by which Dagster tells whether an asset is in sync with its inputs.

Dagster would take them from its log when the step starts. A slot reads its inputs later, under its lock.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import dagster as dg

from kfm_dagster.model.records import Input, Operation, Slot
from kfm_dagster.plugin import event_log
from kfm_dagster.plugin.declaration import DATASET_ID, text
from kfm_dagster.plugin.event_log import INPUT_EVENT, INPUT_VERSION, Logged
from kfm_dagster.plugin.graph import Graph

# Dagster does not judge a slot by an input of which it reads this many partitions.
_MOST_JUDGED = 100
_NO_VERSION, _NO_EVENT = "INITIAL", "NULL"
# A pointer to before all of an input's events, for a version that Dagster never heard of.
_BEFORE_ALL = 1


@dataclass(frozen=True)
class Provenance:
    """`tell` reports heads of an input that the log does not have yet."""

    graph: Graph
    instance: dg.DagsterInstance
    key: dg.AssetKey
    tell: Callable[[dg.AssetKey, Collection[Slot]], object] = lambda *_: None

    def of(self, operations: Sequence[Operation]) -> list[dict[str, str]]:
        """Each operation's tags, with one look at each input."""
        found: list[dict[str, str]] = [{} for _ in operations]
        inputs = [_by_dataset((*each.recipe.inputs, *each.recipe.loaded)) for each in operations]
        for parent in sorted(self.graph.parents(self.key)):
            dataset, newest = self.graph.dataset(parent), self._latest(parent, [""]).get("")
            if newest and not any(dataset in each for each in inputs):
                # An asset from another code location has no spec here that could name its dataset.
                dataset = text(newest.metadata, DATASET_ID) or dataset
            reads = [each.get(dataset, []) for each in inputs]
            log = self._log(parent, [read for each in reads if len(each) < _MOST_JUDGED for read in each])
            for tags, own in zip(found, reads, strict=True):
                if own and len(own) < _MOST_JUDGED:
                    version, event = self._pointer(parent, own, log)
                elif own:
                    version, event = (newest.data_version, newest.id) if newest else (_NO_VERSION, None)
                else:
                    continue
                name = parent.to_user_string()
                tags |= {
                    INPUT_VERSION + name: version or _NO_VERSION,
                    INPUT_EVENT + name: str(event or _NO_EVENT),
                }
        return found

    def _latest(self, parent: dg.AssetKey, partitions: Collection[str]) -> dict[str, Logged]:
        found = event_log.materializations(self.instance, parent, partitions)
        return found | event_log.observations(self.instance, parent, set(partitions) - found.keys())

    def _log(self, parent: dg.AssetKey, reads: Sequence[Input]) -> dict[str, Logged]:
        """A step reports its head after it has freed its lock, so a reader can be ahead of the log."""
        log = self._latest(parent, {each.slot.partition for each in reads})
        ahead = {
            each.slot
            for each in reads
            if each.slot.partition and _is_ahead(each, log.get(each.slot.partition))
        }
        if ahead and self.graph.is_decorated(parent):
            # Dagster knows a partition's version only by its event.
            self.tell(parent, ahead)
            log |= self._latest(parent, {each.partition for each in ahead})
        return log

    def _pointer(
        self, parent: dg.AssetKey, reads: Sequence[Input], log: dict[str, Logged]
    ) -> tuple[str, int | None]:
        """The version that was read, and an event up to which the log shows that version."""
        versions, current, replaced = {}, [], []
        for read in reads:
            partition = read.slot.partition
            event = log.get(partition)
            if event and (read.version is None or not (_shows(event, read) or _is_ahead(read, event))):
                earlier = event_log.recent(self.instance, parent, partition) if read.version else []
                event = next((each for each in earlier if _shows(each, read)), None)
                replaced.append(event.id if event else _BEFORE_ALL)
            elif event:
                current.append(event.id)
            known = event is not None and _shows(event, read)
            versions[partition] = (event.data_version if event and known else _version(read)) or _NO_VERSION
        # As Dagster does it, a partitioned input has one digest.
        joined = "".join(each for _, each in sorted(versions.items()))
        version = versions.get("") or hashlib.sha256(joined.encode()).hexdigest()
        return version, min(replaced) if replaced else max(current, default=None)


def _by_dataset(inputs: Iterable[Input]) -> dict[str, list[Input]]:
    found = defaultdict(list)
    for each in {each.slot: each for each in inputs}.values():
        found[each.slot.dataset].append(each)
    return found


def _version(read: Input) -> str | None:
    """The data version that the input's own step gives it."""
    if read.effect and read.artifact and read.artifact.is_effect:
        return read.effect.removeprefix("version ")
    return read.version and read.version.removeprefix("version:")


def _shows(event: Logged, read: Input) -> bool:
    if read.artifact is None:
        return read.version in (event.version, event.checksum)
    if read.artifact.is_effect:
        same = event.sequence == read.sequence or text(event.metadata, "kfm/key") == read.key
        return same or event.data_version == _version(read)
    # An earlier release gave all the slots of a range one digest, and no sequence number.
    return event.checksum == read.version or (bool(event.checksum) and event.sequence is None)


def _is_ahead(read: Input, event: Logged | None) -> bool:
    if read.artifact is None:
        return False
    return event is None or (not _shows(event, read) and (event.sequence or 0) < read.sequence)
