"""Counts and sums of attempts. The database does the counting, and no record is parsed.

All of these must give the same after `folding.py` has merged old duplicates.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from kfm_dagster.ledger.attempts import IS_REPLAY, WAS_TERMINATED
from kfm_dagster.ledger.schema import attempts, publications
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.records import Outcome, Slot

GOOD = (Outcome.PUBLISHED, Outcome.UNCHANGED, Outcome.REUSED, Outcome.REBUILT)
BAD = (Outcome.FAILED, Outcome.REJECTED, Outcome.DIVERGED)
# These give a slot other bytes.
MOVING = (Outcome.PUBLISHED, Outcome.REUSED)

_A = attempts.c


@dataclass(frozen=True, slots=True)
class Window:
    """A pipeline's attempts that ended after `start`, up to `end`, in seconds since the epoch."""

    pipeline: str
    start: float
    end: float

    @property
    def where(self) -> sa.ColumnElement[bool]:
        return sa.and_(_A.pipeline == self.pipeline, _A.at > self.start, _A.at <= self.end)


@dataclass(frozen=True, slots=True)
class Successes:
    """Those of one period, which is `age` periods before the latest. `timed` ones ran their body."""

    age: int
    count: int
    validated: int
    timed: int
    slow: int


@dataclass(frozen=True, slots=True)
class Failure:
    at: float
    rejected: bool


class Tried(NamedTuple):
    """An attempt in brief."""

    dataset: str
    partition: str
    outcome: Outcome
    at: float
    has_key: bool


@dataclass(frozen=True, slots=True)
class Savings:
    attempts: int
    skips: int
    seconds: float


def _among(outcomes: Iterable[Outcome], table: Any = attempts) -> sa.ColumnElement[bool]:
    among: sa.ColumnElement[bool] = table.c.outcome.in_([each.value for each in outcomes])
    return among


def _count(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[int]:
    return sa.func.count().filter(condition)


def successes(session: Session, window: Window, period: float, slow: float) -> list[Successes]:
    age = sa.func.floor((window.end - _A.at) / period).label("age")
    counts = (
        sa.func.count(),
        _count(_A.validated == 1),
        sa.func.count(_A.seconds),
        _count(_A.seconds > slow),
    )
    query = sa.select(age, *counts).where(window.where, _among(GOOD)).group_by(sa.text("age"))
    return [Successes(int(row[0]), *row[1:]) for row in session.execute(query)]


def failures(session: Session, window: Window) -> list[Failure]:
    """One for each operation that failed, however often, and that the slot's next success did not finish."""
    success, slot = attempts.alias(), (_A.dataset, _A.partition)

    def next_among(outcomes: Iterable[Outcome]) -> sa.ColumnElement[int]:
        return sa.func.min(_A.id).filter(_among(outcomes)).over(partition_by=slot, order_by=_A.id.desc())

    # A duplicate or a hold shows that a failure is over. It says nothing about a rejection or a divergence.
    following = sa.case(
        (_among([Outcome.FAILED]), next_among(sorted({*Outcome} - {*BAD, Outcome.FROZEN, Outcome.BLOCKED}))),
        else_=next_among((*GOOD, Outcome.REPLAYED)),
    )
    failing_slots = sa.select(*slot).where(window.where, _among(BAD)).correlate(None)
    failed = (
        sa.select(*slot, _A["key"], _A.run_id, _A.at, _A.outcome, following.label("following"))
        .where(window.where, sa.tuple_(*slot).in_(failing_slots), ~WAS_TERMINATED)
        .subquery()
    )
    finished = sa.and_(
        success.c.id == failed.c.following,
        sa.or_(failed.c.key.is_(None), success.c.key == failed.c.key, success.c.run_id == failed.c.run_id),
    )
    query = (
        sa.select(sa.func.min(failed.c.at), _count(failed.c.outcome == Outcome.REJECTED.value))
        .where(_among(BAD, failed), ~sa.exists().where(finished))
        .group_by(failed.c.dataset, failed.c.partition, failed.c.key, failed.c.following)
    )
    return [Failure(at, bool(rejections)) for at, rejections in session.execute(query)]


def p95(session: Session, window: Window, timed: int) -> float | None:
    """By nearest rank, among the window's `timed` successes."""
    query = sa.select(_A.seconds).where(window.where, _among(GOOD), _A.seconds.is_not(None))
    rank = max(math.ceil(timed * 95 / 100), 1)
    return session.execute(query.order_by(_A.seconds).offset(rank - 1).limit(1)).scalar()


def tried(session: Session, pipeline: str, after: float) -> list[Tried]:
    """The pipeline's attempts, in order. A replay brings nothing up to date, so none is among them."""
    query = sa.select(_A.dataset, _A.partition, _A.outcome, _A.at, _A["key"].is_not(None))
    rows = session.execute(query.where(_A.pipeline == pipeline, _A.at >= after, ~IS_REPLAY).order_by(_A.id))
    return [Tried(row[0], row[1], Outcome(row[2]), row[3], bool(row[4])) for row in rows]


def first_attempts(session: Session, pipeline: str) -> dict[str, float]:
    """When each of the pipeline's datasets was first tried."""
    query = sa.select(_A.dataset, sa.func.min(_A.at)).where(_A.pipeline == pipeline).group_by(_A.dataset)
    return {row[0]: row[1] for row in session.execute(query)}


def first_published(session: Session, dataset: str) -> dict[str, float]:
    """When each of the dataset's partitions first had a head."""
    query = sa.select(publications.c.partition, sa.func.min(publications.c.at))
    rows = session.execute(query.where(publications.c.dataset == dataset).group_by(publications.c.partition))
    return {row[0]: row[1] for row in rows}


def last_id(session: Session) -> int:
    return session.execute(sa.select(sa.func.max(_A.id))).scalar() or 0


# Asked several times for each slot, and building it takes longer than running it.
_ADDED_AFTER = sa.select(_count(_among(GOOD)), _count(_among(BAD))).where(_A.id > sa.bindparam("last"))


def added_after(session: Session, last: int) -> tuple[int, int]:
    """How many good and how many bad attempts have a greater id."""
    good, bad = session.execute(_ADDED_AFTER, {"last": last}).one()
    return good, bad


def has_succeeded(session: Session, backfill: str, dataset: str) -> bool:
    return _first_of_backfill(session, backfill, dataset, GOOD) is not None


def first_failed(session: Session, backfill: str, dataset: str) -> Slot | None:
    return _first_of_backfill(session, backfill, dataset, BAD)


def _first_of_backfill(
    session: Session, backfill: str, dataset: str, outcomes: Iterable[Outcome]
) -> Slot | None:
    query = sa.select(_A.partition).where(_A.backfill == backfill, _A.dataset == dataset, _among(outcomes))
    query = query.where(~WAS_TERMINATED)
    partition = session.execute(query.order_by(_A.id).limit(1)).scalar()
    return None if partition is None else Slot(dataset, partition)


def savings(session: Session, window: Window) -> Savings:
    skipped = sa.and_(_A.seconds.is_(None), _among((Outcome.DUPLICATE, Outcome.REUSED, Outcome.UNCHANGED)))
    attempted = sa.func.sum(sa.func.coalesce(_A.folded, 1))
    query = sa.select(attempted, attempted.filter(skipped), sa.func.sum(_A.saved).filter(skipped))
    count, skips, seconds = session.execute(query.where(window.where)).one()
    return Savings(count or 0, skips or 0, seconds or 0.0)
