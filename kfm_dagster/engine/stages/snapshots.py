"""Choosing a slot's source file, and keeping a copy of it."""

from collections.abc import Callable, Collection
from dataclasses import replace

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.stages.admission import refuse_purged
from kfm_dagster.engine.stages.triggers import GONE, UNSETTLED, on_the_web, stamped
from kfm_dagster.engine.stages.turn import Turn
from kfm_dagster.engine.work import Definition
from kfm_dagster.ledger import revisions
from kfm_dagster.model import faults
from kfm_dagster.model.errors import KfmError, SourceGone
from kfm_dagster.model.records import Revision
from kfm_dagster.model.revisions import revision_id
from kfm_dagster.sources.base import SourceKind


def observe(
    engine: Engine, definition: Definition, partitions: Collection[str] | None, known: Collection[str] = ()
) -> list[Revision]:
    """List the source's files, and put them on record."""
    if definition.source is None:
        return []
    seen = definition.source.scan(definition.dataset, partitions, engine.s3_client, known=known)
    with engine.session() as session:
        # A transaction waits for the disk, which pays only if it saves many commits.
        if len(seen) > 8:
            with session.transaction():
                revisions.see(session, seen)
        else:
            revisions.see(session, seen)
    return seen


def choose(turn: Turn, source: SourceKind) -> Revision:
    on_record = revisions.of_slot(turn.session, turn.slot)
    return source.choose(turn.slot, [each.revision for each in on_record if not each.withdrawn])


def probe(engine: Engine, source: SourceKind, chosen: Revision) -> str | None:
    """What the file's metadata says now, or None if it says nothing or cannot be had."""
    try:
        return source.probe(chosen, engine.s3_client)
    except KfmError as error:
        return GONE if isinstance(error, SourceGone) else None


def snapshot(turn: Turn, source: SourceKind, chosen: Revision, warn: Callable[[str], None]) -> Revision:
    """The chosen revision as it is now, with its bytes in the store."""
    store = turn.engine.store
    if chosen.snapshot and not store.intact(chosen.snapshot):
        chosen = replace(chosen, stamp=None, snapshot=None)
    # A web server's weak validators cannot stand beside a snapshot, but they do show sensors a change.
    validator = probe(turn.engine, source, chosen) if on_the_web(chosen) else None
    try:
        stamp, staged = turn.retrying(lambda: source.read(chosen, store.stage_stream, turn.engine.s3_client))
    except SourceGone as error:
        turn.trigger = stamped(turn.trigger, GONE)
        if chosen.snapshot is None:
            withdraw = f"kfm events withdraw {revision_id(chosen)} --reason REASON"
            raise SourceGone(
                f"{turn.slot} needs {chosen.uri}, which has gone and has no snapshot. Put it back"
                + (f", or take it off the record: {withdraw}" if chosen.revision else ".")
            ) from error
        warn(f"{chosen.uri} has gone, so its snapshot stands in for it.")
        return chosen
    turn.trigger = stamped(turn.trigger, validator if on_the_web(chosen) else stamp or UNSETTLED)
    if staged is None:
        return chosen
    with staged:
        read = replace(chosen, stamp=stamp, snapshot=staged.artifact)
        if read != chosen:
            # On record before it is stored, so that neither a purge nor gc can miss it.
            with turn.transaction() as controls:
                refuse_purged(turn.slot, controls, staged.artifact.checksum)
                revisions.remember(turn.session, read)
            turn.retrying(lambda: store.keep(staged))
            faults.reached("snapshot_stored")
    return read
