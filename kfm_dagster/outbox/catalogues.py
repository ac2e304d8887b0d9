"""Keeping the STAC and DCAT catalogues equal to the ledger's public heads.

An update reads and writes only the datasets that have changed, the items that are derived from them, and
three files with a short entry for each dataset.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache, partial

from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Entry, Sealed, Settled
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.labels import Label
from kfm_dagster.model.names import path_segment
from kfm_dagster.model.records import Operation, Slot
from kfm_dagster.model.text import from_text, to_stored
from kfm_dagster.outbox.listings import listing_of, operation_of
from kfm_dagster.outbox.public import changes_copies
from kfm_dagster.provenance.listing import (
    CATALOG_KEY,
    DCAT_KEY,
    MOST_INLINE,
    Listing,
    collection_key,
    distributions_key,
    item_key,
    latest_about,
)
from kfm_dagster.store.store import Store

# What the catalogues held after their last whole update. These only save work, and may be deleted.
_INDEX_KEY = "provenance/catalogued.json"
_LISTINGS_PREFIX = "provenance/catalogued/"
# Raised when the documents or their extents are made differently, so that all are made again.
_EDITION = 3
_LOCK_WAIT = 600


@dataclass(frozen=True, slots=True)
class _Summary:
    """A dataset's. `stamp` is a digest of when its slots last changed, and `reads` are datasets."""

    stamp: str
    reads: tuple[str, ...]
    publisher: str | None
    turtle: str


@dataclass(frozen=True, slots=True)
class _Index:
    """`settings` are the edition and all else that every dataset's documents depend on."""

    settings: str
    datasets: Mapping[str, _Summary]


@dataclass(frozen=True, slots=True)
class _Listings:
    edition: int
    listings: tuple[Listing, ...]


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
        with catalogues_locked(session):
            # The entries' own slots are always looked at, since an update of theirs may have been cut short.
            _Update(self, session, store, {each.entry.slot for each in entries}).run()


def catalogues_locked(session: Session) -> AbstractContextManager[None]:
    return session.locked(["the catalogues"], _LOCK_WAIT)


class _Update:
    def __init__(self, owner: Catalogues, session: Session, store: Store, named: set[Slot]) -> None:
        self._owner, self._session, self._store, self._named = owner, session, store, named
        self._settings = json.dumps([_EDITION, owner.publisher, owner.contact])
        self._index = _read_index(store)
        self._changes: dict[str, dict[Slot, float]] = defaultdict(dict)
        for slot, at in slots.last_changes(session).items():
            self._changes[slot.dataset][slot] = at
        self._is_lost = not store.public.exists(CATALOG_KEY)
        # Of the datasets that have been opened: what was listed, what is listed now, and what may differ.
        self._before: dict[str, dict[Slot, Listing]] = {}
        self._listed: dict[str, dict[Slot, Listing]] = {}
        self._stale: set[Slot] = set()

    def run(self) -> None:
        """Each document is written after those that it lists, and removed after those that list it."""
        known, anew = self._index.datasets, self._is_lost or self._index.settings != self._settings
        changed = {slot.dataset for slot in self._named} | {
            name
            for name in {*known, *self._changes}
            if anew or name not in known or known[name].stamp != _stamp(self._changes[name])
        }
        for name in changed:
            self._open(name)
        items = self._write_items()
        changed |= {slot.dataset for slot in (*self._stale, *items)}
        summaries = {name: each for name, each in known.items() if name not in changed}
        summaries |= {name: self._write_dataset(name) for name in changed if self._listed[name]}
        index = _Index(self._settings, dict(sorted(summaries.items())))
        self._write_top(index.datasets)
        self._remove(changed)
        self._write_indexes(index)

    def _open(self, name: str) -> dict[Slot, Listing]:
        """The dataset's listings as they are to be."""
        if name not in self._listed:
            before, changes = _read_listings(self._store, name), self._changes[name]
            stale = {slot for slot in self._named if slot.dataset == name} | (before.keys() - changes.keys())
            stale |= {
                slot
                for slot, at in changes.items()
                if self._is_lost or slot not in before or before[slot].changed_at != at
            }
            listed = {slot: each for slot, each in before.items() if slot not in stale}
            for slot in stale & changes.keys():
                if listing := listing_of(self._session, self._store, slot, changes[slot], before.get(slot)):
                    listed[slot] = listing
            self._before[name], self._listed[name] = before, dict(sorted(listed.items()))
            self._stale |= stale
        return self._listed[name]

    def _write_items(self) -> set[Slot]:
        """Those that may have changed, and those that were built from them."""
        opened, items = -1, list[Listing]()
        # Opening an item's parent may show that this is stale too, if its index was lost.
        while opened != len(self._listed):
            opened, names = len(self._listed), {slot.dataset for slot in self._stale}
            for name, summary in self._index.datasets.items():
                if not names.isdisjoint(summary.reads):
                    self._open(name)
            items = [
                each
                for listed in self._listed.values()
                for each in listed.values()
                if each.slot in self._stale or any(read in self._stale for read, _ in each.inputs)
            ]
            for name in {read.dataset for each in items for read, _ in each.inputs}:
                self._open(name)
        for listing in items:
            operation = operation_of(self._session, listing.key)
            self._put(item_key(listing.slot), _item(listing, operation, self._listed.__getitem__))
        return {each.slot for each in items}

    def _write_dataset(self, name: str) -> _Summary:
        from kfm_dagster.provenance import dcat

        listings, owner = list(self._listed[name].values()), self._owner
        publisher = latest_about(listings).publisher or owner.publisher
        for key, text in _of_dataset(owner, name, listings):
            self._put(key, text)
        return _Summary(
            _stamp({each.slot: each.changed_at for each in listings}),
            tuple(sorted({read.dataset for each in listings for read, _ in each.inputs})),
            publisher,
            dcat.dataset(listings, publisher, owner.contact),
        )

    def _write_top(self, datasets: Mapping[str, _Summary]) -> None:
        if not datasets:
            for key in (CATALOG_KEY, DCAT_KEY):
                self._store.public.delete(key)
            return
        for key, text in _top(self._owner, datasets):
            self._put(key, text)

    def _remove(self, changed: set[str]) -> None:
        public = self._store.public
        for name in filter(None, changed):
            if len(self._listed[name]) <= MOST_INLINE and public.exists(distributions_key(name)):
                public.delete(distributions_key(name))
            if not self._listed[name]:
                public.delete(collection_key(name))
        for slot in self._stale:
            if slot.dataset and slot not in self._listed[slot.dataset]:
                public.delete(item_key(slot))

    def _write_indexes(self, index: _Index) -> None:
        private = self._store.private
        for name, listed in self._listed.items():
            if listed and listed != self._before[name]:
                text = to_stored(_Listings(_EDITION, tuple(listed.values())))
                private.put(_listings_key(name), text.encode(), overwrite=True)
            elif self._before[name] and not listed:
                private.delete(_listings_key(name))
        if not index.datasets:
            private.delete(_INDEX_KEY)
        elif index != self._index:
            private.put(_INDEX_KEY, to_stored(index).encode(), overwrite=True)

    def _put(self, key: str, text: str) -> None:
        data = text.encode()
        with suppress(FileNotFoundError):
            if self._store.public.read(key) == data:
                return
        self._store.public.put(key, data, overwrite=True)


