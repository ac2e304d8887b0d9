"""A step's work on a glob: keep a copy of each file that it has not read before."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from kfm_dagster.engine.admission import refuse_purged
from kfm_dagster.engine.writer import Writer
from kfm_dagster.ledger import revisions, slots
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import Refused, SourceGone
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.members import Member
from kfm_dagster.model.records import Revision
from kfm_dagster.model.retries import Retry
from kfm_dagster.model.snapshots import snapshots, unstamped
from kfm_dagster.sources.base import SourceChanged
from kfm_dagster.sources.files import Files
from kfm_dagster.sources.listing import Listing
from kfm_dagster.sources.places import Place
from kfm_dagster.store.staged import Staged
from kfm_dagster.store.store import Store

# Files go on record in batches, and wait in memory or in temporary files until they do.
BATCH_BYTES = 64 << 20
_THREADS = 8


def snapshot_files(
    writer: Writer, policy: Retry, source: Files, on_record: Revision, listing: Listing
) -> Revision:
    """The files as they are now, with their bytes in the store."""
    kept = _intact(writer.engine.store, on_record)
    read = writer.retrying(policy, partial(_snapshot, writer, source, on_record, listing, kept))
    return unstamped(read)


def listing_digest(listed: Revision) -> str:
    return sha256(repr([(each.name, each.stamp) for each in listed.files or ()]))[-16:]


def _intact(store: Store, on_record: Revision) -> dict[str, Member]:
    stored = {each.checksum: each for each in snapshots(on_record)}
    with ThreadPoolExecutor(_THREADS) as pool:
        intact = dict(zip(stored, pool.map(store.intact, stored.values()), strict=True))
    return {each.name: each for each in on_record.files or () if each.checksum and intact[each.checksum]}


def _snapshot(
    writer: Writer, source: Files, on_record: Revision, listing: Listing, kept: dict[str, Member]
) -> Revision:
    """`kept` gains each file that is stored, so that a retry goes on from there."""
    place = source.place(writer.engine.s3_client)
    # The listing is made under the slot's lock, or an older one could be published after a newer.
    listed = source.settled(on_record, listing.known, place, listing.patience)
    files = listed.files or ()
    fresh = [each for each in files if each.name not in kept or kept[each.name].stamp != each.stamp]

    def so_far(more: Mapping[str, Member]) -> Revision:
        found = (more.get(each.name) or kept.get(each.name) for each in files)
        return replace(listed, files=tuple(filter(None, found)), validator=listing_digest(listed))

    for batch in _batches(fresh):
        with ExitStack() as staging:
            staged = dict(_read(writer.engine.store, source, listed, each, place, staging) for each in batch)
            read = {each.name: each for each in staged}
            _record(writer, so_far(read), staged)
            for each in staged.values():
                writer.engine.store.keep(each)
            kept |= read
        failpoints.reached("snapshot_stored")
    if fresh:
        now = set(source.look(listed.slot, listing.known, place).files or ())
        # Where files need not rest, one that has come meanwhile waits for the next run.
        if not now >= set(files) or (source.quiet_seconds and len(now) > len(files)):
            raise _changed(listed)
    elif so_far({}) != on_record:
        _record(writer, so_far({}), ())
    return so_far({})


def _read(
    store: Store, source: Files, listed: Revision, member: Member, place: Place, staging: ExitStack
) -> tuple[Member, Staged]:
    try:
        stamp, staged = source.read(listed, member, store.stage_stream, place)
    except SourceGone:
        raise _changed(listed) from None
    artifact = staging.enter_context(staged).artifact
    return Member(member.name, artifact.size, artifact.checksum, stamp), staged


def _record(writer: Writer, revision: Revision, new: Iterable[Member]) -> None:
    """On record before they are stored, so that neither a purge nor gc can miss them."""
    with writer.transaction():
        controls = slots.controls(writer.session)
        for each in new:
            try:
                refuse_purged(writer.slot, controls, each.checksum or "")
            except Refused as error:
                raise Refused(f"{revision.root}{each.name} holds purged bytes. {error}") from None
        revisions.remember(writer.session, revision)


def _batches(files: Iterable[Member]) -> Iterator[list[Member]]:
    batch, size = list[Member](), 0
    for each in files:
        if batch and size + each.size > BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(each)
        size += each.size
    if batch:
        yield batch


def _changed(listed: Revision) -> SourceChanged:
    return SourceChanged(
        f"The files of {listed.slot}, {listed.uri}, changed while they were being read. "
        "Run again once they are complete."
    )
