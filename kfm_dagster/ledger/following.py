"""What only a branch's ledger has: whose branch it is, and how far it has followed production's journal."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

import sqlalchemy as sa

from kfm_dagster.ledger import maintenance, schema, stored
from kfm_dagster.ledger.database import safe_url
from kfm_dagster.ledger.read_only import has_table
from kfm_dagster.ledger.schema import journal, revisions, slots
from kfm_dagster.ledger.session import Session, connect
from kfm_dagster.ledger.slots import named, rows_of
from kfm_dagster.model.journal import Began, Entry, Sealed
from kfm_dagster.model.records import Slot
from kfm_dagster.model.text import from_text, to_stored, to_text

_PAGE = 200
_tables = sa.MetaData()
_branch = sa.Table("kfm_branch", _tables, sa.Column("record", sa.Text, nullable=False))
_cursors = sa.Table(
    "kfm_branch_cursors",
    _tables,
    sa.Column("dataset", sa.Text, primary_key=True),
    sa.Column("partition", sa.Text, primary_key=True),
    sa.Column("record", sa.Text, nullable=False),
)
_RECORD = sa.select(_branch.c.record)
_CURSORS = sa.select(_cursors.c.record)
_PUT = sa.text(
    "INSERT INTO kfm_branch_cursors (dataset, partition, record) VALUES (:d, :p, :record) "
    "ON CONFLICT (dataset, partition) DO UPDATE SET record = excluded.record"
)
_PROGRESS = sa.select(
    *(sa.select(sa.func.count()).select_from(each).scalar_subquery() for each in (journal, revisions)),
    sa.select(sa.func.max(slots.c.changed_at)).scalar_subquery(),
)
_REVISION = sa.text(
    "INSERT INTO kfm_revisions (dataset, partition, id, withdrawn, duplicates, record) "
    "VALUES (:dataset, :partition, :id, :withdrawn, 0, :record) "
    "ON CONFLICT (dataset, partition, id) DO UPDATE SET record = excluded.record"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """`production` is the id of the store that it was made against, and `seen` that ledger's progress.

    The steps of the `unswept` slots began before an erasure, and may still store what they made.
    """

    name: str
    id: str
    production: str
    seen: str = ""
    unswept: tuple[Slot, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Cursor:
    """A slot's last entry in production, and the `key` of its latest publication there.

    The branch has made `copied` entries from production's, and numbers its first `aligned` versions alike.
    """

    position: int = 0
    hash: str = ""
    key: str | None = None
    copied: int = 0
    aligned: int = 0


def record(session: Session) -> Record | None:
    return from_text(Record, session.value(_RECORD, {})) if has_table(session, _branch.name) else None


def begin(session: Session, new: Record) -> None:
    """Call it in an exclusive transaction."""
    with session.explained():
        _tables.create_all(session.connection)
    session.execute(_branch.insert(), {"record": to_text(new)})


def update(session: Session, new: Record) -> None:
    session.execute(_branch.update().values(record=to_text(new)))


def make_schema(url: str) -> None:
    """Make the Postgres schema that the URL puts first, so that a new branch needs no step by hand."""
    from kfm_dagster.ledger.postgres import Postgres

    parsed = sa.make_url(url)
    if not (found := re.search(r'search_path=(?:"([\w.-]+)"|([\w.-]+))', str(parsed.query.get("options")))):
        return
    name, dialect = found[1] or found[2].lower(), Postgres(parsed)
    try:
        with connect(dialect, safe_url(url)) as session, session.explained():
            if not sa.inspect(session.connection).has_schema(name):
                with session.locked([f"the schema {name}"], 60):
                    session.execute(sa.schema.CreateSchema(name, if_not_exists=True))
    finally:
        dialect.engine.dispose()


def drop(session: Session) -> None:
    """Remove the whole ledger from its database."""
    with session.transaction(exclusive=True), session.explained():
        for tables in (schema.metadata, _tables):
            tables.drop_all(session.connection)
        session.execute(sa.text(f"DROP TABLE {schema.VERSION_TABLE}"))


def progress(session: Session) -> str:
    """It changes whenever the journal grows, or another source revision is on record."""
    return repr(session.rows(_PROGRESS, {})[0])


def cursors(session: Session) -> dict[Slot, Cursor]:
    rows = session.execute(sa.select(_cursors))
    return {Slot(dataset, partition): from_text(Cursor, text) for dataset, partition, text in rows}


def cursors_of(session: Session, wanted: Collection[Slot]) -> dict[Slot, Cursor]:
    return {slot: from_text(Cursor, text) for slot, text in rows_of(session, _CURSORS, _cursors, wanted)}


def advance(session: Session, moved: Mapping[Slot, Cursor]) -> None:
    session.write(_PUT, *({**named(slot), "record": to_stored(each)} for slot, each in moved.items()))


def tips(session: Session) -> dict[Slot, tuple[int, str]]:
    """The position and hash of each slot's last entry."""
    place = (journal.c.dataset, journal.c.partition)
    last = sa.select(*place, sa.func.max(journal.c.position).label("position")).group_by(*place).subquery()
    same = (journal.c[name] == last.c[name] for name in ("dataset", "partition", "position"))
    rows = session.execute(sa.select(*place, journal.c.position, journal.c.hash).join(last, sa.and_(*same)))
    return {Slot(dataset, partition): (position, digest) for dataset, partition, position, digest in rows}


