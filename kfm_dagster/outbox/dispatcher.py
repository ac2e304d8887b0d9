"""Delivering the outbox: in each slot's order, to each receiver apart, by any number of dispatchers.

Receivers that write only to the store or the local disk are served together, in the caller's thread. Every
other receiver gets a thread and a connection of its own, so that the caller can walk away from it.
"""

import contextvars
import math
import random
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import compress

import sqlalchemy as sa

from kfm_dagster.ledger import journal, outbox
from kfm_dagster.ledger.outbox import Queue, Row
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.errors import LockLost
from kfm_dagster.model.records import Slot
from kfm_dagster.model.retries import Retry
from kfm_dagster.outbox.mirror import MIRROR
from kfm_dagster.outbox.old_versions import OLD_VERSIONS
from kfm_dagster.outbox.receivers import PUBLIC_COPIES, Follower, Sink
from kfm_dagster.outbox.sender import BACKOFF, CATALOGUES, IN_THE_STORE, TRIPS_AT, Sender
from kfm_dagster.store.store import Store

_SLOTS_AT_ONCE = 100
_NEAR = "the store"
# Seconds: for the call that is under way when the time is up; for one call, or for another dispatcher,
# when there is no limit; and for another dispatcher when public copies are owed.
_GRACE, _LONGEST_CALL, _LONGEST_WAIT, _PUBLIC_WAIT = 1.0, 600.0, 30.0, 600.0


def dispatch(
    session: Session,
    store: Store,
    receivers: Sequence[Sink | Follower],
    *,
    slots: Collection[Slot] | None = None,
    seconds: float | None = None,
    retry: Retry | None = None,
) -> int:
    """Deliver what is due, and say how many rows that was. Of `retry`, only the classifier is used."""
    names = [each.name for each in receivers]
    queues = outbox.queues(session) if slots is None else outbox.queues_of(session, names, slots)
    if not queues:
        return 0
    budget = math.inf if seconds is None else seconds
    policy = replace(BACKOFF, classify=retry.classify) if retry else BACKOFF
    now, deadline = clock.now().timestamp(), time.monotonic() + budget
    near: list[Sender] = []
    far: list[Sender] = []
    for receiver in receivers:
        own = [each for each in queues if each.sink == receiver.name]
        if due := {each.slot for each in own if (at := due_at(each, receiver)) is not None and at <= now}:
            local = receiver.name in IN_THE_STORE or getattr(receiver, "_local", False)
            finishes = local and (slots is not None or receiver.name == PUBLIC_COPIES)
            sender = Sender(
                receiver=receiver,
                store=store,
                retry=policy,
                breaker=own[0].breaker,
                due=due,
                deadline=math.inf if finishes else deadline,
            )
            (near if local else far).append(sender)
    _serve(session, near, _NEAR, _SLOTS_AT_ONCE, deadline)
    _serve_apart(session, far, budget)
    return sum(each.delivered for each in (*near, *far))


def due_at(queue: Queue, receiver: Sink | Follower) -> float | None:
    """When the queue may next be tried. None if it waits for `kfm outbox retry`."""
    if receiver.name == PUBLIC_COPIES:
        return 0.0
    paused = 0.0 if receiver.name in IN_THE_STORE else queue.breaker.open_until
    if _follows(receiver):
        # A new entry may be a withdrawal, so it brings the earlier ones along without their wait.
        return max(queue.earliest, paused) if queue.pending else None
    return None if queue.failed else max(queue.latest, paused)


def delivery_locks(slot: Slot, sink: str) -> list[str]:
    """While these are held, none of the slot's rows is on its way to the sink."""
    return [_lock(slot, _NEAR), _lock(slot, f"sink {sink}")]


def _lock(slot: Slot, lane: str) -> str:
    return f"delivery of {slot} to {lane}"


def _follows(receiver: Sink | Follower) -> bool:
    # An isinstance test against a protocol takes as long as a query.
    return hasattr(receiver, "follow") and hasattr(receiver, "wants")


