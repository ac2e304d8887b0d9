"""Which datasets have something on record. Nothing here reads a record."""

import sqlalchemy as sa

from kfm_dagster.ledger.schema import slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import CONTROLS

_DECLARED = sa.select(slots.c.partition).where(
    slots.c.dataset == CONTROLS.dataset, slots.c.partition != CONTROLS.partition
)


def with_declarations(session: Session) -> set[str]:
    """The datasets for which `declarations` names a slot that is there."""
    return set(session.execute(_DECLARED).scalars().all())


def with_public_heads(session: Session) -> list[str]:
    query = sa.select(slots.c.dataset).distinct().where(slots.c.public == 1)
    return sorted(session.execute(query).scalars())
