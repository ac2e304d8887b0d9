"""Find out what each slot's step would read from the source, without writing anything."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from blake3 import blake3

from kfm_dagster.engine import snapshots
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.folders import listing_digest
from kfm_dagster.engine.snapshots import by_slot, on_the_web, put_on_record, stand_in, unrecorded
from kfm_dagster.ledger import revisions, slots
from kfm_dagster.ledger.revisions import OnRecord
from kfm_dagster.model.errors import KfmError, NoSource, SourceGone
from kfm_dagster.model.keys import revision_id, sha256, source_content
from kfm_dagster.model.members import Member
from kfm_dagster.model.records import Artifact, Revision, Slot
from kfm_dagster.model.snapshots import each_file, joined
from kfm_dagster.sources.base import SourceChanged, SourceKind
from kfm_dagster.sources.files import Files
from kfm_dagster.sources.located import Located
from kfm_dagster.sources.named import AnySource, Part, parts_of
from kfm_dagster.sources.remote import through_fsspec
from kfm_dagster.sources.source import Source
from kfm_dagster.sources.web import without_place
from kfm_dagster.store.copies import safe_name

# How long a quick check asks about files one by one. Others have their turn next time.
QUICK_SECONDS = 10.0
# For how many of a slot's snapshots it looks in the store.
_SPOT_CHECKS = 10


@dataclass(frozen=True, slots=True)
class SourceFile:
    """What one slot would read. If its bytes have not been seen, `revision` has no snapshot."""

    revision: Revision | None = None
    error: KfmError | None = None
    warning: str | None = None
    # It was written to since its snapshot, and there was no time to read it, or no rest.
    touched: bool = False
    # Its server shows no change, but cannot prove that there is none.
    unproven: bool = False
    # What its metadata says now.
    seen: str | None = None
    # The stamps of files that may still be being written. A sensor waits until it sees the same again.
    arriving: str | None = None
    # The files that have gone, and whose snapshots stand in for them.
    gone: tuple[str, ...] = ()

    def to_look_for(self, *, quick: bool) -> list[Revision]:
        """The files whose snapshots must be in the store. A quick plan takes a few by chance."""
        found = list(each_file(self.revision))
        return random.sample(found, _SPOT_CHECKS) if quick and len(found) > _SPOT_CHECKS else found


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
    declared: AnySource,
    partitions: Collection[str],
    *,
    others: Collection[str],
    discover: bool,
    quick: bool,
    names_only: bool = False,
) -> SourceCheck:
    """With `discover`, keys beyond `partitions` count too. A `quick` check downloads nothing from the web.

    `others` are all the dataset's partitions, which a file's name may belong to. With `names_only`, files
    are listed, but none is opened or asked about, and nothing is left to remember.
    """
    sources = parts_of(engine.anchored(declared))
    try:
        known, listed = _list(engine, dataset, sources, partitions, others, discover=discover)
    except KfmError as error:
        return SourceCheck(error=error)
    on_record = defaultdict(list)
    with engine.session() as session:
        for each in revisions.of_dataset(session, dataset):
            on_record[each.revision.slot].append(each)
        # A file that no step has read gives a new result, unless a branch has read it.
        states = {} if quick else slots.states(session, dataset, staged=True)
        staged = {slot for slot, each in states.items() if each.offers}
    known |= {slot.partition for slot in on_record if discover and slot.partition}
    deadline = time.monotonic() + QUICK_SECONDS if quick else math.inf
    checks = {
        name: _PartCheck(engine, each, None if names_only else deadline, staged)
        for name, each in sources.items()
    }
    files = {}
    for slot in (Slot(dataset, each) for each in random.sample(sorted(known), len(known))):
        found = {name: each.check(slot, on_record[slot], listed[name][slot]) for name, each in checks.items()}
        files[slot.partition] = _joined(found)
    if names_only:
        return SourceCheck(files)
    new = [
        each
        for name, kind in sources.items()
        for slot, found in listed[name].items()
        for each in ([] if isinstance(kind, Files) else unrecorded(on_record[slot], found))
        if not on_the_web(each)
    ]
    return SourceCheck(files, None, new, [each for check in checks.values() for each in check.restamped])


def _list(
    engine: Engine,
    dataset: str,
    sources: Mapping[str, Part],
    partitions: Collection[str],
    others: Collection[str],
    *,
    discover: bool,
) -> tuple[set[str], dict[str, dict[Slot, list[Revision]]]]:
    """The partitions, and by each source's name their files."""
    scans = {name: partial(each.scan, dataset, s3_client=engine.s3_client) for name, each in sources.items()}
    found = {name: scan(None, known=others) if discover else [] for name, scan in scans.items()}
    spelled = {name: {each.slot.partition for each in some} - {""} for name, some in found.items()}
    known = set(partitions).union(*spelled.values())
    for name, scan in scans.items():
        # Some patterns name no file until they are given a partition, which another source may have added.
        if not spelled[name] or known - spelled[name] - set(others):
            found[name] = scan(known, known=others)
    return known, {name: by_slot(some) for name, some in found.items()}


