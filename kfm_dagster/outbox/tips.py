"""The store's note of the latest entries that it has heard of, which shows at once if a ledger is behind."""

from collections.abc import Sequence
from contextlib import suppress

from kfm_dagster.ledger import pair
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.errors import Behind
from kfm_dagster.model.journal import CONTROLS, Sealed
from kfm_dagster.model.pairing import Pair, Tip
from kfm_dagster.model.text import from_text, to_text
from kfm_dagster.store.store import Store

# Steps may overwrite each other's notes, so purges and takedowns have one of their own.
_ANY, _CONTROLS = "tips/latest.json", "tips/controls.json"


def check(session: Session, store: Store, ours: Pair, keys: Sequence[str] = (_CONTROLS, _ANY)) -> list[Tip]:
    """Gives the notes, all of which the ledger has."""
    found = [tip for key in keys if (tip := _read(store, key)) and tip.ledger == ours.ledger]
    for tip in found:
        if not pair.has(session, tip):
            raise behind(f"from {tip.at:%Y-%m-%d %H:%M} UTC")
    return found


def behind(which: str) -> Behind:
    return Behind(
        f"The ledger is behind its store, as after it was put back from a backup: it lacks an entry {which}.",
        "kfm restore",
    )


def advance(session: Session, store: Store, entries: Sequence[Sealed]) -> None:
    """Call it before the entries are mirrored. A ledger that is behind must not hide that it is."""
    if (ours := pair.read(session)) is None:
        return
    for key, some in (
        (_CONTROLS, [each for each in entries if each.entry.slot == CONTROLS]),
        (_ANY, entries),
    ):
        if some:
            newest = max(reversed(some), key=lambda each: each.entry.at)
            entry, known = newest.entry, check(session, store, ours, [key])
            # An entry that is mirrored late is no news, unless a clock that ran ahead made the note.
            if not any(entry.at < each.at <= clock.now() for each in known):
                store.private.note(
                    key, to_text(Tip(ours.ledger, entry.slot, entry.position, newest.hash, entry.at)).encode()
                )


def _read(store: Store, key: str) -> Tip | None:
    with suppress(FileNotFoundError, ValueError):
        return from_text(Tip, store.private.read(key))
    return None
