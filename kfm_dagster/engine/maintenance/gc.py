"""Finding and removing what nothing needs. The journal, the keys and their mirrors always stay."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal

from kfm_dagster.engine import op_outputs
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance import removals
from kfm_dagster.engine.maintenance.faults.ledger import readings
from kfm_dagster.engine.maintenance.records import Kept, Tidied, kept, tidy
from kfm_dagster.engine.maintenance.retained import Retained
from kfm_dagster.engine.maintenance.wal import Wal
from kfm_dagster.ledger import history, maintenance
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock, failpoints
from kfm_dagster.model.errors import LockBusy, Refused, UsageError
from kfm_dagster.model.names import path_segment
from kfm_dagster.model.records import Artifact
from kfm_dagster.model.text import from_text
from kfm_dagster.outbox.old_versions import erase_old_versions
from kfm_dagster.outbox.public import allowed, copies_locked
from kfm_dagster.store.blobs import Blob
from kfm_dagster.store.store import Store

Kind = Literal["temporary", "op output", "orphan", "rejected", "staged", "version", "purged", "public copy"]

# Commits wait while a batch is erased.
_BATCH = 100
# A blob's time can lie up to a second before its writing, and clocks differ a little.
_SKEW = timedelta(seconds=5)
# The ledger does not show who is using these, so no setting removes younger ones.
_YOUNGEST_TEMPORARY, _YOUNGEST_OUTPUT = timedelta(hours=1), timedelta(days=1)


@dataclass(frozen=True, slots=True)
class Garbage:
    kind: Kind
    name: str
    size: int


@dataclass
class Collected:
    garbage: list[Garbage] = field(default_factory=list)
    records: Tidied = field(default_factory=Tidied)
    kept: list[Kept] = field(default_factory=list)


def collect(
    engine: Engine,
    *,
    older_than: timedelta,
    keep_versions: int | None = None,
    active_runs: Collection[str] = (),
    remove: bool = False,
) -> Collected:
    """What can go, or with `remove`, what went. `active_runs` keep their op outputs at any age."""
    if keep_versions is not None and keep_versions < 1:
        raise UsageError("At least one version of each slot must be kept.")
    store, now, found = engine.store, clock.now(), Collected()
    since = now - older_than
    with engine.session() as session:
        engine.check_pair(session)
        whole = _ledger_is_whole(session, store)
        # Whatever is listed here was stored by a run that is seen below: under way, or in the journal.
        blobs = dict(store.artifacts())
        written_before = min([since, *_running_since(session)])
        for temporary in list(store.temporaries(min(written_before, now - _YOUNGEST_TEMPORARY))):
            found.garbage.append(Garbage("temporary", temporary.url, temporary.size))
            if remove:
                store.discard(temporary)
        outputs = list(_old_outputs(store, min(since, now - _YOUNGEST_OUTPUT), active_runs))
        for blob in outputs:
            found.garbage.append(Garbage("op output", blob.key, blob.size))
            if remove:
                store.private.delete(blob.key)

        needs = Retained(session, store, since, keep_versions)
        needs.update(() if remove else {blob.key for blob in outputs})
        unneeded = [
            Garbage(kind, checksum, blob.size)
            for checksum, blob in blobs.items()
            if (kind := _kind(needs, checksum))
            and (kind == "purged" or blob.modified < written_before)
            and (whole or kind != "orphan")
        ]
        failpoints.reached("gc.scanned")
        gone = list(_erase(session, store, needs, unneeded)) if remove else unneeded
        found.garbage += gone
        absent = (needs.versions.keys() - blobs.keys()) | {each.name for each in gone}
        found.garbage += _public_copies(session, store, needs, absent, remove=remove)
        found.records = tidy(engine, session, since, active_runs, remove=remove)
        going = {each.name for each in gone}
        found.kept = kept(engine, session, needs, {name: blobs[name] for name in blobs.keys() - going})
    return found


def erase_outputs(engine: Engine, session: Session, runs: Collection[str]) -> None:
    """Remove what these runs' ops passed to each other, except for bytes that something else needs."""
    store, folders = engine.store, {f"{op_outputs.PREFIX}{path_segment(each)}" for each in runs}
    keys = [
        each.key
        for each in store.private.list(op_outputs.PREFIX)
        if "/".join(each.key.split("/")[:2]) in folders
    ]
    if not keys:
        return
    checksums = {from_text(Artifact, store.private.read(key)).checksum for key in keys}
    with session.transaction(exclusive=True):
        needs = Retained(session, store, clock.now() + _SKEW, None)
        needs.update(keys)
        for checksum in (unneeded := [each for each in checksums if _kind(needs, each) == "orphan"]):
            store.erase(checksum)
    erase_old_versions(store, (), unneeded)
    for key in keys:
        store.private.delete(key)


