"""The store's copy of the journal and of the keys, from which a lost ledger is rebuilt."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC
from itertools import groupby

from kfm_dagster.ledger import journal, outbox, pair
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import failpoints
from kfm_dagster.model.input_lists import Lists
from kfm_dagster.model.journal import Decided, Entry, Protected, Sealed, Settled
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.names import path_segment
from kfm_dagster.model.pairing import Mirrored
from kfm_dagster.outbox import list_files, tips
from kfm_dagster.provenance.records import key_record
from kfm_dagster.store.store import Store

MIRROR = "mirror"
# Both are under `private/`.
WAL_PREFIX = "provenance/wal/"
KEYS_PREFIX = "keys/"
_WRITERS = 8


class Mirror:
    name = MIRROR

    def __init__(self) -> None:
        # The entries that were written before their turn.
        self._ahead: set[str] = set()

    def wants(self, entry: Entry) -> bool:
        return True

    def follow(self, entries: Sequence[Sealed], session: Session, store: Store) -> None:
        tips.advance(session, store, entries)
        new = [each for each in entries if each.hash not in self._ahead]
        if any(_is_part_of_more(each.entry) for each in new):
            # What was committed as one goes into one file with all that is owed: a restore gets all or none.
            owed = [journal.parse(session, row.text) for row in outbox.rows(session, ["pending"], MIRROR)]
            files = {_write_file(owed or new, store): owed or new}
            self._ahead = {each.hash for each in owed}
        else:
            files = write_wal(new, store)
        for key, batch in files.items():
            if any(_is_decision(each.entry) for each in batch):
                pair.note_mirrored(session, Mirrored(key))
        failpoints.reached("mirror.wal_written")
        _write_keys([each.entry for each in entries if isinstance(each.entry.event, Settled)], store)


def _write_keys(entries: Sequence[Entry], store: Store) -> None:
    """Several are written side by side, so that they wait for the disk or the network together."""

    def write(some: Sequence[Entry]) -> None:
        for entry in some:
            write_key(entry, store)

    if len(entries) < _WRITERS:
        write(entries)
        return
    # Of several entries with one key, the first is the one on record.
    by_slot = [list(each) for _, each in groupby(entries, lambda entry: entry.slot)]
    with ThreadPoolExecutor(_WRITERS, "kfm keys") as pool:
        list(pool.map(write, by_slot))


def _is_part_of_more(entry: Entry) -> bool:
    """A change of rules, a takedown or a purge comes with entries in other slots."""
    return bool(entry.group or isinstance(entry.event, Protected) or not entry.slot.dataset)


def _is_decision(entry: Entry) -> bool:
    """Whether a store without this entry may hold, or show, what it must not."""
    event = entry.event
    return isinstance(event, Decided | Protected) or (isinstance(event, Settled) and event.withdraws)


def write_wal(entries: Iterable[Sealed], store: Store) -> dict[str, list[Sealed]]:
    """One file for each pipeline. Its name follows from its content, so a repeat writes nothing."""
    batches = defaultdict(list)
    for sealed in entries:
        batches[sealed.entry.pipeline].append(sealed)
    return {_write_file(batch, store): batch for batch in batches.values()}


def _write_file(batch: Sequence[Sealed], store: Store) -> str:
    list_files.keep(store, [top for each in batch for top in each.lists])
    # An entry is a JSON string, so that no tool which rewrites the file changes what was hashed.
    lines = ",\n".join(json.dumps({"hash": each.hash, "text": each.text}) for each in batch)
    content = f'{{"format": 1, "entries": [\n{lines}\n]}}\n'
    first = batch[0].entry
    name = f"{first.at.astimezone(UTC):%Y%m%dT%H%M%S.%f}Z-{sha256(content)[-16:]}.json"
    store.private.put(key := f"{WAL_PREFIX}{path_segment(first.pipeline)}/{name}", content.encode())
    return key


def read_wal(key: str, store: Store, lists: Lists | None = None) -> tuple[list[Sealed], bool]:
    """The entries of one file that match their hashes, and whether that is all of it."""
    try:
        items = list(json.loads(store.private.read(key))["entries"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return [], False
    lists = lists or list_files.lists(store)
    sound = [sealed for item in items if (sealed := _unsealed(item, lists))]
    return sound, len(sound) == len(items)


def _unsealed(item: dict[str, str], lists: Lists) -> Sealed | None:
    try:
        sealed = Sealed.parse(item["text"], lists)
        return sealed if sealed.hash == item["hash"] else None
    except (ValueError, KeyError, TypeError):
        return None


def key_file(key: str) -> str:
    return f"{KEYS_PREFIX}{key.partition(':')[2]}.json"


def write_key(entry: Entry, store: Store) -> None:
    if record := key_record(entry, store.uri):
        store.private.put(
            key_file(record["idempotency_key"]), json.dumps(record, separators=(",", ":")).encode() + b"\n"
        )
