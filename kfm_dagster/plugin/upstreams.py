"""What one asset depends on, slot by slot, and which labels reach it from there."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.work import Upstream
from kfm_dagster.ledger import history
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin import event_log
from kfm_dagster.plugin.declaration import DATASET_ID, protection_in, text
from kfm_dagster.plugin.graph import Edge, Graph


@dataclass(kw_only=True)
class Upstreams:
    """Make one for each step or sensor tick.

    In a step, `promised` tells for each argument whether this ledger will supply it. If not, Dagster has
    loaded it already, at some time since `run_id` started.
    """

    engine: Engine
    graph: Graph
    instance: dg.DagsterInstance
    key: dg.AssetKey
    promised: Mapping[str, bool] = field(default_factory=dict)
    run_id: str | None = None
    _arguments: dict[tuple[str, tuple[str, ...]], list[Upstream]] = field(default_factory=dict)
    _protections: dict[tuple[dg.AssetKey, bool], Protection] = field(default_factory=dict)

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

    def _along(self, edge: Edge, partitions: tuple[str, ...]) -> list[Upstream]:
        promised = self.promised.get(edge.argument)
        same_manager = self.graph.io_manager_key(edge.key) == self.graph.io_manager_key(self.key)
        if promised or (promised is None and same_manager and self.graph.is_decorated(edge.key)):
            return [self._ours(edge, Slot(edge.dataset, partition)) for partition in partitions]
        logged = event_log.versions(self.instance, edge.key, partitions)
        # An asset from another code location has no spec here that could name its dataset.
        named = (text(each.metadata, DATASET_ID) for each in logged.values())
        dataset = next(filter(None, named), edge.dataset)
        slots = [Slot(dataset, partition) for partition in partitions]
        with self.engine.session() as session:
            published = history.latest(session, slots) if promised is None and same_manager else {}
        return [
            self._ours(edge, slot)
            if slot in published and (slot.partition not in logged or logged[slot.partition].checksum)
            else self._foreign(edge, slot, logged.get(slot.partition))
            for slot in slots
        ]

    def _ours(self, edge: Edge, slot: Slot) -> Upstream:
        return Upstream(
            argument=edge.argument, slot=slot, protection=self._protection(edge.key, foreign=False)
        )

    def _foreign(self, edge: Edge, slot: Slot, logged: event_log.Logged | None) -> Upstream:
        version = logged.version if logged else None
        if (
            logged
            and edge.argument
            and self.run_id not in (None, logged.run_id)
            and logged.at > self._started
        ):
            # The value that Dagster loaded may be older than this version, so no later key may match.
            version = f"uncertain:{uuid.uuid4()}"
        labelled = protection_in(logged.metadata if logged else None)
        protection = combined([self._protection(edge.key, foreign=True), labelled])
        return Upstream(
            argument=edge.argument, slot=slot, in_ledger=False, version=version, protection=protection
        )

    @cached_property
    def _started(self) -> float:
        record = self.instance.get_run_record_by_id(self.run_id or "")
        return (record.start_time or record.create_timestamp.timestamp()) if record else 0.0

    def _protection(self, key: dg.AssetKey, *, foreign: bool) -> Protection:
        """What is declared on the asset or, if it has no label, on those behind it.

        Through an asset that is stored elsewhere, we cannot tell which version of ours was read. So all the
        versions of the nearest datasets of ours count.
        """
        if (key, foreign) not in self._protections:
            found, waiting, seen = [], [(key, foreign)], {(key, foreign)}
            while waiting:
                protection, parents, through_foreign = self._visit(*waiting.pop())
                found.append(protection)
                new = {(parent, through_foreign) for parent in parents} - seen
                seen |= new
                waiting += new
            self._protections[key, foreign] = combined(found)
        return self._protections[key, foreign]

    def _visit(self, key: dg.AssetKey, foreign: bool) -> tuple[Protection, set[dg.AssetKey], bool]:
        declared = protection_in(self.graph.spec(key).metadata)
        decorated = self.graph.is_decorated(key)
        # Only a gated asset can be looser than its inputs.
        parents = set() if decorated and declared.label else self.graph.parents(key)
        if not foreign:
            return declared, parents, False
        logged = event_log.materializations(self.instance, key, [""]).get("")
        metadata = logged.metadata if logged else {}
        with self.engine.session() as session:
            stored = history.protection_ever(session, text(metadata, DATASET_ID) or self.graph.dataset(key))
        protection = combined([declared, stored, protection_in(metadata)])
        if decorated or (logged and logged.checksum):
            return protection, parents, False
        return protection, parents | (logged.inputs if logged else set()), True
