"""A small pipeline with a source, a public dataset and a reader of it, for the tests of upkeep."""

import shutil
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import sqlalchemy as sa

import kfm_dagster as kfm
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.lifecycle import run
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.ledger import history, outbox, slots
from kfm_dagster.ledger.database import open_database
from kfm_dagster.model import failpoints
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.io_manager import engine_of

ASKED = Asked("steward", "a test")
RAW, TOTAL = Slot("raw"), Slot("total")
PUBLIC = kfm.Governance(care_label="public", license="CC0-1.0", steward="Records office")


class Pipeline:
    """`raw` is its source file in capitals, and is public. `total` says how long that is."""

    def __init__(self, engine, folder):
        self.engine, self.folder, self.ran = engine, folder, Counter()
        source = kfm.Source(str(folder / "in" / "raw_{revision}.txt"))
        self.definitions = {
            "raw": Definition(
                dataset="raw", pipeline="Storm Data", description="Text.", source=source, governance=PUBLIC
            ),
            "total": Definition(dataset="total", pipeline="sums"),
        }

    def deliver(self, text, revision=1):
        (self.folder / "in").mkdir(exist_ok=True)
        (self.folder / "in" / f"raw_{revision}.txt").write_text(text)

    def step(self, dataset, deliver=True, **options):
        def body(step, inputs, config):
            self.ran[dataset] += 1
            if dataset == "raw":
                return Produced(value=step.source.read_bytes().upper())
            return Produced(value={"length": len(self.engine.load(inputs[0].artifact))})

        reads = [Upstream(argument="raw", slot=RAW)] * (dataset == "total")
        work = Work(definition=self.definitions[dataset], body=body, upstreams=lambda: reads)
        (result,) = run(self.engine, [replace(work, **options)])
        if deliver:
            self.engine.deliver(seconds=None)
        return result

    def undelivered(self, sink):
        with self.engine.session() as session:
            return list(outbox.rows(session, ["pending", "failed"], sink))

    def run(self, text=None, revision=1):
        if text is not None:
            self.deliver(text, revision)
        results = [self.step(dataset) for dataset in self.definitions]
        assert [each.error for each in results] == [None, None]
        return [each.attempt.outcome.value for each in results]

    def states(self):
        with self.engine.session() as session:
            return {
                slot: (state, history.of_slot(session, slot)) for slot, state in slots.states(session).items()
            }

    def state(self, slot=RAW):
        return self.states()[slot][0]

    def file(self, artifact):
        digits = artifact.checksum.partition(":")[2]
        return self.engine.store.private.root / "artifacts" / digits[:2] / digits

    def public(self):
        public = self.engine.store.public
        return sorted(public.read(blob.key) for blob in public.list("data/"))

    def wal_files(self, pipeline="*"):
        return sorted(self.engine.store.private.root.glob(f"provenance/wal/{pipeline}/*.json"))

    def second_step_of_raw(self):
        """Its WAL file. The first file has only the declaration."""
        return self.wal_files("Storm*")[2]

    def faults(self, **options):
        return sorted(
            {(each.kind, str(each.slot or "")) for each in verify(self.engine, deep=True, **options)}
        )

    def new_ledger(self, url=None):
        self.ledgers = getattr(self, "ledgers", 0) + 1
        self.engine = replace(self.engine, ledger_url=url or f"sqlite:///{self.folder}/new{self.ledgers}.db")

    def lose_sources(self):
        shutil.rmtree(self.folder / "in")
        (self.folder / "in").mkdir()

    def tamper(self, statement):
        """Run a statement as a database administrator can, with the ledger's guards taken off."""
        with open_database(self.engine.ledger).session() as session:
            for table in ("kfm_journal", "kfm_operations", "kfm_publications", "kfm_input_lists"):
                if session.connection.dialect.name == "sqlite":
                    for verb in ("update", "delete"):
                        session.execute(sa.text(f"DROP TRIGGER IF EXISTS {table}_no_{verb}"))
                else:
                    session.execute(sa.text(f"ALTER TABLE {table} DISABLE TRIGGER USER"))
            assert session.connection.exec_driver_sql(statement).rowcount


def pipeline(folder, **settings):
    return Pipeline(engine_of(kfm.IdempotentIOManager(home=folder / "home", **settings)), folder)


@contextmanager
def at(point, action):
    """Call `action` the first time that the failpoint is reached."""

    def observe(reached):
        if reached == point:
            failpoints.observers.remove(observe)
            action()

    failpoints.observers.append(observe)
    try:
        yield
        assert observe not in failpoints.observers, f"{point} was not reached"
    finally:
        if observe in failpoints.observers:
            failpoints.observers.remove(observe)


class Killed(BaseException):
    pass


def kill():
    raise Killed


def flip(path):
    data = path.read_bytes()
    path.write_bytes(bytes([data[0] ^ 1]) + data[1:])
