"""Sinks whose copies are a promotion to production, so that a new head may have to wait."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from typing import Self

from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Sealed
from kfm_dagster.model.records import Outcome, Publication, Slot
from kfm_dagster.model.rules import versions_by_bytes
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.receivers import Waits
from kfm_dagster.outbox.sinks.heads import HeadSink
from kfm_dagster.store.store import Store

# Why the sink may not promote the slot's head now, or None.
WhyNot = Callable[["PromotingSink", Session, Slot, SlotState], str | None]


class PromotingSink(HeadSink):
    """Only what adds has to wait. What may no longer be there is removed first."""

    require_telemetry = False
    # An engine gives its checks to `under`.
    _why_not: WhyNot = staticmethod(lambda *_: None)

    @abstractmethod
    def held(self, slot: Slot) -> str | None:
        """The checksum of the slot's copy, if it has one."""

    def under(self, why_not: WhyNot) -> Self:
        """The same sink, with the engine's checks."""
        checked = copy(self)
        checked._why_not = why_not
        return checked

    def follow(self, entries: Sequence[Sealed], session: Session, store: Store) -> None:
        for slot in sorted({each.entry.slot for each in entries}):
            state, controls = slots.state(session, slot), slots.controls(session)
            head = self._allowed(state.head, state, controls)
            if not (head and (cause := self._why_not(self, session, slot, state))):
                self.hold(slot, head, store)
                continue
            held = self.held(slot)
            version = versions_by_bytes(history.of_slot(session, slot)).get(held) if held else None
            stays = self._allowed(version, state, controls)
            if _ends_with(head, held, stays):
                self.hold(slot, head, store)
                continue
            # This also drops what a promotion that was cut short has left.
            self.hold(slot, stays, store)
            raise Waits(cause)


def _ends_with(head: Publication, held: str | None, stays: Publication | None) -> bool:
    """Whether taking the head promotes nothing new: it is there, or a rollback puts it in a copy's place."""
    if held is None or head.artifact is None:
        return False
    return held == head.artifact.checksum or (stays is None and head.outcome is Outcome.ROLLED_BACK)