def as_written(
    session: Session, store: Store, datasets: Iterable[str]
) -> Iterator[tuple[str, Slot | None, str]]:
    """The key, slot and text of the top documents and of these datasets', as the last update left them."""
    index, listed = _read_index(store), cache(partial(_read_listings, store))
    edition, *settings = json.loads(index.settings or "[null]")
    if edition != _EDITION:
        return
    owner = Catalogues(*settings)
    yield from ((key, None, text) for key, text in _top(owner, index.datasets))
    for name in datasets:
        if name in index.datasets and (listings := list(listed(name).values())):
            yield from ((key, Slot(name), text) for key, text in _of_dataset(owner, name, listings))
            heads = history.head_operations(session, (each.slot for each in listings))
            for each in listings:
                # The listings of an input may have been deleted, and its link cannot be told without them.
                linked = (listed(read.dataset) for read, _ in each.inputs if read.dataset in index.datasets)
                if (head := heads.get(each.slot)) and head.key == each.key and all(linked):
                    yield item_key(each.slot), each.slot, _item(each, head, listed)


def _item(listing: Listing, operation: Operation, listed: Callable[[str], Mapping[Slot, Listing]]) -> str:
    from kfm_dagster.provenance import stac

    parents = [
        read
        for read, version in listing.inputs
        if (parent := listed(read.dataset).get(read)) and parent.checksum == version
    ]
    return json.dumps(stac.item(listing, operation, parents))


def _of_dataset(owner: Catalogues, name: str, listings: Sequence[Listing]) -> Iterator[tuple[str, str]]:
    from kfm_dagster.provenance import dcat, stac

    yield collection_key(name), json.dumps(stac.collection(listings, owner.publisher))
    if own_file := dcat.distributions(listings):
        yield distributions_key(name), own_file


def _top(owner: Catalogues, datasets: Mapping[str, _Summary]) -> Iterator[tuple[str, str]]:
    from kfm_dagster.provenance import dcat, stac

    publishers = {name: each.publisher for name, each in datasets.items()}
    top = dcat.catalog(publishers, owner.publisher, owner.contact)
    yield DCAT_KEY, "\n".join([top, *(each.turtle for each in datasets.values())])
    yield CATALOG_KEY, json.dumps(stac.catalog(datasets))


def _stamp(changes: Mapping[Slot, float]) -> str:
    return sha256(json.dumps(sorted((slot.partition, at) for slot, at in changes.items())))


def _listings_key(dataset: str) -> str:
    return f"{_LISTINGS_PREFIX}{path_segment(dataset)}.json"


def _read_index(store: Store) -> _Index:
    with suppress(FileNotFoundError, ValueError):
        return from_text(_Index, store.private.read(_INDEX_KEY))
    return _Index("", {})


def _read_listings(store: Store, dataset: str) -> dict[Slot, Listing]:
    with suppress(FileNotFoundError, ValueError):
        found = from_text(_Listings, store.private.read(_listings_key(dataset)))
        return {each.slot: each for each in found.listings if found.edition == _EDITION}
    return {}
