"""Random faults under steps, rollbacks, purges and reads. Run it with `make soak`; it stops by itself."""

import argparse
import json
import multiprocessing
import os
import random
import resource
import signal
import tempfile
import time
import uuid
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from kfm_dagster.engine.maintenance.drain import drain
from kfm_dagster.engine.maintenance.restore import restore
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.ledger import history, journal, outbox, slots
from kfm_dagster.model.records import Artifact, Slot
from tests import proxies, servers
from tests.backups import back_up, put_back
from tests.proof import actors
from tests.proof.actors import DECIDED, STEADY
from tests.proof.days import DAYS
from tests.proof.pipeline import Pipeline, processes, version_of

ROLES = (actors.write, actors.write, actors.decide, actors.write_days)
# How often each fault is chosen, where it applies.
EMBEDDED = {"kill": 10, "kill_in_batch": 2, "full_disk": 7, "old_backup": 1}
SERVERS = {
    "kill": 4,
    "kill_in_batch": 1,
    "full_disk": 2,
    "old_backup": 1,
    "restart": 1,
    "freeze": 3,
    "cut": 4,
    "throttle": 4,
}


class Soak:
    """With `postgres`, the actors reach it through `link`, and the store through `s3`."""

    def __init__(self, pipeline, seed=0, postgres=None, direct=None, link=None, s3=None):
        self.pipeline, self.chance, self.shared = pipeline, random.Random(seed), actors.Shared()
        self.postgres, self.direct, self.link, self.s3 = postgres, direct or pipeline.engine.ledger, link, s3
        self.newest, self.workers, self.backup = 0, {}, pipeline.folder / "backup"

    def run(self, kinds):
        """Give what was counted. A wrong result raises."""
        self.deliver()
        for partition in STEADY:
            actors.run(self.pipeline, partition)
        back_up(self.direct, self.backup)
        reader = processes.Process(target=actors.read, args=(self.pipeline, self.shared), daemon=True)
        reader.start()
        for number in range(len(ROLES)):
            self.start(number)
        try:
            for kind in kinds:
                number = self.chance.randrange(len(ROLES))
                self.wait_for_a_round(number)
                self.deliver()
                time.sleep(self.chance.uniform(0, 0.15))
                getattr(self, kind)(number)
                self.check_purged(self.shared.purged[-2:])
                assert reader.is_alive(), "the reader had a bad read"
        finally:
            self.shared.stop.value = 1
            for number in range(len(ROLES)):
                self.end(number)
        reader.join()
        assert reader.exitcode == 0, "the reader had a bad read"
        shared = self.shared
        done = {
            "rollbacks": shared.rollbacks.value,
            "purges": shared.purges.value,
            "reads": shared.reads.value,
        }
        return {**Counter(kinds), **done, **self.check()}

    def deliver(self):
        self.newest += 1
        for partition in STEADY:
            self.pipeline.deliver(self.newest, partition)

    def start(self, number):
        rounds = processes.RawValue("q", 0)
        arguments = (self.pipeline, self.shared, self.chance.random(), rounds)
        self.workers[number] = processes.Process(target=ROLES[number], args=arguments, daemon=True), rounds
        self.workers[number][0].start()

    def end(self, number):
        process, _ = self.workers[number]
        alive = process.is_alive()
        if alive:
            os.kill(process.pid, signal.SIGKILL)
        process.join()
        assert alive, "a worker died of an error that no fault explains"

    def wait_for_a_round(self, number, after=0):
        process, rounds = self.workers[number]
        servers.wait_for(lambda: rounds.value > after or not process.is_alive(), "a worker", 300)

    def kill(self, number):
        self.end(number)
        self.start(number)

    def kill_in_batch(self, _):
        """Just before or just after the transaction that ends one slot of a range and begins the next."""
        process, _ = self.workers[number := ROLES.index(actors.write_days)]
        self.shared.die_in_batch.value = 1
        process.join(300)
        assert (process.exitcode, self.shared.die_in_batch.value) == (-signal.SIGKILL, 0)
        self.start(number)

    def full_disk(self, _):
        """No file of any worker can grow, and the bucket takes no object."""
        for limit in (0, resource.RLIM_INFINITY):
            for process, _ in self.workers.values():
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            if self.s3:
                full = proxies.Refusal(507, "XMinioStorageFull") if limit == 0 else None
                self.s3.fault = lambda request, full=full: full if request.method == "PUT" else None
            time.sleep(self.chance.uniform(0.05, 0.2))

    def restart(self, _):
        self.postgres.stop()
        self.postgres.start()

    def freeze(self, _):
        """Some last long enough for the workers to give their connections up."""
        self.link.freeze()
        time.sleep(5 if self.chance.random() < 0.05 else self.chance.uniform(0.1, 0.5))
        self.link.thaw()

    def cut(self, _):
        self.link.cut()

    def throttle(self, _):
        faults = [proxies.SLOW_DOWN, proxies.KMS_THROTTLED, proxies.LOST_REPLY, None, None]
        self.s3.fault = lambda _: self.chance.choice(faults)
        time.sleep(self.chance.uniform(0.1, 0.4))
        self.s3.fault = lambda _: None

    def old_backup(self, number):
        """The ledger is away while it is put back. The workers then meet it as it was, before the restore."""
        self.shared.backups.value += 1
        if self.link:
            self.link.freeze()
            self.link.cut()
        for each in () if self.link else self.workers:
            self.end(each)
        put_back(self.direct, self.backup)
        if self.link:
            self.link.thaw()
        for each in () if self.link else list(self.workers):
            self.start(each)
        self.wait_for_a_round(number, self.workers[number][1].value)
        self.check_purged(self.shared.purged[-20:])
        assert restore(replace(self.pipeline, ledger_url=self.direct).engine).gaps == []
        self.shared.backups.value += 1
        back_up(self.direct, self.backup)

    def check_purged(self, versions):
        store = self.pipeline.engine.store
        public = " ".join(each.key for each in store.public.list(f"data/raw/{DECIDED}/"))
        for checksum in map(actors.checksum, versions):
            returned = store.exists(Artifact(checksum, 0, "")) or checksum.partition(":")[2] in public
            assert not returned, f"{checksum} was purged, and is back"

    def check(self):
        pipeline, engine = self.pipeline, self.pipeline.engine
        for partition in STEADY:
            actors.run(pipeline, partition)
            assert pipeline.load("raw", partition) == pipeline.load("size", partition) == self.newest
        actors.run_days(pipeline, self.shared.newest_day.value + 1)
        with engine.session() as session:
            outbox.retry(session)
        assert drain(engine, 600).pending == 0
        assert verify(engine, deep=True) == []
        self.check_purged(self.shared.purged)
        with engine.session() as session:
            controls = slots.controls(session)
            made = {slot: history.of_slot(session, slot) for slot in slots.states(session)}
            ended = [each.entry.event for each in journal.entries(session, kind="settled")]
        for slot in [*(Slot("raw", each) for each in STEADY), *(Slot("days", each) for each in DAYS)]:
            versions = [version_of(engine.load(each.artifact)) for each in made[slot]]
            assert versions == sorted(set(versions)), "a version was published twice, or out of order"
        artifacts = {each.artifact for found in made.values() for each in found if each.artifact}
        assert all(
            engine.store.intact(each) or controls.decisions("purge", each.checksum) for each in artifacts
        )
        self.check_announced([each.publication for each in ended if each.moved or each.relabelled])
        interrupted = sum(each.outcome == "failed" for each in ended)
        return {"versions": len(artifacts), "interrupted bodies": interrupted}

    def check_announced(self, changes):
        """Each change has one id, and whatever was announced is still in the ledger."""
        ids = defaultdict(set)
        for sent in map(json.loads, (self.pipeline.engine.home / "events.jsonl").read_text().splitlines()):
            told = sent["payload"]
            ids[Slot(told["dataset_id"], told["partition"]), told["sequence"], told["checksum"]].add(
                sent["outbox_id"]
            )
        wanted = {(each.slot, each.sequence, each.artifact and each.artifact.checksum): 1 for each in changes}
        assert {change: len(found) for change, found in ids.items()} == wanted


