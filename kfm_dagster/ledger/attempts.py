"""The record of every try at a slot. No guarantee rests on it, and a restore does not bring it back."""

from collections.abc import Iterator
from datetime import datetime

import sqlalchemy as sa

from kfm_dagster.ledger.schema import at_slot, attempts, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.ledger.slots import named
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.text import from_text, to_stored

_ADD = attempts.insert().inline()
# A folded attempt has no record. `folding.py` leaves whole those that are sought here as a slot's last.
_RECORDS = sa.select(attempts.c.key, attempts.c.record).where(attempts.c.folded.is_(None))
_OTHER = attempts.alias()
_NEWEST = sa.select(sa.func.max(_OTHER.c.id)).where(
    _OTHER.c.dataset == slots.c.dataset, _OTHER.c.partition == slots.c.partition
)


# A quotation mark inside a record's text is escaped, so these find only the fields.
IS_REPLAY = attempts.c.record.contains('"replay":true')
WAS_TERMINATED = sa.and_(
    attempts.c.outcome == Outcome.FAILED.value, attempts.c.record.contains('"terminated":true')
)


def add(session: Session, attempt: Attempt) -> None:
    session.write(
        _ADD,
        {
            "dataset": attempt.slot.dataset,
            "partition": attempt.slot.partition,
            "pipeline": attempt.pipeline,
            "outcome": attempt.outcome.value,
            "run_id": attempt.run_id,
            "at": attempt.at.timestamp(),
            "backfill": attempt.backfill,
            "key": attempt.key,
            "validated": None if attempt.validated is None else int(attempt.validated),
            "seconds": attempt.seconds if attempt.body_ran else None,
            "saved": attempt.saved_seconds,
            "record": to_stored(attempt, without="key"),
        },
    )


def recent(session: Session, slot: Slot, most: int) -> list[Attempt]:
    """The slot's latest attempts, newest first."""
    query = _RECORDS.where(at_slot(attempts)).order_by(attempts.c.id.desc()).limit(most)
    return list(_read(session, query.params(named(slot))))


def latest(session: Session, dataset: str, *, replays: bool = True) -> dict[Slot, Attempt]:
    """The latest attempt at each of the dataset's slots."""
    newest = _NEWEST if replays else _NEWEST.where(~_OTHER.c.record.contains('"replay":true'))
    ids = sa.select(newest.scalar_subquery()).select_from(slots).where(slots.c.dataset == dataset)
    return {each.slot: each for each in _read(session, _RECORDS.where(attempts.c.id.in_(ids)))}


def unresolved(session: Session, dataset: str, *, replays: bool) -> dict[Slot, Attempt]:
    """Each slot's latest replay, or latest other attempt, where that failed or diverged.

    An attempt that was frozen or blocked never got far enough to show whether a failure is over.
    """
    outcome = attempts.c.outcome
    newest = (
        sa.select(sa.func.max(attempts.c.id))
        .where(attempts.c.dataset == dataset, IS_REPLAY if replays else ~IS_REPLAY)
        .where(outcome.not_in([Outcome.FROZEN.value, Outcome.BLOCKED.value]))
        .group_by(attempts.c.partition)
        .correlate(None)
    )
    failed = outcome.in_([Outcome.FAILED.value, Outcome.DIVERGED.value])
    return {each.slot: each for each in _read(session, _RECORDS.where(attempts.c.id.in_(newest), failed))}


def of_run(session: Session, run_id: str) -> list[Attempt]:
    return list(_read(session, _RECORDS.where(attempts.c.run_id == run_id).order_by(attempts.c.id)))


def since(session: Session, start: datetime | None = None, pipeline: str | None = None) -> Iterator[Attempt]:
    """Attempts in the order in which they ended."""
    query = _RECORDS.order_by(attempts.c.id)
    if pipeline is not None:
        query = query.where(attempts.c.pipeline == pipeline)
    return _read(session, query if start is None else query.where(attempts.c.at >= start.timestamp()))


def _read(session: Session, query: sa.Executable) -> Iterator[Attempt]:
    """The key has a column, so a record does not repeat it. One of format 1 does, with the same value."""
    rows = session.execute(query).all()
    return (from_text(Attempt, f'{{"key":"{key}",{text[1:]}' if key else text) for key, text in rows)
