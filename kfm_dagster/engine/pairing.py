"""A ledger belongs to one store. A wrong pair, or a ledger that is behind, may only be read and restored."""

import uuid

from kfm_dagster.engine import claims
from kfm_dagster.engine.maintenance.wal import Wal
from kfm_dagster.ledger import maintenance, pair, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import StoreBehind, StoreOutage, WrongPair
from kfm_dagster.model.pairing import Pair
from kfm_dagster.model.text import from_text, to_text
from kfm_dagster.outbox import tips
from kfm_dagster.outbox.mirror import MIRROR
from kfm_dagster.store.store import Store

PAIR_KEY = "pair.json"
_SETTINGS = "correct KFM_LEDGER_URL or KFM_STORE_URL"


def check(session: Session, store: Store, *, bind: bool) -> None:
    """Raises WrongPair. With `bind`, a ledger and a store that have no id yet get one, if they fit."""
    (ours, mirrored), theirs = pair.with_mirrored(session), of_store(store)
    if ours is None or ours != theirs:
        if not bind:
            ours = _fitting(session, store)
        else:
            # Another process may be binding or restoring.
            with session.transaction(exclusive=True):
                pair.write(session, ours := _fitting(session, store))
            if of_store(store) != ours:
                _tell_store(session, store, ours)
    tips.check(session, store, ours)
    if store.has_own_public_place:
        try:
            claims.check(store, ours, take=bind)
        except StoreOutage as error:
            # A public place that is down takes no copy either. Private work goes on, and copies wait.
            if not error.down:
                raise
    if (file := mirrored.key) and not store.private.exists(file):
        raise StoreBehind(
            f"The store at {store.private.url('')} is behind its ledger, as after it was put back from a "
            "backup. It lacks a decision, so it may hold or show what was taken back.",
            "kfm verify --deep --repair",
        )


def _tell_store(session: Session, store: Store, ours: Pair) -> None:
    with session.transaction(exclusive=True):
        theirs = of_store(store)
        if pair.read(session) == ours and (theirs is None or _is_earlier(theirs, ours)):
            store.private.put(PAIR_KEY, to_text(ours).encode(), overwrite=theirs is not None)
        # Another ledger may have been quicker.
        _fitting(session, store)


def of_store(store: Store) -> Pair | None:
    try:
        return from_text(Pair, store.private.read(PAIR_KEY))
    except FileNotFoundError:
        return None
    except ValueError:
        raise WrongPair(
            f"{store.private.url(PAIR_KEY)} is damaged.", "delete it, and run: kfm restore"
        ) from None


def _fitting(session: Session, store: Store) -> Pair:
    """The pair that both must have."""
    ours, theirs, name = pair.read(session), of_store(store), store.private.url("")
    if theirs is None:
        refuse_other_store(session, store, wal := Wal(store))
        for slot in list(wal.links):
            if ahead := wal.after(slot, slots.state(session, slot).hash):
                raise tips.behind(f"from {ahead[-1].at:%Y-%m-%d %H:%M} UTC")
        return ours or Pair(uuid.uuid4().hex)
    if ours is None:
        raise WrongPair(
            f"The store at {name} belongs to another ledger, or to a later state of this one.",
            f"{_SETTINGS}. If that ledger is lost, run: kfm restore",
        )
    if ours.store != theirs.store:
        raise another_store(store)
    if ours != theirs and not _is_earlier(theirs, ours):
        raise WrongPair(
            f"The ledger was retired by a restore of the store at {name}.",
            "use the ledger that was restored then. If that is lost, run: kfm restore",
        )
    return ours


def _is_earlier(theirs: Pair, ours: Pair) -> bool:
    """Whether the store has only missed some restores, as when it was put back from a backup."""
    return theirs.store == ours.store and theirs.restores == ours.restores[: len(theirs.restores)]


def refuse_other_store(session: Session, store: Store, wal: Wal) -> None:
    """A store with no id is the ledger's if it has any of what the ledger has mirrored."""
    pending = maintenance.pending(session, MIRROR)
    mirrored = {
        slot: digest for slot, digest in maintenance.first_hashes(session).items() if (slot, 1) not in pending
    }
    if mirrored and not any(digest in wal.links.get(slot, ()) for slot, digest in mirrored.items()):
        raise another_store(store)


def another_store(store: Store) -> WrongPair:
    return WrongPair(
        f"The ledger belongs to another store than the one at {store.private.url('')}.",
        f"{_SETTINGS}. If the ledger's store is lost for good, point at an empty one and run: "
        "kfm restore --new-store. If this store is the right one, point at an empty ledger and run: "
        "kfm restore",
    )
