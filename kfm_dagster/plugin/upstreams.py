"""What one asset depends on, slot by slot, and which labels reach it from there."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Upstream
from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.queries.elsewhere import PassedOn, passed_on
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.records import Publication, Slot
from kfm_dagster.plugin import event_log, windows
from kfm_dagster.plugin.dbt.models import Models
from kfm_dagster.plugin.declaration import COPY_TO, DATASET_ID, protection_in, text
from kfm_dagster.plugin.graph import Edge, Graph
from kfm_dagster.plugin.internals import Partitions, partitions_of

_SAME_FOR_ALL = (dg.AllPartitionMapping, dg.LastPartitionMapping, dg.SpecificPartitionsPartitionMapping)


@dataclass(kw_only=True)
class Upstreams:
    """Make one for each step or sensor tick.

    In a step, `promised` tells for each argument whether this ledger will supply it. If not, Dagster has
    loaded it already, at some time since `run_id` started. In a range, `loaded` names all the partitions
    that it loaded for an argument.
    """

    engine: Engine
    graph: Graph
    instance: dg.DagsterInstance
    key: dg.AssetKey
    promised: Mapping[str, bool] = field(default_factory=dict)
    run_id: str | None = None
    loaded: Callable[[str], Sequence[str]] | None = None
    _logs: dict[str, dict[str, event_log.Logged]] = field(default_factory=dict)
    _arguments: dict[tuple[str, tuple[str, ...]], list[Upstream]] = field(default_factory=dict)
    _behind: dict[dg.AssetKey, dict[str, tuple[PassedOn, float]]] = field(default_factory=dict)
    _declarations: dict[dg.AssetKey, Protection] = field(default_factory=dict)

    @cached_property
    def edges(self) -> list[Edge]:
        return list(self.graph.edges(self.key))

    def of(self, partition: str) -> list[Upstream]:
        found = []
        for edge in self.edges:
            partitions = tuple(self.graph.upstream_partitions(self.key, partition, edge, self.instance))
            if not edge.argument:
                found += self._along(edge, partitions)
                continue
            if (edge.argument, partitions) not in self._arguments:
                self._arguments[edge.argument, partitions] = self._along(edge, partitions)
            found += self._arguments[edge.argument, partitions]
        return found

    def of_all(
        self, partitions: Sequence[str], store: Partitions
    ) -> dict[str, list[tuple[Edge, list[Upstream]]]]:
        """Each partition's upstreams by edge, as they are now, with one look at each upstream asset.

        Partitions to which an edge gives the same share one list.
        """
        found: dict[str, list[tuple[Edge, list[Upstream]]]] = {each: [] for each in partitions}
        for edge in self.edges if partitions else ():
            if edge.partitions is None or isinstance(edge.mapping, _SAME_FOR_ALL):
                keys = tuple(self.graph.upstream_partitions(self.key, partitions[0], edge, store))
                shared = self._along(edge, keys)
                for each in found.values():
                    each.append((edge, shared))
                continue
            mapped = {
                each: tuple(self.graph.upstream_partitions(self.key, each, edge, store))
                for each in partitions
            }
            distinct = tuple(dict.fromkeys(key for keys in mapped.values() for key in keys))
            along = dict(zip(distinct, self._along(edge, distinct), strict=True))
            lists = {keys: [along[key] for key in keys] for keys in set(mapped.values())}
            for partition, keys in mapped.items():
                found[partition].append((edge, lists[keys]))
        return found

    def _along(self, edge: Edge, partitions: tuple[str, ...]) -> list[Upstream]:
        found = self._located(edge, partitions)
        if not (windows.is_window(edge.mapping) and edge.partitions) or self.graph.allows_missing(
            self.key, edge
        ):
            return found
        # What no asset here makes may well exist without a version. A value that is missing fails to load.
        if not edge.argument and self.graph.is_made_here(edge.key):
            return [replace(each, required=True) for each in found]
        with partitions_of(self.instance):
            return [
                replace(each, required=windows.is_to_come(edge.partitions, each.slot.partition))
                for each in found
            ]

    def _located(self, edge: Edge, partitions: tuple[str, ...]) -> list[Upstream]:
        promised = self.promised.get(edge.argument)
        same_manager = self.graph.io_manager_key(edge.key) == self.graph.io_manager_key(self.key)
        if promised or (promised is None and same_manager and self.graph.is_decorated(edge.key)):
            return [self._ours(edge, Slot(edge.dataset, partition)) for partition in partitions]
        logged = self._logged(edge, partitions)
        # An asset from another code location has no spec here that could name its dataset.
        named = (text(each.metadata, DATASET_ID) for each in logged.values())
        dataset = next(filter(None, named), edge.dataset)
        slots = [Slot(dataset, partition) for partition in partitions]
        published = versions.latest(self.engine, dataset, slots) if same_manager else {}
        manager = self.graph.io_manager_key(self.key)
        models = Models(
            engine=self.engine,
            graph=self.graph,
            instance=self.instance,
            io_manager_key=manager,
            keeps=bool(self.run_id),
        )
        return [
            self._ours(edge, slot)
            if promised is None
            and slot in published
            and (slot.partition not in logged or logged[slot.partition].checksum)
            and not _is_versioned_effect(published[slot], logged.get(slot.partition))
            else self._foreign(edge, slot, logged.get(slot.partition), published.get(slot), models)
            for slot in slots
        ]

    def _logged(self, edge: Edge, partitions: tuple[str, ...]) -> dict[str, event_log.Logged]:
        """What was loaded for a range is looked up at once. A body reads its `deps` later, so not those."""
        if not (self.loaded and edge.argument and edge.partitions):
            return event_log.versions(self.instance, edge.key, partitions)
        if edge.argument not in self._logs:
            keys = [str(key) for key in self.loaded(edge.argument)]
            self._logs[edge.argument] = event_log.versions(self.instance, edge.key, keys)
        log = self._logs[edge.argument]
        return {partition: log[partition] for partition in partitions if partition in log}

    def _ours(self, edge: Edge, slot: Slot) -> Upstream:
        copied_to = None if edge.argument else text(self.graph.spec(edge.key).metadata, COPY_TO) or None
        return Upstream(
            argument=edge.argument, slot=slot, protection=self._declared(edge.key), copied_to=copied_to
        )

    def _foreign(
        self,
        edge: Edge,
        slot: Slot,
        logged: event_log.Logged | None,
        head: Publication | None,
        models: Models,
    ) -> Upstream:
        version = models.version(edge.key, logged) if logged else None
        if (
            head
            and head.artifact
            and (logged is None or logged.checksum)
            and not _is_versioned_effect(head, logged)
        ):
            # Ours, but loaded by other code. Dagster may not have heard of the head.
            version = head.artifact.checksum
        news = [(logged.run_id, logged.at)] if logged else []
        news += [(head.run_id or "", head.at.timestamp())] if head else []
        if (
            edge.argument
            and self.run_id
            and any(run != self.run_id and at > self.started for run, at in news)
        ):
            # The value that Dagster loaded may be older than this version, so no later key may match.
            version = f"uncertain:{uuid.uuid4()}"
        labelled, behind = protection_in(logged.metadata if logged else None), self._stored_behind(edge.key)
        flows = [(each, min(at, logged.at if logged else inf)) for each, at in behind.values()]
        protection = combined(
            [self._declared(edge.key), labelled, *(each.to_one_built(at) for each, at in flows)]
        )
        return Upstream(
            argument=edge.argument,
            slot=slot,
            in_ledger=False,
            version=version,
            protection=protection,
            behind=tuple(sorted(map(Slot, behind))),
            outdated=any(at < each.erased for each, at in flows),
        )

    @cached_property
    def started(self) -> float:
        record = self.instance.get_run_record_by_id(self.run_id or "")
        return (record.start_time or record.create_timestamp.timestamp()) if record else 0.0

    def _declared(self, key: dg.AssetKey) -> Protection:
        if key not in self._declarations:
            self._declarations[key] = self.graph.declared([key])
        return self._declarations[key]

    def _stored_behind(self, start: dg.AssetKey) -> dict[str, tuple[PassedOn, float]]:
        """We cannot tell which of our versions an asset that is stored elsewhere has read, so all count.

        Each dataset comes with the time at which the oldest asset on the way from it was built.
        """
        if start in self._behind:
            return self._behind[start]
        oldest, waiting = {start: inf}, [start]
        found = self._behind[start] = {}
        while waiting:
            key = waiting.pop()
            logged = event_log.materializations(self.instance, key, [""]).get("")
            metadata = logged.metadata if logged else {}
            dataset = text(metadata, DATASET_ID) or self.graph.dataset(key)
            passed = passed_on(self.engine, dataset)
            always = combined([passed.always, protection_in(metadata)])
            found[dataset] = replace(passed, always=always), oldest[key]
            if not (self.graph.is_decorated(key) or (logged and logged.checksum)):
                built = min(oldest[key], logged.at if logged else 0.0)
                read = self.graph.readable(key) | (logged.inputs if logged else set())
                waiting += (new := [each for each in read if each not in oldest or built < oldest[each]])
                oldest |= dict.fromkeys(new, built)
        return found


def _is_versioned_effect(head: Publication, logged: event_log.Logged | None) -> bool:
    """A plain asset gives its data version to Dagster, and not to its IO manager."""
    effect = head.artifact is not None and head.artifact.is_effect
    return effect and logged is not None and logged.run_id == head.run_id and logged.has_own_version
