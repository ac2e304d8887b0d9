"""The soak's processes. Each goes on through the errors that a fault may cause, and dies of any other."""

import os
import random
import signal
import sqlite3
import time
from contextlib import contextmanager

import sqlalchemy as sa
from blake3 import blake3
from botocore.exceptions import BotoCoreError, ClientError

from kfm_dagster.engine.admin import purge
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.engine.maintenance.drain import drain
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import Diverged, KfmError
from kfm_dagster.model.records import Slot
from tests.proof import days
from tests.proof.pipeline import content, processes

# Versions only go up in these. The operator rolls back and purges those of the last.
STEADY, DECIDED = "ab", "c"
ASKED = Asked("the soak", "by chance")
_OF_A_FAULT = (KfmError, OSError, sqlite3.Error, sa.exc.SQLAlchemyError, BotoCoreError, ClientError)


def checksum(version):
    return f"blake3:{blake3(content(version)).hexdigest()}"


class Shared:
    """Plain shared memory: a lock that a killed process held would never be released."""

    def __init__(self):
        for name in ("stop", "reads", "rollbacks", "purges", "backups", "newest_day", "die_in_batch"):
            setattr(self, name, processes.RawValue("q", 0))
        self.newest_decided = processes.RawValue("q", 1_000_000)
        self._purged = processes.RawArray("q", 100_000)

    def note_purged(self, version):
        self._purged[self.purges.value] = version
        self.purges.value += 1

    @property
    def purged(self):
        """The versions whose purge has reported success."""
        return self._purged[: self.purges.value]


@contextmanager
def going_on():
    try:
        yield
    except Diverged:
        raise
    except _OF_A_FAULT:
        time.sleep(0.02)


def run(pipeline, partition):
    for result in pipeline.run(partition):
        if result.error:
            raise result.error


def write(pipeline, shared, seed, rounds):
    chance = random.Random(seed)
    while True:
        with going_on():
            run(pipeline, chance.choice(STEADY + DECIDED))
            if chance.random() < 0.1:
                drain(pipeline.engine, 0.2)
        rounds.value += 1


def write_days(pipeline, shared, seed, rounds):
    """Publish a new version of a whole range. When it is told to, it is killed in a batched commit."""
    chance = random.Random(seed)

    def die_if_told(point):
        if shared.die_in_batch.value and point in days.IN_A_BATCH and chance.random() < 0.4:
            shared.die_in_batch.value = 0
            os.kill(os.getpid(), signal.SIGKILL)

    failpoints.observers.append(die_if_told)
    while True:
        with going_on():
            shared.newest_day.value += 1
            run_days(pipeline, shared.newest_day.value)
        rounds.value += 1
        rested = time.monotonic() + chance.uniform(0, 3)
        while not shared.die_in_batch.value and time.monotonic() < rested:
            time.sleep(0.05)


def run_days(pipeline, version):
    for result in days.run(pipeline, version):
        if result.error:
            raise result.error
        head = pipeline.engine.load(result.head.artifact)
        assert head == content(version), f"{result.attempt.slot} ended well without version {version}"


def decide(pipeline, shared, seed, rounds):
    """Publish a version, and take it back. Its source file stays, so the writers try to bring it back."""
    chance, engine, slot = random.Random(seed), pipeline.engine, Slot("raw", DECIDED)
    definitions = {name: pipeline.definition(name) for name in ("raw", "size")}
    while True:
        with going_on():
            shared.newest_decided.value += 1
            pipeline.deliver(version := shared.newest_decided.value, DECIDED)
            run(pipeline, DECIDED)
            if chance.random() < 0.5:
                rollback(engine, definitions.get, ASKED, slot=slot, downstream=True)
                shared.rollbacks.value += 1
            else:
                named = purge.named(engine, slot, checksum(version))
                purge.purge(engine, slot, named, definitions, ASKED, downstream=True)
                shared.note_purged(version)
        rounds.value += 1
        time.sleep(chance.uniform(0, 0.3))


def read(pipeline, shared):
    """Each read is one whole version, not purged, and no older than the last unless a backup came."""
    seen = {}
    while not shared.stop.value:
        for slot in ((dataset, partition) for dataset in ("raw", "size") for partition in STEADY + DECIDED):
            backups, purged = shared.backups.value, shared.purged
            with going_on():
                version = pipeline.load(*slot)
                assert version not in purged, f"{slot} gave {version}, which was purged"
                # The count is odd while an old backup is in place.
                if slot[1] in STEADY and backups == shared.backups.value and backups % 2 == 0:
                    assert version >= seen.get((slot, backups), 0), f"{slot} went back to {version}"
                    seen[slot, backups] = version
                shared.reads.value += 1
        time.sleep(0.05)