def touched(session: Session, known: Mapping[Slot, Cursor]) -> list[Slot]:
    """The slots with entries that did not come from production."""
    found = maintenance.tips(session).items()
    return sorted(slot for slot, position in found if position > known.get(slot, Cursor()).copied)


def renumbered(session: Session, known: Mapping[Slot, Cursor]) -> set[Slot]:
    """The slots whose versions have other numbers here than in production."""
    rows = session.execute(sa.select(slots.c.dataset, slots.c.partition, slots.c.sequence))
    found = ((Slot(dataset, partition), sequence) for dataset, partition, sequence in rows)
    return {slot for slot, sequence in found if sequence != known.get(slot, Cursor()).aligned}


def entries_after(session: Session, positions: Mapping[Slot, int]) -> Iterator[Sealed]:
    """Each slot's entries after its position, in order."""
    for (dataset, after), group in groupby(
        sorted(positions, key=lambda slot: (slot.dataset, positions[slot], slot.partition)),
        key=lambda slot: (slot.dataset, positions[slot]),
    ):
        partitions = [slot.partition for slot in group]
        query = sa.select(journal.c.record).where(journal.c.dataset == dataset, journal.c.position > after)
        for start in range(0, len(partitions), _PAGE):
            page = query.where(journal.c.partition.in_(partitions[start : start + _PAGE]))
            texts = session.execute(page.order_by(*journal.primary_key)).scalars().all()
            (lists := stored.lists(session)).expect(texts)
            yield from (Sealed.parse(text, lists) for text in texts)


def beginning_of(session: Session, ending: Entry) -> Began:
    query = sa.select(journal.c.record).where(
        schema.at_slot(journal), journal.c.kind == "began", journal.c.position < ending.position
    )
    text = session.execute(
        query.order_by(journal.c.position.desc()).limit(1), named(ending.slot)
    ).scalar_one()
    event = stored.read(session, Entry, text).event
    assert isinstance(event, Began)
    return event


def copy_revisions(production: Session, session: Session, moved: Collection[Slot]) -> None:
    """No journal has the files that were seen, or their snapshots. Those of `moved` slots replace ours."""
    ours = {tuple(row) for row in session.execute(sa.select(*revisions.primary_key))}
    rows = production.execute(sa.select(revisions)).all()
    news = (row for row in rows if Slot(row.dataset, row.partition) in moved or tuple(row[:3]) not in ours)
    names = ("dataset", "partition", "id", "withdrawn", "record")
    session.write(_REVISION, *({name: getattr(row, name) for name in names} for row in news))