def erase_leftovers(engine: Engine) -> None:
    """Remove what killed steps left, whoever's it was: temporary files, and bytes that no record names."""
    store = engine.store
    with engine.session() as session:
        engine.check_pair(session)
        before = min([clock.now() + _SKEW, *_running_since(session)])
        for temporary in list(store.temporaries(before)):
            store.discard(temporary)
        store.sweep_copies()
        blobs, needs = dict(store.artifacts()), Retained(session, store, clock.now(), None)
        needs.update()
        orphans = [
            Garbage("orphan", checksum, blob.size)
            for checksum, blob in blobs.items()
            if _kind(needs, checksum) == "orphan" and blob.modified < before
        ]
        if orphans and _ledger_is_whole(session, store):
            erase_old_versions(store, (), [each.name for each in _erase(session, store, needs, orphans)])


def _ledger_is_whole(session: Session, store: Store) -> bool:
    """False after a restore with a gap, and any other fault is refused: versions would look like orphans."""
    wal, whole = Wal(store), True
    for reading in readings(session, wal):
        whole &= all(link.position <= reading.state.position for link in wal.links[reading.slot].values())
        for fault in reading.faults:
            raise Refused(
                f"Nothing was collected, since the ledger has a fault in {fault.slot or 'its controls'}. "
                f"{fault.problem} See: kfm verify"
            )
    return whole


def _running_since(session: Session) -> Iterator[datetime]:
    """When each body that is running began. One whose lock is free has lost its process."""
    for slot, began in maintenance.running_since(session).items():
        try:
            with session.locked([str(slot)], 0):
                continue
        except LockBusy:
            yield datetime.fromtimestamp(began, UTC) - _SKEW


def _old_outputs(store: Store, before: datetime, active_runs: Collection[str]) -> Iterator[Blob]:
    by_run = defaultdict(list)
    for blob in store.private.list(op_outputs.PREFIX):
        by_run[blob.key.removeprefix(op_outputs.PREFIX).partition("/")[0]].append(blob)
    active = set(map(path_segment, active_runs))
    for run, blobs in by_run.items():
        if run not in active and all(blob.modified < before for blob in blobs):
            yield from blobs


def _kind(needs: Retained, checksum: str) -> Kind | None:
    if checksum in needs.purged:
        return "purged"
    if checksum in needs.needed:
        return None
    if checksum in needs.versions:
        return "version"
    return "rejected" if checksum in needs.rejected else "staged" if checksum in needs.staged else "orphan"


def _erase(session: Session, store: Store, needs: Retained, unneeded: list[Garbage]) -> Iterator[Garbage]:
    for start in range(0, len(unneeded), _BATCH):
        # Writers name bytes in a transaction, so none can until the batch has ended.
        with session.transaction(exclusive=True):
            needs.update()
            batch = [
                each for each in unneeded[start : start + _BATCH] if _kind(needs, each.name) == each.kind
            ]
            for each in batch:
                if each.kind == "version":
                    removals.mark(store, each.name)
                store.erase(each.name)
        yield from batch


def _public_copies(
    session: Session, store: Store, needs: Retained, absent: set[str], *, remove: bool
) -> list[Garbage]:
    """The copies of removed versions, also those that an interrupted gc left."""
    found = []
    for slot in sorted({slot for checksum in absent for slot in needs.versions.get(checksum, ())}):
        with copies_locked(session, slot):
            for key, artifact in allowed(session, store, slot).items():
                checksum = artifact.checksum
                if checksum not in absent or checksum in needs.needed or not store.public.exists(key):
                    continue
                # Bytes that are there after their removal have been stored again.
                if store.exists(artifact):
                    goes = not remove
                else:
                    goes = removals.was_removed(store, checksum, history.of_slot(session, slot))
                if goes:
                    found.append(Garbage("public copy", key, artifact.size))
                    if remove:
                        store.public.delete(key)
    return found
