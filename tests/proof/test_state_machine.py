"""Random histories: the engine and the model agree, each plan foretells its run, and the report is true."""

import json
import shutil
import tempfile
from datetime import timedelta
from pathlib import Path

from blake3 import blake3
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import kfm_dagster as kfm
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.admin import approvals, decisions
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.deadlines import Planned
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.maintenance import gc
from kfm_dagster.engine.maintenance.restore import restore
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.engine.planner import Planner
from kfm_dagster.engine.queries import attention, health
from kfm_dagster.engine.queries.conditions import findings
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.gates.function import as_gate
from kfm_dagster.model.records import Slot
from tests.engine.graphs import Graph
from tests.proof.model import Model
from tests.proof.operator import paste

SLOT, ASKED = Slot("d"), decisions.Asked("a test", "by chance")
READER, READS = Definition(dataset="e"), [Upstream(argument="d", slot=SLOT)]
# An effect fills a table from `d` and a file, and `sum` reads that table.
LOADER = Definition(dataset="loader", returns_nothing=True)
SUM, OF_THE_TABLE = Definition(dataset="sum"), [Upstream(argument="", slot=Slot("loader"))]
SMALL = st.integers(0, 1)


def gate(value):
    number = int(value)
    return kfm.Verdict(number not in (4, 5), "unlucky", "hold" if number == 5 else "reject")


def foretells(plan, attempt, surely=True):
    """Whether the step ended as its plan said. Only a body or a gate can bring news."""
    if plan.action == "maybe" or not surely:
        return True
    ended, ran = attempt.outcome, attempt.body_ran
    if plan.blocked_by == "rollback":
        return not ran and (ended == "revoked" or plan.due or plan.evaluation.refusal == ended)
    by_gates = {"held", "rejected"} if plan.evaluation and plan.evaluation.unknown else set()
    if plan.blocked_by == "freeze":
        return not ran and ended in {"frozen", *by_gates}
    if plan.blocked_by:
        return (ended, ran) == (
            {"hold": "held", "rejection": "rejected"}[plan.blocked_by],
            plan.action == "run",
        )
    if plan.action == "run":
        return ran
    possible = {
        "current": {"duplicate"},
        "check": {"duplicate", "relabelled"},
        "reuse": {"reused", "unchanged", "published"},
    }
    return not ran and ended in possible[plan.action] | by_gates


def contents(home):
    # Readers of a SQLite database note their place in its shared-memory file.
    files = (each for each in home.rglob("*") if each.is_file() and not each.name.endswith("-shm"))
    return {each: (each.read_bytes(), each.stat().st_mtime_ns) for each in files}


