"""Keeping the STAC and DCAT catalogues equal to the ledger's public heads."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import ArtifactDamaged, LedgerError, MissingExtra
from kfm_dagster.model.journal import Entry, Sealed, Settled
from kfm_dagster.model.labels import Label
from kfm_dagster.model.records import About, Operation, Slot
from kfm_dagster.model.text import from_text, to_text
from kfm_dagster.outbox.public import changes_copies, public_key, reconcile
from kfm_dagster.provenance.listing import (
    CATALOG_KEY,
    DCAT_KEY,
    Extent,
    Listing,
    collection_key,
    item_key,
    union,
)
from kfm_dagster.store.store import Store
from kfm_dagster.store.tables import as_pandas

# What the catalogues held after their last whole update. It only saves work, and may be deleted.
_INDEX_KEY = "provenance/catalogued.json"
# Raised when the documents or their extents are made differently, so that all are made again.
_EDITION = 2
_LOCK_WAIT = 600


@dataclass(frozen=True, slots=True)
class _Index:
    listings: tuple[Listing, ...]
    edition: int = 1


@dataclass(frozen=True)
class Catalogues:
    """`publisher` and `contact` serve the datasets that name none."""

    publisher: str | None
    contact: str | None
    name = "catalogues"

    def wants(self, entry: Entry) -> bool:
        match entry.event:
            case Settled(publication=None, about=about, protection=protection):
                return about is not None and protection.label is Label.PUBLIC
            case Settled(publication=new, withdraws=withdraws):
                return withdraws or bool(new and new.public)
        return changes_copies(entry)

    def follow(self, entries: Sequence[Sealed], session: Session, store: Store) -> None:
        # The ledger is read under this lock, so a slow writer cannot put back what was withdrawn meanwhile.
        with session.locked(["the catalogues"], _LOCK_WAIT):
            before, changes = _read_index(store), slots.last_changes(session)
            # The entries' own slots are always looked at, since an update of theirs may have been cut short.
            stale = {each.entry.slot for each in entries} | (before.keys() - changes.keys())
            stale |= {
                slot for slot, at in changes.items() if slot not in before or before[slot].changed_at != at
            }
            if not store.public.exists(CATALOG_KEY):
                stale |= before.keys()
            listed = {slot: each for slot, each in before.items() if slot not in stale}
            for slot in stale & changes.keys():
                if listing := _listing(session, store, slot, changes[slot], before.get(slot)):
                    listed[slot] = listing
            stale |= {each.slot for each in listed.values() if any(read in stale for read, _ in each.inputs)}
            if listed:
                self._write(session, store, listed, stale)
            _remove(store, listed, stale)
            if not listed:
                store.private.delete(_INDEX_KEY)
            elif listed != before:
                store.private.put(
                    _INDEX_KEY, to_text(_Index(tuple(listed.values()), _EDITION)).encode(), overwrite=True
                )

    def _write(
        self, session: Session, store: Store, listed: Mapping[Slot, Listing], stale: set[Slot]
    ) -> None:
        """Each document is written after those that it lists."""
        from kfm_dagster.provenance import dcat, stac

        datasets: dict[str, list[Listing]] = {}
        for each in sorted(listed.values(), key=lambda each: (each.slot.dataset, each.slot.partition)):
            datasets.setdefault(each.slot.dataset, []).append(each)
        for slot in stale & listed.keys():
            listing = listed[slot]
            parents = [
                read
                for read, version in listing.inputs
                if read in listed and listed[read].checksum == version
            ]
            _put(
                store,
                item_key(slot),
                json.dumps(stac.item(listing, _operation(session, listing.key), parents)),
            )
        for name in {slot.dataset for slot in stale} & datasets.keys():
            _put(store, collection_key(name), json.dumps(stac.collection(datasets[name], self.publisher)))
        _put(store, DCAT_KEY, dcat.turtle(datasets, self.publisher, self.contact))
        _put(store, CATALOG_KEY, json.dumps(stac.catalog(datasets)))


def _read_index(store: Store) -> dict[Slot, Listing]:
    with suppress(FileNotFoundError, ValueError):
        index = from_text(_Index, store.private.read(_INDEX_KEY))
        return {each.slot: each for each in index.listings if index.edition == _EDITION}
    return {}


def _listing(session: Session, store: Store, slot: Slot, at: float, old: Listing | None) -> Listing | None:
    state = slots.state(session, slot)
    head, about = state.head, state.about or About()
    if not (head and head.artifact and head.sha256 and state.exposes(head)):
        return None
    artifact, key = head.artifact, public_key(slot, head.artifact, store)
    # This may be another run's publication, whose copy is still owed.
    if not store.public.exists(key):
        reconcile(session, store, slot, head.sequence - 1)
        if not store.public.exists(key):
            return None
    operation = _operation(session, head.key)
    return Listing(
        slot=slot,
        changed_at=at,
        described_at=old.described_at if old and (old.sequence, old.about) == (head.sequence, about) else at,
        sequence=head.sequence,
        at=head.at,
        key=operation.key,
        checksum=artifact.checksum,
        sha256=head.sha256,
        size=artifact.size,
        media_type=store.media_type(artifact),
        public_key=key,
        about=about,
        sovereignty=head.protection.sovereignty,
        extent=old.extent if old and old.checksum == artifact.checksum else _extent(store, operation),
        inputs=tuple(
            {each.slot: each.version for each in operation.recipe.all_inputs if each.version}.items()
        ),
    )


def _operation(session: Session, key: str | None) -> Operation:
    if operation := history.operation(session, key):
        return operation
    raise LedgerError(f"The ledger has lost operation {key}, which is a public head. See: kfm verify")


def _extent(store: Store, operation: Operation) -> Extent:
    # A table that cannot be read here must not hold up the catalogues, least of all a withdrawal.
    with suppress(ArtifactDamaged, MissingExtra):
        if operation.profile:
            from kfm_dagster.provenance.extent import extent_of

            pieces = map(as_pandas, store.pieces(operation.artifact))
            return union(extent_of(each, operation.recipe.mask) for each in pieces if each is not None)
    return Extent()


def _put(store: Store, key: str, text: str) -> None:
    data = text.encode()
    with suppress(FileNotFoundError):
        if store.public.read(key) == data:
            return
    store.public.put(key, data, overwrite=True)


def _remove(store: Store, listed: Mapping[Slot, Listing], stale: set[Slot]) -> None:
    """Each document is removed after those that list it."""
    gone = stale - listed.keys()
    emptied = {slot.dataset for slot in gone} - {slot.dataset for slot in listed}
    for key in [
        *([] if listed else [CATALOG_KEY, DCAT_KEY]),
        *map(collection_key, emptied),
        *map(item_key, gone),
    ]:
        store.public.delete(key)
