import shutil
from pathlib import Path

import pytest

from tests.cli.shell import PIPELINE, define, deliver, outcomes, run

pytestmark = pytest.mark.usefixtures("lab")


def test_everything_with_a_file_is_built_upstream_first_in_one_run_for_each_asset(lab):
    define(PIPELINE)
    deliver("9_1", 2)
    deliver("10_1", 3)
    endings = run("materialize --json")
    assert [(e["dataset"], e["partition"]) for e in endings] == [
        *[(dataset, year) for dataset in ("raw", "counts") for year in ("9", "10")],
        ("total", ""),
    ]
    assert len({each["run_id"] for each in endings}) == 3
    assert lab.io.load("total") == 7
    assert "5 duplicate. Bodies run: 0." in run("materialize")
    assert outcomes("materialize counts --partition 10 --force") == {"counts[10]": "unchanged"}
    assert list(outcomes("materialize raw --partition-range 9...10")) == ["raw[9]", "raw[10]"]


def test_a_failed_slot_stops_only_what_depends_on_it_and_shows_its_error(lab):
    define(PIPELINE)
    for year in "123":
        deliver(f"{year}_1", 2)
    lab.write("in/2_1.csv", "")
    assert outcomes("materialize", code=1) == {
        **{f"{dataset}[{year}]": "published" for dataset in ("raw", "counts") for year in "13"},
        **{"raw[2]": "failed", "counts[2]": "skipped", "total": "skipped"},
    }
    assert "No columns to parse" in run("materialize raw", code=1)


def test_the_error_of_a_sensitive_body_is_not_quoted():
    define("""
        @kfm.asset(governance=kfm.Governance(care_label="sensitive", license="MIT", steward="Office"))
        def sites():
            "Sites."
            raise ValueError(str(38.12 + 1))
    """)
    output = run("materialize", code=1)
    assert "ValueError" in output
    assert "39.12" not in output


def test_nothing_to_build_from_and_bad_partitions_are_explained():
    define(PIPELINE)
    assert "No file fits in/{partition}_{revision}.csv" in run("materialize", code=1)
    assert "Materialize raw first" in run("materialize counts", code=1)
    deliver("1_1", 2)
    deliver("2_1", 2)
    assert "has no partition '7'" in run("materialize raw --partition 7", code=2)
    assert "No dataset has the partition 7" in run("materialize --partition 7", code=2)
    assert "comes after" in run("materialize raw --partition-range 2...1", code=2)
    assert "three dots" in run("materialize raw --partition-range 1-2", code=2)
    assert "no published version" in run("replay raw", code=1)


def test_plain_multi_and_foreign_assets_run_too_and_their_prints_stay_out_of_the_json(lab):
    define("""
        parts = dg.StaticPartitionsDefinition(["a", "b"])

        @dg.multi_asset(outs={"left": dg.AssetOut(), "right": dg.AssetOut(io_manager_key="other")})
        def both():
            print("chatter")
            return 1, 2

        @dg.asset(partitions_def=parts)
        def plain(context, left, right):
            return f"{context.partition_key}{left + right}"
    """)
    published = dict.fromkeys(["left", "plain[a]", "plain[b]"], "published")
    assert outcomes("materialize") == {**published, "right": "materialized"}
    assert lab.io.load("plain", "b") == "b3"


def test_config_comes_from_a_file_and_a_replay_supplies_the_recorded_one(lab):
    define("""
        class Scale(dg.Config):
            factor: int

        @kfm.asset
        def scaled(config: Scale):
            return config.factor * 2
    """)
    assert "--config FILE" in run("materialize", code=1)
    lab.write("bad.yaml", "ops: {scaled: {config: {factor: hunter2}}}")
    assert "hunter2" not in run("materialize --config bad.yaml", code=1)
    lab.write("typo.yaml", "ops: {scald: {}}")
    assert "scald" in run("materialize --config typo.yaml", code=2)
    lab.write("good.yaml", "\ufeffops:\r\n  scaled: {config: {factor: 21}}\r\n")
    run("materialize --config good.yaml")
    assert lab.io.load("scaled") == 42
    assert outcomes("replay scaled") == {"scaled": "replayed"}


def test_a_replay_names_the_column_that_has_the_clock_in_it(lab):
    define("""
        import time

        @kfm.asset(volatile=False)
        def stamped():
            return pd.DataFrame({"n": [1, 2], "loaded_at": time.time_ns()})
    """)
    run("materialize")
    [ending] = run("replay stamped --json", code=1)
    assert ending["outcome"] == "diverged"
    assert "loaded_at" in ending["reason"]
    assert "not deterministic" in ending["reason"]
    assert lab.state("stamped").sequence == 1


def test_time_windows_self_dependency_and_two_dimensions_are_built_and_replayed(lab):
    define("""
        days = dg.DailyPartitionsDefinition("2020-01-01", end_date="2020-01-04")
        before = dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)
        grid = dg.MultiPartitionsDefinition({"day": days, "side": dg.StaticPartitionsDefinition(["l", "r"])})

        @kfm.asset(partitions_def=days, volatile=False)
        def daily(context):
            return int(context.partition_key[-1])

        @kfm.asset(partitions_def=days, ins={"running": dg.AssetIn(partition_mapping=before)})
        def running(daily, running):
            return daily + (running or 0)

        @kfm.asset(partitions_def=grid)
        def sided(running):
            return running
    """)
    assert len(outcomes("materialize")) == 12
    assert lab.io.load("sided", "2020-01-03|r") == 6
    replayed = outcomes("replay daily --partition-range 2020-01-02...2020-01-03")
    assert replayed == {"daily[2020-01-02]": "replayed", "daily[2020-01-03]": "replayed"}


def test_an_envelope_adds_its_dynamic_partition(lab):
    define("""
        parts = dg.DynamicPartitionsDefinition(name="parts")

        @kfm.asset(source=kfm.EventSource(allow=["in"]), partitions_def=parts)
        def named(step: kfm.Step):
            return step.source.read_text()
    """)
    assert outcomes("materialize") == {"named": "skipped"}
    lab.write("in/a.txt", "hello")
    lab.write(
        "e.json", '{"dataset_id": "named", "version": "v1", "source_uri": "in/a.txt", "partition": "a"}'
    )
    run("events submit e.json")
    assert outcomes("materialize") == {"named[a]": "published"}


def test_a_replay_needs_no_source(lab):
    define(PIPELINE)
    deliver("1_1", 2)
    deliver("2_1", 3)
    run("materialize raw")
    shutil.rmtree("in")
    assert outcomes("replay raw") == {"raw[1]": "replayed", "raw[2]": "replayed"}
    assert len(lab.events()) == 2
    assert "source folder" in run("materialize raw", code=1)
    Path("in").mkdir()
    assert "its snapshot stands in" in run("materialize raw")
