"""Finding runs and decisions by a part of their id."""

import sqlalchemy as sa

from kfm_dagster.ledger.schema import attempts, journal, publications
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Entry
from kfm_dagster.model.text import from_text


def run_ids(session: Session, start: str) -> set[str]:
    """The runs that have published or attempted anything, among those whose id starts so."""
    columns = (publications.c.run_id, attempts.c.run_id)
    query = sa.union(*(sa.select(each).where(each.istartswith(start, autoescape=True)) for each in columns))
    return set(session.execute(query).scalars())


def decisions_with(session: Session, text: str) -> list[Entry]:
    """The decisions whose record holds the text, oldest first."""
    query = sa.select(journal.c.record).where(
        journal.c.kind == "decided", journal.c.record.contains(text, autoescape=True)
    )
    found = session.execute(query.order_by(journal.c.at, journal.c.position)).scalars()
    return [from_text(Entry, each) for each in found]
