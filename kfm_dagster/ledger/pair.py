"""The ledger's side of its pairing with a store. It lies in rows of the slots that have no journal."""

import sqlalchemy as sa

from kfm_dagster.ledger import slots
from kfm_dagster.ledger.schema import at_slot, journal
from kfm_dagster.ledger.schema import slots as table
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.pairing import Mirrored, Pair, Tip
from kfm_dagster.model.records import Slot
from kfm_dagster.model.text import from_text, to_text

# No dataset's name holds a bar.
_ROW, _MIRRORED = Slot("", "|pair"), Slot("", "|mirrored")
_RECORDS = sa.select(table.c.record)
_READ = _RECORDS.where(at_slot(table))
_HASH = sa.select(journal.c.hash).where(at_slot(journal), journal.c.position == sa.bindparam("position"))


def read(session: Session) -> Pair | None:
    text = session.value(_READ, slots.named(_ROW))
    return from_text(Pair, text) if text else None


def write(session: Session, pair: Pair) -> None:
    """Call it in an exclusive transaction."""
    _put(session, _ROW, pair)


def with_mirrored(session: Session) -> tuple[Pair | None, Mirrored]:
    found = dict(slots.rows_of(session, _RECORDS, table, [_ROW, _MIRRORED]))
    ours = from_text(Pair, found[_ROW]) if _ROW in found else None
    return ours, from_text(Mirrored, found.get(_MIRRORED, "{}"))


def note_mirrored(session: Session, file: Mirrored) -> None:
    _put(session, _MIRRORED, file)


def _put(session: Session, row: Slot, record: Pair | Mirrored) -> None:
    slots.raise_fence(session, row)
    session.execute(table.update().where(at_slot(table)), {**slots.named(row), "record": to_text(record)})


def has(session: Session, tip: Tip) -> bool:
    return bool(session.value(_HASH, {**slots.named(tip.slot), "position": tip.position}) == tip.hash)
