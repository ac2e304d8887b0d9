"""The two kinds of receiver that the outbox delivers to. Each has a name, under which it is tracked."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from kfm_dagster.ledger.session import Session
from kfm_dagster.model.delivery import OutboxEntry
from kfm_dagster.model.journal import Entry, Sealed
from kfm_dagster.store.store import Store

# The follower that keeps `public/`. Nothing about a slot is sent to others while it has work to do there.
PUBLIC_COPIES = "public"


class Waits(Exception):
    """A follower has done all that it may for now, and says why the rest waits. This is no failure."""


@runtime_checkable
class Sink(Protocol):
    """Takes announcements, at least once each, in each slot's order. It raises if one was not taken."""

    @property
    def name(self) -> str: ...

    def send(self, entry: OutboxEntry) -> None: ...


@runtime_checkable
class Follower(Protocol):
    """Keeps something outside the ledger in step with the journal. It may be shown an entry twice."""

    @property
    def name(self) -> str: ...

    def wants(self, entry: Entry) -> bool: ...

    def follow(self, entries: Sequence[Sealed], session: Session, store: Store) -> None: ...
