"""Random histories: after every action, the engine and the model agree."""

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
from kfm_dagster.engine import runner
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.operators import decisions, rollback_plan
from kfm_dagster.engine.operators.rollback import rollback
from kfm_dagster.engine.upkeep import gc
from kfm_dagster.engine.upkeep.restore import restore
from kfm_dagster.engine.upkeep.verify import verify
from kfm_dagster.engine.work import Definition, Produced, Work
from kfm_dagster.gates.function import as_gate
from kfm_dagster.model.records import Slot
from tests.proof.model import Model

SLOT, ASKED = Slot("d"), decisions.Asked("a test", "by chance")
SMALL = st.integers(0, 1)


def gate(value):
    number = int(value)
    return kfm.Verdict(number not in (4, 5), "unlucky", "hold" if number == 5 else "reject")


class OneSlot(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.engine, self.model, self.bodies = Engine(home=self.folder / "home"), Model(), 0

    def teardown(self):
        try:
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
        [result] = runner.run(self.engine, [work])
        assert result.attempt.outcome == self.model.run(), result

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
        decisions.approve(self.engine, self.definition(), SLOT, None, ASKED)
        self.model.approve()

    @precondition(lambda self: self.model.head is not None)
    @rule()
    def roll_back(self):
        with self.engine.session() as session:
            plan = rollback_plan.of_slot(session, SLOT, None)
        rollback(self.engine, plan, self.definition, ASKED)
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
            each["payload"]["checksum"] for each in events if each["event_name"] != "artifact_relabelled"
        ] == [value and f"blake3:{blake3(str(value).encode()).hexdigest()}" for value in model.announced]


TestOneSlot = OneSlot.TestCase
TestOneSlot.settings = settings(max_examples=30, stateful_step_count=30, phases=[Phase.generate])
