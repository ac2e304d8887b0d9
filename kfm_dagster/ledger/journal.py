"""Writing and reading the journal. Every other record changes only through `write`."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime

import sqlalchemy as sa

from kfm_dagster.ledger import revisions, stored
from kfm_dagster.ledger.schema import at_slot, journal, operations, outbox, publications, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.ledger.slots import named, rows_of
from kfm_dagster.model import input_lists
from kfm_dagster.model.delivery import Delivery
from kfm_dagster.model.errors import LedgerError
from kfm_dagster.model.journal import Decided, Entry, Received, Sealed, Settled, Staged
from kfm_dagster.model.records import Operation, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.model.text import to_stored

_PAGE = 500
_ADD_ENTRY = journal.insert()
_ADD_OPERATION = sa.text(
    "INSERT INTO kfm_operations (key, dataset, partition, checksum, record) "
    "SELECT :key, :dataset, :partition, :checksum, :record "
    "WHERE NOT EXISTS (SELECT 1 FROM kfm_operations WHERE key = :key) RETURNING 1"
)
_CHECKSUM = sa.select(operations.c.checksum).where(operations.c.key == sa.bindparam("key"))
_ADD_PUBLICATION = publications.insert()
_ADD_DELIVERIES = outbox.insert().inline()
# The entries that can hold a result.
WITH_RESULTS = sa.or_(journal.c.kind == "settled", journal.c.kind == "staged")
_RESULTS = sa.select(journal.c.record).where(WITH_RESULTS).order_by(*journal.primary_key)
_SET_STATE = slots.update().where(at_slot(slots))


def write(session: Session, before: SlotState, sealed: Sealed, deliveries: Sequence[Delivery]) -> SlotState:
    """Append an entry with all that follows from it. `before` comes from `slots.for_update`."""
    entry, event = sealed.entry, sealed.entry.event
    if (entry.position, entry.previous) != (before.position + 1, before.hash):
        raise LedgerError(f"Entry {entry.position} of {entry.slot} does not follow entry {before.position}.")
    slot = {"dataset": entry.slot.dataset, "partition": entry.slot.partition}
    at = entry.at.timestamp()
    row: dict[str, object] = {
        "position": entry.position,
        "kind": event.kind,
        "at": at,
        "hash": sealed.hash,
        "record": sealed.text,
    }
    stored.keep(session, entry.slot, sealed.lists)
    session.write(_ADD_ENTRY, slot | row)
    match event:
        case Settled(operation=operation, publication=new):
            if operation:
                _add_operation(session, slot, operation)
            if new:
                row = {
                    "sequence": new.sequence,
                    "key": new.key,
                    "run_id": new.run_id,
                    "at": new.at.timestamp(),
                }
                session.write(_ADD_PUBLICATION, slot | row | {"record": to_stored(new)})
        case Received():
            revisions.receive(session, entry.slot, event.envelope)
        case Decided(action="withdraw", subject=str(revision_id)):
            revisions.withdraw(session, entry.slot, revision_id)
    owe(session, entry.slot, entry.position, deliveries)
    after = before.after(sealed)
    row = {"sequence": after.sequence, "running": int(after.running is not None), "changed_at": at}
    session.write(
        _SET_STATE,
        named(entry.slot)
        | row
        | {"public": int(bool(after.head and after.head.public)), "record": to_stored(after)},
    )
    return after


def owe(session: Session, slot: Slot, position: int, deliveries: Sequence[Delivery]) -> None:
    """Queue what an entry owes."""
    if deliveries:
        row = {"dataset": slot.dataset, "partition": slot.partition, "position": position}
        fresh = {"status": "pending", "attempt": 0, "not_before": 0.0}
        rows = [
            {"sink": each.sink, "message": each.message and to_stored(each.message)} for each in deliveries
        ]
        session.write(_ADD_DELIVERIES, *({**row, **fresh, **each} for each in rows))


def _add_operation(session: Session, slot: dict[str, str], operation: Operation) -> None:
    text, lists = input_lists.write(operation)
    stored.keep(session, operation.recipe.slot, lists)
    row = {"key": operation.key, "checksum": operation.artifact.checksum, "record": text}
    added = session.rows(_ADD_OPERATION, slot | row)
    if (
        not added
        and session.execute(_CHECKSUM, {"key": operation.key}).scalar() != operation.artifact.checksum
    ):
        raise LedgerError(
            f"Key {operation.key} already names other bytes than {operation.artifact.checksum}."
        )


def parse(session: Session, text: str) -> Sealed:
    """An entry from its text in this ledger."""
    return Sealed.parse(text, stored.lists(session))


def entries(session: Session, slot: Slot | None = None, *, kind: str | None = None) -> Iterator[Sealed]:
    """Entries by slot and position, read a page at a time."""
    place = (journal.c.dataset, journal.c.partition, journal.c.position)
    query = sa.select(journal.c.record, *place).order_by(*place).limit(_PAGE)
    if slot:
        query = query.where(at_slot(journal)).params(named(slot))
    if kind:
        query = query.where(journal.c.kind == kind)
    rows = session.execute(query).all()
    while rows:
        stored.lists(session).expect(row[0] for row in rows)
        yield from (parse(session, row[0]) for row in rows)
        rows = session.execute(query.where(sa.tuple_(*place) > tuple(rows[-1][1:]))).all()


def endings(session: Session, slot: Slot) -> Iterator[tuple[datetime, Settled]]:
    for each in entries(session, slot, kind="settled"):
        if isinstance(each.entry.event, Settled):
            yield each.entry.at, each.entry.event


def results_of(session: Session, wanted: Collection[Slot]) -> Iterator[tuple[Slot, Settled | Staged]]:
    """Each slot's endings and staged results in order, with a few queries for every few hundred slots."""
    ordered = sorted(wanted)
    for start in range(0, len(ordered), _PAGE):
        texts = [text for _, text in rows_of(session, _RESULTS, journal, ordered[start : start + _PAGE])]
        for entry in stored.read_all(session, Entry, texts):
            if isinstance(entry.event, Settled | Staged):
                yield entry.slot, entry.event


def is_empty(session: Session) -> bool:
    return session.execute(sa.select(journal.c.position).limit(1)).first() is None


def recent_decisions(session: Session, most: int) -> list[tuple[Slot, Decided]]:
    """The latest governance events, newest first."""
    query = sa.select(journal.c.record).where(journal.c.kind == "decided")
    texts = session.execute(query.order_by(journal.c.at.desc(), journal.c.position.desc()).limit(most))
    entries = [parse(session, text).entry for text in texts.scalars().all()]
    return [(each.slot, each.event) for each in entries if isinstance(each.event, Decided)]