def _serve(session: Session, senders: Sequence[Sender], lane: str, at_once: int, deadline: float) -> None:
    """Work through the senders' slots, coming back to those that another dispatcher has."""
    todo = sorted({slot for each in senders for slot in each.due})
    if any(each.breaker.failures >= TRIPS_AT for each in senders):
        # Probing always with one entry would keep the breaker open for ever if that entry is the trouble.
        random.SystemRandom().shuffle(todo)
    began, pause = time.monotonic(), 0.002
    while todo:
        busy: list[Slot] = []
        for start in range(0, len(todo), at_once):
            group = [slot for slot in todo[start : start + at_once] if _owed(senders, slot)]
            if not group:
                continue
            with session.locked_if_free([_lock(slot, lane) for slot in group]) as taken:
                busy += [slot for slot, free in zip(group, taken, strict=True) if not free]
                if ours := list(compress(group, taken)):
                    _deliver(session, senders, ours)
        now = time.monotonic()
        if now >= (began + _LONGEST_WAIT if deadline == math.inf else deadline):
            public = [each for each in senders if each.receiver.name == PUBLIC_COPIES]
            busy = [slot for slot in busy if _owed(public, slot) and now < began + _PUBLIC_WAIT]
        if todo := busy:
            time.sleep(pause := min(pause * 2, 0.1))


def _owed(senders: Sequence[Sender], slot: Slot) -> bool:
    return any(each.active and slot in each.due for each in senders)


def _deliver(session: Session, senders: Sequence[Sender], slots: Sequence[Slot]) -> None:
    """The caller holds the slots' locks, so what is read here is nobody else's to deliver."""
    names = {MIRROR, PUBLIC_COPIES, *(each.receiver.name for each in senders)}
    if OLD_VERSIONS in names:
        names.add(CATALOGUES)
    # For each slot, the first position that is not yet mirrored, or whose public copies are still owed.
    # A change that was announced, and then lost with the ledger, would come again under another id.
    unsafe: dict[Slot, int] = {}
    for page in outbox.undelivered(session, names, slots):
        parse = cache(partial(journal.parse, session))
        taken: list[Row] = []
        # The mirror comes first, or a restore could put back a copy that was removed for good reason.
        for name in (MIRROR, PUBLIC_COPIES):
            for sender in (each for each in senders if each.receiver.name == name):
                taken += sender.show(session, [row for row in page if row.sink == name], parse)
        copied = {row.id for row in taken}
        for row in page:
            if row.sink in (MIRROR, PUBLIC_COPIES) and row.id not in copied:
                unsafe.setdefault(row.slot, row.position)
        for sender in senders:
            if (name := sender.receiver.name) not in (MIRROR, PUBLIC_COPIES):
                rows = [row for row in page if row.sink == name]
                rows = [row for row in rows if row.position < unsafe.get(row.slot, math.inf)]
                if name == OLD_VERSIONS:
                    # A catalogue's document is an old version only once it has been replaced.
                    done = {row.id for row in taken}
                    behind = {row.slot for row in page if row.sink == CATALOGUES and row.id not in done}
                    rows = [row for row in rows if row.slot not in behind]
                if _follows(sender.receiver):
                    taken += sender.show(session, rows, parse)
                else:
                    sender.send(session, rows)
        outbox.forget(session, taken)
        if not any(each.active for each in senders):
            return


class _SenderThread(threading.Thread):
    def __init__(self, session: Session, sender: Sender) -> None:
        super().__init__(name=f"kfm outbox {sender.receiver.name}", daemon=True)
        self.session, self.sender = session, sender
        self.context = contextvars.copy_context()
        self.error: BaseException | None = None

    def run(self) -> None:
        sender = self.sender
        try:
            # If the ledger is lost, the rows stay as they are for the next dispatcher.
            with suppress(LockLost, sa.exc.DBAPIError), self.session.another() as own:
                self.context.run(_serve, own, [sender], f"sink {sender.receiver.name}", 1, sender.deadline)
        except BaseException as error:
            self.error = error

    def overdue(self) -> bool:
        now = time.monotonic()
        return now > min(self.sender.deadline + _GRACE, (self.sender.since or now) + _LONGEST_CALL)


def _serve_apart(session: Session, senders: Sequence[Sender], budget: float) -> None:
    if not senders:
        return
    # One call that never returns must not be followed by more, each with its thread and its connection.
    stuck = [each.sender for each in threading.enumerate() if isinstance(each, _SenderThread)]
    hanging = {(each.receiver.name, each.store.private.url("")) for each in stuck if each.abandoned}
    threads = [
        _SenderThread(session, each)
        for each in senders
        if (each.receiver.name, each.store.private.url("")) not in hanging
    ]
    for thread in threads:
        thread.sender.deadline = time.monotonic() + budget
        thread.start()
    for thread in threads:
        while thread.is_alive() and not thread.overdue():
            thread.join(0.1)
        if thread.is_alive():
            thread.sender.abandon(session)
        elif thread.error:
            raise thread.error
