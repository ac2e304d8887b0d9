"""Looking at a dataset's source without reading it: which file would each slot's step take?"""

import random
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.stages.snapshots import probe
from kfm_dagster.engine.stages.triggers import GONE, on_the_web
from kfm_dagster.ledger import revisions
from kfm_dagster.model.errors import SourceError
from kfm_dagster.model.records import Revision, Slot
from kfm_dagster.sources.base import SourceKind

# Files that no listing shows are asked about one by one, for this long. Others have their turn next time.
PROBE_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Seen:
    """`chosen` is None where envelopes conflict, and `stamp` where nothing is known of the file."""

    chosen: Revision | None
    stamp: str | None = None


def survey(
    engine: Engine, dataset: str, source: SourceKind, partitions: Collection[str], *, discover: bool
) -> dict[str, Seen]:
    """By partition. With `discover`, keys beyond `partitions` count too. New files go on record."""
    known = set(partitions)
    listed = source.scan(dataset, None, engine.s3_client) if discover else []
    known |= {each.slot.partition for each in listed if each.slot.partition}
    # Some patterns name no file until they are given a partition.
    if not any(each.slot.partition for each in listed):
        listed = source.scan(dataset, known, engine.s3_client)
    stamps = {(each.slot, each.uri): each.stamp for each in listed}
    found, unlisted = {}, []
    for slot, candidates in _candidates(engine, dataset, listed).items():
        if slot.partition not in known and not (discover and slot.partition):
            continue
        try:
            chosen = source.choose(slot, candidates)
        except SourceError:
            if any(each.envelope for each in candidates):
                found[slot.partition] = Seen(None)
            continue
        if chosen.envelope or on_the_web(chosen):
            unlisted.append(chosen)
        else:
            found[slot.partition] = Seen(chosen, stamps.get((slot, chosen.uri), GONE))
    deadline = time.monotonic() + PROBE_SECONDS
    for chosen in random.sample(unlisted, len(unlisted)):
        in_time = time.monotonic() < deadline
        stamp = probe(engine, source, chosen) if in_time else None
        # A URL that was made from a pattern is only a guess, until the server has answered.
        if chosen.envelope or chosen.snapshot or (in_time and stamp != GONE):
            found[chosen.slot.partition] = Seen(chosen, stamp)
    return found


def _candidates(engine: Engine, dataset: str, listed: list[Revision]) -> dict[Slot, list[Revision]]:
    with engine.session() as session:
        on_record = revisions.of_dataset(session, dataset)
        recorded = {(each.revision.slot, each.revision.uri, each.revision.revision) for each in on_record}
        new = [each for each in listed if (each.slot, each.uri, each.revision) not in recorded]
        if seen := [each for each in new if not on_the_web(each)]:
            with session.transaction():
                revisions.see(session, seen)
    found = defaultdict(list)
    for each in (*(each.revision for each in on_record if not each.withdrawn), *new):
        found[each.slot].append(each)
    return found
