"""Telling whether a request for a decision has been carried out before."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import journal, searches
from kfm_dagster.model.journal import Decided, Decision, Entry, Event, Settled
from kfm_dagster.model.records import Slot


@dataclass(frozen=True, slots=True)
class Request:
    """`form` is a digest of what is asked. `launch` is the same for a run and for all its retries."""

    form: str
    launch: str

    def __str__(self) -> str:
        return f"{self.form} {self.launch}"


@dataclass(frozen=True, slots=True)
class Taken:
    """A decision, at its place in a slot's journal."""

    slot: Slot
    position: int
    decision: Decided

    @property
    def launch(self) -> str:
        return (self.decision.request or "").partition(" ")[2]


@contextmanager
def alone(engine: Engine, request: Request) -> Iterator[list[Taken]]:
    """Wait for other launches of the same form, and give all that the form has decided, oldest first."""
    with engine.session() as session, session.locked([f"the form {request.form}"], engine.lock_timeout):
        found = _taken(searches.decisions_with(session, request.form))
        # A signature that is put on record decides nothing yet.
        yield [
            each
            for each in found
            if (each.decision.request or "").startswith(request.form) and each.decision.action != "sign"
        ]


def last(engine: Engine, slot: Slot, action: Decision) -> Taken | None:
    with engine.session() as session:
        found = _taken(each.entry for each in journal.entries(session, slot, kind="decided"))
    return next((each for each in reversed(found) if each.decision.action == action), None)


def since(engine: Engine, taken: Taken) -> list[Event]:
    """What has happened to the slot after the decision."""
    with engine.session() as session:
        entries = (each.entry for each in journal.entries(session, taken.slot))
        return [each.event for each in entries if each.position > taken.position]


def head_stands(engine: Engine, taken: Taken) -> bool:
    """Whether the slot still has the bytes that the decision gave it."""
    _, *later = (each for each in since(engine, taken) if isinstance(each, Settled))
    return not any(each.moved for each in later)


def _taken(entries: Iterable[Entry]) -> list[Taken]:
    return [
        Taken(each.slot, each.position, each.event) for each in entries if isinstance(each.event, Decided)
    ]
