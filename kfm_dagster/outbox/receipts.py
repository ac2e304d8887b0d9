"""The store's note of what each receiver has taken, so that a restore knows what to send again."""

from contextlib import suppress

from kfm_dagster.model.names import path_segment, slot_path
from kfm_dagster.model.records import Slot
from kfm_dagster.store.store import Store


def keep(store: Store, receiver: str, slot: Slot, taken: str) -> None:
    """`taken` is the last announcement's id, or for a follower the last entry's hash."""
    # Without its receipt, an entry is only sent again.
    with suppress(Exception):
        store.private.note(_key(receiver, slot), taken.encode())


def last(store: Store, receiver: str, slot: Slot) -> str | None:
    with suppress(FileNotFoundError):
        return store.private.read(_key(receiver, slot)).decode(errors="replace")
    return None


def _key(receiver: str, slot: Slot) -> str:
    return f"receipts/{path_segment(receiver)}/{slot_path(slot)}"
