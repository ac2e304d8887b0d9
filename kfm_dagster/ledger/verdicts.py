"""The slots that decide what a dataset's gates say of it as a whole."""

import sqlalchemy as sa

from kfm_dagster.ledger.schema import slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.records import Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.model.text import from_text

_OF_DATASET = sa.select(slots.c.partition, slots.c.record).where(slots.c.dataset == sa.bindparam("d"))
# The database passes over the others, so that a step parses only the few that may matter.
_FAILING = _OF_DATASET.where(slots.c.record.contains('"passed":false'))
_PASSING = _OF_DATASET.where(slots.c.record.contains('"passed":true'))
_NEWEST = _PASSING.order_by(slots.c.changed_at.desc()).limit(5)


def deciding(session: Session, dataset: str) -> dict[Slot, SlotState]:
    """The latest few slots that passed a gate, and all that have a failure on record."""
    return {
        Slot(dataset, partition): from_text(SlotState, text)
        for query in (_NEWEST, _FAILING)
        for partition, text in session.execute(query, {"d": dataset}).all()
    }