def _joined(found: Mapping[str, SourceFile]) -> SourceFile:
    if "" in found:
        return found[""]
    files = found.values()
    # A file that has not come yet hides no fault of another.
    if errors := sorted((each.error for each in files if each.error), key=lambda e: isinstance(e, NoSource)):
        return SourceFile(error=errors[0])
    arriving = [each.arriving for each in files]
    return SourceFile(
        joined({name: each.revision for name, each in found.items() if each.revision}),
        warning=" ".join(each.warning for each in files if each.warning) or None,
        touched=any(each.touched for each in files),
        unproven=any(each.unproven for each in files),
        seen=repr([each.seen for each in files]),
        arriving=sha256(repr(arriving))[-16:] if any(arriving) else None,
        gone=tuple(uri for each in files for uri in each.gone),
    )


class _PartCheck:
    """Checks one source for slot after slot. Without a `deadline`, it only chooses each one's file."""

    def __init__(
        self, engine: Engine, source: Part, deadline: float | None, staged: Collection[Slot]
    ) -> None:
        self._engine, self._source, self._deadline, self._staged = engine, source, deadline, staged
        self._answers: dict[object, SourceFile] = {}
        self.restamped: list[Revision] = []

    def check(self, slot: Slot, on_record: Sequence[OnRecord], listed: Sequence[Revision]) -> SourceFile:
        source, read_new = self._source, slot in self._staged
        try:
            if isinstance(source, Files):
                chosen = snapshots.files_on_record(source, slot, on_record)
                look = partial(_check_files, self._engine, source, chosen, source.checked(slot, listed))
            else:
                chosen = snapshots.choose_file(source, slot, on_record, listed)
                ready = snapshots.for_reading(self._engine, source, None)
                look = partial(_check, self._engine, ready, chosen, listed)
            if self._deadline is None:
                return SourceFile(chosen)
            # A file that all partitions read is asked about once.
            shared = isinstance(source, Located) and source.is_shared
            question = (
                (chosen.uri, chosen.stamp, chosen.snapshot, chosen.validator, chosen.files, read_new)
                if shared
                else slot
            )
            if question not in self._answers:
                self._answers[question] = look(self._deadline, read_new)
            file = self._answers[question]
            assert file.revision
            now = file.revision
            now = (
                now
                if now is chosen and now.slot == slot
                else replace(now, slot=slot, withheld=chosen.withheld)
            )
            waits = isinstance(source, Located) and source.quiet_seconds
        except KfmError as error:
            return SourceFile(error=error)
        if (
            now is not chosen
            and _has_new_stamps(now, chosen)
            and not (isinstance(source, Source) and source.has_headers)
        ):
            self.restamped.append(now)
        arriving = _arriving(chosen, listed) if waits else None
        return (
            file if now is file.revision and not arriving else replace(file, revision=now, arriving=arriving)
        )


