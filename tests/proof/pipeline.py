"""A small pipeline on the bare engine, for processes that are raced and killed.

`raw` copies a source file, is public, and keeps a table of the user's in step. `size` is built from it.
"""

import json
import multiprocessing
import os
import signal
import time
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import sqlalchemy as sa

from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.maintenance.drain import drain
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.governance.policy import Governance
from kfm_dagster.ledger import history, slots
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import NotPublished
from kfm_dagster.model.records import Slot
from kfm_dagster.sources.source import Source
from kfm_dagster.store.aws import default_client

# Children come from a clean server process, since a SQLite connection must not cross a fork.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [
        __name__,
        "alembic.command",
        "psycopg2",
        "sqlalchemy.dialects.postgresql",
        "boto3",
        "pytest",
        "tests.cli.shell",
        "tests.lab",
        "kfm_dagster.cli.runs",
        "kfm_dagster.plugin.decorator",
        "pandas",
    ]
)


@cache
def _s3_client(endpoint):
    """One for each endpoint, so that a test can take S3 away in mid-step."""
    with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=endpoint):
        return default_client("s3")


def content(version):
    """Bytes in which a torn or mixed read would show."""
    return f"{version:08}\n".encode() * (2000 + version % 7)


def version_of(value):
    version = int(value[:8])
    assert value == content(version)
    return version


def keep_table(connection, publication):
    row = {"partition": publication.partition, "checksum": publication.checksum}
    connection.execute(sa.text("DELETE FROM mine WHERE partition = :partition"), row)
    connection.execute(sa.text("INSERT INTO mine VALUES (:partition, :checksum)"), row)


@dataclass(frozen=True)
class Pipeline:
    folder: Path
    ledger_url: str
    store_url: str = ""
    label: str = "public"
    body_seconds: float = 0.0
    endpoint: str = ""

    @property
    def engine(self):
        return Engine(
            home=self.folder / "home",
            ledger_url=self.ledger_url,
            store_url=self.store_url,
            s3_client=lambda: _s3_client(self.endpoint or os.environ["AWS_ENDPOINT_URL"]),
        )

    def create(self):
        (self.folder / "in").mkdir(parents=True)
        with self.engine.session() as session:
            session.execute(sa.text("CREATE TABLE mine (partition TEXT, checksum TEXT)"))
        return self

    def definition(self, dataset):
        if dataset == "size":
            return Definition(dataset="size")
        return Definition(
            dataset="raw",
            description="Synthetic bytes.",
            source=Source(self.folder / "in/{partition}_v{revision}"),
            governance=Governance(care_label=self.label, license="CC0-1.0", steward="Data office"),
            on_publish=keep_table,
        )

    def deliver(self, version, partition="a"):
        (part := self.folder / f"part{os.getpid()}").write_bytes(content(version))
        part.replace(self.folder / f"in/{partition}_v{version}")

    def run(self, partition="a", datasets=("raw", "size")):
        engine = self.engine

        def raw(step, *_):
            with (self.folder / "bodies").open("a") as log:
                log.write("ran\n")
            time.sleep(self.body_seconds)
            return Produced(value=step.source.read_bytes())

        def size(step, inputs, _):
            if inputs[0].artifact is None:
                raise NotPublished("There is nothing to measure.")
            return Produced(value=version_of(engine.load(inputs[0].artifact)))

        upstreams = [Upstream(argument="raw", slot=Slot("raw", partition))]
        parts = {"raw": {"body": raw}, "size": {"body": size, "upstreams": lambda: upstreams}}
        works = [
            Work(definition=self.definition(name), partition=partition, **parts[name]) for name in datasets
        ]
        return [lifecycle.run(engine, [work])[0] for work in works]

    @property
    def bodies(self):
        return len((self.folder / "bodies").read_text().splitlines())

    def load(self, dataset="raw", partition="a"):
        value = self.engine.load(self.engine.artifact(Slot(dataset, partition)))
        return version_of(value) if dataset == "raw" else value

    def check_table(self):
        with self.engine.session() as session:
            rows = session.execute(sa.text("SELECT partition, checksum FROM mine")).all()
        assert sorted(map(tuple, rows)) == [
            (each.slot.partition, each.artifact.checksum) for each in self.engine.heads("raw")
        ]

    def check_settled(self):
        """After a drain: each change is announced under one id, in order, and every record agrees."""
        engine = self.engine
        drain(engine, 120)
        self.check_table()
        assert verify(engine, deep=True) == []
        sent = {each["outbox_id"]: each for each in _lines(engine.home / "events.jsonl")}.values()
        with engine.session() as session:
            for slot in slots.states(session):
                moves = [
                    each.sequence for each in history.of_slot(session, slot) if each.outcome != "unchanged"
                ]
                payloads = [each["payload"] for each in sent if each["event_name"] != "governance_changed"]
                ours = [p["sequence"] for p in payloads if Slot(p["dataset_id"], p["partition"]) == slot]
                assert ours == moves
        lineage = {
            (each["run"]["runId"], each["eventType"]) for each in _lines(engine.home / "openlineage.jsonl")
        }
        starts = Counter(run for run, kind in lineage if kind == "START")
        assert starts == Counter(run for run, kind in lineage if kind != "START")


def _lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def killed_at(point, action, *arguments):
    """Call `action` in a process that is killed the first time that it reaches the point."""
    process = processes.Process(target=_die_at, args=(point, action, arguments))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL, f"{point} was never reached"


def _die_at(point, action, arguments):
    failpoints.observers.append(lambda reached: reached == point and os.kill(os.getpid(), signal.SIGKILL))
    action(*arguments)
