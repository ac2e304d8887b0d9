"""A step's work on its source: list the files, choose among them, and keep copies."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

from kfm_dagster.engine.admission import declared_policy, refuse_purged
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.folders import snapshot_files
from kfm_dagster.engine.work import Work
from kfm_dagster.engine.writer import Writer
from kfm_dagster.ledger import revisions, slots
from kfm_dagster.ledger.revisions import OnRecord
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import KfmError, SourceGone
from kfm_dagster.model.keys import revision_id
from kfm_dagster.model.records import Revision, Slot
from kfm_dagster.model.retries import Retry
from kfm_dagster.model.snapshots import joined, parts
from kfm_dagster.sources.base import SourceKind
from kfm_dagster.sources.files import Files
from kfm_dagster.sources.listing import Listing
from kfm_dagster.sources.named import AnySource, parts_of
from kfm_dagster.sources.order import natural
from kfm_dagster.sources.quiet import Patience
from kfm_dagster.sources.remote import through_fsspec
from kfm_dagster.sources.source import Source
from kfm_dagster.store.staged import Staged
from kfm_dagster.telemetry import tracing


def by_slot(found: Iterable[Revision]) -> dict[Slot, list[Revision]]:
    grouped = defaultdict(list)
    for each in found:
        grouped[each.slot].append(each)
    return grouped


def put_on_record(engine: Engine, listed: Sequence[Revision]) -> None:
    # A transaction waits for the disk, which pays only if it saves many commits.
    with engine.session() as session, session.transaction() if len(listed) > 8 else nullcontext():
        revisions.see(session, listed)


def choose(
    source: AnySource, slot: Slot, on_record: Sequence[OnRecord], listed: Sequence[Revision]
) -> Revision:
    """The revision that a step reads, among those on record and those that were just listed."""
    return joined(
        {
            name: files_on_record(each, slot, on_record)
            if isinstance(each, Files)
            else choose_file(each, slot, on_record, named(listed, name))
            for name, each in parts_of(source).items()
        }
    )


def named(listed: Iterable[Revision], name: str) -> list[Revision]:
    return [each for each in listed if each.name == name]


def choose_file(
    source: SourceKind, slot: Slot, on_record: Sequence[OnRecord], listed: Sequence[Revision]
) -> Revision:
    withdrawn = {each.id for each in on_record if each.withdrawn}
    candidates = [each.revision for each in on_record if not each.withdrawn and each.revision.files is None]
    candidates += [each for each in unrecorded(on_record, listed) if revision_id(each) not in withdrawn]
    return source.choose(slot, candidates, {each.uri for each in listed})


def files_on_record(source: Files, slot: Slot, on_record: Sequence[OnRecord]) -> Revision:
    """The glob with the files that a step last read, if any has."""
    glob = source.unread(slot)
    identifier = revision_id(glob)
    found = (replace(each.revision, folder=glob.folder) for each in on_record if each.id == identifier)
    return next(found, glob)


def unrecorded(on_record: Sequence[OnRecord], listed: Sequence[Revision]) -> list[Revision]:
    found = (each.revision for each in on_record)
    known = {(each.uri, each.revision) for each in found if not each.envelope and each.files is None}
    return [replace(each, stamp=None) for each in listed if (each.uri, each.revision) not in known]


def for_reading(engine: Engine, source: SourceKind, patience: Patience | None) -> SourceKind:
    """A plan has no `patience`, and writes nothing."""
    if not isinstance(source, Source):
        return source
    return source.for_reading(partial(engine.store.keyed_digest, create=patience is not None), patience)


def on_the_web(revision: Revision) -> bool:
    return revision.uri.startswith(("http://", "https://"))


def stand_in(chosen: Revision, listed: Collection[Revision]) -> str:
    """The warning for a file that has gone. Raises SourceGone if it has no snapshot."""
    if chosen.snapshot is None:
        withdraw = f"kfm events withdraw {revision_id(chosen)} --reason REASON"
        raise SourceGone(
            f"{chosen.slot} needs {chosen.uri}, which has gone and has no snapshot. Put it back"
            + (f", or take it off the record: {withdraw}" if chosen.revision else ".")
        )
    older = [each for each in listed if natural(each.revision) < natural(chosen.revision)]
    loser = max(older, key=lambda each: natural(each.revision), default=None)
    loses = f" {loser.uri} is an older revision, so it is not read." if loser else ""
    return f"{chosen.uri} has gone, so its snapshot stands in for it.{loses}"


def snapshot(
    writer: Writer, policy: Retry, source: AnySource, chosen: Revision, listed: Collection[Revision]
) -> tuple[Revision, str | None]:
    """The chosen revision as it is now, with its bytes in the store, and a warning if a file has gone."""
    read, warnings = {}, []
    listing = listed if isinstance(listed, Listing) else Listing(listed, frozenset(), Patience())
    for (name, kind), part in zip(parts_of(source).items(), parts(chosen), strict=True):
        part = replace(part, name="")
        if isinstance(kind, Files):
            read[name] = snapshot_files(writer, policy, kind, part, listing)
        else:
            ready = for_reading(writer.engine, kind, listing.patience)
            read[name], warning = _snapshot_file(writer, policy, ready, part, named(listed, name))
            warnings += [warning] if warning else []
    return joined(read), " ".join(warnings) or None


def _snapshot_file(
    writer: Writer, policy: Retry, source: SourceKind, chosen: Revision, listed: Collection[Revision]
) -> tuple[Revision, str | None]:
    engine, store = writer.engine, writer.engine.store
    if chosen.snapshot and not store.intact(chosen.snapshot):
        chosen = replace(chosen, stamp=None, snapshot=None)
    validator = None
    if on_the_web(chosen):
        with suppress(KfmError):
            validator = source.probe(chosen, engine.s3_client)
    elif through_fsspec(chosen.uri):
        validator = next((each.stamp for each in listed if each.uri == chosen.uri), None)
    try:
        stamp, staged = writer.retrying(
            policy, lambda: source.read(chosen, store.stage_stream, engine.s3_client)
        )
    except SourceGone:
        return chosen, stand_in(chosen, listed)
    with staged or nullcontext():
        artifact = staged.artifact if staged else chosen.snapshot
        read = replace(chosen, stamp=stamp, snapshot=artifact, validator=validator)
        if artifact and read != chosen:
            keep(writer, policy, read, staged)
    return read, None


def keep(writer: Writer, policy: Retry, read: Revision, staged: Staged | None) -> None:
    """Put a snapshot on record and then in the store, so that neither a purge nor gc can miss it."""
    assert read.snapshot
    with writer.transaction():
        refuse_purged(writer.slot, slots.controls(writer.session), read.snapshot.checksum)
        revisions.remember(writer.session, read)
    if staged:
        writer.retrying(policy, lambda: writer.engine.store.keep(staged))
        failpoints.reached("snapshot_stored")


def list_source(
    engine: Engine, works: Sequence[Work], known: Collection[str]
) -> Mapping[Slot, Sequence[Revision]] | Exception:
    """List the source once for all the slots. Its error waits until each slot's label has been tightened."""
    if not works or works[0].replay or (declared := works[0].definition.source) is None:
        return {}
    definition, source = works[0].definition, engine.anchored(declared)

    partitions, rivals = [each.partition for each in works], frozenset(known)

    def listing() -> Mapping[Slot, Sequence[Revision]]:
        found = [
            replace(each, name=name)
            for name, kind in parts_of(source).items()
            if not isinstance(kind, Files)
            for each in kind.scan(definition.dataset, partitions, engine.s3_client, known=rivals)
        ]
        put_on_record(engine, found)
        grouped, patience = by_slot(found), Patience()
        return {each.slot: Listing(grouped[each.slot], rivals, patience) for each in works}

    try:
        return tracing.retrying(declared_policy(engine, works[0], definition.protection), listing)
    except Exception as error:
        return error
