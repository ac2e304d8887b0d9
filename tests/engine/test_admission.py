import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import dagster as dg
import pytest
import sqlalchemy as sa

import kfm_dagster as kfm
from kfm_dagster.engine import admission, budgets
from kfm_dagster.engine.admin import decisions
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.model.records import Slot
from tests.engine.graphs import planned
from tests.engine.pipelines import ASKED, Pipeline
from tests.lab import Lab

BROKEN = ValueError("broken")
# Half of all events may be bad, so that a few of them cross every band.
LAX = {"success": 0.5, "enforce_after": 4}
PUBLIC = {"license": "CC0-1.0", "steward": "Data office"}


def fail(pipeline, *partitions):
    for each in partitions:
        assert pipeline.run(each, gives=BROKEN) == "failed"


def yellow(pipeline):
    pipeline.run(*(f"good {number}" for number in range(8)))
    fail(pipeline, "x", "y", "z")
    assert pipeline.standing().band == "yellow"
    pipeline.bodies.clear()
    return pipeline


def tries(pipeline, partition):
    return pipeline.results(partition, gives=kfm.TransientError())[0].attempt.retries + 1


def roll_back(pipeline, partition):
    rollback(pipeline.engine, lambda name: Definition(dataset=name), ASKED, slot=Slot("data", partition))


def load(pipeline, partition):
    return pipeline.engine.load(pipeline.engine.artifact(Slot("data", partition)))


def test_a_pipeline_goes_green_yellow_red_and_back(each_lab, monkeypatch):
    pipeline = Pipeline(each_lab, monkeypatch, **LAX)

    def stands(band, events, bad):
        assert pipeline.standing().band == band
        assert pipeline.budget("success").remaining == pytest.approx(1 - bad / (events * 0.5))

    pipeline.run(1, 2, 3)
    assert tries(pipeline, "a") == 4
    stands("green", 4, 1)
    fail(pipeline, "b")
    stands("yellow", 5, 2)
    pipeline.wait(days=10)
    assert pipeline.run(4) == "published"
    assert tries(pipeline, "c") == 2
    stands("red", 7, 3)

    pipeline.bodies.clear()
    [refused] = pipeline.results(5)
    assert (refused.attempt.outcome, pipeline.bodies) == ("frozen", [])
    assert "kfm override default --hours" in refused.attempt.reason
    assert (
        "budget of pipeline default is red"
        in planned(pipeline.engine, Definition(dataset="data")).reasons[-1]
    )
    assert pipeline.run(5, dataset="elsewhere", pipeline="other") == "published"
    stands("red", 7, 3)

    decisions.override(pipeline.engine, "default", pipeline.now + timedelta(hours=1), ASKED)
    assert planned(pipeline.engine, Definition(dataset="data")).blocked_by is None
    assert pipeline.run(5) == "published"
    fail(pipeline, "d")
    pipeline.wait(hours=1)
    assert pipeline.run(6) == "frozen"
    stands("red", 9, 4)

    pipeline.wait(days=30)
    assert pipeline.run(6, 7, 8, 9) == "published published published published"
    stands("green", 4, 0)
    assert tries(pipeline, "e") == 4


@pytest.mark.parametrize("policy", [{}, {"enforce_after": 5}])
def test_first_failures_lock_nobody_out(lab, monkeypatch, policy):
    pipeline = Pipeline(lab, monkeypatch, **policy)
    fail(pipeline, "a", "b", "c")
    assert pipeline.budget("success").band == "red"
    assert pipeline.run(1, 2, 3) == f"published published {'frozen' if policy else 'published'}"


def test_without_a_policy_no_attempt_is_read(lab, monkeypatch):
    pipeline, statements = Pipeline(lab, monkeypatch), []
    with pipeline.engine.session() as session:
        sa.event.listen(
            session.connection.engine, "before_cursor_execute", lambda *a: statements.append(a[2])
        )
    pipeline.run(1, 2)
    assert {each.split()[0] for each in statements if "kfm_attempts" in each} == {"INSERT"}


def test_duplicates_do_not_have_the_budget_measured_again(lab, monkeypatch):
    pipeline, measure, calls = Pipeline(lab, monkeypatch, **LAX), budgets.measure, []
    pipeline.run(1, 1)
    monkeypatch.setattr(budgets, "measure", lambda *given: calls.append(1) or measure(*given))
    pipeline.run(1, 1, 1)
    assert not calls
    pipeline.wait(minutes=1)
    pipeline.run(1, 1, 1)
    assert calls == [1]


def test_in_yellow_a_range_stops_at_a_failed_canary(lab, monkeypatch):
    pipeline = yellow(Pipeline(lab, monkeypatch, **LAX))
    results = pipeline.results("good 0", 1, 2, "good 1", 3, gives=BROKEN)
    assert [each.attempt.outcome for each in results] == [
        "duplicate",
        "failed",
        "frozen",
        "duplicate",
        "frozen",
    ]
    assert "canary data[1] failed" in results[2].attempt.reason
    assert (pipeline.bodies, pipeline.tally("success")) == (["1"], (12, 4))
    assert (
        pipeline.run(2, 3, 4, gives=lambda key: BROKEN if key == "3" else key) == "published failed published"
    )


