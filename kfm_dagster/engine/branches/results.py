"""What a branch has computed, and what those results were built from, as its own ledger has it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter

from kfm_dagster.engine import previous
from kfm_dagster.engine.branches import own
from kfm_dagster.ledger import history, journal, maintenance, slots, stored
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Decided
from kfm_dagster.model.records import Operation, Outcome


@dataclass(frozen=True, slots=True)
class Result:
    """It is `latest` if it is a head or waits to become one. Any other only lies behind such a result."""

    operation: Operation
    latest: bool
    # Why no run may reuse it, whatever production holds.
    unfit: str | None = None


def results(session: Session) -> list[Result]:
    """Each comes after those that it was built from."""
    states = slots.states_of(session, own.slots(session))
    heads = history.head_operations(session, states)
    waiting = [each.waiting for each in states.values() if each.waiting]
    rejected = {each.operation.key for each in waiting if each.outcome is Outcome.REJECTED}
    accepted = {
        each.entry.event.subject
        for each in journal.entries(session, kind="decided")
        if each.entry.group == own.OWN
        and isinstance(each.entry.event, Decided)
        and each.entry.event.action == "accept"
    }
    made = {each.key for each in own.results(session)} | accepted
    latest = {e.key: e for e in (*heads.values(), *(one.operation for one in waiting)) if e.key in made}
    found = with_ancestors(session, latest)
    order = TopologicalSorter({key: built_from(each) & found.keys() for key, each in found.items()})
    return [
        Result(found[key], key in latest, _unfit(found[key], rejected, accepted))
        for key in order.static_order()
    ]


def built_from(operation: Operation) -> set[str]:
    """The keys of the operations that gave its inputs."""
    return {each.key for each in operation.recipe.all_inputs if each.key}


def with_ancestors(session: Session, operations: Mapping[str, Operation]) -> dict[str, Operation]:
    """The operations, and all in this ledger that they were built from, by key."""
    found, level, asked = dict(operations), list(operations.values()), set(operations)
    while wanted := {key for each in level for key in built_from(each)} - asked:
        asked |= wanted
        level = list(known(session, wanted))
        found |= {each.key: each for each in level}
    return found


def known(session: Session, keys: Collection[str]) -> Iterator[Operation]:
    for row in maintenance.operation_rows(session, keys).values():
        yield stored.read(session, Operation, row.record)


def _unfit(operation: Operation, rejected: Collection[str], accepted: Collection[str | None]) -> str | None:
    if operation.key in rejected:
        return "It was rejected on the branch."
    if operation.key in accepted:
        return "It was accepted on the branch, where no body gave it. Accept it in production, or let it run."
    if previous.is_used_by(operation):
        return "It is built on its own earlier version, and such a result is never reused."
    if not operation.is_repeatable or operation.recipe.reads is None:
        return "It is volatile, or rests on what cannot be checked, so every step runs its body."
    return None
