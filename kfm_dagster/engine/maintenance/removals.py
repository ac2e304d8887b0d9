"""The marks that gc leaves for the versions it removes. They lie in the store, so they outlast a ledger."""

from kfm_dagster.model import clock
from kfm_dagster.store.store import Store


def mark_removed(store: Store, checksum: str) -> None:
    store.private.put(_key(checksum), f"{clock.now().isoformat()}\n".encode())


def was_removed(store: Store, checksum: str) -> bool:
    return store.private.exists(_key(checksum))


def _key(checksum: str) -> str:
    return f"removed/{checksum.partition(':')[2]}"