def test_behind_a_failed_canary_missing_sources_burn_nothing(lab, monkeypatch):
    pipeline = yellow(Pipeline(lab, monkeypatch, **LAX))
    assert pipeline.run(1, 2, 3, source=kfm.Source("{partition}.txt")) == "failed frozen frozen"


@pytest.mark.parametrize(
    ("gives", "outcomes"), [(BROKEN, "failed frozen frozen frozen"), (1, "published " * 4)]
)
def test_in_yellow_the_runs_of_a_backfill_wait_for_one_canary(each_lab, monkeypatch, gives, outcomes):
    pipeline = yellow(Pipeline(each_lab, monkeypatch, **LAX))
    arrived, wait_for_canary = threading.Barrier(4), admission.wait_for_canary
    monkeypatch.setattr(
        "kfm_dagster.engine.lifecycle.wait_for_canary",
        lambda writer: (arrived.wait(60), wait_for_canary(writer))[1],
    )
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda key: pipeline.run(key, gives=gives, backfill="one"), range(4))
    assert sorted(found) == outcomes.split()


def test_a_dagster_backfill_is_known_by_its_tag_and_its_canary_may_be_retried(tmp_path):
    lab, broken = Lab(tmp_path, objectives=[kfm.Objectives(success=0.5, enforce_after=3)]), {"a", "b"}

    @kfm.asset(partitions_def=dg.StaticPartitionsDefinition([*"12345abc"]), volatile=False)
    def data(step: kfm.Step):
        if step.partition in broken:
            raise BROKEN
        return 1

    def run(key, ok):
        return lab.run(data, partition=key, ok=ok, tags={"dagster/backfill": "one"}).attempts[0].outcome

    lab.run(data, span=("1", "4"))
    lab.run(data, partition="a", ok=False)
    assert [run("b", False), run("c", False)] == ["failed", "frozen"]
    broken.clear()
    assert [run("b", True), run("c", True)] == ["published", "published"]


@pytest.mark.parametrize("stop", ["freeze", "switch", "red"])
def test_all_but_publishing_works_when_stopped(lab, monkeypatch, stop):
    pipeline = Pipeline(lab, monkeypatch, **LAX)
    public = {"dataset": "open", "description": "Open data.", "gives": {"count": 1}}
    pipeline.run("", governance=kfm.Governance(care_label="public", **PUBLIC), **public)
    pipeline.run(1, gives="old")
    pipeline.run(1, gives="new", code="2")
    assert lab.public()
    if stop == "freeze":
        decisions.freeze(pipeline.engine, None, ASKED)
    elif stop == "switch":
        monkeypatch.setenv("KFM_KILL_SWITCH_ETL", "true")
    else:
        fail(pipeline, "a", "b", "c")

    assert pipeline.run(1, code="3") == "frozen"
    assert load(pipeline, "1") == "new"
    assert pipeline.run(1, code="2") == "duplicate"
    assert pipeline.run(1, code="2", gives="new", replay=True) == "replayed"
    assert (
        pipeline.run("", governance=kfm.Governance(care_label="restricted", **PUBLIC), **public)
        == "relabelled"
    )
    assert not lab.public()
    roll_back(pipeline, "1")
    assert load(pipeline, "1") == "old"
    assert verify(pipeline.engine, deep=True) == []


def test_in_red_lost_bytes_are_rebuilt_unless_they_are_sovereign(lab, monkeypatch):
    pipeline = Pipeline(lab, monkeypatch, **LAX)
    governance = kfm.Governance(care_label="restricted", sovereignty="An example nation", **PUBLIC)
    sovereign = {"dataset": "theirs", "description": "Theirs.", "governance": governance, "gives": "theirs"}
    assert (pipeline.run(1), pipeline.run(1, **sovereign)) == ("published", "published")
    fail(pipeline, "a", "b")
    shutil.rmtree(lab.engine.home / "store/private/artifacts")
    assert (pipeline.run(1, **sovereign), pipeline.run(1)) == ("frozen", "rebuilt")


def test_a_freeze_while_the_body_runs_stops_its_commit_and_rollback_still_works(each_lab, monkeypatch):
    pipeline, running, frozen = Pipeline(each_lab, monkeypatch), threading.Event(), threading.Event()
    pipeline.run(1, gives="first")
    pipeline.run(1, gives="second", code="2")

    def slow(_):
        running.set()
        assert frozen.wait(60)
        return "third"

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(pipeline.run, 1, gives=slow, code="3")
        assert running.wait(60)
        decisions.freeze(pipeline.engine, "data", ASKED)
        frozen.set()
    assert (outcome.result(), load(pipeline, "1"), len(each_lab.events())) == ("frozen", "second", 2)
    roll_back(pipeline, "1")
    assert load(pipeline, "1") == "first"
    decisions.unfreeze(pipeline.engine, "data", ASKED)
    assert pipeline.run(1, gives="third", code="3") == "published"
