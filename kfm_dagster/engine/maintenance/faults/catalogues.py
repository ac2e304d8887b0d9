"""Whether the STAC and DCAT files fit their schemas and shapes, and tell the truth of the public heads."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from kfm_dagster.engine.maintenance.faults import REPAIR, Fault
from kfm_dagster.engine.maintenance.faults.ledger import Reading
from kfm_dagster.ledger import maintenance, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.names import listed, path_segment
from kfm_dagster.model.records import Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.catalogues import Catalogues, as_written, catalogues_locked
from kfm_dagster.outbox.public import public_key
from kfm_dagster.provenance import json_schemas
from kfm_dagster.provenance.json_schemas import InvalidDocument
from kfm_dagster.provenance.listing import (
    CATALOG_KEY,
    DCAT_KEY,
    MOST_INLINE,
    collection_key,
    distributions_key,
    item_in_collection,
    item_key,
)
from kfm_dagster.store.store import Store

T = TypeVar("T")
# A dataset's slots, each with the key of its head's public copy if it may have one.
Heads = Mapping[Slot, str | None]


class Listed:
    """It is shown each slot, and answers at the end, when it can tell what was merely under way."""

    def __init__(self, session: Session, store: Store) -> None:
        self._session, self._store = session, store
        self._heads: dict[str, dict[Slot, str | None]] = defaultdict(dict)
        self._unsound: set[str] = set()

    def see(self, reading: Reading) -> None:
        if reading.faults:
            self._unsound.add(reading.slot.dataset)
        if reading.slot.dataset:
            self._heads[reading.slot.dataset][reading.slot] = self._copy(reading.state)

    def faults(self, *, whole: bool) -> list[Fault]:
        """`whole` says that it was shown every dataset."""
        if not (found := _Files(self._session, self._store).faults(self._heads, self._unsound, whole)):
            return []
        named = {each.slot.dataset for each in found if each.slot}
        again = named if all(each.slot for each in found) else set(self._heads)
        # No update is under way now. The states come first, since each is committed with what it owes.
        with catalogues_locked(self._session):
            heads = {name: self._heads[name] if name in self._unsound else self._now(name) for name in again}
            owed = {slot.dataset for slot, _ in maintenance.pending(self._session, Catalogues.name)}
            return _Files(self._session, self._store).faults(heads, self._unsound | owed, whole)

    def _now(self, dataset: str) -> Heads:
        return {slot: self._copy(state) for slot, state in slots.states(self._session, dataset).items()}

    def _copy(self, state: SlotState) -> str | None:
        head = state.head
        if head and head.artifact and state.exposes(head):
            return public_key(head.slot, head.artifact, self._store)
        return None


class _Files:
    """One look at the public place. Each file is read once, and has one fault at most."""

    def __init__(self, session: Session, store: Store) -> None:
        self._session, self._store, self._public = session, store, store.public
        self._digests: dict[str, str] = {}
        self._there = {
            each.key for prefix in ("data/", "stac/", "dcat") for each in store.public.list(prefix)
        }
        self._faults: dict[str, Fault] = {}

    def faults(self, datasets: Mapping[str, Heads], unsettled: Collection[str], whole: bool) -> list[Fault]:
        """The files of the `unsettled` datasets are validated, but not compared with their heads."""
        children = self._read(CATALOG_KEY, None, partial(_links, "catalog", "child")) or set()
        inline = self._read(DCAT_KEY, None, partial(_downloads, DCAT_KEY)) or {}
        for name, heads in sorted(datasets.items()):
            dataset, segment, own = Slot(name), path_segment(name), distributions_key(name)
            items = self._read(collection_key(name), dataset, partial(_links, "collection", "item"))
            more = self._read(own, dataset, partial(_downloads, own))
            assets = {slot: self._read(item_key(slot), slot, _asset) for slot in heads}
            copies = {slot: key for slot, key in heads.items() if key}
            # A head is listed only once it has its copy, and a missing copy is a fault of its own.
            if name in unsettled or not self._there.issuperset(copies.values()):
                continue
            for slot, key in heads.items():
                self._compare(item_key(slot), slot, assets[slot], key)
            links = {f"./{item_in_collection(slot)}" for slot in copies}
            self._compare(collection_key(name), dataset, items, links or None)
            self._compare(CATALOG_KEY, None, f"./{segment}/collection.json" in children, bool(copies))
            keys, apart = set(copies.values()), len(copies) > MOST_INLINE
            self._compare(own, dataset, more and more.get(segment), keys if apart else None)
            self._compare(DCAT_KEY, None, inline.get(segment, set()), set() if apart else keys)
        # An update that was cut short may have written any dataset's files.
        for key, about, text in () if unsettled else as_written(self._session, self._store, datasets):
            if (about or whole) and key in self._digests and self._digests[key] != sha256(text):
                problem = f"The public file {key} is not as it was written."
                self._faults.setdefault(key, Fault("catalogue", about, problem, REPAIR))
        return list(self._faults.values())

    def _read(self, key: str, slot: Slot | None, parse: Callable[[bytes], T]) -> T | None:
        try:
            if key in self._there:
                found = parse(data := self._public.read(key))
                self._digests[key] = sha256(data.decode(errors="replace"))
                return found
        except FileNotFoundError:
            self._there.discard(key)
        except InvalidDocument as error:
            self._faults[key] = Fault("schema", slot, f"The public file {key} is not valid: {error}.", REPAIR)
        return None

    def _compare(self, key: str, slot: Slot | None, found: object, wanted: object) -> None:
        if found != wanted:
            problem = "does not list what is public" if key in self._there else "is missing"
            self._faults.setdefault(
                key, Fault("catalogue", slot, f"The public file {key} {problem}.", REPAIR)
            )


def _links(kind: str, relation: str, data: bytes) -> set[str]:
    links: list[dict[str, Any]] = json_schemas.parsed(f"stac/{kind}", data)["links"]
    return {each["href"] for each in links if each["rel"] == relation}


def _asset(data: bytes) -> str:
    return str(json_schemas.parsed("stac/item", data)["assets"]["data"]["href"]).removeprefix("../../../")


def _downloads(key: str, data: bytes) -> dict[str, set[str]]:
    from kfm_dagster.provenance import dcat_shapes

    return dcat_shapes.downloads(dcat_shapes.conforming(key, data))


def undeclared_publishers(store: Store, dataset: str | None) -> Iterator[str]:
    """Notes of what the DCAT catalogue names no publisher for. They are no faults."""
    from kfm_dagster.provenance import dcat_shapes

    with suppress(FileNotFoundError, InvalidDocument):
        graph = dcat_shapes.read(DCAT_KEY, store.public.read(DCAT_KEY))
        catalogue, datasets = dcat_shapes.without_publisher(graph)
        if named := [each for each in datasets if dataset in (None, each)]:
            yield (
                f"No publisher is declared for {listed(named, len(named))}, and DCAT-US requires one. "
                "Set publisher= on the IO manager, or in the dataset's Governance."
            )
        if catalogue and dataset is None:
            yield (
                "No publisher is declared for the catalogue as a whole, and DCAT-US requires one. "
                "Set publisher= on the IO manager."
            )
