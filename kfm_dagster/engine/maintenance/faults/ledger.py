"""A slot's hash chain, and whether the rest of the ledger says what that chain does."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from kfm_dagster.engine.maintenance.faults import REBUILD, Fault, Kind
from kfm_dagster.engine.maintenance.wal import Wal
from kfm_dagster.ledger import journal, maintenance
from kfm_dagster.ledger.maintenance import Row
from kfm_dagster.ledger.session import Session
from kfm_dagster.ledger.stored import read
from kfm_dagster.model.journal import CONTROLS, Decided, Sealed, Settled
from kfm_dagster.model.keys import operation_key, recipe_event_key
from kfm_dagster.model.records import Operation, Publication, Slot
from kfm_dagster.model.state import SlotState

T = TypeVar("T")

_ENTRIES_AT_ONCE = 2000


@dataclass
class Reading:
    """A slot's journal, as far as its chain is sound, and what is wrong."""

    slot: Slot
    state: SlotState = field(default_factory=SlotState)
    entries: list[Sealed] = field(default_factory=list)
    operations: dict[str, Operation] = field(default_factory=dict)
    publications: list[Publication] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    def add(self, sealed: Sealed) -> None:
        self.entries.append(sealed)
        self.state, event = self.state.after(sealed), sealed.entry.event
        if isinstance(event, Settled) and event.operation:
            self.operations.setdefault(event.operation.key, event.operation)
        if isinstance(event, Settled) and event.publication:
            self.publications.append(event.publication)

    def fault(self, kind: Kind, problem: str, repair: str = REBUILD) -> None:
        self.faults.append(Fault(kind, self.slot if self.slot.dataset else None, problem, repair))

    @property
    def purged(self) -> set[str | None]:
        """Every checksum that was ever purged here, even if it is allowed again."""
        events = (each.entry.event for each in self.entries)
        return {each.subject for each in events if isinstance(each, Decided) and each.action == "purge"}


def readings(session: Session, wal: Wal, dataset: str | None = None) -> Iterator[Reading]:
    """The controls, and then each slot that the ledger or the WAL knows. Read the WAL first."""
    keys, sizes = maintenance.keys_by_slot(session), maintenance.tips(session)
    known = sorted({CONTROLS, *maintenance.every_slot(session), *wal.links})
    wanted = (slot for slot in known if slot == CONTROLS or dataset in (None, slot.dataset or slot.partition))
    for batch in _batches(wanted, sizes):
        for reading in _read_all(session, wal, batch, keys):
            if not reading.faults:
                yield reading
                continue
            # A commit may have come between two queries, so look again while none can.
            with session.transaction():
                maintenance.hold(session, reading.slot)
                again = _read_all(session, wal, [reading.slot], keys)
            yield from again


def _batches(wanted: Iterable[Slot], sizes: Mapping[Slot, int]) -> Iterator[list[Slot]]:
    """Each is of one dataset, and has few enough journal entries to be held in memory."""
    batch, size = list[Slot](), 0
    for slot in wanted:
        if batch and (slot.dataset != batch[0].dataset or size >= _ENTRIES_AT_ONCE):
            yield batch
            batch, size = [], 0
        batch.append(slot)
        size += sizes.get(slot, 1)
    yield batch


def _read_all(
    session: Session, wal: Wal, batch: Sequence[Slot], keys: Mapping[Slot, Collection[str]]
) -> list[Reading]:
    rows = maintenance.Rows(session, batch)
    found = [_read(session, wal, slot, rows, keys.get(slot, ())) for slot in batch]
    chained = [each for each in found if all(fault.kind != "chain" for fault in each.faults)]
    operations = maintenance.operation_rows(session, (key for each in chained for key in each.operations))
    for reading in chained:
        _check_publications(session, reading, rows.publications[reading.slot.partition])
        _check_operations(session, reading, keys.get(reading.slot, ()), operations)
    return found


