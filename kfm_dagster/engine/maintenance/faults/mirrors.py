"""Whether the store's WAL and key records hold all that the ledger has delivered to them."""

from collections.abc import Iterator
from dataclasses import dataclass

from kfm_dagster.engine.maintenance.faults import REPAIR, Fault
from kfm_dagster.engine.maintenance.faults.ledger import Reading
from kfm_dagster.engine.maintenance.wal import Wal
from kfm_dagster.ledger import maintenance
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Sealed, Settled
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Operation, Slot
from kfm_dagster.outbox import list_files
from kfm_dagster.outbox.mirror import (
    MIRROR,
    WAL_PREFIX,
    key_file,
    read_wal,
    write_key,
    write_wal,
)
from kfm_dagster.provenance import json_schemas
from kfm_dagster.provenance.json_schemas import InvalidDocument
from kfm_dagster.provenance.records import key_record
from kfm_dagster.store.store import Store

# Not `artifact_uri`, since a store may have been moved.
_FACTS = ("pipeline_id", "dataset_id", "partition", "version", "source_uri", "care_label")


@dataclass(frozen=True, slots=True)
class _Lack:
    sealed: Sealed
    # With an operation, it is the key record that lacks, rather than the entry.
    operation: Operation | None = None


class Mirrors:
    """It is shown each sound slot, and answers at the end, when it can tell what was merely under way."""

    def __init__(self, session: Session, store: Store, wal: Wal) -> None:
        self._session, self._store, self._wal = session, store, wal
        self._suspects: list[_Lack] = []

    def see(self, reading: Reading) -> None:
        first = dict(reading.operations)
        for sealed in reading.entries:
            if sealed.hash not in self._wal.links[reading.slot]:
                self._suspects.append(_Lack(sealed))
            event = sealed.entry.event
            key = event.operation.key if isinstance(event, Settled) and event.operation else ""
            operation = first.pop(key, None)
            if operation and self._wrong(sealed, operation):
                self._suspects.append(_Lack(sealed, operation))

    def faults(self) -> Iterator[Fault]:
        positions: dict[Slot, list[int]] = {}
        for lack in self._lacking():
            entry = lack.sealed.entry
            if lack.operation:
                wrong = self._wrong(lack.sealed, lack.operation)
                problem = f"The key record {key_file(lack.operation.key)} {wrong}."
                yield Fault("mirror", entry.slot, problem, REPAIR)
            else:
                positions.setdefault(entry.slot, []).append(entry.position)
        for slot, found in positions.items():
            problem = f"The WAL lacks {len(found)} of the journal's entries, from entry {found[0]} on."
            yield Fault("mirror", slot if slot.dataset else None, problem, REPAIR)
        for key in self._wal.damaged:
            yield Fault("mirror", None, f"The WAL file {key} is damaged.", REPAIR)

    def repair(self) -> None:
        lacking, private = self._lacking(), self._store.private
        list_files.mend(self._store, [top for lack in lacking for top in lack.sealed.lists])
        for key in self._wal.damaged:
            # The file is evidence, and its sound entries may be the only copies.
            sound, whole = read_wal(key, self._store)
            if whole:
                continue
            private.put(
                f"provenance/damaged/{key.removeprefix(WAL_PREFIX)}", private.read(key), overwrite=True
            )
            private.delete(key)
            write_wal(sound, self._store)
        write_wal((lack.sealed for lack in lacking if not lack.operation), self._store)
        for lack in lacking:
            if lack.operation:
                private.delete(key_file(lack.operation.key))
                write_key(lack.sealed.entry, self._store)

    def _lacking(self) -> list[_Lack]:
        if not self._suspects:
            return []
        # What is no longer pending was written before now, so the store is asked second.
        pending = maintenance.pending(self._session, MIRROR)
        self._wal.refresh()
        return [
            lack
            for lack in self._suspects
            if (lack.sealed.entry.slot, lack.sealed.entry.position) not in pending and not self._arrived(lack)
        ]

    def _arrived(self, lack: _Lack) -> bool:
        if lack.operation:
            return not self._wrong(lack.sealed, lack.operation)
        return lack.sealed.hash in self._wal.links[lack.sealed.entry.slot]

    def _wrong(self, sealed: Sealed, operation: Operation) -> str | None:
        """What is the matter with the operation's key record, if anything is."""
        try:
            record = json_schemas.parsed("key-record", self._store.private.read(key_file(operation.key)))
        except FileNotFoundError:
            return "is missing"
        except InvalidDocument as error:
            return f"is not valid: {error}"
        named = (record["idempotency_key"], record["event_key"], record["artifact_checksum"])
        if named != (operation.key, operation.event_key, operation.artifact.checksum):
            return "names another key or result"
        right = key_record(sealed.entry, self._store.uri) or {}
        untrue = [name for name in _FACTS if record.get(name) != right[name]]
        return f"differs from the journal in {listed(untrue)}" if untrue else None
