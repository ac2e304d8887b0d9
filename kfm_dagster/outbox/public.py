"""Keeping `public/` equal to what the ledger allows there."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import failpoints
from kfm_dagster.model.journal import CONTROLS, Decided, Entry, Sealed, Settled
from kfm_dagster.model.names import slot_path
from kfm_dagster.model.records import Artifact, Publication, Slot
from kfm_dagster.outbox.receivers import PUBLIC_COPIES
from kfm_dagster.store.store import Store

_LOCK_WAIT = 600


def public_folder(slot: Slot) -> str:
    return f"data/{slot_path(slot)}/"


def public_key(slot: Slot, artifact: Artifact, store: Store) -> str:
    """Each slot has copies of its own, so that withdrawing one slot's leaves the others'."""
    return public_folder(slot) + artifact.checksum.partition(":")[2] + store.suffix(artifact)


def published_uri(publication: Publication, store: Store) -> str | None:
    if publication.artifact is None:
        return None
    if publication.public:
        return store.public.url(public_key(publication.slot, publication.artifact, store))
    return store.uri(publication.artifact)


def allowed(session: Session, store: Store, slot: Slot, after: int = 0) -> dict[str, Artifact]:
    """The public copies that the slot's publications after number `after` should have, by key."""
    state = slots.state(session, slot)
    return {
        public_key(slot, each.artifact, store): each.artifact
        for each in history.of_slot(session, slot, max(after, state.withdrawn_through))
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
                if blob.key not in wanted:
                    store.public.delete(blob.key)
        failpoints.reached("public.before_copy")
        for key, artifact in wanted.items():
            if not store.public.exists(key) and store.intact(artifact):
                store.copy_to(artifact, store.public, key)


class PublicCopies:
    name = PUBLIC_COPIES

    def wants(self, entry: Entry) -> bool:
        match entry.event:
            case Settled(publication=new, withdraws=withdraws):
                return withdraws or bool(new and new.public)
            case Decided(action="purge"):
                return entry.slot != CONTROLS
        return False

    def follow(self, entries: Sequence[Sealed], session: Session, store: Store) -> None:
        since: dict[Slot, int] = {}
        for sealed in entries:
            slot, event = sealed.entry.slot, sealed.entry.event
            only_adds = isinstance(event, Settled) and not event.withdraws and event.publication
            after = only_adds.sequence - 1 if only_adds else 0
            since[slot] = min(after, since.get(slot, after))
            if isinstance(event, Decided) and event.subject:
                # The decision is on record first, so a crash before this point leaves the erasure owed.
                with session.transaction():
                    if in_force := slots.controls(session).decisions("purge", event.subject):
                        store.erase(event.subject)
                if in_force:
                    # This hashes every temporary file, so it does not hold the controls.
                    store.erase_staged([event.subject])
        for slot, after in since.items():
            reconcile(session, store, slot, after)
