"""The store's copy of the long lists of inputs that the WAL's entries name: one file for each part."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial

from kfm_dagster.model.input_lists import PREFIX, Lists, Part, missing
from kfm_dagster.store.store import Store

# Under `private/`.
LISTS_PREFIX = "provenance/inputs/"


def lists(store: Store) -> Lists:
    return Lists(partial(_texts, store))


def keep(store: Store, tops: Iterable[Part]) -> None:
    """Call it before the entries are written, so that none names a list that is not there."""
    for part in missing(tops, lambda names: {each for each in names if store.private.exists(_key(each))}):
        store.private.put(_key(part.name), part.text.encode())


def mend(store: Store, tops: Iterable[Part]) -> None:
    """Write each part again that is missing or damaged, however deep it lies."""
    for part in missing(tops, lambda _: ()):
        if _texts(store, [part.name]).get(part.name) != part.text:
            store.private.put(_key(part.name), part.text.encode(), overwrite=True)


def _key(name: str) -> str:
    return f"{LISTS_PREFIX}{name.removeprefix(PREFIX)}.json"


def _texts(store: Store, names: Collection[str]) -> dict[str, str]:
    found = {}
    for name in names:
        with suppress(FileNotFoundError):
            found[name] = store.private.read(_key(name)).decode(errors="replace")
    return found
