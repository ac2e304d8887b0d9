"""The slots whose journals have grown since some time."""

import sqlalchemy as sa

from kfm_dagster.ledger.schema import slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.records import Slot


def changed_since(session: Session, dataset: str, at: float) -> list[Slot]:
    query = sa.select(slots.c.partition).where(slots.c.dataset == dataset, slots.c.changed_at > at)
    return [Slot(dataset, each) for each in session.execute(query).scalars()]
