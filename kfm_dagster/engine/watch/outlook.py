"""Whether the ledger shows work to do in a slot."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.stages.admission import must_wait
from kfm_dagster.engine.stages.inputs import inherited
from kfm_dagster.engine.stages.tighten import tightening
from kfm_dagster.engine.stages.triggers import covers, on_the_web, stamped, trigger
from kfm_dagster.engine.watch.survey import Seen
from kfm_dagster.engine.work import Definition
from kfm_dagster.ledger import attempts, slots
from kfm_dagster.model import clock
from kfm_dagster.model.records import Attempt, Input, Outcome, Revision, Slot
from kfm_dagster.model.state import SlotState

# How often a file is fetched whose server cannot prove that it is the same.
POLL = timedelta(hours=1)
# How many of a dataset's heads are looked for in the store, each time.
SPOT_CHECKS = 10
_UNTRIED = SlotState()


@dataclass(frozen=True, slots=True)
class Need:
    """An `urgent` need is to tighten a label, which waits for nothing."""

    trigger: str
    urgent: bool = False


class Outlook:
    """One dataset as the ledger has it now. The heads of `suspects` are looked for in any case."""

    def __init__(self, engine: Engine, definition: Definition, suspects: Collection[str] = ()) -> None:
        self._engine, self._definition = engine, definition
        with engine.session() as session:
            self._controls = slots.controls(session)
            self._attempts = attempts.latest(session, definition.dataset, triggered=True)
            self.states = slots.states(session, definition.dataset)
            self.frozen = must_wait(engine, session, definition)
        partitions = [slot.partition for slot in self.states]
        self._checked = {*suspects, *random.sample(partitions, min(SPOT_CHECKS, len(partitions)))}

    def need(self, slot: Slot, seen: Seen | None, inputs: Sequence[Input]) -> Need | None:
        state, last = self.states.get(slot, _UNTRIED), self._attempts.get(slot)
        chosen = seen.chosen if seen else None
        wanted = stamped(trigger(self._definition, state, chosen, inputs), seen.stamp if seen else None)
        if last and covers(last.trigger, wanted) and not self._unfinished(last, state, chosen):
            return None
        label = chosen.care_label if chosen else None
        if tightening(self._definition, state, inherited(inputs), label):
            return Need(wanted, urgent=True)
        return None if self.frozen or (self._definition.source and not seen) else Need(wanted)

    def cheap_to_repeat(self, slot: Slot) -> bool:
        """Whether a step that finds nothing new would end well, and without running the body."""
        last, definition = self._attempts.get(slot), self._definition
        return not (self.frozen or definition.plain or definition.volatile or (last and not last.outcome.ok))

    def _unfinished(self, last: Attempt, state: SlotState, chosen: Revision | None) -> bool:
        if last.outcome is Outcome.FAILED:
            return bool(self._definition.retry or self._engine.retry or not last.protection.guarded)
        if last.outcome is Outcome.FROZEN:
            return True
        unproven = chosen and on_the_web(chosen) and not chosen.stamp
        blind = last.trigger == stamped(last.trigger, None)
        if unproven and (last.outcome.ok or blind) and clock.now() - last.at > POLL:
            return True
        return self._lost(last, state)

    def _lost(self, last: Attempt, state: SlotState) -> bool:
        """Whether the last result has gone from the head or the store, though nobody has ruled it out."""
        if last.checksum is None or last.outcome is Outcome.REVOKED:
            return False
        barred = last.checksum in state.revoked and last.checksum not in state.revoked_with_input
        if barred or self._controls.decisions("purge", last.checksum):
            return False
        if state.artifact is None or state.artifact.checksum != last.checksum:
            return True
        return last.slot.partition in self._checked and not self._engine.store.intact(state.artifact)
