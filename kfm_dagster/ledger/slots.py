"""Slots: their state and their fencing numbers."""

from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import groupby

import sqlalchemy as sa

from kfm_dagster.ledger.schema import at_slot, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import LockLost
from kfm_dagster.model.journal import CONTROLS, Declared
from kfm_dagster.model.records import Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.model.text import from_text

# Well under each database's limit on parameters.
_MOST_NAMED = 500

_STATES = sa.select(slots.c.record)
_TRIED = ~slots.c.record.contains('"only_staged":true')
_STATE = _STATES.where(at_slot(slots))
_OWN = sa.select(slots.c.fence, slots.c.record).where(at_slot(slots)).with_for_update()
# Both databases spell this alike. It makes the row if need be, and on Postgres locks it.
_TAKE = sa.text(
    "INSERT INTO kfm_slots (dataset, partition, fence, sequence, running, public, changed_at, record) "
    "VALUES (:d, :p, :raise, 0, 0, 0, 0, '{}') "
    "ON CONFLICT (dataset, partition) DO UPDATE SET fence = kfm_slots.fence + :raise RETURNING fence, record"
)


def named(slot: Slot) -> dict[str, str]:
    """The parameters that `at_slot` takes."""
    return {"d": slot.dataset, "p": slot.partition}


def rows_of(
    session: Session, query: sa.Select[str], table: sa.Table, wanted: Iterable[Slot]
) -> Iterator[tuple[Slot, str]]:
    """The query's rows for these slots of the table, with one statement for each dataset."""
    whole, some = _narrowed(query, table)
    for dataset, group in groupby(sorted(set(wanted)), key=lambda slot: slot.dataset):
        asked = {slot.partition: slot for slot in group}
        if len(asked) > _MOST_NAMED:
            rows = session.rows(whole, {"d": dataset})
        else:
            rows = session.rows(some, {"d": dataset, "partitions": list(asked)})
        yield from ((asked[partition], text) for text, partition in rows if partition in asked)


@cache
def _narrowed(query: sa.Select[str], table: sa.Table) -> tuple[sa.ClauseElement, sa.ClauseElement]:
    whole = query.add_columns(table.c.partition).where(table.c.dataset == sa.bindparam("d"))
    return whole, whole.where(table.c.partition.in_(sa.bindparam("partitions", expanding=True)))


def states_of(session: Session, wanted: Iterable[Slot]) -> dict[Slot, SlotState]:
    """Slots that have never been tried are left out."""
    return {slot: _parsed(text) for slot, text in rows_of(session, _STATES, slots, wanted)}


def state(session: Session, slot: Slot) -> SlotState:
    return _parsed(session.value(_STATE, named(slot)) or "{}")


def states(session: Session, dataset: str | None = None, *, staged: bool = False) -> dict[Slot, SlotState]:
    """Every slot that has been tried, of one dataset or of all, in order. With `staged`, those too."""
    chosen = slots.c.dataset != CONTROLS.dataset if dataset is None else slots.c.dataset == dataset
    chosen = chosen if staged else sa.and_(chosen, _TRIED)
    rows = session.execute(sa.select(slots.c.dataset, slots.c.partition, slots.c.record).where(chosen))
    return {
        Slot(name, partition): from_text(SlotState, text)
        for name, partition, text in sorted(map(tuple, rows))
    }


def datasets(session: Session) -> list[str]:
    query = sa.select(slots.c.dataset).distinct().where(slots.c.dataset != CONTROLS.dataset, _TRIED)
    return sorted(session.execute(query).scalars())


def running(session: Session) -> list[Slot]:
    """The slots in which a body has begun and not ended. Its process may be dead."""
    return [
        Slot(*row)
        for row in session.execute(sa.select(slots.c.dataset, slots.c.partition).where(slots.c.running == 1))
    ]


def public(session: Session, dataset: str) -> list[Slot]:
    """The dataset's slots whose head is public."""
    query = sa.select(slots.c.partition).where(slots.c.dataset == dataset, slots.c.public == 1)
    return [Slot(dataset, partition) for partition in session.execute(query).scalars()]


def raise_fence(session: Session, slot: Slot) -> tuple[int, SlotState]:
    """Shut out every earlier holder of the slot's lock."""
    [(fence, text)] = session.rows(_TAKE, {**named(slot), "raise": 1})
    return fence, _parsed(text)


def for_update(session: Session, slot: Slot, fence: int | None = None) -> SlotState:
    """The slot's state, which nobody else can change until this transaction ends."""
    [(current, text)] = session.rows(_OWN, named(slot)) or session.rows(_TAKE, {**named(slot), "raise": 0})
    if fence is not None and current != fence:
        raise LockLost(f"Another run took {slot} while this one was working on it.")
    return _parsed(text)


@lru_cache(maxsize=8)
def _parsed(text: str) -> SlotState:
    """A step reads the same few states again and again."""
    return from_text(SlotState, text)


def controls(session: Session) -> SlotState:
    """The freezes, purges, takedowns and overrides in force. Only an exclusive transaction changes them."""
    return state(session, CONTROLS)


def last_changes(session: Session) -> dict[Slot, float]:
    """Every slot whose head is public, with the time of its last journal entry."""
    query = sa.select(slots.c.dataset, slots.c.partition, slots.c.changed_at).where(slots.c.public == 1)
    return {Slot(dataset, partition): at for dataset, partition, at in session.execute(query).all()}


def declared(session: Session) -> dict[str, Declared]:
    """What is on record of each dataset's declaration."""
    found = states(session, CONTROLS.dataset)
    return {slot.partition: each.declared for slot, each in found.items() if each.declared}