def _read(session: Session, wal: Wal, slot: Slot, rows: maintenance.Rows, keys: Collection[str]) -> Reading:
    reading, row = Reading(slot), next(iter(rows.states[slot.partition]), None)
    stored = _parsed(session, SlotState, row.record) if row else SlotState()
    broken = _follow_chain(session, reading, rows.journals[slot.partition])
    if problem := broken or _against_mirror(reading, wal, stored):
        reading.fault("chain", problem)
    elif ahead := wal.after(slot, reading.state.hash):
        if stored == reading.state and not set(keys) - set(reading.operations):
            problem = f"The ledger ends at entry {reading.state.position}, the WAL at {ahead[-1].position}."
            reading.fault("chain", problem, "kfm restore")
        else:
            reading.fault("chain", f"Journal entry {ahead[0].position} is missing, and the WAL has it.")
    else:
        head = reading.state.head
        columns = (reading.state.sequence, bool(head and head.public))
        if stored != reading.state or (row and (row.sequence, row.public) != columns):
            reading.fault("state", "The slot's state is not what its journal adds up to.")
    return reading


def _follow_chain(session: Session, reading: Reading, rows: Sequence[Row]) -> str | None:
    for position, row in enumerate(rows, 1):
        if row.position != position:
            return f"Journal entry {position} is missing."
        try:
            sealed = journal.parse(session, row.record)
        except (ValueError, AttributeError):
            return f"Journal entry {position} cannot be read."
        entry = sealed.entry
        columns = (row.hash, reading.slot, position, row.kind)
        if (sealed.hash, entry.slot, entry.position, entry.event.kind) != columns:
            return f"Journal entry {position} was edited: it does not match its hash."
        if entry.previous != reading.state.hash:
            return f"Journal entry {position} does not follow entry {position - 1}: one of them was edited."
        reading.add(sealed)
    return None


def _against_mirror(reading: Reading, wal: Wal, stored: SlotState | None) -> str | None:
    if stored and stored.position > reading.state.position:
        return f"Journal entry {reading.state.position + 1} is missing: the slot had {stored.position}."
    if stored and stored.position == reading.state.position and stored.hash != reading.state.hash:
        return f"Journal entry {stored.position} was edited: the slot remembers another hash."
    links = wal.links[reading.slot]
    followed = {link.previous for link in links.values()}
    for sealed in reading.entries:
        if sealed.hash not in links and sealed.entry.previous in followed:
            return f"Journal entry {sealed.entry.position} is not the one that the WAL has in its place."
    return None


def _check_publications(session: Session, reading: Reading, rows: Sequence[Row]) -> None:
    stored = [(row.sequence, row.key, _parsed(session, Publication, row.record)) for row in rows]
    if stored != [(each.sequence, each.key, each) for each in reading.publications]:
        reading.fault("state", "The slot's publications are not those in its journal.")


def _check_operations(
    session: Session, reading: Reading, keys: Collection[str], rows: Mapping[str, Row]
) -> None:
    for key in sorted(set(keys) - set(reading.operations)):
        reading.fault("state", f"Operation {key} is in the ledger but not in the journal.")
    for key, operation in reading.operations.items():
        row = rows.get(key)
        if not row or (row.checksum, _parsed(session, Operation, row.record)) != (
            operation.artifact.checksum,
            operation,
        ):
            reading.fault("state", f"Operation {key} is missing, or is not the one in the journal.")
    head = reading.operations.get(reading.state.head.key or "") if reading.state.head else None
    if head and (operation_key(head.recipe), recipe_event_key(head.recipe)) != (head.key, head.event_key):
        reading.fault("key", f"Key {head.key} does not follow from its recipe.", build_anew(reading.slot))


def build_anew(slot: Slot) -> str:
    return f"{slot.command('invalidate')} --reason REASON, and then: {slot.command('materialize')}"


def _parsed(session: Session, kind: type[T], text: str) -> T | None:
    try:
        return read(session, kind, text)
    except ValueError:
        return None
