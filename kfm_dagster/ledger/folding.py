"""Folding old attempts into counts, in a way that leaves every objective as it was.

An old attempt loses its record and keeps its columns, which are all that `statistics.py` reads. Duplicates
that tell nothing new become one row for each dataset and minute: a schedule ticks on a minute, so the first
of them shows that the tick was served. A slot's last attempts stay whole, for the planner and the reports.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from kfm_dagster.ledger.attempts import IS_REPLAY, WAS_TERMINATED
from kfm_dagster.ledger.schema import attempts
from kfm_dagster.ledger.session import Session
from kfm_dagster.ledger.statistics import MOVING
from kfm_dagster.model.records import Outcome

_PAGE = 5000
_LOCK_WAIT = 600
_A = attempts.c
_AMONG = _A.id.in_(sa.bindparam("ids", expanding=True))
_FLAGS = sa.case(
    (sa.and_(IS_REPLAY, WAS_TERMINATED), '{"replay":true,"terminated":true}'),
    (IS_REPLAY, '{"replay":true}'),
    (WAS_TERMINATED, '{"terminated":true}'),
    else_="{}",
)
_STRIP = attempts.update().where(_AMONG).values(record=_FLAGS, folded=1)
_ADD_TO = (
    attempts.update()
    .where(_A.id == sa.bindparam("row"))
    .values(folded=_A.folded + sa.bindparam("more"), saved=_A.saved + sa.bindparam("more_saved"))
)


class _Row(NamedTuple):
    at: float
    id: int
    dataset: str
    partition: str
    outcome: str
    run_id: str | None
    seconds: float | None
    saved: float | None
    folded: int | None
    replay: bool


class _News:
    """Follows a pipeline's attempts in order, and knows which duplicates show that a slot has caught up."""

    def __init__(self) -> None:
        self._step = 0
        self._ended_well: dict[tuple[str, str], int] = {}
        # When a partition of this name last got other bytes, in any dataset. The empty name stands for all.
        self._moved: dict[str, int] = {}

    def add(self, row: _Row) -> bool:
        """Whether the attempt tells more than that its dataset was looked at."""
        self._step += 1
        slot, outcome = (row.dataset, row.partition), Outcome(row.outcome)
        behind = self._ended_well.get(slot, -1) < self._moved.get(row.partition, 0)
        if not outcome.ok:
            self._ended_well.pop(slot, None)
        elif not row.replay:
            self._ended_well[slot] = self._step
        if outcome in MOVING:
            self._moved[row.partition] = self._moved[""] = self._step
        return behind or outcome is not Outcome.DUPLICATE or row.replay or row.seconds is not None


def fold(
    session: Session, before: datetime, horizon: datetime, active_runs: Collection[str], *, remove: bool
) -> int:
    """How many attempts can be folded, or with `remove`, were.

    No objective looks back to the `horizon`. Of what is older, a dataset keeps one row for each outcome.
    """
    with session.locked(["the folding of attempts"], _LOCK_WAIT):
        # What is added meanwhile is left alone, and can only make these needless.
        newest = session.execute(sa.select(sa.func.max(_A.id))).scalar() or 0
        whole, count = _last_ones(session, newest), 0
        for pipeline in session.execute(sa.select(_A.pipeline).distinct()).scalars().all():
            news, counts = _News(), dict[tuple[str, object], int]()
            for page in _pages(session, pipeline, before.timestamp(), newest):
                stripped, merged = list[int](), list[tuple[int, _Row]]()
                for row in page:
                    is_news = news.add(row)
                    if row.id in whole or row.run_id in active_runs:
                        continue
                    into = row.id
                    if row.at < horizon.timestamp():
                        into = counts.setdefault((row.dataset, row.outcome), row.id)
                    elif not is_news:
                        into = counts.setdefault((row.dataset, row.at // 60), row.id)
                    if into != row.id:
                        merged.append((into, row))
                    elif row.folded is None:
                        stripped.append(row.id)
                count += len(stripped) + len(merged)
                if remove and (stripped or merged):
                    _apply(session, stripped, merged)
    return count


def _last_ones(session: Session, newest: int) -> set[int]:
    """What `attempts.latest` and `attempts.unresolved` choose from."""
    got_far = _A.outcome.not_in([Outcome.FROZEN.value, Outcome.BLOCKED.value])
    query = sa.select(sa.func.max(_A.id)).where(_A.id <= newest)
    return set(session.execute(query.group_by(_A.dataset, _A.partition, IS_REPLAY, got_far)).scalars())


def _pages(session: Session, pipeline: str, before: float, newest: int) -> Iterator[list[_Row]]:
    columns: list[Any] = [*(_A[name] for name in _Row._fields[:-1]), IS_REPLAY]
    query = sa.select(*columns).where(_A.pipeline == pipeline, _A.at < before, _A.id <= newest)
    query = query.order_by(_A.at, _A.id).limit(_PAGE)
    rows = session.execute(query).all()
    while rows:
        yield (page := [_Row(*each) for each in rows])
        at, last = page[-1].at, page[-1].id
        rows = session.execute(query.where(_A.at >= at, sa.or_(_A.at > at, _A.id > last))).all()


def _apply(session: Session, stripped: Sequence[int], merged: Sequence[tuple[int, _Row]]) -> None:
    more, saved = Counter[int](), dict[int, float]()
    for into, row in merged:
        more[into] += row.folded or 1
        saved[into] = saved.get(into, 0.0) + (row.saved or 0.0)
    with session.transaction():
        session.execute(_STRIP, {"ids": stripped})
        if merged:
            session.execute(_ADD_TO, [{"row": n, "more": more[n], "more_saved": saved[n]} for n in more])
            session.execute(attempts.delete().where(_AMONG), {"ids": [row.id for _, row in merged]})
