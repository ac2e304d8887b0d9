"""The source revisions on record: files that were seen, and envelopes that were received."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from kfm_dagster.ledger.schema import at_slot, revisions
from kfm_dagster.ledger.session import Session
from kfm_dagster.ledger.slots import named
from kfm_dagster.model.keys import of_envelope, revision_id
from kfm_dagster.model.records import Envelope, Revision, Slot
from kfm_dagster.model.text import from_text, to_text

_INSERT = (
    "INSERT INTO kfm_revisions (dataset, partition, id, withdrawn, duplicates, record) "
    "VALUES (:d, :p, :id, 0, 0, :record) ON CONFLICT (dataset, partition, id) DO "
)
_ADD = sa.text(_INSERT + "NOTHING")
_PUT = sa.text(_INSERT + "UPDATE SET record = excluded.record")
_THIS = sa.and_(at_slot(revisions), revisions.c.id == sa.bindparam("i"))
_ALL = sa.select(revisions.c.id, revisions.c.record, revisions.c.withdrawn, revisions.c.duplicates)
_OF_SLOT = _ALL.where(at_slot(revisions))
_ONE = _ALL.where(_THIS)


@dataclass(frozen=True, slots=True)
class OnRecord:
    id: str
    revision: Revision
    withdrawn: bool
    duplicates: int


def see(session: Session, seen: Iterable[Revision]) -> None:
    """Put files on record. What is known of a file already, such as its snapshot, stays."""
    session.write(_ADD, *(_row(replace(each, stamp=None)) for each in seen))


def remember(session: Session, revision: Revision) -> None:
    """Record a revision's snapshot and stamp, inside a transaction that has the slot for update."""
    # Its envelope may have been given a stricter label meanwhile.
    known = find(session, revision.slot, revision_id(revision))
    session.write(_PUT, _row(replace(revision, envelope=known.revision.envelope) if known else revision))


def receive(session: Session, slot: Slot, envelope: Envelope) -> None:
    revision = of_envelope(slot, envelope)
    known = find(session, slot, revision_id(revision))
    session.execute(_PUT, _row(replace(known.revision, envelope=envelope) if known else revision))


def withdraw(session: Session, slot: Slot, identifier: str) -> None:
    session.execute(revisions.update().where(_THIS).values(withdrawn=1), named(slot) | {"i": identifier})


def count_duplicate(session: Session, slot: Slot, identifier: str) -> None:
    statement = revisions.update().where(_THIS).values(duplicates=revisions.c.duplicates + 1)
    session.execute(statement, named(slot) | {"i": identifier})


def find(session: Session, slot: Slot, identifier: str) -> OnRecord | None:
    return next(iter(_read(session.rows(_ONE, named(slot) | {"i": identifier}))), None)


def of_slot(session: Session, slot: Slot) -> list[OnRecord]:
    return _read(session.rows(_OF_SLOT, named(slot)))


def of_dataset(session: Session, dataset: str | None) -> list[OnRecord]:
    return _read(session.execute(_ALL if dataset is None else _ALL.where(revisions.c.dataset == dataset)))


def _row(revision: Revision) -> dict[str, str]:
    # A file is the same under whatever name an asset reads it.
    return named(revision.slot) | {"id": revision_id(revision), "record": to_text(replace(revision, name=""))}


def _read(rows: Iterable[Any]) -> list[OnRecord]:
    return [
        OnRecord(identifier, from_text(Revision, text), bool(withdrawn), duplicates)
        for identifier, text, withdrawn, duplicates in rows
    ]
