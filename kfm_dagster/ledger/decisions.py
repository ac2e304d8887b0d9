"""Reading the governance events."""

import sqlalchemy as sa

from kfm_dagster.ledger.schema import journal
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Decided, Sealed
from kfm_dagster.model.records import Slot


def recent(session: Session, most: int) -> list[tuple[Slot, Decided]]:
    """The newest come first."""
    query = sa.select(journal.c.record).where(journal.c.kind == "decided")
    texts = session.execute(query.order_by(journal.c.at.desc(), journal.c.position.desc()).limit(most))
    entries = [Sealed.parse(text).entry for text in texts.scalars()]
    return [(each.slot, each.event) for each in entries if isinstance(each.event, Decided)]
