"""How the entries in the store's WAL link up. Only their hashes are held in memory."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

from kfm_dagster.model.records import Slot
from kfm_dagster.outbox import list_files
from kfm_dagster.outbox.mirror import WAL_PREFIX, read_wal
from kfm_dagster.store.store import Store


@dataclass(frozen=True, slots=True)
class Link:
    hash: str
    previous: str
    position: int
    at: datetime


class Wal:
    """A slot's links form a tree, since entries that a restore lost or left out have their places taken."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.lists = list_files.lists(store)
        self.files: set[str] = set()
        self.damaged: list[str] = []
        self.links: dict[Slot, dict[str, Link]] = defaultdict(dict)
        self.refresh()

    def refresh(self) -> None:
        """Read the files that have appeared since the last time."""
        for blob in self._store.private.list(WAL_PREFIX):
            if blob.key in self.files or not blob.key.endswith(".json"):
                continue
            self.files.add(blob.key)
            entries, whole = read_wal(blob.key, self._store, self.lists)
            if not whole:
                self.damaged.append(blob.key)
            for sealed in entries:
                entry = sealed.entry
                link = Link(sealed.hash, entry.previous, entry.position, entry.at)
                self.links[entry.slot][sealed.hash] = link

    def after(self, slot: Slot, start: str) -> list[Link]:
        """The chain that follows the entry with this hash. Of several, the one that was written to last."""
        reached: dict[str, Link] = {}
        for link in sorted(self.links[slot].values(), key=lambda each: each.position):
            if link.previous == start or link.previous in reached:
                reached[link.hash] = link
        parents = {link.previous for link in reached.values()}
        ends = [link for link in reached.values() if link.hash not in parents]
        chain = [max(ends, key=lambda each: (each.at, each.position, each.hash))] if ends else []
        while chain and chain[-1].previous != start:
            chain.append(reached[chain[-1].previous])
        return chain[::-1]
