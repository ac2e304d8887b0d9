"""An incremental body is given each version of its inputs in turn, however many came since it last ran."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from kfm_dagster.engine import lifecycle, unseen
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Upstream
from kfm_dagster.engine.work import Result, Work
from kfm_dagster.model.records import Outcome, Slot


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
        found = _next(engine, work, latest)
        # A version that moved no head, as one whose result was rolled back, is not given a second time.
        if list(found) == list(latest) or found in given[work.slot][:-1]:
            return latest
        behind.add(work.slot)
        work.warn(f"{work.slot}: {unseen.named(found)}")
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


def _next(engine: Engine, work: Work, upstreams: Sequence[Upstream]) -> Sequence[Upstream]:
    """It is asked under the slots' locks."""
    if not any(each.argument and each.in_ledger for each in upstreams):
        return upstreams
    with engine.session() as session:
        return unseen.at_next(session, [each.slot for each in work.outputs], upstreams)
