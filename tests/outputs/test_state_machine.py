"""An incremental body with two outputs and a copy, under random runs, crashes and decisions."""

import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import kfm_dagster as kfm
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.admin import approvals, decisions
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition, Probe
from kfm_dagster.engine.maintenance.restore import restore
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.gates.function import as_gate
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import NotPublished, Refused
from kfm_dagster.model.records import Slot

ASKED = decisions.Asked("a test", "by chance")
POINTS = [
    "fetched",
    "began",
    "artifact_stored",
    "outputs.one_written",
    "committed",
    "copy.began",
    "copy.written",
]
OUTPUTS = st.sampled_from(["log", "odd"])


def judge(log):
    return kfm.Verdict(
        not log or log[-1][1] < 4, "too large", "hold" if log and log[-1][1] == 4 else "reject"
    )


class Crash(BaseException):
    pass


class Machine(RuleBasedStateMachine):
    """`log` has numbered batches, and `odd` counts the odd ones. Each poll asks for the next number."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.engine, self.code, self.target, self.approved = (
            Engine(home=Path(self.folder.name)),
            0,
            None,
            set(),
        )
        self.engine.require_pair()

    def teardown(self):
        self.engine.deliver(seconds=None)
        assert verify(self.engine) == []
        self.folder.cleanup()

    def definition(self, dataset):
        return Definition(
            dataset=dataset,
            output=dataset,
            find_code_version=lambda: str(self.code),
            find_outputs=lambda: [self.definition(each) for each in ("log", "odd")],
            fetch=Probe(function=print),
            gates=[as_gate(judge)] if dataset == "log" else [],
            copy_to="table" if dataset == "log" else None,
        )

    def head(self, dataset):
        with suppress(NotPublished):
            return self.engine.load(self.engine.artifact(Slot(dataset)))
        return None

    @rule(value=st.none() | st.integers(0, 5), point=st.none() | st.sampled_from(POINTS))
    def poll(self, value, point):
        self.step(value, point, replay=False)

    def step(self, value, point, replay):
        def poll(step):
            return (
                None
                if value is None
                else f"{len(step.previous['log']) if step.previous else 0} {value}".encode()
            )

        def body(step, *_):
            log = [
                *(step.previous["log"] if step.previous else []),
                list(map(int, step.source.read_text().split())),
            ]
            odd = sum(each % 2 for _, each in log)
            return Produced(value=None, outputs={"log": Produced(value=log), "odd": Produced(value=odd)})

        def crash(reached):
            if reached == point:
                raise Crash

        shared = {"body": body, "fetch": poll, "replay": replay}
        other = Work(definition=self.definition("odd"), **shared)
        copy = lambda given: setattr(self, "target", given if isinstance(given, list) else None)  # noqa: E731
        work = Work(definition=self.definition("log"), copy=copy, others=[other], **shared)
        before = self.head("log") or []
        failpoints.observers.append(crash)
        try:
            ended = {each.attempt.outcome.value for each in lifecycle.run(self.engine, [work])}
        except Crash:
            return None
        finally:
            failpoints.observers.remove(crash)
        if not replay:
            assert "failed" not in ended
            assert self.target == self.head("log")
            if value is not None and ended <= {"published", "unchanged", "duplicate"}:
                assert self.head("log") == [*before, [len(before), value]]
        return ended

    @rule()
    def replay(self):
        if self.head("log"):
            assert self.step(None, None, replay=True) == {"replayed"}

    @rule()
    def edit_the_code(self):
        self.code += 1

    @rule(dataset=OUTPUTS)
    def invalidate(self, dataset):
        if self.head(dataset) is not None:
            decisions.invalidate(self.engine, [Slot(dataset)], ASKED)

    @rule(dataset=OUTPUTS)
    def approve(self, dataset):
        with suppress(Refused):
            approvals.approve(self.engine, self.definition(dataset), Slot(dataset), None, ASKED)
            self.approved.add(repr(self.head("log")))

    @rule(dataset=OUTPUTS)
    def reject(self, dataset):
        with suppress(Refused):
            approvals.reject(self.engine, self.definition(dataset), Slot(dataset), None, ASKED)

    @rule(dataset=OUTPUTS)
    def roll_back(self, dataset):
        before = self.head("log")
        with suppress(NotPublished, Refused):
            rollback(self.engine, self.definition, ASKED, slot=Slot(dataset))
            assert self.head("log") != before

    @rule()
    def lose_the_ledger(self):
        if before := self.head("log"):
            self.engine.deliver(seconds=None)
            ledger = tempfile.mkdtemp(dir=self.folder.name)
            self.engine = Engine(home=self.engine.home, ledger_url=f"sqlite:///{ledger}/ledger.db")
            restore(self.engine)
            assert self.head("log") == before

    @invariant()
    def the_heads_are_one_set_with_each_batch_once(self):
        log, odd = self.head("log"), self.head("odd")
        assert odd == (None if log is None else sum(each % 2 for _, each in log))
        assert [number for number, _ in log or []] == list(range(len(log or [])))
        assert not log or log[-1][1] < 4 or (log[-1][1] == 4 and repr(log) in self.approved)


Machine.TestCase.settings = settings(max_examples=15, stateful_step_count=25)
TestOutputs = Machine.TestCase
