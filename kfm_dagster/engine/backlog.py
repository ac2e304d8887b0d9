"""An incremental body is given each version of its inputs in turn, however many came since it last ran."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial

from kfm_dagster.engine import lifecycle, previous
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Upstream
from kfm_dagster.engine.inputs import as_input
from kfm_dagster.engine.work import Result, Work
from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.records import Input, Outcome, Slot


def run(engine: Engine, works: Sequence[Work], known_partitions: Collection[str] = ()) -> list[Result]:
    """`lifecycle.run`, again and again while a slot has been given an input that is not the latest."""
    first = works[0]
    if (
        first.replay
        or first.force
        or first.fetch
        or not first.definition.reaches[0].mentions & {"previous", "load"}
    ):
        return lifecycle.run(engine, works, known_partitions)
    given: dict[Slot, list[Sequence[Upstream]]] = {each.slot: [] for each in works}
    behind: set[Slot] = set()

    def upstreams(work: Work) -> Sequence[Upstream]:
        latest = work.upstreams()
        found = _next(engine, work.slot, latest)
        # A version that moved no head, as one whose result was rolled back, is not given a second time.
        if found == latest or found in given[work.slot][:-1]:
            return latest
        behind.add(work.slot)
        given[work.slot][-1] = found
        return found

    ended: dict[Slot, Result] = {}
    while True:
        behind.clear()
        for each in given.values():
            each.append(())
        turn = [_with_upstreams(each, partial(upstreams, each)) for each in works]
        for result in lifecycle.run(engine, turn, known_partitions):
            slot, outcome = result.attempt.slot, result.attempt.outcome
            if slot not in ended or outcome is not Outcome.DUPLICATE:
                ended[slot] = result
        if not behind or not all(each.attempt.outcome.ok for each in ended.values()):
            return list(ended.values())


def _with_upstreams(work: Work, upstreams: partial[Sequence[Upstream]]) -> Work:
    return replace(
        work, upstreams=upstreams, others=[replace(each, upstreams=upstreams) for each in work.others]
    )


def _next(engine: Engine, slot: Slot, upstreams: Sequence[Upstream]) -> Sequence[Upstream]:
    """Each input at the first version that the slot has not seen. It is asked under the slot's lock."""
    if not any(each.argument and each.in_ledger for each in upstreams):
        return upstreams
    with engine.session() as session:
        state = slots.state(session, slot)
        head = history.operation(session, state.head.key) if state.head else None
        if head is None or not previous.is_used_by(head):
            return upstreams
        # A version whose result was rejected has had its turn.
        last = (
            state.waiting.operation if state.waiting and state.waiting.outcome is Outcome.REJECTED else head
        )
        seen = {
            (each.argument, each.slot): each for each in last.recipe.inputs if each.argument and each.artifact
        }
        undone = [each.at for each in history.of_slot(session, slot) if each.outcome is Outcome.ROLLED_BACK]
        return [
            replace(each, read=_after(session, read, max(undone, default=None)))
            if (read := seen.get((each.argument, each.slot))) and each.slot.dataset != slot.dataset
            else each
            for each in upstreams
        ]


def _after(session: Session, seen: Input, rolled_back: datetime | None) -> Input | None:
    """None if the next version is the latest. What a rollback of either slot has undone stays undone."""
    versions = history.of_slot(session, seen.slot, seen.sequence)
    undone = max((at for at, each in enumerate(versions) if each.outcome is Outcome.ROLLED_BACK), default=-1)
    state = slots.state(session, seen.slot)
    for at, each in enumerate(versions):
        if at <= undone or each.artifact is None or each.artifact.same_content(seen.artifact):
            continue
        if (rolled_back and each.at < rolled_back) or state.decisions("purge", each.artifact.checksum):
            continue
        if all(each.artifact.same_content(later.artifact) for later in versions[at:]):
            return None
        return previous.marked(state, as_input(Upstream(argument=seen.argument, slot=seen.slot), each))
    return None
