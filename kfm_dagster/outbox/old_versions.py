"""Erasing what a versioned bucket keeps of purged artifacts and of withdrawn public copies.

This has a queue of its own, so that a bucket which forbids it holds up no withdrawal.
"""

from collections.abc import Collection, Iterable, Sequence

from kfm_dagster.ledger import slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import CONTROLS, Decided, Entry, Sealed, Settled
from kfm_dagster.model.records import Slot
from kfm_dagster.outbox.public import changes_copies, error_key, public_folder
from kfm_dagster.provenance.listing import CATALOG_KEY, DCAT_KEY, collection_key, distributions_key, item_key
from kfm_dagster.store.s3 import S3Blobs
from kfm_dagster.store.store import Store

OLD_VERSIONS = "old_versions"


class OldVersions:
    name = OLD_VERSIONS

    def wants(self, entry: Entry) -> bool:
        if isinstance(entry.event, Settled):
            return entry.event.withdraws
        return changes_copies(entry)

    def follow(self, entries: Sequence[Sealed], session: Session, store: Store) -> None:
        named = {each.entry.event.subject for each in entries if isinstance(each.entry.event, Decided)}
        purged = {each.subject for each in slots.controls(session).decisions("purge", *named) if each.subject}
        erase_old_versions(store, {each.entry.slot for each in entries}, purged)


def erase_old_versions(store: Store, withdrawn: Collection[Slot], purged: Iterable[str]) -> None:
    """No present version is touched, so this needs no lock."""
    if isinstance(store.public, S3Blobs):
        # A catalogue's earlier versions say where the withdrawn data lay.
        prefixes = {
            prefix
            for slot in set(withdrawn) - {CONTROLS}
            for prefix in (
                public_folder(slot),
                item_key(slot),
                collection_key(slot.dataset),
                distributions_key(slot.dataset),
                CATALOG_KEY,
                DCAT_KEY,
            )
        }
        for prefix in sorted(prefixes):
            store.public.erase_old_versions(prefix)
    if isinstance(store.private, S3Blobs) and (keys := [store.key(each) for each in purged]):
        for key in [*keys, *map(error_key, withdrawn)]:
            store.private.erase_old_versions(key)
