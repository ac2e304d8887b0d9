"""Write heads to a folder for other tools, and keep that folder in step with the ledger."""

import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.terms import Terms
from kfm_dagster.ledger import slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import ArtifactDamaged, StoreOutage, UsageError
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.records import Artifact, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.model.text import from_text, to_text
from kfm_dagster.store.checkouts import Entry, Folder, folder_names
from kfm_dagster.store.local import make_folder

# Under `private/`. Each object there is a `_Known`.
_PREFIX = "checkouts/"


@dataclass(frozen=True, slots=True)
class _Known:
    host: str
    folder: str
    datasets: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class LeftOut:
    """A head that has no file. `cause` is "effect", "rejected" or "damaged"."""

    slot: Slot
    cause: str


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckedOut:
    """`files` are those of the datasets that were asked for. Paths start at the folder."""

    files: list[Entry]
    written: list[str]
    removed: list[str]
    left_out: list[LeftOut]
    # Whether a takedown or a purge will know of this folder.
    on_record: bool


def check_out(
    engine: Engine,
    datasets: Mapping[str, Collection[str] | None],
    definitions: Mapping[str, Definition],
    root: Path,
) -> CheckedOut:
    """`datasets` come with the partitions that are defined, or None for all.

    Files of other datasets in the folder keep their versions, and lose what is no longer allowed.
    """
    _refuse_own_places(engine, root)
    folder = Folder(root)
    with folder.locked():
        had = folder.entries()
        wanted, left_out = _wanted(engine, datasets)
        for entry in wanted.values():
            place = folder.place(entry.path)
            if entry.path not in had and (place.exists() or place.is_symlink()):
                raise UsageError(
                    f"{place} is in the way of {entry.slot}, and no checkout wrote it. Nothing was changed. "
                    "Move it, or name another folder with --output."
                )
        kept = {
            path: each
            for path, each in had.items()
            if each.slot.dataset not in datasets or _is_current(folder, each, wanted.get(path))
        }
        due = [each for path, each in wanted.items() if path not in kept]
        # A file is on the list before it is there, so that a killed checkout leaves none that seems foreign.
        entries = had | {each.path: each for each in due}
        folder.note(entries.values())
        on_record = _put_on_record(engine, root, entries.values())
        for path in had.keys() - kept.keys() - wanted.keys():
            folder.remove(path)
        for entry in due:
            if stamp := _write(engine, folder, entry):
                kept[entry.path] = replace(entry, stamp=stamp)
            else:
                left_out.append(LeftOut(entry.slot, "damaged"))
            failpoints.reached("checkout.wrote")
        # Asked last, so that a decision that came in the meantime counts.
        allowed = _allowed(engine, definitions, kept.values())
        for path in kept.keys() - allowed.keys():
            folder.remove(path)
        folder.protect(allowed.values())
        folder.note(allowed.values())
        _put_on_record(engine, root, allowed.values())
    return CheckedOut(
        files=[allowed[path] for path in wanted if path in allowed],
        written=[each.path for each in due if each.path in allowed],
        removed=sorted(had.keys() - allowed.keys()),
        left_out=left_out,
        on_record=on_record,
    )


def holding(engine: Engine, datasets: Collection[str]) -> list[str]:
    """The checkouts that have any of these datasets, in words. No decision reaches into one by itself."""
    private = engine.store.private
    try:
        known = [from_text(_Known, private.read(each.key)) for each in private.list(_PREFIX)]
    except (OSError, StoreOutage):
        # A takedown must be committed even while the store is down.
        return ["any checkout, since the store cannot list them now"]
    return [
        f"the checkout in {each.folder} on {each.host}, until it is repeated"
        for each in known
        if set(each.datasets) & set(datasets)
    ]


