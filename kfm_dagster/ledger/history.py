"""Reading operations and publications."""

from collections.abc import Iterable
from datetime import datetime

import sqlalchemy as sa

from kfm_dagster.ledger import stored
from kfm_dagster.ledger.schema import at_slot, operations, publications, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.ledger.slots import named, rows_of, states
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.records import Operation, Publication, Slot
from kfm_dagster.model.text import from_text

_PUBLICATIONS = sa.select(publications.c.record)
_OPERATION = sa.select(operations.c.record).where(operations.c.key == sa.bindparam("key"))
_OF_SLOT = _PUBLICATIONS.where(at_slot(publications))
_LATEST = _PUBLICATIONS.join(
    slots, sa.and_(*(slots.c[name] == publications.c[name] for name in ("dataset", "partition", "sequence")))
)
_HEADS = _LATEST.join(operations, operations.c.key == publications.c.key).with_only_columns(
    operations.c.record
)


def operation(session: Session, key: str | None) -> Operation | None:
    text = session.value(_OPERATION, {"key": key}) if key else None
    return stored.read(session, Operation, text) if text else None


def latest(session: Session, wanted: Iterable[Slot]) -> dict[Slot, Publication]:
    """Each slot's latest publication, which may have taken its head away. Slots with none are left out."""
    return {slot: from_text(Publication, text) for slot, text in rows_of(session, _LATEST, slots, wanted)}


def head_operations(session: Session, wanted: Iterable[Slot]) -> dict[Slot, Operation]:
    """The operation behind each slot's head. Slots with no head are left out."""
    texts = dict(rows_of(session, _HEADS, slots, wanted))
    return dict(zip(texts, stored.read_all(session, Operation, texts.values()), strict=True))


def latest_of_dataset(session: Session, dataset: str) -> dict[Slot, Publication]:
    return {each.slot: each for each in _read(session, _LATEST.where(slots.c.dataset == dataset), None)}


def of_slot(session: Session, slot: Slot, after: int = 0) -> list[Publication]:
    """The slot's publications, oldest first."""
    query = _OF_SLOT.where(publications.c.sequence > after).order_by(publications.c.sequence)
    return _read(session, query, named(slot))


def version(session: Session, slot: Slot, sequence: int | None, as_of: datetime | None) -> Publication | None:
    """The latest publication that has this sequence number, and was made by this time."""
    query = _OF_SLOT.order_by(publications.c.sequence.desc()).limit(1)
    if sequence is not None:
        query = query.where(publications.c.sequence == sequence)
    if as_of is not None:
        query = query.where(publications.c.at <= as_of.timestamp())
    return next(iter(_read(session, query, named(slot))), None)


def of_run(session: Session, run_id: str) -> list[Publication]:
    query = sa.select(publications.c.record).where(publications.c.run_id == run_id)
    return _read(session, query.order_by(publications.c.at, publications.c.sequence), None)


def protection_ever(session: Session, dataset: str) -> Protection:
    """The strictest of all the dataset's versions, each under the label that it was given last."""
    query = sa.select(publications.c.record).where(publications.c.dataset == dataset)
    found = _read(session, query.order_by(publications.c.sequence), None)
    marks = (mark for state in states(session, dataset).values() for mark in state.marks)
    last = {(each.slot, each.artifact): each.protection for each in found}
    return combined([*last.values(), *(Protection(takedowns=each.protection.takedowns) for each in marks)])


def _read(session: Session, query: sa.Executable, parameters: object) -> list[Publication]:
    return [from_text(Publication, text) for text in session.execute(query, parameters).scalars()]
