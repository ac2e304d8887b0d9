"""Which heads are public, without reading any record."""

import sqlalchemy as sa

from kfm_dagster.ledger.schema import slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.records import Slot

_PUBLIC = sa.select(slots.c.dataset, slots.c.partition, slots.c.changed_at).where(slots.c.public == 1)


def last_changes(session: Session) -> dict[Slot, float]:
    """Every slot whose head is public, with the time of its last journal entry."""
    return {Slot(dataset, partition): at for dataset, partition, at in session.execute(_PUBLIC).all()}
