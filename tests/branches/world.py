"""A small pipeline on the engine alone, with a production and a branch that each have their own code."""

import json
from collections import Counter
from dataclasses import replace

from blake3 import blake3

import kfm_dagster as kfm
from kfm_dagster.engine import backlog
from kfm_dagster.engine.admin import purge
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.engine.admin.takedown import Takedown
from kfm_dagster.engine.branches.engine import BranchEngine
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.model.records import Slot

ASKED = Asked("operator", "a test")
CHAIN = ("raw", "clean", "top")


def governed(label, **more):
    return kfm.Governance(care_label=label, license="CC0-1.0", steward="Data office", **more)


class Side:
    """`raw` reads a file, and each value is the one before it with the dataset's code added as text."""

    def __init__(self, engine, source):
        self.engine, self.source, self.bodies = engine, source, Counter()
        self.code, self.declared = dict.fromkeys(CHAIN, "1"), {name: {} for name in CHAIN}
        self.during = lambda name: None

    def definition(self, name):
        code, source = self.code[name], self.source if name == "raw" else None
        declared = {"source": source, "description": "Text.", **self.declared[name]}
        return Definition(dataset=name, find_code_version=lambda: code, **declared)

    @property
    def definitions(self):
        return {name: self.definition(name) for name in CHAIN}

    def step(self, name, **options):
        def body(step, inputs, _):
            self.bodies[name] += 1
            given = self.engine.load(inputs[0].artifact) if inputs else step.source.read_text()
            self.during(name)
            return Produced(value=f"{given} {name}{self.code[name]}")

        before = CHAIN[: CHAIN.index(name)][-1:]
        reads = [Upstream(argument=each, slot=Slot(each), required=True) for each in before]
        work = Work(definition=self.definition(name), body=body, upstreams=lambda: reads, **options)
        return backlog.run(self.engine, [work])[0].attempt

    def run(self, *names):
        self.bodies.clear()
        return " ".join(self.step(name).outcome for name in names or CHAIN)

    def state(self, name):
        return versions.state(self.engine, Slot(name))

    def value(self, name):
        artifact = self.state(name).artifact
        return artifact and self.engine.load(artifact)

    def roll_back(self, name, **options):
        return rollback(self.engine, self.definition, ASKED, slot=Slot(name), **options)

    def purge(self, name, checksum=None, downstream=True):
        named = purge.named(self.engine, Slot(name), checksum)
        return purge.purge(self.engine, Slot(name), named, self.definitions, ASKED, downstream)

    def take_down(self, name, **options):
        return Takedown(self.engine, self.definitions, Slot(name), **options).carry_out(ASKED)

    def stored(self):
        """The text of every artifact in its own store."""
        store = self.engine.store
        return {store.private.read(blob.key).decode().strip('"') for _, blob in store.artifacts()}


class World:
    def __init__(self, folder, source=None, **settings):
        self.folder, self.revision = folder, 0
        (folder / "in").mkdir(parents=True)
        self.source = source or kfm.Source(f"{folder}/in/{{revision}}.txt")
        self.production = Side(Engine(home=folder / "home", isolated=True, **settings), self.source)
        self.branch = self.another("try")

    def another(self, name, **settings):
        return Side(BranchEngine.of(replace(self.production.engine, **settings), name), self.source)

    def deliver(self):
        self.revision += 1
        (self.folder / "in" / f"{self.revision}.txt").write_text(text := f"<{self.revision}>")
        return text

    def files(self):
        """Every file of production's, with its bytes."""
        found = (each for each in (self.folder / "home").rglob("*") if each.is_file())
        # SQLite's readers keep their places in the -shm file.
        ours = (each for each in found if "branches" not in each.parts and not each.name.endswith("-shm"))
        return {each: (each.read_bytes(), each.stat().st_mtime_ns) for each in ours}


def checksum(value):
    return f"blake3:{blake3(json.dumps(value).encode()).hexdigest()}"
