"""An incremental asset, and the steps that feed it, go back to production's heads together.

Each of them takes its batches in turn. One that went back alone would be given a batch twice, or never.
"""

from collections.abc import Callable, Collection, Iterable

from kfm_dagster.engine.branches import own
from kfm_dagster.engine.branches.inherit import Inheritance
from kfm_dagster.ledger import history
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.records import Operation, Slot


def start_again(session: Session, inheritance: Inheritance, roots: Collection[Slot], reason: str) -> None:
    """The slots get production's heads. So do their bodies' other outputs, and all that is built on them."""
    readers: dict[Slot, set[Slot]] = {}
    for slot, head in history.head_operations(session, inheritance.touched).items():
        others = (Slot(dataset, slot.partition) for dataset, _ in head.outputs)
        for each in (*_read_by(head), *others):
            readers.setdefault(each, set()).add(slot)
    for slot in _reached(roots, lambda level: (one for each in level for one in readers.get(each, ()))):
        if inheritance.has_own_head(slot):
            inheritance.rejoin(slot, reason)


def follow(session: Session, inheritance: Inheritance, merged: Collection[Slot]) -> None:
    """These incremental slots have a new head of production's, which stands for no version of the branch's.

    It would be given only the latest of those, so a step that has made several makes them again.
    """

    def inputs(level: Collection[Slot]) -> Iterable[Slot]:
        return (one for each in history.head_operations(session, level).values() for one in _read_by(each))

    feeding = (each for each in _reached(merged, inputs) if each in inheritance.touched)
    ahead = [each for each in feeding if len(own.lead(session, each)) > 1]
    if ahead:
        start_again(session, inheritance, ahead, "Production has taken later batches.")


def _read_by(operation: Operation) -> list[Slot]:
    return [each.slot for each in operation.recipe.inputs if each.argument]


def _reached(roots: Iterable[Slot], beyond: Callable[[Collection[Slot]], Iterable[Slot]]) -> list[Slot]:
    """The roots and all that lies beyond them, nearest first."""
    found, level = dict[Slot, None](), sorted(set(roots))
    while level:
        found |= dict.fromkeys(level)
        level = sorted(set(beyond(level)) - found.keys())
    return list(found)
