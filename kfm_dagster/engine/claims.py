"""A `public_url` belongs to one store. Two that shared it would each remove the other's files."""

from contextlib import suppress

from kfm_dagster.model.errors import WrongPair
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.pairing import Pair
from kfm_dagster.store.blobs import Blobs
from kfm_dagster.store.store import Store

# In the public place: digests of the store's id, of the place's URL and of the store's, a line each.
CLAIM_KEY = ".kfm-store"
# In the private store: its URL when it last claimed a place.
_CLAIMED_FROM = "claimed-from.txt"


def check(store: Store, ours: Pair, *, take: bool) -> None:
    """With `take`, claim a place that is free, or that this store had before it was moved."""
    public, here = store.public, store.private.url("")
    # A claim that names another place was copied or moved here, with the files.
    place = f"{sha256(ours.store)}\n{_digest(ours, public.url(''))}"
    mine, found = place + _digest(ours, here), _read(public, CLAIM_KEY)
    if found == mine:
        return
    refuse_anothers(public, ours)
    if found.startswith(place):
        there = _read(store.private, _CLAIMED_FROM)
        if found != place + _digest(ours, there):
            raise _taken(public, "another copy of this store")
        if store.has_copy_at(there, _CLAIMED_FROM):
            raise _taken(public, f"another copy of this store, at {there}")
    if take:
        store.private.put(_CLAIMED_FROM, here.encode(), overwrite=True)
        public.put(CLAIM_KEY, mine.encode(), overwrite=bool(found))
        refuse_anothers(public, ours)


def refuse_anothers(public: Blobs, ours: Pair) -> None:
    if is_anothers(public, ours):
        raise _taken(public, "another store")


def is_anothers(public: Blobs, ours: Pair) -> bool:
    return _read(public, CLAIM_KEY).partition("\n")[0] not in ("", sha256(ours.store))


def _digest(ours: Pair, url: str) -> str:
    """With the id in it, a reader of the public place cannot guess the URL."""
    return sha256(f"{ours.store} {url}") + "\n"


def _read(blobs: Blobs, key: str) -> str:
    with suppress(FileNotFoundError):
        return blobs.read(key).decode(errors="replace")
    return ""


def _taken(public: Blobs, by: str) -> WrongPair:
    return WrongPair(
        f"The public place {public.url('')} belongs to {by}.",
        "give this one a public_url of its own. "
        f"If the other is no longer used, delete {public.url(CLAIM_KEY)}",
    )
