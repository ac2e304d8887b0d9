"""Sinks that hold a copy of each slot's head."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from kfm_dagster.ledger import slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Entry, Sealed, Settled
from kfm_dagster.model.labels import combined
from kfm_dagster.model.names import path_segment
from kfm_dagster.model.records import Publication, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.public import changes_copies
from kfm_dagster.store.store import Store

NOT_PUBLIC = ("unlabelled", "sensitive", "restricted", "sovereign")


class HeadSink(ABC):
    """An entry only says which slot to look at. So repeats, rollbacks and withdrawals all end alike."""

    name: str
    # The kinds of data that are not public, and may be copied all the same.
    allow: Collection[str] = ()

    @abstractmethod
    def hold(self, slot: Slot, head: Publication | None, store: Store) -> None:
        """Make the slot's copy that of `head`, or remove it."""

    def wants(self, entry: Entry) -> bool:
        match entry.event:
            case Settled(publication=new, withdraws=withdraws):
                return withdraws or new is not None
        return changes_copies(entry)

    def follow(self, entries: Sequence[Sealed], session: Session, store: Store) -> None:
        for slot in sorted({each.entry.slot for each in entries}):
            state = slots.state(session, slot)
            self.hold(slot, self._allowed(state.head, state, slots.controls(session)), store)

    def _allowed(
        self, version: Publication | None, state: SlotState, controls: SlotState
    ) -> Publication | None:
        """The version, if the sink may have a copy of it now."""
        if version is None or (artifact := version.artifact) is None:
            return None
        if any(each.decisions("purge", artifact.checksum) for each in (state, controls)):
            return None
        if version.public:
            return version if state.exposes(version) else None
        protection = combined([version.protection, state.marked(version.sequence)])
        taken_down = controls.decisions("takedown", *protection.takedowns)
        if taken_down or version.rejected or artifact.checksum in state.revoked:
            return None
        kinds = {protection.label or "unlabelled", *("sovereign" for _ in protection.sovereignty)}
        return version if all(kind in self.allow for kind in kinds) else None


def stem(slot: Slot) -> str:
    """A readable name for the slot's file. Its folder is what tells it from every other slot's."""
    names = (slot.dataset, slot.partition)
    return "_".join(path_segment(name).partition(".")[0] for name in names if name)
