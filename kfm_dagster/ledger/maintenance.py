"""Queries for verify, restore, gc and purge. Rows come as they are stored, since they may be damaged."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from kfm_dagster.ledger import stored
from kfm_dagster.ledger.journal import WITH_RESULTS
from kfm_dagster.ledger.schema import at_slot, journal, operations, outbox, publications, revisions, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.ledger.slots import named
from kfm_dagster.model.input_lists import PREFIX, names_in
from kfm_dagster.model.records import Revision, Slot
from kfm_dagster.model.text import to_stored, to_text

Row = sa.Row[*tuple[Any, ...]]

_STATE = sa.select(slots.c.fence).where(at_slot(slots)).with_for_update(read=True)
_MOST_NAMED = 5000
_WITHDRAWN = sa.text(
    "INSERT INTO kfm_revisions (dataset, partition, id, withdrawn, duplicates, record) "
    "VALUES (:d, :p, :id, 1, 0, :record) ON CONFLICT (dataset, partition, id) DO NOTHING"
)


def every_slot(session: Session) -> set[Slot]:
    """The slots that any table names, the controls among them."""
    tables = (slots, journal, operations, publications)
    query = sa.union(*(sa.select(table.c.dataset, table.c.partition) for table in tables))
    return {Slot(*row) for row in session.execute(query)}


def hold(session: Session, slot: Slot) -> None:
    """Inside a transaction, nobody can append to the slot's journal from now until it ends."""
    session.execute(_STATE, named(slot))


class Rows:
    """The states, journals and publications of some slots of one dataset, each in order."""

    def __init__(self, session: Session, some: Sequence[Slot]) -> None:
        def read(table: sa.Table) -> dict[str, list[Row]]:
            partitions = table.c.partition.in_([each.partition for each in some])
            query = sa.select(table).where(table.c.dataset == some[0].dataset, partitions)
            found = defaultdict(list)
            for row in session.execute(query.order_by(*table.primary_key)):
                found[row.partition].append(row)
            return found

        self.states, self.journals, self.publications = read(slots), read(journal), read(publications)
        stored.lists(session).expect(str(row.record) for rows in self.journals.values() for row in rows)


def operation_rows(session: Session, keys: Iterable[str]) -> dict[str, Row]:
    wanted, query = list(set(keys)), sa.select(operations)
    found = {
        row.key: row
        for start in range(0, len(wanted), _MOST_NAMED)
        for row in session.execute(query.where(operations.c.key.in_(wanted[start : start + _MOST_NAMED])))
    }
    stored.lists(session).expect(str(row.record) for row in found.values())
    return found


def keys_by_slot(session: Session) -> dict[Slot, set[str]]:
    found = defaultdict(set)
    query = sa.select(operations.c.dataset, operations.c.partition, operations.c.key)
    for dataset, partition, key in session.execute(query):
        found[Slot(dataset, partition)].add(key)
    return dict(found)


def tips(session: Session) -> dict[Slot, int]:
    """The position of each slot's last entry."""
    place = (journal.c.dataset, journal.c.partition)
    rows = session.execute(sa.select(*place, sa.func.max(journal.c.position)).group_by(*place))
    return {Slot(dataset, partition): position for dataset, partition, position in rows}


def running_since(session: Session) -> dict[Slot, float]:
    """When each body began that has not ended."""
    same = (journal.c[name] == slots.c[name] for name in ("dataset", "partition"))
    began = sa.select(sa.func.max(journal.c.at)).where(*same, journal.c.kind == "began").scalar_subquery()
    query = sa.select(slots.c.dataset, slots.c.partition, began).where(slots.c.running == 1)
    return {Slot(dataset, partition): at for dataset, partition, at in session.execute(query)}


def pending(session: Session, receiver: str) -> set[tuple[Slot, int]]:
    """The entries that a follower has still to be shown, by slot and position."""
    query = sa.select(outbox.c.dataset, outbox.c.partition, outbox.c.position).where(
        outbox.c.status == "pending", outbox.c.sink == receiver
    )
    return {(Slot(dataset, partition), position) for dataset, partition, position in session.execute(query)}


def count_delivered(session: Session, before: datetime) -> int:
    query = sa.select(sa.func.count()).select_from(outbox).where(_delivered(before))
    return int(session.execute(query).scalar_one())


def delete_delivered(session: Session, before: datetime) -> int:
    return session.execute(outbox.delete().where(_delivered(before))).rowcount


def _delivered(before: datetime) -> sa.ColumnElement[bool]:
    same = (journal.c[name] == outbox.c[name] for name in ("dataset", "partition", "position"))
    old = sa.exists().where(*same, journal.c.at < before.timestamp()).correlate(outbox)
    return sa.and_(outbox.c.status == "dispatched", old)


def revisions_in_force(session: Session) -> Sequence[str]:
    return session.execute(sa.select(revisions.c.record).where(revisions.c.withdrawn == 0)).scalars().all()


def keep_withdrawn(session: Session, slot: Slot, identifier: str) -> None:
    """Hold the place of a withdrawn file that no run had read. The journal knows only its id."""
    record = to_text(Revision(slot=slot, uri=""))
    session.execute(_WITHDRAWN, named(slot) | {"id": identifier, "record": record})


def mentioning(session: Session, checksum: str) -> set[Slot]:
    """The slots whose journal or source revisions name the checksum anywhere."""
    query = sa.union(
        *(
            sa.select(table.c.dataset, table.c.partition).where(table.c.record.contains(checksum))
            for table in (journal, revisions)
        )
    )
    return {Slot(*row) for row in session.execute(query)} | _listing(session, [checksum])


def reading(session: Session, named: Slot, *, whole_dataset: bool) -> set[Slot]:
    """The slots whose results may have been built from this slot, or from any of its dataset's."""
    # Format 1 spells an empty partition out.
    whole = Slot(named.dataset)
    texts = [to_stored(whole)[:-1]] if whole_dataset else [to_text(named), to_text(whole), to_stored(whole)]
    found = sa.or_(*(journal.c.record.contains(each, autoescape=True) for each in texts))
    query = sa.select(journal.c.dataset, journal.c.partition).where(WITH_RESULTS, found)
    return {Slot(*row) for row in session.execute(query.distinct())} | _listing(session, texts, WITH_RESULTS)


def _listing(session: Session, texts: Sequence[str], *among: sa.ColumnElement[bool]) -> set[Slot]:
    """The slots whose journal names a list of inputs that holds any of the texts."""
    if not (lists := stored.lists_with(session, texts)):
        return set()
    query = sa.select(journal.c.dataset, journal.c.partition, journal.c.record)
    rows = session.execute(query.where(journal.c.record.contains(f'"{PREFIX}'), *among))
    return {Slot(dataset, partition) for dataset, partition, text in rows if lists & set(names_in(text))}


def first_hashes(session: Session) -> dict[Slot, str]:
    query = sa.select(journal.c.dataset, journal.c.partition, journal.c.hash).where(journal.c.position == 1)
    return {Slot(dataset, partition): digest for dataset, partition, digest in session.execute(query)}