class OneSlot(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.engine, self.model, self.bodies = Engine(home=self.folder / "home"), Model(), 0
        self.table, self.loads, self.offset = [], 0, self.folder / "offset"
        self.offset.write_text("0")
        self.loader_failed, self.listed = False, []

    def teardown(self):
        try:
            self.the_operator_follows_the_report()
            assert verify(self.engine, deep=True) == []
        finally:
            shutil.rmtree(self.folder)

    def definition(self, _=None):
        return Definition(
            dataset="d",
            description="A number.",
            find_code_version=lambda: str(self.model.code),
            source=kfm.Source(self.folder / "v{revision}"),
            gates=[as_gate(gate)],
            governance=kfm.Governance(care_label=self.model.declared, license="MIT", steward="Data office"),
        )

    @initialize()
    def first_file(self):
        self.deliver(9, 1)

    def deliver(self, revision, content):
        (self.folder / f"v{revision}").write_text(f"content {content}")
        self.model.files[revision] = content

    @rule(revision=st.integers(8, 11), content=st.integers(1, 5))
    def a_file_arrives_new_late_or_revised(self, revision, content):
        self.deliver(revision, content)
        self.run()

    @rule(code=SMALL, config=SMALL)
    def code_and_config_change(self, code, config):
        self.model.code, self.model.config = code, config
        self.run()

    @rule(label=st.sampled_from(["public", "restricted"]))
    def the_label_changes(self, label):
        self.model.declared = label
        self.run()

    @rule()
    def run(self):
        def body(step, *_):
            self.bodies += 1
            content = int(step.source.read_text().split()[1])
            return Produced(value=str(content + self.model.code + self.model.config).encode())

        work = Work(definition=self.definition(), body=body, config={"n": self.model.config})
        plans = self.plan()
        [result] = lifecycle.run(self.engine, [work])
        assert result.attempt.outcome == self.model.run(), result
        assert foretells(plans[0], result.attempt), (plans[0], result.attempt)
        if result.attempt.outcome.ok and result.head:
            [read] = lifecycle.run(
                self.engine, [Work(definition=READER, body=self.parity, upstreams=lambda: READS)]
            )
            assert foretells(plans[1], read.attempt, surely=plans[0].blocked_by is None), (
                plans[1],
                read.attempt,
            )
            after = self.plan()
            assert after[0].action == "current" or after[0].blocked_by == "rollback", after[0]
            assert not after[0].due
            self.load(breaks=False)

    @rule(offset=SMALL)
    def the_loaders_file_changes(self, offset):
        self.offset.write_text(str(offset * 100))

    @precondition(lambda self: self.model.head is not None)
    @rule(breaks=st.booleans())
    def load(self, breaks):
        def fill(step, inputs, _):
            self.loads += 1
            self.table = [int(self.engine.load(inputs[0].artifact))]
            if breaks:
                raise RuntimeError
            self.table.append(int(self.offset.read_text()))
            return Produced(value=None)

        def add_up(*_):
            return Produced(value=sum(self.table))

        def run(definition, body, upstreams):
            work = Work(definition=definition, body=body, upstreams=lambda: upstreams)
            return lifecycle.run(self.engine, [work])[0].attempt.outcome

        wanted, loaded, added = (
            [self.model.head, int(self.offset.read_text())],
            run(LOADER, fill, READS),
            None,
        )
        assert loaded in ("published", "duplicate", "relabelled", "failed", "frozen")
        if loaded != "frozen":
            self.loader_failed = loaded == "failed"
            added = run(SUM, add_up, OF_THE_TABLE)
        if loaded.ok:
            loads = self.loads
            assert (self.table, run(LOADER, fill, READS), self.loads) == (wanted, "duplicate", loads)
        assert loaded != "failed" or added == "blocked"
        if added and added.ok:
            assert self.engine.load(self.engine.artifact(Slot("sum"))) == sum(wanted)

    @precondition(lambda self: self.loader_failed)
    @rule()
    def replay_the_loader(self):
        work = Work(definition=LOADER, body=None, upstreams=lambda: READS, replay=True)
        assert not lifecycle.run(self.engine, [work])[0].attempt.body_ran

    def parity(self, step, inputs, config):
        return Produced(value=int(self.engine.load(inputs[0].artifact)) % 2)

    def plan(self):
        """Planning must leave every byte of the ledger and the store as it is."""
        graph = Graph({"d": self.definition(), "e": READER}, {"e": READS}, {"d": {"n": self.model.config}})
        with self.engine.session():
            before = contents(self.engine.home)
            plans = graph.plan(self.engine)
            assert contents(self.engine.home) == before
        return plans

    @rule()
    def invalidate(self):
        decisions.invalidate(self.engine, [SLOT], ASKED)
        self.model.invalidations += 1

    @rule()
    def freeze_or_unfreeze(self):
        (decisions.unfreeze if self.model.frozen else decisions.freeze)(self.engine, None, ASKED)
        self.model.frozen = not self.model.frozen

    @precondition(lambda self: self.model.held and self.model.held[2] == self.model.declared)
    @precondition(lambda self: not self.model.frozen)
    @rule()
    def approve(self):
        approvals.approve(self.engine, self.definition(), SLOT, None, ASKED)
        self.model.approve()

    @precondition(lambda self: self.model.head is not None)
    @rule(downstream=st.booleans())
    def roll_back(self, downstream):
        definitions = {"d": self.definition(), "e": READER, "loader": LOADER, "sum": SUM}
        rollback(self.engine, definitions.get, ASKED, slot=SLOT, downstream=downstream)
        self.model.rollback()

    @rule()
    def collect_garbage(self):
        gc.collect(self.engine, older_than=timedelta(0), remove=True)

    @precondition(lambda self: self.model.versions)
    @rule()
    def lose_the_ledger_and_restore_it(self):
        for path in self.engine.home.glob("ledger.db*"):
            if path.is_file():
                path.unlink()
        restore(self.engine)

    @precondition(lambda self: self.listed)
    @rule()
    def the_operator_follows_the_report(self):
        """Each command runs as it is printed, in a real command line, and does what the model expects."""
        for item in self.listed:
            verb = paste(item.command, self.folder, self.model.declared)
            if verb == "unfreeze":
                self.model.frozen = False
            elif verb == "approve":
                self.model.approve()
        self.listed = []

    @invariant()
    def the_report_lists_something_exactly_when_a_person_is_needed(self):
        self.listed, model = [], self.model
        definitions = {"d": self.definition(), "e": READER, "loader": LOADER, "sum": SUM}
        graph = Graph(
            definitions, {"e": READS, "loader": READS, "sum": OF_THE_TABLE}, {"d": {"n": model.config}}
        )
        planner = Planner(engine=self.engine, graph=graph, expects=lambda plan: plan.due)
        plans = [each for [each] in planner.plan_all(list(definitions), definitions).values()]
        found = findings(self.engine, plans, {})
        listed = attention.items(
            self.engine, definitions, found, [health.pipeline(self.engine, SUM, Planned())]
        )
        assert bool(listed) == bool(model.frozen or model.trouble or self.loader_failed), listed
        assert (found[SLOT].condition if found[SLOT].command else None) == model.trouble
        assert (found[Slot("loader")].condition == "failed") == self.loader_failed
        self.listed = listed

    @invariant()
    def heads_announcements_and_public_files_agree(self):
        store, model, sent = self.engine.store, self.model, self.engine.home / "events.jsonl"
        assert self.bodies == model.bodies
        assert [int(self.engine.load(each.artifact)) for each in self.engine.heads("d")] == [model.head][
            : model.head is not None
        ]
        assert {int(store.public.read(blob.key)) for blob in store.public.list("data/")} == model.public
        assert store.public.exists("dcat.ttl") == (model.head is not None and model.label == "public")
        events = map(json.loads, sent.read_text().splitlines() if sent.exists() else [])
        assert [
            each["payload"]["checksum"]
            for each in events
            if each["event_name"] in ("artifact_published", "artifact_withdrawn")
            and each["dataset_id"] == "d"
        ] == [value and f"blake3:{blake3(str(value).encode()).hexdigest()}" for value in model.announced]


TestOneSlot = OneSlot.TestCase
TestOneSlot.settings = settings(max_examples=30, stateful_step_count=30, phases=[Phase.generate])
