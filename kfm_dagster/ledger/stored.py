"""Reading and writing records whose long lists of inputs are in the ledger's table of parts."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, proxy

import sqlalchemy as sa

from kfm_dagster.ledger.schema import input_lists
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.input_lists import BRANCH, Lists, Part, missing, names_in
from kfm_dagster.model.records import Slot

Record = TypeVar("Record")

_MOST_NAMED = 5000
_NAMED = input_lists.c.name.in_(sa.bindparam("names", expanding=True))
_TEXTS = sa.select(input_lists.c.name, input_lists.c.record)
_NAMED_TEXTS = _TEXTS.where(_NAMED)
_NAMES = sa.select(input_lists.c.name, sa.null()).where(_NAMED)
_ADD = input_lists.insert()
_lists: WeakKeyDictionary[Session, Lists] = WeakKeyDictionary()


def lists(session: Session) -> Lists:
    if (found := _lists.get(session)) is None:
        _lists[session] = found = Lists(partial(_by_name, proxy(session), _NAMED_TEXTS))
    return found


def read(session: Session, kind: type[Record], text: str) -> Record:
    return lists(session).read(kind, text)[0]


def read_all(session: Session, kind: type[Record], texts: Collection[str]) -> list[Record]:
    lists(session).expect(texts)
    return [read(session, kind, text) for text in texts]


def keep(session: Session, slot: Slot, tops: Iterable[Part]) -> None:
    """Add the parts that the ledger lacks, in the transaction that adds the slot's record."""
    if new := missing(tops, partial(_by_name, session, _NAMES)):
        first = {"dataset": slot.dataset, "partition": slot.partition}
        session.execute(_ADD, [{"name": each.name, "record": each.text, **first} for each in new])


def lists_with(session: Session, texts: Sequence[str]) -> set[str]:
    """The names of the parts that hold any of the texts, and of all the parts above those."""
    holds = sa.or_(*(input_lists.c.record.contains(each, autoescape=True) for each in texts))
    found = set(session.execute(sa.select(input_lists.c.name).where(holds)).scalars())
    branches = session.execute(_TEXTS.where(input_lists.c.record.startswith(BRANCH))).all() if found else []
    below = {name: names_in(text) for name, text in branches}
    while above := {name for name in below.keys() - found if not found.isdisjoint(below[name])}:
        found |= above
    return found


def _by_name(session: Session, query: sa.Executable, wanted: Collection[str]) -> dict[str, Any]:
    names = list(wanted)
    return {
        row[0]: row[1]
        for start in range(0, len(names), _MOST_NAMED)
        for row in session.execute(query, {"names": names[start : start + _MOST_NAMED]})
    }
