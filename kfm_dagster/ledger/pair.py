"""The ledger's side of its pairing with a store. It lies in a row of the slots that has no journal."""

import sqlalchemy as sa

from kfm_dagster.ledger import slots
from kfm_dagster.ledger.schema import at_slot, journal
from kfm_dagster.ledger.schema import slots as table
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.pairing import Pair, Tip
from kfm_dagster.model.records import Slot
from kfm_dagster.model.text import from_text, to_text

# No dataset's name holds a bar.
_ROW = Slot("", "|pair")
_READ = sa.select(table.c.record).where(at_slot(table))
_HASH = sa.select(journal.c.hash).where(at_slot(journal), journal.c.position == sa.bindparam("position"))


def read(session: Session) -> Pair | None:
    text = session.execute(_READ, slots.named(_ROW)).scalar()
    return from_text(Pair, text) if text else None


def write(session: Session, pair: Pair) -> None:
    """Call it in an exclusive transaction."""
    slots.raise_fence(session, _ROW)
    session.execute(table.update().where(at_slot(table)), {**slots.named(_ROW), "record": to_text(pair)})


def has(session: Session, tip: Tip) -> bool:
    return bool(
        session.execute(_HASH, {**slots.named(tip.slot), "position": tip.position}).scalar() == tip.hash
    )
