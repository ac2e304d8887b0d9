"""After a restore, owe again all that may not have arrived. Announcements keep their ids."""

from collections.abc import Iterator, Sequence

from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import journal
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.delivery import Delivery
from kfm_dagster.model.journal import Decided, Sealed
from kfm_dagster.model.records import Slot
from kfm_dagster.outbox import receipts
from kfm_dagster.outbox.announcements import announcements
from kfm_dagster.outbox.lineage import Lineage
from kfm_dagster.outbox.receivers import Follower, Sink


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
