"""The outbox's rows and the sinks' breakers. Rows are added by `journal.write`.

A mark is not waited for on disk: losing one in a power cut only repeats a delivery.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from kfm_dagster.ledger.schema import breakers, journal, outbox
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.delivery import OutboxEntry, Status
from kfm_dagster.model.journal import CONTROLS
from kfm_dagster.model.records import Slot
from kfm_dagster.model.text import from_text

PAGE = 500
# No entry or breaker is given more seconds to wait than this.
LONGEST_WAIT = 300
UNDELIVERED = ("failed", "pending", "waiting")


@dataclass(frozen=True, slots=True)
class Row:
    """What one receiver is owed. `text` is an announcement, or for a follower a journal entry."""

    id: int
    sink: str
    slot: Slot
    position: int
    status: Status
    attempt: int
    not_before: float
    last_error: str | None
    announces: bool
    text: str

    def announcement(self) -> OutboxEntry:
        entry = from_text(OutboxEntry, self.text)
        return replace(entry, attempt=self.attempt, status=self.status, last_error=self.last_error)


@dataclass(frozen=True, slots=True)
class Breaker:
    sink: str
    failures: int = 0
    open_until: float = 0.0
    last_error: str | None = None


@dataclass(frozen=True, slots=True)
class Queue:
    """One receiver's undelivered rows of one slot. `earliest` and `latest` are of the pending ones.

    A `waiting` row is a promotion that is not due until its cause has ended.
    """

    sink: str
    slot: Slot
    pending: int
    failed: int
    earliest: float
    latest: float
    breaker: Breaker
    waiting: int


def _among(name: str) -> sa.ColumnElement[bool]:
    return outbox.c[name].in_(sa.bindparam(f"{name}s", expanding=True))


_UNDELIVERED = outbox.c.status.in_([sa.literal_column(f"'{each}'") for each in UNDELIVERED])
_OF_SLOTS = (_among("sink"), _among("dataset"), _among("partition"))
_WAITS = sa.case((outbox.c.status == sa.literal_column("'pending'"), outbox.c.not_before))
_QUEUE = (outbox.c.sink, outbox.c.dataset, outbox.c.partition, *list(breakers.c)[1:])
_QUEUES = (
    sa.select(*_QUEUE, sa.func.count(), sa.func.count(_WAITS), sa.func.min(_WAITS), sa.func.max(_WAITS))
    .add_columns(sa.func.count(sa.case((outbox.c.status == sa.literal_column("'waiting'"), outbox.c.id))))
    .outerjoin_from(outbox, breakers, breakers.c.sink == outbox.c.sink)
    .where(_UNDELIVERED)
    .group_by(*_QUEUE)
)
_QUEUES_OF_SLOTS = _QUEUES.where(*_OF_SLOTS)

# Ids become visible out of order, but never within one slot.
_ORDER = (outbox.c.dataset, outbox.c.partition, outbox.c.id)
_ITS_ENTRY = sa.and_(*(journal.c[name] == outbox.c[name] for name in ("dataset", "partition", "position")))
_TEXT = sa.func.coalesce(outbox.c.message, sa.select(journal.c.record).where(_ITS_ENTRY).scalar_subquery())
_ROWS = (
    sa.select(*_ORDER, outbox.c.sink)
    .add_columns(*outbox.c["position", "status", "attempt", "not_before", "last_error"])
    .add_columns(outbox.c.message.is_not(None), _TEXT)
    .order_by(*_ORDER)
    .limit(PAGE)
)
_ROWS_OF_SLOTS = _ROWS.where(_UNDELIVERED, *_OF_SLOTS)
_ADD = outbox.insert().inline()
_CHANGE = outbox.update().where(_among("id"))
_FORGET = outbox.delete().where(_among("id"))
_SET_BREAKER = sa.text(
    "INSERT INTO kfm_breakers (sink, failures, open_until, last_error) "
    "VALUES (:sink, :failures, :open_until, :last_error) ON CONFLICT (sink) "
    "DO UPDATE SET failures = :failures, open_until = :open_until, last_error = :last_error"
)


def _of_slots(sinks: Collection[str], slots: Collection[Slot]) -> dict[str, list[str]]:
    return {
        "sinks": list(sinks),
        "datasets": list({slot.dataset for slot in slots}),
        "partitions": list({slot.partition for slot in slots}),
    }


def queues(session: Session) -> list[Queue]:
    return _queues(session.execute(_QUEUES).all())


def queues_of(session: Session, sinks: Collection[str], slots: Collection[Slot]) -> list[Queue]:
    if len(slots) > PAGE:
        found = queues(session)
    else:
        found = _queues(session.rows(_QUEUES_OF_SLOTS, _of_slots(sinks, slots)))
    wanted = set(slots)
    return [each for each in found if each.slot in wanted and each.sink in sinks]


def _credible(until: float | None, now: float) -> float:
    """A wait that is too long was set by a clock that ran ahead, or has since jumped back. It is over."""
    return now - 1 if until and until > now + LONGEST_WAIT + 1 else until or 0.0


def _queues(found: Sequence[Sequence[Any]]) -> list[Queue]:
    now = clock.now().timestamp()
    return [
        Queue(
            sink,
            Slot(dataset, partition),
            pending,
            count - pending - waiting,
            _credible(first, now),
            _credible(last, now),
            Breaker(sink, failures or 0, _credible(until, now), error),
            waiting,
        )
        for sink, dataset, partition, failures, until, error, count, pending, first, last, waiting in found
    ]


def undelivered(session: Session, sinks: Collection[str], slots: Collection[Slot]) -> Iterator[list[Row]]:
    """Pages of the undelivered rows, each slot's in order."""
    wanted = set(slots)
    for page in _pages(session, _ROWS_OF_SLOTS, _of_slots(sinks, slots)):
        yield [row for row in page if row.slot in wanted]


