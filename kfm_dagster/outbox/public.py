"""Keeping `public/` equal to what the ledger allows there."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import failpoints
from kfm_dagster.model.journal import Decided, Entry, Protected, Sealed, Settled
from kfm_dagster.model.names import path_segment, slot_path
from kfm_dagster.model.records import Artifact, Outcome, Publication, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.receivers import PUBLIC_COPIES
from kfm_dagster.store.store import Store

_LOCK_WAIT = 600


def public_folder(slot: Slot) -> str:
    return f"data/{slot_path(slot)}/"


def public_key(slot: Slot, artifact: Artifact, store: Store) -> str:
    """Each slot has copies of its own, so that withdrawing one slot's leaves the others'."""
    return public_folder(slot) + artifact.checksum.partition(":")[2] + store.suffix(artifact)


def is_copy(key: str) -> bool:
    """Whether a public file is named as our copies are."""
    return bool(re.fullmatch(r"data/[^/]+/[^/]+/[0-9a-f]{64}(\.[A-Za-z0-9]+){0,2}", key))


def error_key(slot: Slot) -> str:
    """Where the private store has the text of the slot's last error."""
    return f"errors/{slot_path(slot)}.txt"


def changes_copies(entry: Entry) -> bool:
    """Whether an entry that moves no head may change which of its slot's versions can be copied."""
    event = entry.event
    decided = isinstance(event, Decided) and event.action in ("purge", "unpurge", "retire", "reinstate")
    return bool(entry.slot.dataset) and (decided or isinstance(event, Protected))


def published_uri(publication: Publication, store: Store) -> str | None:
    if publication.artifact is None:
        return None
    if publication.public:
        return store.public.url(public_key(publication.slot, publication.artifact, store))
    return store.uri(publication.artifact)


def allowed(session: Session, store: Store, slot: Slot, after: int = 0) -> dict[str, Artifact]:
    """The public copies that the slot's publications after number `after` should have, by key."""
    state = slots.state(session, slot)
    return copies_of(store, state, history.of_slot(session, slot, max(after, state.withdrawn_through)))


def copies_of(store: Store, state: SlotState, publications: Iterable[Publication]) -> dict[str, Artifact]:
    return {
        public_key(each.slot, each.artifact, store): each.artifact
        for each in publications
        if each.artifact and state.exposes(each)
    }


def copies_locked(session: Session, slot: Slot) -> AbstractContextManager[None]:
    return session.locked([f"the public copies of {slot}"], _LOCK_WAIT)


def reconcile(session: Session, store: Store, slot: Slot, after: int = 0) -> None:
    """Make the slot's public copies. With `after` 0, also remove those that should not be there."""
    # The ledger is read under this lock, so a slow copier cannot put back what was withdrawn meanwhile.
    with copies_locked(session, slot):
        wanted = allowed(session, store, slot, after)
        if not after:
            for blob in list(store.public.list(public_folder(slot))):
                if blob.key not in wanted and is_copy(blob.key):
                    store.public.delete(blob.key)
        failpoints.reached("public.before_copy")
        for key, artifact in wanted.items():
            if not store.public.exists(key) and store.intact(artifact):
                store.copy_to(artifact, store.public, key)


class PublicCopies:
    name = PUBLIC_COPIES

    def wants(self, entry: Entry) -> bool:
        match entry.event:
            case Settled(outcome=Outcome.REBUILT):
                return True
            case Settled(publication=new, withdraws=withdraws):
                return withdraws or bool(new and new.public)
        return changes_copies(entry)

    def follow(self, entries: Sequence[Sealed], session: Session, store: Store) -> None:
        since: dict[Slot, int] = {}
        for sealed in entries:
            slot, event = sealed.entry.slot, sealed.entry.event
            only_adds = isinstance(event, Settled) and not event.withdraws and event.publication
            after = only_adds.sequence - 1 if only_adds else 0
            since[slot] = min(after, since.get(slot, after))
            if isinstance(event, Decided) and event.action == "purge" and event.subject:
                store.private.delete(error_key(slot))
                # The decision is on record first, so a crash before this point leaves the erasure owed.
                with session.transaction():
                    if in_force := slots.controls(session).decisions("purge", event.subject):
                        store.erase(event.subject)
                if in_force:
                    # This hashes every temporary file, so it does not hold the controls.
                    store.erase_staged([event.subject])
        for slot, after in since.items():
            reconcile(session, store, slot, after)


def remove_returned(session: Session, store: Store, dataset: str) -> None:
    """Remove withdrawn copies that are there again, as after the public place was put back from a backup."""
    folders = defaultdict(set)
    for key in filter(is_copy, (each.key for each in store.public.list(f"data/{path_segment(dataset)}/"))):
        folders[key.rpartition("/")[0] + "/"].add(key)
    for slot, state in slots.states(session, dataset).items() if folders else ():
        withdrew = state.withdrawn_through or state.marks or state.revoked or state.retired or state.standing
        doubtful = withdrew or not (state.head and state.head.public)
        if (
            doubtful
            and (found := folders.get(public_folder(slot)))
            and found - allowed(session, store, slot).keys()
        ):
            reconcile(session, store, slot)
