"""A pipeline with a clock of its own, run on the engine without an orchestrator."""

import uuid
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import kfm_dagster as kfm
from kfm_dagster.engine import budgets, lifecycle
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.model import clock
from kfm_dagster.model.journal import Run
from kfm_dagster.model.records import Verdict

ASKED = Asked("operator", "a test")


class Says:
    """A gate that does what the value asks for."""

    name = "says"

    def fingerprint(self):
        return "1"

    def check(self, candidate):
        value = candidate.value
        return Verdict(False, "it says so", value) if value in ("reject", "hold") else Verdict(True)


class Pipeline:
    def __init__(self, lab, monkeypatch, **objectives):
        self.objectives = kfm.Objectives(**objectives)
        self.engine = replace(lab.engine, objectives=[self.objectives], retry=kfm.Retry(4, initial=0))
        self.now = datetime(2030, 1, 1, 0, 30, tzinfo=UTC)
        self.bodies = []
        monkeypatch.setattr(clock, "now", lambda: self.now)

    def wait(self, **span):
        self.now += timedelta(**span)

    def results(self, *partitions, gives="fine", code="1", backfill=None, replay=False, **declared):
        """`gives` is the body's value, an error to raise, or a function of the partition."""

        def body(step, *_):
            self.bodies.append(step.partition)
            value = gives(step.partition) if callable(gives) else gives
            if isinstance(value, Exception):
                raise value
            return Produced(value=value)

        declared = {"dataset": "data", "volatile": False, "gates": [Says()], **declared}
        definition = Definition(find_code_version=lambda: code, **declared)
        run = Run(str(uuid.uuid4()), "job", backfill)
        works = [
            Work(definition=definition, partition=str(each), body=body, run=run, replay=replay)
            for each in partitions
        ]
        return lifecycle.run(self.engine, works)

    def run(self, *partitions, **options):
        return " ".join(each.attempt.outcome for each in self.results(*partitions, **options))

    def standing(self):
        with self.engine.session() as session:
            return budgets.measure(session, self.objectives)

    def budget(self, name):
        return next(each for each in self.standing().budgets if each.name == name)

    def tally(self, name):
        budget = self.budget(name)
        return budget.events, budget.bad
