"""Decisions beside steps that are under way."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.admin import decisions
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.gates.function import as_gate
from kfm_dagster.model.records import Slot
from kfm_dagster.store.store import Store
from tests.lab import kfm_command, write_definitions

PROJECT = """
    import os
    import dagster as dg, kfm_dagster as kfm

    def labelled(label):
        return kfm.Governance(care_label=label, license="MIT", steward="Data office")

    @kfm.asset(source=kfm.Source("up_{revision}.txt"), governance=labelled(os.environ.get("LABEL", "public")))
    def up(step: kfm.Step):
        "The source's text."
        return step.source.read_text()

    def down_of(meanwhile=lambda value: None, decorator=kfm.asset):
        ours = {"governance": labelled("public"), "ignore_reads": ["code"]}
        options = ours if decorator is kfm.asset else {}

        @decorator(code_version="1", **options)
        def down(up):
            "The same in capitals."
            meanwhile(up)
            return up.upper()

        return down

    defs = dg.Definitions([up, down_of()], resources={"io_manager": kfm.IdempotentIOManager(home="home")})
"""


@pytest.fixture
def project(each_lab, ledger_url, monkeypatch):
    """`up` and `down` are published from good bytes. Then `up` alone is published from others."""
    monkeypatch.setenv("KFM_LEDGER_URL", ledger_url)
    write_definitions(each_lab.folder, PROJECT)
    exec(Path("definitions.py").read_text(), names := {"__name__": "definitions"})
    each_lab.write("up_1.txt", "good")
    each_lab.run(names["up"], names["down_of"]())
    each_lab.write("up_2.txt", "bad")
    each_lab.run(names["up"])
    return names


def test_a_reader_of_bytes_that_are_rolled_back_starts_again_on_the_restored_input(each_lab, project):
    def roll_back(value):
        if value == "bad":
            kfm_command(each_lab.folder, "rollback", "up", "--downstream", "--reason", "bad")

    ran = each_lab.run(project["up"], project["down_of"](roll_back), selection=["down"])
    assert (ran.outcomes, each_lab.io.load("down")) == ({"down": "duplicate"}, "GOOD")
    assert each_lab.state("down").sequence == 1


def test_a_reader_gets_no_public_copy_if_its_input_is_restricted_during_its_upload(
    each_lab, project, monkeypatch
):
    keep = Store.keep

    def slow_upload(store, staged):
        monkeypatch.setattr(Store, "keep", keep)
        kfm_command(each_lab.folder, "materialize", "up", env={"LABEL": "restricted"})
        keep(store, staged)

    monkeypatch.setattr(Store, "keep", slow_upload)
    ran = each_lab.run(project["up"], project["down_of"](), selection=["down"], ok=False)
    assert (ran.outcomes, each_lab.public(), each_lab.io.load("down")) == ({"down": "held"}, [], "GOOD")


def test_a_freeze_waits_only_for_the_commits_that_are_open(each_lab):
    ranges, committed, busy = 4, [], threading.Event()

    def slow_hook(connection, publication):
        committed.append(publication.partition)
        if len(committed) >= 2 * ranges:
            busy.set()
        time.sleep(0.2)

    def walk(name):
        definition = Definition(dataset="d", on_publish=slow_hook)
        works = [
            Work(definition=definition, partition=f"{name}.{number}", body=lambda *_: Produced(value=1))
            for number in range(15)
        ]
        return lifecycle.run(each_lab.engine, works)

    with ThreadPoolExecutor(ranges) as pool:
        for name in range(ranges):
            pool.submit(walk, name)
        assert busy.wait(60)
        before = len(committed)
        decisions.freeze(each_lab.engine, None, decisions.Asked("an operator", "a test"))
    # Each range may have opened one commit while the freeze was on its way to the ledger.
    assert len(committed) - before <= ranges
    with pytest.raises(kfm.KfmError):
        each_lab.io.load("d", "0.14")


def test_a_plain_reader_of_bytes_that_are_rolled_back_publishes_nothing(each_lab, project):
    def roll_back(value):
        kfm_command(each_lab.folder, "rollback", "up", "--reason", "bad")

    kfm_command(each_lab.folder, "rollback", "down", "--reason", "so that no other result supersedes it")

    ran = each_lab.run(project["up"], project["down_of"](roll_back, dg.asset), selection=["down"], ok=False)
    assert ("has been rolled back" in ran.error, each_lab.state("down").head) == (True, None)


def test_a_rollback_takes_back_a_reader_that_committed_while_it_ran_its_gates(each_lab, project):
    def reader_commits(value):
        each_lab.run(project["up"], project["down_of"](), selection=["down"])
        return True

    declared = {
        "up": Definition(dataset="up", gates=[as_gate(reader_commits)]),
        "down": Definition(dataset="down"),
    }
    rollback(
        each_lab.engine, declared.get, decisions.Asked("a test", "bad"), slot=Slot("up"), downstream=True
    )
    assert (each_lab.io.load("down"), each_lab.state("down").sequence) == ("GOOD", 3)
