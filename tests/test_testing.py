import itertools
from pathlib import Path

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.testing import assert_idempotent

pytestmark = pytest.mark.usefixtures("lab")


def test_sound_assets_pass_and_touch_nothing_that_the_environment_or_the_resources_name(monkeypatch):
    for name in ("KFM_HOME", "KFM_STORE_URL", "KFM_PUBLIC_URL"):
        monkeypatch.setenv(name, name)
    monkeypatch.setenv("KFM_LEDGER_URL", "sqlite:///real.db")

    class Scale(dg.Config):
        by: int

    @kfm.asset(partitions_def=dg.DynamicPartitionsDefinition(name="numbers"))
    def scaled(step: kfm.Step, config: Scale):
        return int(step.partition) * config.by

    totals = []

    @dg.asset
    def total(scaled: dict):
        totals.append(sum(scaled.values()))
        return totals[-1]

    real = kfm.IdempotentIOManager(home="real", sinks=[kfm.JsonLinesSink("real.jsonl")])
    before = set(Path().iterdir())
    assert_idempotent(
        [scaled, total],
        partitions=["1", "2"],
        resources={"io_manager": real},
        run_config={"ops": {"scaled": {"config": {"by": 10}}}},
    )
    assert totals == [30, 30, 30]
    assert set(Path().iterdir()) == before


def test_a_result_that_changes_by_itself_fails_the_second_run():
    counter = itertools.count()

    @dg.asset
    def drifting():
        return next(counter)

    with pytest.raises(AssertionError, match=r"A second run differs.\ndrifting ended as published"):
        assert_idempotent(drifting)


def test_a_body_that_is_skipped_as_a_duplicate_is_caught_by_the_replay():
    counter = itertools.count()

    @kfm.asset(volatile=False, code_version="1")
    def drifting():
        return next(counter)

    with pytest.raises(AssertionError, match=r"The replay differs.\ndrifting ended as diverged"):
        assert_idempotent(drifting)


@pytest.mark.parametrize(("volatile", "times"), [(False, 1), (True, 2)])
def test_an_effect_is_not_replayed(tmp_path, volatile, times):
    @kfm.asset(volatile=volatile)
    def loader():
        with (tmp_path / "table").open("a") as table:
            table.write("x")

    assert_idempotent([loader])
    assert (tmp_path / "table").read_text() == "x" * times


def test_a_bodys_own_error_is_shown():
    @kfm.asset
    def broken():
        return {}["station"]

    with pytest.raises(AssertionError, match=r"(?s)The first run failed.*KeyError: 'station'"):
        assert_idempotent(broken)


@pytest.mark.parametrize(
    ("partitions", "message"), [([], "yearly is partitioned"), (["1", "3"], "has the partition '3'")]
)
def test_a_call_that_would_leave_something_untried_is_refused(partitions, message):
    @kfm.asset(partitions_def=dg.StaticPartitionsDefinition(["1", "2"]))
    def yearly():
        return 1

    with pytest.raises(kfm.KfmError, match=message):
        assert_idempotent(yearly, partitions=partitions)
    with pytest.raises(kfm.KfmError, match="no asset"):
        assert_idempotent([])