def _wanted(
    engine: Engine, datasets: Mapping[str, Collection[str] | None]
) -> tuple[dict[str, Entry], list[LeftOut]]:
    wanted, left_out = {}, []
    with engine.session() as session:
        for dataset, defined in datasets.items():
            every = sorted(slots.states(session, dataset).items())
            states = {slot: each for slot, each in every if defined is None or slot.partition in defined}
            names = folder_names(dataset, [slot.partition for slot in states])
            for slot, state in states.items():
                if state.head is None or (artifact := state.artifact) is None:
                    continue
                if artifact.is_effect or state.head.rejected or state.fails_gates:
                    left_out.append(LeftOut(slot, "effect" if artifact.is_effect else "rejected"))
                    continue
                path = f"{names[slot.partition]}/data{_suffix(engine, artifact)}"
                wanted[path] = Entry(slot, path, artifact)
    return wanted, left_out


def _suffix(engine: Engine, artifact: Artifact) -> str:
    return "" if artifact.codec == "directory" else engine.store.suffix(artifact)


def _is_current(folder: Folder, had: Entry, wanted: Entry | None) -> bool:
    same = wanted is not None and had.artifact.same_content(wanted.artifact)
    return same and bool(had.stamp) and had.stamp == folder.stamp(had.path)


def _write(engine: Engine, folder: Folder, entry: Entry) -> str:
    """Gives the new stamp. If the head cannot be read, no older version stays in its place."""
    place = folder.place(entry.path)
    if place.is_dir() or entry.artifact.codec == "directory":
        folder.remove(entry.path)
    folder.sweep(entry.path)
    for each in reversed(place.parents[: entry.path.count("/")]):
        make_folder(each, 0o700)
    try:
        engine.store.export(entry.artifact, place, for_other_tools=True)
    except ArtifactDamaged:
        folder.remove(entry.path)
        return ""
    return folder.stamp(entry.path)


def _allowed(
    engine: Engine, definitions: Mapping[str, Definition], entries: Collection[Entry]
) -> dict[str, Entry]:
    """Those that were neither purged nor rolled back, each as public as the ledger allows today."""
    with engine.session() as session:
        controls = slots.controls(session)
        states = slots.states_of(session, [each.slot for each in entries])
        settled = {
            name: _is_settled(engine, session, definitions.get(name))
            for name in {each.slot.dataset for each in entries}
        }
    found = {}
    for entry in entries:
        state, checksum = states.get(entry.slot, SlotState()), entry.artifact.checksum
        head = state.head if entry.artifact.same_content(state.artifact) else None
        if not controls.decisions("purge", checksum) and (head or checksum not in state.revoked):
            public = head is not None and state.exposes(head) and settled[entry.slot.dataset]
            found[entry.path] = replace(entry, public=public)
    return found


def _is_settled(engine: Engine, session: Session, definition: Definition | None) -> bool:
    """Whether the ledger has today's rules for it and its upstreams. New ones may be stricter."""
    if definition is None:
        return False
    terms = (Terms.read(engine, session, each) for each in (definition, *definition.find_ancestors()))
    return all(each.stood in (None, each.declared) for each in terms)


def _put_on_record(engine: Engine, root: Path, entries: Collection[Entry]) -> bool:
    """Someone who may only read the store can still check out."""
    datasets = tuple(sorted({each.slot.dataset for each in entries}))
    known = _Known(socket.gethostname(), str(root.resolve()), datasets)
    key, private = f"{_PREFIX}{sha256(f'{known.host} {known.folder}')[-32:]}.json", engine.store.private
    try:
        if not datasets:
            private.delete(key)
        elif not private.exists(key) or from_text(_Known, private.read(key)) != known:
            private.put(key, to_text(known).encode(), overwrite=True)
    except (OSError, StoreOutage):
        return False
    return True


def _refuse_own_places(engine: Engine, root: Path) -> None:
    """Private files there would be served, or taken for the store's own."""
    for url in (engine.store.public.url(""), engine.store.private.url("")):
        if url.startswith("file:") and root.resolve().is_relative_to(
            Path(unquote(urlsplit(url).path)).resolve()
        ):
            raise UsageError(f"{root} lies in the store. Name a folder of its own with --output.")
