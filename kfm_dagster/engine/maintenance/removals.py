"""The marks that gc leaves for removed versions. They lie in the store, so they outlast a ledger."""

import json
from collections.abc import Iterable
from datetime import datetime

from kfm_dagster.model import clock
from kfm_dagster.model.records import Publication
from kfm_dagster.store.store import Store, removed_key


def mark(store: Store, checksum: str) -> None:
    text = json.dumps({"at": clock.now().isoformat()})
    store.private.put(removed_key(checksum), f"{text}\n".encode(), overwrite=True)


def was_removed(store: Store, checksum: str, publications: Iterable[Publication]) -> bool:
    """Whether gc removed these bytes after they were last among a slot's `publications`."""
    try:
        at = datetime.fromisoformat(json.loads(store.private.read(removed_key(checksum)))["at"])
    except FileNotFoundError:
        return False
    except (ValueError, KeyError, TypeError):
        # The first release's marks do not say when the latest removal was.
        return True
    return not any(
        each.artifact and each.artifact.checksum == checksum and each.at > at for each in publications
    )
