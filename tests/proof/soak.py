"""Random kills under concurrent writers and readers. Run it with `make soak`; it stops by itself."""

import argparse
import os
import random
import signal
import tempfile
import time
import uuid
from pathlib import Path

from kfm_dagster.engine.maintenance.drain import drain
from kfm_dagster.ledger import history, journal
from kfm_dagster.model.records import Slot
from tests import servers
from tests.proof.pipeline import Pipeline, processes, version_of

PARTITIONS = "ab"
WRITERS, READERS = 3, 1


def write(pipeline, seed, warm):
    """Run slots and drain, until killed."""
    chance = random.Random(seed)
    while True:
        for result in pipeline.run(chance.choice(PARTITIONS)):
            assert result.attempt.outcome.ok, result
        warm.value = 1
        if chance.random() < 0.1:
            drain(pipeline.engine, 0.2)


def read(pipeline, stop, reads):
    """Every read is one whole version, and no older than the one before it."""
    seen = {}
    while not stop.value:
        for slot in ((dataset, partition) for dataset in ("raw", "size") for partition in PARTITIONS):
            version = pipeline.load(*slot)
            assert version >= seen.get(slot, 0), f"{slot} went back from {seen[slot]} to {version}"
            seen[slot] = version
            reads.value += 1
        time.sleep(0.01)


def soak(pipeline, kills, seed=0):
    """Give what was counted. A fault raises."""
    chance, newest = random.Random(seed), dict.fromkeys(PARTITIONS, 1)
    for partition in PARTITIONS:
        pipeline.deliver(1, partition)
        pipeline.run(partition)

    def start():
        # Plain shared memory: a lock that a killed process held would never be released.
        warm = processes.RawValue("b", 0)
        process = processes.Process(target=write, args=(pipeline, chance.random(), warm), daemon=True)
        process.start()
        return process, warm

    def kill(process):
        assert process.is_alive(), "a writer failed by itself"
        os.kill(process.pid, signal.SIGKILL)
        process.join()

    stop, reads = processes.RawValue("b", 0), processes.RawValue("q", 0)
    readers = [
        processes.Process(target=read, args=(pipeline, stop, reads), daemon=True) for _ in range(READERS)
    ]
    for reader in readers:
        reader.start()
    writers = [start() for _ in range(WRITERS)]
    for number in range(kills):
        victim, warm = writers[number % WRITERS]
        servers.wait_for(
            lambda warm=warm, victim=victim: warm.value or not victim.is_alive(), "a writer", 300
        )
        for partition in PARTITIONS:
            newest[partition] += 1
            pipeline.deliver(newest[partition], partition)
        time.sleep(chance.uniform(0, 0.15))
        kill(victim)
        writers[number % WRITERS] = start()
    for process, _ in writers:
        kill(process)
    stop.value = 1
    for reader in readers:
        reader.join()
        assert reader.exitcode == 0, "a reader saw a torn or older version"
    return {"kills": kills, "reads": reads.value, **_check(pipeline, newest)}


def _check(pipeline, newest):
    engine, published = pipeline.engine, 0
    for partition in PARTITIONS:
        pipeline.run(partition)
        assert pipeline.load("raw", partition) == pipeline.load("size", partition) == newest[partition]
        with engine.session() as session:
            made = history.of_slot(session, Slot("raw", partition))
        versions = [version_of(engine.load(each.artifact)) for each in made]
        assert versions == sorted(set(versions)), "a version was published twice, or out of order"
        published += len(versions)
    pipeline.check_settled()
    with engine.session() as session:
        ended = [each.entry.event for each in journal.entries(session, kind="settled")]
    return {"versions": published, "interrupted bodies": sum(each.outcome == "failed" for each in ended)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="in all, half on each back end")
    kills = parser.parse_args().kills // 2
    os.environ.update(servers.QUIET)
    with tempfile.TemporaryDirectory() as folder, servers.Postgres() as postgres, servers.minio() as endpoint:
        import boto3

        os.environ["AWS_ENDPOINT_URL"] = endpoint
        boto3.client("s3").create_bucket(Bucket=(bucket := f"soak-{uuid.uuid4().hex}"))
        for name, pipeline in {
            "SQLite and local files": Pipeline(Path(folder, "embedded"), ""),
            "Postgres and S3": Pipeline(Path(folder, "shared"), postgres.database(), f"s3://{bucket}"),
        }.items():
            started = time.monotonic()
            counts = ", ".join(f"{count} {what}" for what, count in soak(pipeline.create(), kills).items())
            print(f"{name}: {counts}; nothing lost, doubled or torn ({time.monotonic() - started:.0f} s)")


if __name__ == "__main__":
    main()
