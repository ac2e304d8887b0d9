import random
from datetime import timedelta

import numpy as np
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine.admin import decisions
from kfm_dagster.ledger import attempts
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.telemetry.budget import Budget, Count
from tests.engine.pipelines import ASKED, Pipeline

BROKEN = ValueError("broken")


def test_an_operation_counts_once_however_often_it_is_tried(each_lab, monkeypatch):
    pipeline = Pipeline(each_lab, monkeypatch)
    assert pipeline.run("a", "a", "a") == "published duplicate duplicate"
    assert pipeline.run("a", replay=True) == "replayed"
    assert pipeline.tally("success") == (1, 0)
    for _ in range(3):
        assert pipeline.run("b", gives=kfm.TransientError()) == "failed"
    assert pipeline.tally("success") == (2, 1)
    assert pipeline.run("b") == "published"
    assert pipeline.tally("success") == (2, 0)
    assert pipeline.run("c", gives=BROKEN) == "failed"
    assert pipeline.run("c", code="fixed") == "published"
    assert pipeline.tally("success") == (4, 1)
    assert pipeline.run("d", "d", gives="reject") == "rejected rejected"
    assert (pipeline.tally("success"), pipeline.tally("validation")) == ((5, 2), (4, 1))
    assert pipeline.run("a", gives="other", replay=True) == "diverged"
    assert pipeline.run("a") == "duplicate"
    assert pipeline.tally("success") == (6, 3)


def test_holds_and_freezes_burn_nothing(lab, monkeypatch):
    pipeline = Pipeline(lab, monkeypatch)
    assert pipeline.run("a", gives="hold") == "held"
    assert pipeline.run("b", gives=BROKEN) == "failed"
    decisions.freeze(pipeline.engine, None, ASKED)
    assert pipeline.run("b", "c") == "frozen frozen"
    assert (pipeline.tally("success"), pipeline.tally("validation")) == ((1, 1), (0, 0))


def test_a_later_run_of_a_volatile_asset_does_not_erase_its_failure(lab, monkeypatch):
    pipeline = Pipeline(lab, monkeypatch)
    for gives in (BROKEN, BROKEN, "fine", BROKEN, "fine"):
        pipeline.run("", gives=gives, volatile=True)
    assert pipeline.tally("success") == (4, 2)


def test_failures_to_find_the_source_count_once_until_it_comes(lab, monkeypatch):
    pipeline, source = Pipeline(lab, monkeypatch), kfm.Source("in.txt")
    assert pipeline.run("", "", source=source) == "failed failed"
    assert pipeline.tally("success") == (1, 1)
    lab.write("in.txt", "here")
    assert pipeline.run("", source=source) == "published"
    assert pipeline.tally("success") == (1, 0)


def test_the_figures_match_a_separate_calculation(each_lab, monkeypatch):
    pipeline, draw = Pipeline(each_lab, monkeypatch, success=0.8, p95_seconds=90), random.Random(1)
    days = np.array([draw.uniform(0, 40) for _ in range(400)])
    seconds = np.array([draw.uniform(0, 100) for _ in days])
    failed = np.array([draw.random() < 0.1 for _ in days])
    with pipeline.engine.session() as session, session.transaction():
        for number, age in enumerate(days):
            attempt = Attempt(
                id=str(number),
                slot=Slot("data", str(number)),
                pipeline="default",
                at=pipeline.now - timedelta(days=age),
                outcome=Outcome.FAILED if failed[number] else Outcome.PUBLISHED,
                reason="",
                body_ran=True,
                seconds=float(seconds[number]),
            )
            attempts.add(session, attempt)
    success, timed = pipeline.budget("success"), seconds[(days < 30) & ~failed]
    assert success.ratio == pytest.approx(1 - failed[days < 30].mean())
    assert success.remaining == pytest.approx(1 - failed[days < 30].mean() / 0.2)
    assert success.burn_rate == pytest.approx(failed[days < 1].mean() / 0.2)
    assert [each.bad for each in success.periods] == [failed[days // 1 == n].sum() for n in range(29, -1, -1)]
    assert pipeline.standing().p95_seconds == np.percentile(timed, 95, method="inverted_cdf")
    assert pipeline.tally("latency") == (len(timed), (timed > 90).sum())


@pytest.mark.parametrize(("bad", "band"), [(5, "green"), (6, "yellow"), (8, "yellow"), (9, "red")])
def test_the_edges_of_the_bands_are_exact(bad, band):
    assert Budget("success", 0.999, (Count(10_000, bad),), None).band == band


def test_a_run_that_is_late_or_never_came_misses_its_deadline(each_lab, monkeypatch):
    pipeline = Pipeline(each_lab, monkeypatch, schedule="0 18 * * *", timezone="America/Chicago")
    assert pipeline.tally("on_time") == (0, 0)

    def day(*datasets, after=0, **options):
        pipeline.wait(minutes=after)
        for dataset in datasets:
            pipeline.run("", dataset=dataset, **options)
        pipeline.wait(hours=12, minutes=-after)
        found = pipeline.tally("on_time")
        pipeline.wait(hours=12)
        return found

    assert day("up", "down") == (1, 0)
    assert day("up", "down", "up", "down", after=30) == (2, 0)
    assert day("up", "down", after=31) == (3, 1)
    assert day() == (4, 2)
    assert day("up") == (5, 3)
    assert day("up", code="2", gives="hold") == (5, 3)
    decisions.freeze(pipeline.engine, "up", ASKED)
    assert day() == (5, 3)
    pipeline.wait(hours=-1)
    decisions.unfreeze(pipeline.engine, "up", ASKED)
    pipeline.wait(hours=1)
    assert day() == (6, 4)


@pytest.mark.parametrize(
    "wrong",
    [
        {"success": 99.9},
        {"on_time": 1.0},
        {"window": 30},
        {"enforce_after": True},
        {"p95_seconds": 0},
        {"datasets": "one"},
        {"schedule": "daily"},
        {"schedule": "0 0 31 2 *"},
        {"timezone": "Kansas", "schedule": "@daily"},
    ],
)
def test_a_wrong_objective_is_named(wrong):
    with pytest.raises(kfm.KfmError, match=f"{next(iter(wrong))} must be"):
        kfm.Objectives(**wrong)