def _has_new_stamps(now: Revision, before: Revision) -> bool:
    content = source_content(now)
    if content is None or content != source_content(before):
        return False
    new, old = ([each.stamp for each in one.files] if one.files else [one.stamp] for one in (now, before))
    return any(stamp not in (None, known) for stamp, known in zip(new, old, strict=True))


def _arriving(chosen: Revision, listed: Sequence[Revision]) -> str | None:
    """One object in S3 comes whole or not at all, and a web server lists nothing."""
    if chosen.files is not None:
        seen, read = listing_digest(listed[0]), [listing_digest(chosen), chosen.validator]
        return None if seen in read else seen
    stamp = next((each.stamp for each in listed if each.uri == chosen.uri), None)
    if stamp in (None, chosen.stamp, chosen.validator) or chosen.uri.startswith("s3://"):
        return None
    return sha256(f"{chosen.uri} {stamp}")[-16:]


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
                if known and source_content(known.revision) == source_content(each):
                    revisions.remember(session, each)


def _check(
    engine: Engine,
    source: SourceKind,
    chosen: Revision,
    listed: Sequence[Revision],
    deadline: float,
    read_new: bool,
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
        if chosen.snapshot is None and read_new:
            chosen = replace(chosen, stamp=None)
        elif chosen.snapshot is None:
            stamp = stamp or (source.probe(chosen, engine.s3_client) if in_time else None)
            return SourceFile(chosen, seen=without_place(stamp))
        if not in_time or (stamp and stamp == chosen.stamp):
            return SourceFile(
                chosen,
                touched=stamp not in (None, chosen.stamp),
                seen=stamp or without_place(chosen.validator) or chosen.stamp,
            )
        if deadline < math.inf and through_fsspec(chosen.uri) and stamp == chosen.validator:
            return SourceFile(chosen, unproven=True, seen=stamp)
        if web and deadline < math.inf:
            probed = source.probe(chosen, engine.s3_client)
            seen, unproven = without_place(probed), chosen.stamp is None or probed != chosen.validator
            return SourceFile(
                chosen, touched=seen != without_place(chosen.validator), unproven=unproven, seen=seen
            )
        trusted, hashed = source.read(chosen, partial(_Hashed, deadline), engine.s3_client)
        read = replace(chosen, stamp=trusted, snapshot=hashed.artifact if hashed else chosen.snapshot)
        return SourceFile(read, seen=stamp or trusted)
    except (_OutOfTime, SourceChanged):
        return SourceFile(chosen, touched=True, seen=stamp)
    except SourceGone as error:
        if guess:
            raise NoSource(str(error)) from None
        return SourceFile(chosen, warning=stand_in(chosen, listed), gone=(chosen.uri,))


def _check_files(
    engine: Engine, source: Files, on_record: Revision, listed: Revision, deadline: float, read_new: bool
) -> SourceFile:
    """Only the files that are new, or whose stamps have changed, are read."""
    seen, place = listing_digest(listed), source.place(engine.s3_client)
    if not (on_record.files or read_new):
        return SourceFile(listed, seen=seen)
    known, found = {each.name: each for each in on_record.files or ()}, []
    same_listing = seen == on_record.validator and len(known) == len(listed.files or ())
    if deadline < math.inf and through_fsspec(listed.uri) and same_listing:
        return SourceFile(on_record, unproven=not all(each.stamp for each in known.values()), seen=seen)
    try:
        for each in listed.files or ():
            if each.name in known and known[each.name].stamp == each.stamp:
                found.append(known[each.name])
                continue
            if time.monotonic() > deadline:
                raise _OutOfTime
            stamp, hashed = source.read(listed, each, partial(_Hashed, deadline), place)
            found.append(Member(each.name, hashed.artifact.size, hashed.artifact.checksum, stamp))
    except (_OutOfTime, SourceChanged, SourceGone):
        return SourceFile(on_record, touched=True, seen=seen)
    return SourceFile(replace(listed, files=tuple(found), validator=seen), seen=seen)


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
