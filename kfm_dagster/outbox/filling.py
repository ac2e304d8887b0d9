"""Queueing for a key registry what was published without it: before it was added, or by other workers."""

from contextlib import suppress
from dataclasses import dataclass

from kfm_dagster.ledger import outbox
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.errors import Outage, UsageError
from kfm_dagster.model.names import path_segment
from kfm_dagster.model.text import from_text, to_text
from kfm_dagster.outbox.sinks.registry import KeyRegistry
from kfm_dagster.store.store import Store

# An entry's time is taken before its commit, and by its worker's clock. So this many seconds are seen again.
_OVERLAP = 600.0
_LOCK_WAIT = 600


@dataclass(frozen=True, slots=True)
class _Filled:
    """Every publication from before the time `until` has been queued for the registry at `url`."""

    url: str
    until: float


def fill(session: Session, store: Store, registry: KeyRegistry, *, gaps: bool) -> None:
    """Queue all history for a registry that is new. With `gaps`, also what a known one has missed."""
    # The registry's own entries report these, and the next call tries again.
    with suppress(UsageError, Outage, OSError):
        if not gaps and _filled(store, registry):
            return
        with session.locked([f"the filling of {registry.name}"], _LOCK_WAIT):
            known, until = _filled(store, registry), clock.now().timestamp() - _OVERLAP
            outbox.owe_publications(session, registry.name, known.until if known else None)
            if known is None or abs(until - known.until) > _OVERLAP:
                store.private.note(_key(registry.name), to_text(_Filled(registry.address(), until)).encode())


def refill(session: Session, store: Store, registry: KeyRegistry) -> int:
    """Queue all history again, as for a table that was emptied. Gives how many entries that is."""
    count = outbox.owe_publications(session, registry.name, None)
    with suppress(UsageError):
        filled = _Filled(registry.address(), clock.now().timestamp() - _OVERLAP)
        store.private.note(_key(registry.name), to_text(filled).encode())
    return count


def forget(store: Store, name: str) -> None:
    """A registry of this name is new again if it ever comes back."""
    store.private.delete(_key(name))


def _filled(store: Store, registry: KeyRegistry) -> _Filled | None:
    url = registry.address()
    with suppress(FileNotFoundError, ValueError):
        found = from_text(_Filled, store.private.read(_key(registry.name)))
        return found if found.url == url else None
    return None


def _key(name: str) -> str:
    return f"registries/{path_segment(name)}.json"
