"""After a restore or a repair, owe again all that may not have arrived. Announcements keep their ids."""

from collections.abc import Collection, Iterator, Sequence

from kfm_dagster.engine.core import QUICKLY, Engine
from kfm_dagster.ledger import journal, outbox, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.delivery import Delivery
from kfm_dagster.model.journal import Decided, Sealed
from kfm_dagster.model.records import Slot
from kfm_dagster.outbox import filling, receipts
from kfm_dagster.outbox.announcements import announcements
from kfm_dagster.outbox.dispatcher import dispatch
from kfm_dagster.outbox.lineage import Lineage
from kfm_dagster.outbox.receivers import Follower, Sink
from kfm_dagster.outbox.sender import IN_THE_STORE
from kfm_dagster.outbox.sinks.heads import HeadSink
from kfm_dagster.outbox.sinks.registry import KeyRegistry


def owe_again(engine: Engine, session: Session, slot: Slot, after: int) -> int:
    """For the slot's entries after this position. Gives how many deliveries that makes."""
    entries, count = list(journal.entries(session, slot)), 0
    events = (each.entry.event for each in entries)
    skipped = {each.subject for each in events if isinstance(each, Decided) and each.action == "skip"}
    for receiver in engine.receivers:
        owed = list(_ever_owed(engine, receiver, entries))
        names = [name for name, _, _ in owed]
        taken = receipts.last(engine.store, receiver.name, slot) if owed else None
        for name, position, delivery in owed[names.index(taken) + 1 if taken in names else 0 :]:
            if (
                position > after
                and not {f"{receiver.name} {name}", f"{receiver.name} entry-{position}"} & skipped
            ):
                journal.owe(session, slot, position, [delivery])
                count += 1
    return count


def show_heads_again(engine: Engine, session: Session, datasets: Collection[str]) -> None:
    """Make the catalogues and the sinks that hold heads match the ledger, and queue every key again."""
    for receiver in engine.receivers:
        if isinstance(receiver, HeadSink):
            for dataset in datasets:
                outbox.owe_every_slot(session, receiver.name, dataset)
        elif isinstance(receiver, KeyRegistry):
            filling.refill(session, engine.store, receiver)
        elif isinstance(receiver, Follower) and receiver.name == "catalogues":
            # It reads each slot from the ledger, so any one entry will do to name the slot.
            own = (slot for slot in slots.states(session) if slot.dataset in datasets)
            named = (next(journal.entries(session, slot), None) for slot in own)
            receiver.follow([sealed for sealed in named if sealed], session, engine.store)
    # A key record is never changed, so it waits for a delivery that applies today's declarations first.
    outside = [
        each
        for each in engine.receivers
        if each.name not in IN_THE_STORE and not isinstance(each, KeyRegistry)
    ]
    dispatch(session, engine.store, outside, seconds=QUICKLY)


def _ever_owed(
    engine: Engine, receiver: Sink | Follower, entries: Sequence[Sealed]
) -> Iterator[tuple[str, int, Delivery]]:
    """Each with the name that its receipt would have. Other followers are given the heads instead."""
    if isinstance(receiver, Lineage) and not receiver._local:
        wanted = (each for each in entries if receiver.wants(each.entry))
        yield from ((each.hash, each.entry.position, Delivery(receiver.name)) for each in wanted)
    elif not isinstance(receiver, Follower):
        for sealed in entries:
            for message in announcements(sealed, engine.store):
                yield message.outbox_id, sealed.entry.position, Delivery(receiver.name, message)