def rows(session: Session, statuses: Collection[str], sink: str | None = None) -> Iterator[Row]:
    query = _ROWS.where(outbox.c.status.in_(statuses), *_of_sink(outbox, sink))
    for page in _pages(session, query, {}):
        yield from page


def _pages(session: Session, query: Any, parameters: dict[str, list[str]]) -> Iterator[list[Row]]:
    found: Sequence[Any] = session.rows(query, parameters) if parameters else session.execute(query).all()
    while found:
        now = clock.now().timestamp()
        yield [
            Row(
                number, sink, Slot(dataset, partition), position, status, attempt, _credible(wait, now), *rest
            )
            for dataset, partition, number, sink, position, status, attempt, wait, *rest in found
        ]
        if len(found) < PAGE:
            return
        found = session.execute(query.where(sa.tuple_(*_ORDER) > tuple(found[-1][:3])), parameters).all()


def forget(session: Session, delivered: Sequence[Row]) -> None:
    if delivered:
        session.write(_FORGET, {"ids": [row.id for row in delivered]})


def mark(
    session: Session,
    marked: Sequence[Row],
    status: Status,
    attempt: int,
    last_error: str | None = None,
    not_before: float = 0.0,
) -> None:
    values = {"status": status, "attempt": attempt, "last_error": last_error, "not_before": not_before}
    session.write(_CHANGE, {"ids": [row.id for row in marked], **values})


def set_breaker(session: Session, breaker: Breaker) -> None:
    session.execute(_SET_BREAKER, {column.name: getattr(breaker, column.name) for column in breakers.c})


def end_pauses(session: Session) -> None:
    """Let every sink with an open breaker be tried once more, now."""
    session.execute(breakers.update().values(open_until=0.0))


def retry(session: Session, sink: str | None = None) -> int:
    """Make undelivered rows due now, with all their attempts. Gives how many had been tried."""
    tried = outbox.update().where(_UNDELIVERED, outbox.c.attempt > 0, *_of_sink(outbox, sink))
    with session.transaction():
        session.execute(breakers.delete().where(*_of_sink(breakers, sink)))
        return session.execute(tried.values(status="pending", attempt=0, not_before=0.0)).rowcount


def owe_every_slot(session: Session, follower: str, dataset: str | None = None) -> int:
    """Queue each slot's last journal entry for the follower, of one dataset or of all."""
    slot = journal.c["dataset", "partition"]
    last = (
        sa.select(*slot, sa.func.max(journal.c.position))
        .where(journal.c.dataset == dataset if dataset else journal.c.dataset != CONTROLS.dataset)
        .group_by(*slot)
    )
    return _owe(session, follower, last)


def owe_publications(session: Session, follower: str, since: float | None) -> int:
    """Queue every entry that published, or else those from `since` on of which the follower has no row."""
    place = journal.c["dataset", "partition", "position"]
    query = sa.select(*place).where(journal.c.kind == "settled", journal.c.record.contains('"publication":{'))
    if since is not None:
        statuses = outbox.c.status.in_([*UNDELIVERED, "dispatched"])
        queued = sa.exists().where(statuses, outbox.c.sink == follower, _ITS_ENTRY).correlate(journal)
        query = query.where(journal.c.at >= since, ~queued)
        # Most calls find nothing, and then need no transaction.
        if session.execute(query.limit(1)).first() is None:
            return 0
    return _owe(session, follower, query.order_by(*place))


def note_delivered(session: Session, follower: str, places: Collection[tuple[Slot, int]]) -> None:
    """Keep a row for each of these entries until gc takes it, as an announcement has."""
    done = {"sink": follower, "status": "dispatched", "attempt": 1, "not_before": 0.0}
    rows = [{"dataset": slot.dataset, "partition": slot.partition, "position": at} for slot, at in places]
    session.write(_ADD, *(row | done for row in rows))


def _owe(session: Session, follower: str, entries: sa.Select[*tuple[Any, ...]]) -> int:
    fresh = {"sink": follower, "status": "pending", "attempt": 0, "not_before": 0.0}
    rows = entries.add_columns(*map(sa.literal, fresh.values()))
    added = outbox.insert().from_select(["dataset", "partition", "position", *fresh], rows)
    with session.transaction():
        return session.execute(added.execution_options(preserve_rowcount=True)).rowcount


def forget_sink(session: Session, sink: str) -> int:
    with session.transaction():
        session.execute(breakers.delete().where(breakers.c.sink == sink))
        return session.execute(outbox.delete().where(_UNDELIVERED, outbox.c.sink == sink)).rowcount


def _of_sink(table: sa.Table, sink: str | None) -> list[sa.ColumnElement[bool]]:
    return [] if sink is None else [table.c.sink == sink]
