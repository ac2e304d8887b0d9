"""Find out what each slot's step would read from the source, without writing anything."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from blake3 import blake3

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.snapshots import by_slot, choose, on_the_web, put_on_record, stand_in, unrecorded
from kfm_dagster.ledger import revisions, slots
from kfm_dagster.model.errors import KfmError, NoSource, SourceGone
from kfm_dagster.model.keys import revision_id
from kfm_dagster.model.records import Artifact, Revision, Slot
from kfm_dagster.sources.base import SourceKind
from kfm_dagster.sources.web import without_place
from kfm_dagster.store.copies import safe_name

# How long a quick check asks about files one by one. Others have their turn next time.
QUICK_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class SourceFile:
    """What one slot would read. If its bytes have not been seen, `revision` has no snapshot."""

    revision: Revision | None = None
    error: KfmError | None = None
    warning: str | None = None
    # It was written to since its snapshot, and there was no time to read it.
    touched: bool = False
    # Its server shows no change, but cannot prove that there is none.
    unproven: bool = False
    # What its metadata says now.
    seen: str | None = None


@dataclass(frozen=True, slots=True)
class SourceCheck:
    """`files` is by partition. If the source could not be listed, there is only the `error`."""

    files: Mapping[str, SourceFile] = field(default_factory=dict)
    error: KfmError | None = None
    # Files that are not on record, and those whose bytes are their snapshot's under a new stamp.
    new: Sequence[Revision] = ()
    restamped: Sequence[Revision] = ()


def check_source(
    engine: Engine,
    dataset: str,
    declared: SourceKind,
    partitions: Collection[str],
    *,
    others: Collection[str],
    discover: bool,
    quick: bool,
) -> SourceCheck:
    """With `discover`, keys beyond `partitions` count too. A `quick` check downloads nothing from the web.

    `others` are all the dataset's partitions, which a file's name may belong to.
    """
    source, known = engine.anchored(declared), set(partitions)
    try:
        found = source.scan(dataset, None, engine.s3_client) if discover else []
        known |= {each.slot.partition for each in found if each.slot.partition}
        # Some patterns name no file until they are given a partition.
        if not any(each.slot.partition for each in found):
            found = source.scan(dataset, known, engine.s3_client, known=others)
    except KfmError as error:
        return SourceCheck(error=error)
    listed, on_record = by_slot(found), defaultdict(list)
    with engine.session() as session:
        for each in revisions.of_dataset(session, dataset):
            on_record[each.revision.slot].append(each)
    known |= {slot.partition for slot in on_record if discover and slot.partition}
    deadline = time.monotonic() + QUICK_SECONDS if quick else math.inf
    files, restamped = {}, []
    for slot in (Slot(dataset, each) for each in random.sample(sorted(known), len(known))):
        try:
            chosen = choose(source, slot, on_record[slot], listed[slot])
            file = files[slot.partition] = _check(engine, source, chosen, listed[slot], deadline)
        except KfmError as error:
            files[slot.partition] = SourceFile(error=error)
            continue
        now = file.revision
        if now and now.snapshot and now.snapshot == chosen.snapshot and now.stamp not in (None, chosen.stamp):
            restamped.append(now)
    new = [
        each for slot in listed for each in unrecorded(on_record[slot], listed[slot]) if not on_the_web(each)
    ]
    return SourceCheck(files, None, new, restamped)


def remember(engine: Engine, check: SourceCheck) -> None:
    """Keep what a check has learnt, so that the next one need not read the same files again."""
    if check.new:
        put_on_record(engine, check.new)
    if check.restamped:
        with engine.session() as session, session.transaction():
            for each in sorted(check.restamped, key=lambda each: each.slot):
                slots.for_update(session, each.slot)
                known = revisions.find(session, each.slot, revision_id(each))
                # A step may have read newer bytes meanwhile.
                if known and known.revision.snapshot == each.snapshot:
                    revisions.remember(session, each)


def _check(
    engine: Engine, source: SourceKind, chosen: Revision, listed: Sequence[Revision], deadline: float
) -> SourceFile:
    web, in_time = on_the_web(chosen), time.monotonic() < deadline
    # A URL that was made from a pattern is only a guess, until the server has answered.
    guess = web and not chosen.envelope and not chosen.snapshot
    stamp = next((each.stamp for each in listed if each.uri == chosen.uri), None)
    try:
        if not (web or chosen.envelope or stamp):
            raise SourceGone
        if guess and not in_time:
            raise NoSource(f"There was no time to ask for {chosen.uri}.")
        if chosen.snapshot is None:
            stamp = stamp or (source.probe(chosen, engine.s3_client) if in_time else None)
            return SourceFile(chosen, seen=without_place(stamp))
        if not in_time or (stamp and stamp == chosen.stamp):
            return SourceFile(
                chosen,
                touched=stamp not in (None, chosen.stamp),
                seen=stamp or without_place(chosen.validator) or chosen.stamp,
            )
        if web and deadline < math.inf:
            probed = source.probe(chosen, engine.s3_client)
            seen, unproven = without_place(probed), chosen.stamp is None or probed != chosen.validator
            return SourceFile(
                chosen, touched=seen != without_place(chosen.validator), unproven=unproven, seen=seen
            )
        trusted, hashed = source.read(chosen, partial(_Hashed, deadline), engine.s3_client)
        read = replace(chosen, stamp=trusted, snapshot=hashed.artifact if hashed else chosen.snapshot)
        return SourceFile(read, seen=stamp or trusted)
    except _OutOfTime:
        return SourceFile(chosen, touched=True, seen=stamp)
    except SourceGone as error:
        if guess:
            raise NoSource(str(error)) from None
        return SourceFile(chosen, warning=stand_in(chosen, listed))


class _OutOfTime(Exception):
    pass


class _Hashed:
    """Stands where a step would stage a file, and keeps only its checksum."""

    def __init__(self, deadline: float, chunks: Iterable[bytes], name: str) -> None:
        hasher, size = blake3(), 0
        for chunk in chunks:
            if time.monotonic() > deadline:
                raise _OutOfTime
            hasher.update(chunk)
            size += len(chunk)
        self.artifact = Artifact(f"blake3:{hasher.hexdigest()}", size, "file", safe_name(name))

    def close(self) -> None:
        pass
