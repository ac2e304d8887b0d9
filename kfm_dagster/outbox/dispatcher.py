"""Delivering the outbox."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from kfm_dagster.ledger.schema import journal, outbox
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Sealed
from kfm_dagster.model.records import Slot
from kfm_dagster.outbox.receivers import Follower, Sink
from kfm_dagster.store.store import Store


def dispatch(
    session: Session,
    store: Store,
    receivers: Sequence[Sink | Follower],
    *,
    slots: Collection[Slot] | None = None,
    seconds: float | None = None,
) -> None:
    same = sa.and_(*(journal.c[name] == outbox.c[name] for name in ("dataset", "partition", "position")))
    for receiver in receivers:
        if isinstance(receiver, Follower):
            pending = sa.and_(outbox.c.status == "pending", outbox.c.sink == receiver.name)
            query = sa.select(outbox.c.id, journal.c.record).join(journal, same).where(pending)
            if rows := session.execute(query.order_by(outbox.c.id)).all():
                receiver.follow([Sealed.parse(text) for _, text in rows], session, store)
                session.execute(outbox.delete().where(outbox.c.id.in_([number for number, _ in rows])))
