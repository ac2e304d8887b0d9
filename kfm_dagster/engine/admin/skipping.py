"""Giving up one outbox entry that a sink keeps refusing, so that the slot's later entries can go."""

from itertools import chain

from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import journal, outbox, slots
from kfm_dagster.ledger.outbox import Row
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import Refused
from kfm_dagster.model.journal import Began, Event, Received, Settled, Staged
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.outbox.dispatcher import delivery_locks
from kfm_dagster.outbox.sender import IN_THE_STORE
from kfm_dagster.outbox.sinks.heads import HeadSink
from kfm_dagster.outbox.sinks.registry import KeyRegistry

_LOCK_WAIT = 30


def skip(engine: Engine, sink: str, slot: Slot, asked: Asked) -> Row:
    """Drop the first entry that the slot owes the sink, and journal who did so and why."""
    if sink in IN_THE_STORE:
        raise Refused(
            f"{sink} keeps the store equal to the ledger, so none of its entries is skipped. "
            "Mend the store, then run: kfm outbox drain"
        )
    if any(each.name == sink and isinstance(each, KeyRegistry) for each in engine.receivers):
        raise Refused(
            f"{sink} would deny a key that was published, so none of its entries is skipped. "
            f"Mend it, then run: kfm outbox retry --sink {sink}"
        )
    with (
        engine.session() as session,
        session.locked(delivery_locks(slot, sink), _LOCK_WAIT),
        session.transaction(),
    ):
        state = slots.for_update(session, slot)
        owed = list(chain.from_iterable(outbox.undelivered(session, [sink], [slot])))
        if not owed:
            raise Refused(f"{slot} owes {sink} nothing. See: kfm outbox list --sink {sink}")
        row, later = owed[0], owed[1:]
        if _may_remove_copies(engine, session, row):
            raise Refused(
                f"The next entry of {slot} for {sink} withdraws, restricts or erases data, so it is never "
                f"skipped. Mend the sink, then run: kfm outbox retry --sink {sink}"
            )
        if row.last_error is None or row.status == "waiting":
            raise Refused(f"{sink} has not refused the next entry of {slot}. Try it with: kfm outbox drain")
        name = row.announcement().outbox_id if row.announces else f"entry-{row.position}"
        engine.append(session, slot, state, asked.to("skip", f"{sink} {name}"))
        outbox.forget(session, [row])
        # A follower's rows fail as a batch, so the later ones have not had a try of their own.
        for start in range(0, len(later), outbox.PAGE):
            outbox.mark(session, later[start : start + outbox.PAGE], "pending", 0)
    engine.deliver([slot])
    return row


def _may_remove_copies(engine: Engine, session: Session, row: Row) -> bool:
    events = {each.entry.position: each.entry.event for each in journal.entries(session, row.slot)}
    event = events[row.position]
    if row.announces:
        emitted = event.operation.emitted if isinstance(event, Settled) and event.operation else ()
        return _takes_back(event) and row.announcement().event_name not in {each.name for each in emitted}
    receiver = next((each for each in engine.receivers if each.name == row.sink), None)
    if receiver is None or isinstance(receiver, HeadSink):
        # Such a row stands for the slot's whole state, so it may carry a removal from any earlier entry.
        return any(
            _takes_back(each)
            for position, each in events.items()
            if position <= row.position and getattr(each, "action", None) not in ("skip", "invalidate")
        )
    return _takes_back(event)


def _takes_back(event: Event) -> bool:
    """True unless the event is of a kind that is known only to add."""
    match event:
        case Began() | Received() | Staged():
            return False
        case Settled(publication=None):
            return event.withdraws
        case Settled(publication=new) if new and new.artifact:
            restricts = event.relabelled and not new.public
            return event.withdraws or restricts or new.outcome is Outcome.ROLLED_BACK
    return True