def chosen(weights, count, seed=0):
    return random.Random(seed).choices(list(weights), list(weights.values()), k=count)


def on_servers(folder, postgres, endpoint, bucket, kinds):
    with ExitStack() as stack:
        link, s3 = (
            stack.enter_context(proxies.TcpProxy(postgres.port)),
            stack.enter_context(proxies.S3Proxy(endpoint)),
        )
        direct = postgres.database()
        pipeline = Pipeline(
            folder, f"{link.url(direct)}?connect_timeout=2", f"s3://{bucket}", endpoint=s3.url
        )
        return Soak(pipeline.create(), 0, postgres, direct, link, s3).run(kinds)


def _embedded(folder, count):
    return Soak(Pipeline(folder, "").create()).run(chosen(EMBEDDED, count))


def _shared(folder, count):
    import boto3

    with servers.Postgres() as postgres, servers.minio() as endpoint:
        boto3.client("s3", endpoint_url=endpoint).create_bucket(Bucket=(bucket := f"soak-{uuid.uuid4().hex}"))
        return on_servers(folder, postgres, endpoint, bucket, chosen(SERVERS, count))


def _report(name, soak, count):
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        counts = ", ".join(f"{number} {what}" for what, number in soak(Path(folder), count).items())
    print(f"{name}: {counts}; nothing was wrong ({time.monotonic() - started:.0f} s)", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=2100, help="in all, half on each back end")
    count = parser.parse_args().faults // 2
    os.environ.update(servers.QUIET)
    # The back ends share nothing, so they run side by side.
    sides = [
        multiprocessing.get_context("spawn").Process(target=_report, args=(name, soak, count))
        for name, soak in {"SQLite and local files": _embedded, "Postgres and S3": _shared}.items()
    ]
    for side in sides:
        side.start()
    for side in sides:
        side.join()
    raise SystemExit(any(side.exitcode for side in sides))


if __name__ == "__main__":
    main()
