"""A slot's hash chain, and whether the rest of the ledger says what that chain does."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from kfm_dagster.engine.maintenance.faults import REBUILD, Fault, Kind
from kfm_dagster.engine.maintenance.wal import Wal
from kfm_dagster.ledger import journal, maintenance
from kfm_dagster.ledger.session import Session
from kfm_dagster.ledger.stored import read
from kfm_dagster.model.journal import CONTROLS, Decided, Sealed, Settled
from kfm_dagster.model.keys import operation_key, recipe_event_key
from kfm_dagster.model.records import Operation, Publication, Slot
from kfm_dagster.model.state import SlotState

T = TypeVar("T")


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
    keys = maintenance.keys_by_slot(session)
    for slot in sorted({CONTROLS, *maintenance.every_slot(session), *wal.links}):
        if slot == CONTROLS or dataset in (None, slot.dataset or slot.partition):
            reading = _read(session, wal, slot, keys.get(slot, ()))
            if reading.faults:
                # A commit may have come between two queries, so look again while none can.
                with session.transaction():
                    reading = _read(session, wal, slot, keys.get(slot, ()))
            yield reading


def _read(session: Session, wal: Wal, slot: Slot, keys: Collection[str]) -> Reading:
    reading, row = Reading(slot), maintenance.state_row(session, slot)
    stored = _parsed(session, SlotState, row.record) if row else SlotState()
    if problem := _follow_chain(session, reading) or _against_mirror(reading, wal, stored):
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
        _check_publications(session, reading)
        _check_operations(session, reading, keys)
    return reading


def _follow_chain(session: Session, reading: Reading) -> str | None:
    for position, row in enumerate(maintenance.journal_rows(session, reading.slot), 1):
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


def _check_publications(session: Session, reading: Reading) -> None:
    rows = maintenance.publication_rows(session, reading.slot)
    stored = [(row.sequence, row.key, _parsed(session, Publication, row.record)) for row in rows]
    if stored != [(each.sequence, each.key, each) for each in reading.publications]:
        reading.fault("state", "The slot's publications are not those in its journal.")


def _check_operations(session: Session, reading: Reading, keys: Collection[str]) -> None:
    for key in sorted(set(keys) - set(reading.operations)):
        reading.fault("state", f"Operation {key} is in the ledger but not in the journal.")
    for key, operation in reading.operations.items():
        row = maintenance.operation_row(session, key)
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
