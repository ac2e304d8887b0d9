"""An incremental body is given each version of its inputs and source in turn, however many have come.

So is each body that feeds it, since a batch that one of those passed over would never arrive.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from kfm_dagster.engine import lifecycle, unseen, unseen_revisions
from kfm_dagster.engine.branches import drafts
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Upstream
from kfm_dagster.engine.work import Result, Work
from kfm_dagster.model import keys
from kfm_dagster.model.records import Outcome, Revision, Slot


def run(engine: Engine, works: Sequence[Work], known_partitions: Collection[str] = ()) -> list[Result]:
    """`lifecycle.run`, again and again while a slot has been given something that is not the latest."""
    first = works[0]
    if engine.branch and not first.replay:
        drafts.prepare(engine, works)
    if (
        first.replay
        or first.force
        or first.fetch
        or not (first.definition.reaches[0].mentions & {"previous", "load"} or _feeds(first))
    ):
        return lifecycle.run(engine, works, known_partitions)
    turns = [_Turn(engine, each) for each in works]
    ended: dict[Slot, Result] = {}
    while True:
        for result in lifecycle.run(engine, [each.as_work() for each in turns], known_partitions):
            slot, outcome = result.attempt.slot, result.attempt.outcome
            if slot not in ended or outcome is not Outcome.DUPLICATE:
                ended[slot] = result
        for turn in (each for each in turns if each.given):
            outputs = [ended[each.slot].attempt for each in turn.work.outputs]
            if turn.is_rejected_again({each.outcome for each in outputs}):
                turn.work.warn(f"{turn.work.slot} leaves out a batch that was rejected again.")
                for each in outputs:
                    del ended[each.slot]
            elif not all(each.outcome.ok for each in outputs):
                turn.work.warn(f"{turn.work.slot}: {turn.given}")
        behind = any(each.inputs or each.revision for each in turns)
        if not behind or not all(each.attempt.outcome.ok for each in ended.values()):
            return list(ended.values())
        turns = [each.following() for each in turns]


def _feeds(work: Work) -> bool:
    return any(each.definition.feeds for each in work.outputs)


@dataclass
class _Turn:
    """One run of a slot. It is asked under the slot's lock, and notes what it gave that is not the latest.

    What an earlier turn gave is not given again, even if it moved no head, as when it was rolled back.
    """

    engine: Engine
    work: Work
    earlier_inputs: list[Sequence[Upstream]] = field(default_factory=list)
    earlier_revisions: Sequence[Revision] = ()
    inputs: Sequence[Upstream] = ()
    revision: Revision | None = None
    # In words, what it gave; and the recipe of the result that stood rejected when the step began.
    given: str | None = None
    rejected: str | None = None

    def as_work(self) -> Work:
        first, *others = (
            replace(each, upstreams=self._upstreams, in_turn=self._source)
            for each in (self.work, *self.work.others)
        )
        return replace(first, others=others)

    def following(self) -> "_Turn":
        revisions = [self.revision] if self.revision else self.earlier_revisions
        return _Turn(self.engine, self.work, [*self.earlier_inputs, self.inputs], revisions)

    def is_rejected_again(self, outcomes: Collection[Outcome]) -> bool:
        """Whether an earlier step has failed for this very result, so that the later batches may go on."""
        return Outcome.REJECTED in outcomes and bool(self.rejected) and self.rejected == self._rejection()

    def _rejection(self) -> str | None:
        with self.engine.session() as session:
            operation = unseen.rejected(session, self.work.slot)
        return keys.recipe_key_of(operation) if operation else None

    def _note(self, given: str | None) -> None:
        self.given = given
        self.rejected = None if self.earlier_inputs else self._rejection()

    def _upstreams(self) -> Sequence[Upstream]:
        latest = self.work.upstreams()
        if not any(each.argument and each.in_ledger for each in latest):
            return latest
        feeds = _feeds(self.work)
        with self.engine.session() as session:
            found = unseen.at_next(
                session,
                [each.slot for each in self.work.outputs],
                latest,
                feeds=feeds,
                again=not self.earlier_inputs,
                given=[each for turn in self.earlier_inputs for each in turn],
                from_first=self.engine.store.exists if feeds or self.work.definition.is_incremental else None,
            )
        if list(found) == list(latest):
            return latest
        if not self.given:
            self._note(unseen.named(found, self.engine.branch))
        self.inputs = found
        return found

    def _source(self, latest: Revision) -> Revision:
        definition = self.work.definition
        if not latest.revision or definition.source is None:
            return latest
        with self.engine.session() as session:
            found = unseen_revisions.at_next(
                session,
                [each.slot for each in self.work.outputs],
                self.engine.anchored(definition.source),
                latest,
                given=self.earlier_revisions,
                from_first=definition.is_incremental,
                feeds=_feeds(self.work),
            )
        if found != latest:
            self._note(unseen_revisions.named(found, latest))
            self.revision = found
        return found
