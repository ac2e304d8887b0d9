"""The places that hold a dataset's public copies. When one changes, the old is cleared and the new filled."""

import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kfm_dagster.engine import claims
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.spread import withdraw
from kfm_dagster.ledger import outbox, pair, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import Refused
from kfm_dagster.model.journal import Decided, Declared, Run, declarations
from kfm_dagster.model.names import listed, path_segment
from kfm_dagster.model.records import Slot
from kfm_dagster.model.rules import Place
from kfm_dagster.outbox.catalogues import Catalogues
from kfm_dagster.outbox.public import is_copy, public_folder
from kfm_dagster.outbox.receivers import PUBLIC_COPIES
from kfm_dagster.outbox.sinks.export import ExportSink
from kfm_dagster.provenance.listing import CATALOG_KEY, DCAT_KEY, collection_key, distributions_key, item_key
from kfm_dagster.store.locations import place_at
from kfm_dagster.store.s3 import S3Blobs


def today(engine: Engine) -> tuple[Place, ...]:
    store = engine.store.private.url("")
    exports = (each.folder.as_uri() for each in engine.receivers if isinstance(each, ExportSink))
    return (
        Place("public", engine.store.public.url(""), store),
        *(Place("export", each, store) for each in exports),
    )


def moved(engine: Engine, dataset: str, record: Declared | None) -> Declared:
    """The record with today's places, and with those that it has left."""
    if engine.branch:
        return record or Declared()
    now = today(engine)
    if record is None:
        # Format 1 kept no places, but the store's own half is the one that a `public_url` replaces.
        own = replace(now[0], url=now[0].store.rstrip("/").removesuffix("private") + "public")
        used = engine.public_url and any(
            place_at(own.url, engine.s3_client).list(f"data/{path_segment(dataset)}/")
        )
        record = Declared(places=(own,) if used else ())
    elif record.places == now:
        return record
    urls = {_location(each.url) for each in now}
    left = (each for each in (*record.left, *record.places) if _location(each.url) not in urls)
    # A place that has gone together with its store was moved, with all that it held.
    kept = (each for each in left if each.store == now[0].store or each in record.left or not _is_gone(each))
    return replace(record, places=now, left=tuple(dict.fromkeys(kept)))


def follow_project(engine: Engine, session: Session, applied: Collection[str], run: Run) -> list[Slot]:
    """Places are a project's, so its other datasets do not wait for their own runs."""
    records, changed = slots.declared(session), []
    entries = {each.entry for name in applied if name in records for each in records[name].owners}
    for name, old in records.items():
        ours = name in applied or any(each.entry in entries for each in old.owners)
        if ours and (new := moved(engine, name, old)) != old:
            engine.record(session, name, new, run)
            changed += [declarations(name), *fill(engine, session, name, new, old)]
    return changed


def catch_up(engine: Engine, session: Session, datasets: Collection[str], run: Run) -> None:
    """What is taken down must also leave a place that the settings have left since the last run."""
    with session.transaction(exclusive=True):
        changed = follow_project(engine, session, datasets, run)
    withdraw(engine, session, changed)
    clear_left(engine, session)


def fill(engine: Engine, session: Session, dataset: str, new: Declared, old: Declared | None) -> list[Slot]:
    """Owe the dataset's heads to the new places. Gives its slots, if there is anything to deliver."""
    if old is None and not new.left:
        return []
    exports = [each.name for each in engine.receivers if isinstance(each, ExportSink)]
    for name in (PUBLIC_COPIES, Catalogues.name, *exports):
        outbox.owe_every_slot(session, name, dataset)
    return list(slots.states(session, dataset))


def left(engine: Engine) -> dict[Place, list[str]]:
    """The former places that may still have copies, each with its datasets."""
    found: dict[Place, list[str]] = {}
    with engine.session() as session:
        for name, record in slots.declared(session).items():
            for place in record.left:
                found.setdefault(place, []).append(name)
    return found


def describe(place: Place, datasets: Sequence[str]) -> str:
    return f"The former place {place.url} could not be cleared, and may have copies of {listed(datasets)}."


def advice(place: Place) -> str:
    return (
        "Make it reachable and run kfm materialize, or clear it yourself and say so: "
        f"kfm places --forget {shlex.quote(place.url)} --reason REASON"
    )


def clear_left(engine: Engine, session: Session) -> None:
    """Remove our copies from former places. One that cannot be reached stays on record."""
    store, now = engine.store.private.url(""), {_location(each.url) for each in today(engine)}
    for dataset, record in slots.declared(session).items():
        # A place of another store is that of the home which this one was copied from.
        for place in (each for each in record.left if each.store == store and _location(each.url) not in now):
            with suppress(Exception):
                if not _is_gone(place):
                    _clear(engine, session, place, dataset)
                    _strike(engine, session, dataset, place.url, None)


def forget(engine: Engine, url: str, decision: Decided) -> list[str]:
    """Someone answers for a former place. Gives the datasets that had copies there."""
    named = {each.url: names for each, names in left(engine).items() if _location(each.url) == _location(url)}
    if not named:
        raise Refused(f"No former place has the URL {url}. See: kfm places")
    with engine.session() as session:
        for found, names in named.items():
            for dataset in names:
                _strike(engine, session, dataset, found, replace(decision, subject=found))
    return sorted({each for names in named.values() for each in names})


def _strike(engine: Engine, session: Session, dataset: str, url: str, decision: Decided | None) -> None:
    slot = declarations(dataset)
    with session.transaction(exclusive=True):
        state = slots.for_update(session, slot)
        assert state.declared
        if decision:
            engine.append(session, slot, state, decision)
        others = tuple(each for each in state.declared.left if each.url != url)
        engine.record(session, dataset, replace(state.declared, left=others), Run())
    engine.dispatch(session, [slot])


def _clear(engine: Engine, session: Session, place: Place, dataset: str) -> None:
    own = list(slots.states(session, dataset))
    if place.kind == "export":
        for slot in own:
            ExportSink(_location(place.url)).hold(slot, None, engine.store)
        return
    blobs = place_at(place.url, engine.s3_client)
    if ours := pair.read(session):
        claims.refuse_anothers(blobs, ours)
    copies = [each.key for each in blobs.list(f"data/{path_segment(dataset)}/")]
    folders = tuple(map(public_folder, own))
    documents = [CATALOG_KEY, DCAT_KEY] if blobs.exists(collection_key(dataset)) else []
    for key in [*documents, distributions_key(dataset), *map(item_key, own), collection_key(dataset)]:
        blobs.delete(key)
    for key in (each for each in copies if is_copy(each) and each.startswith(folders)):
        blobs.delete(key)
    others = (each for name, each in slots.declared(session).items() if name != dataset)
    if not any(place.url == one.url for each in others for one in (*each.places, *each.left)):
        blobs.delete(claims.CLAIM_KEY)
    if isinstance(blobs, S3Blobs):
        for prefix in (
            f"data/{path_segment(dataset)}/",
            f"stac/{path_segment(dataset)}/",
            distributions_key(dataset),
            CATALOG_KEY,
            DCAT_KEY,
        ):
            blobs.erase_old_versions(prefix)


def _is_gone(place: Place) -> bool:
    return place.url.startswith("file:") and not Path(_location(place.url)).is_dir()


def _location(url: str) -> str:
    """One spelling for each folder or prefix."""
    if url.startswith("s3://"):
        return url.rstrip("/")
    return str(Path(unquote(urlsplit(url).path) if url.startswith("file:") else url).resolve())
