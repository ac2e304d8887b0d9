"""A step's work on a `Fetch`: call its function once, and keep what that gives as the source's snapshot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from kfm_dagster.engine import outputs, snapshots, watched
from kfm_dagster.engine.step import Step
from kfm_dagster.engine.work import Work
from kfm_dagster.engine.writer import Writer
from kfm_dagster.ledger import history, slots
from kfm_dagster.model import failpoints, keys
from kfm_dagster.model.errors import NoResult, SourceError, UsageError
from kfm_dagster.model.names import path_segment
from kfm_dagster.model.records import Input, Operation, Revision, Slot
from kfm_dagster.model.retries import Retry
from kfm_dagster.model.state import SlotState
from kfm_dagster.store.staged import Staged


def last(state: SlotState, head: Operation | None) -> Revision | None:
    """What stands while nothing is new. A batch that an operator has turned down does not."""
    operation = state.undecided.operation if state.undecided else head
    return operation.recipe.source if operation else None


@dataclass
class Fetching:
    """One call of the function, for all the outputs' slots. `heads` are what it gets as `step.previous`."""

    writers: Sequence[Writer]
    work: Work
    heads: Mapping[Slot, Input | None]
    _given: list[Staged | None] = field(default_factory=list)
    _previous: Any = None

    def snapshot(self, writer: Writer, policy: Retry) -> Revision | None:
        """The slot's source, with its bytes in the store. None if the last one stands."""
        if not self._given:
            self._given.append(self._staged(writer.retrying(policy, self._call)))
            failpoints.reached("fetched")
        if (staged := self._given[0]) is None:
            # If it looked at the head, nothing is new since that, and a refused batch has been retracted.
            base = self.heads[writer.slot] if self._previous.was_asked_for else None
            made = history.operation(writer.session, base.key) if base else None
            if self._previous.was_asked_for and not made and slots.state(writer.session, writer.slot).waiting:
                raise NoResult("Its Fetch gives nothing now, so nothing was published.")
            return made.recipe.source if made else None
        slot = writer.slot
        read = Revision(slot=slot, uri=f"fetch://{path_segment(slot.dataset)}", snapshot=staged.artifact)
        snapshots.keep(writer, policy, read, staged)
        return read

    def _call(self) -> object:
        assert self.work.fetch
        self._previous = outputs.previous_of(self.writers, self.heads)
        step = Step(
            partition=self.work.partition or None,
            seed=keys.seed(self.work.slot),
            previous=self._previous,
            scratch=outputs.scratch_of(self.writers[0]),
        )
        token = watched.check_load.set(self._check_load)
        try:
            return self.work.fetch(step)
        finally:
            watched.check_load.reset(token)

    def _check_load(self, slot: Slot) -> None:
        """Nobody watches a `Fetch`, so only what is declared upstream can pass on its protection."""
        if slot not in self.heads and slot not in self._upstream and Slot(slot.dataset) not in self._upstream:
            raise UsageError(
                f"The Fetch of {self.work.slot} loads {slot}, whose protection would not reach the result. "
                "Name it in deps= or, in Airflow, in inlets=."
            )

    @cached_property
    def _upstream(self) -> set[Slot]:
        return {slot for each in self.work.upstreams() for slot in (each.slot, *each.behind)}

    def _staged(self, given: object) -> Staged | None:
        cleanup, store = self.writers[0].cleanup, self.writers[0].engine.store
        if given is None:
            return None
        if isinstance(given, bytes):
            return cleanup.enter_context(store.stage_stream([given], "fetched"))
        if isinstance(given, Path) and given.exists():
            return cleanup.enter_context(store.stage(given))
        what = "a path where there is nothing" if isinstance(given, Path) else f"a {type(given).__name__}"
        raise SourceError(
            f"The Fetch of {self.work.slot} gave {what}. It must give bytes, the Path of a file or folder, "
            "or None if nothing is new."
        )
