"""Status, history, why, get, diff, the decisions and rollback."""

import socket
from pathlib import Path

import dagster as dg
import pandas as pd
import pytest

from tests.cli.shell import PIPELINE, define, deliver, name, outcomes, run


@pytest.fixture
def revised(lab):
    """Two versions of the year 1."""
    define(PIPELINE)
    for revision, n in ((1, 2), (2, 5)):
        deliver(f"1_{revision}", n)
        run("materialize")
    return lab


def test_status_history_and_why_tell_what_happened(revised):
    summaries = {each["dataset"]: each for each in run("status --json")["datasets"]}
    assert [(s["published"], s["public"]) for s in summaries.values()] == [(1, 0), (1, 1), (1, 0)]
    [head] = run("status counts --json")["slots"]
    assert (head["sequence"], head["checksum"]) == (2, revised.state("counts", "1").artifact.checksum)
    assert "counts[1]" in run("status counts")
    assert [each["sequence"] for each in run("history counts --json")] == [1, 2]
    assert "Input raw[1] changed" in run("history counts")
    why = run("why counts --partition 1")
    assert "Changed: input raw[1] changed" in why
    assert "positive (passed)" in why

    run("materialize total")
    assert "the body did not run" in run("why total")
    run("invalidate total --reason doubt")
    assert "run. The slot was invalidated." in run("why total")
    assert outcomes("materialize total") == {"total": "unchanged"}
    run("freeze counts --reason audit")
    assert "counts is frozen" in run("status")
    assert run("status raw --json")["freezes"] == []


def test_a_restored_ledger_gives_the_same_status_and_history_and_still_a_reason(revised):
    deliver("1_3", 500)
    run("materialize", code=1)
    commands = ("status --json", "status counts", "history raw --json")
    before = [run(each) for each in commands]
    Path("definitions.py").write_text(
        Path("definitions.py")
        .read_text()
        .replace('home="home"', 'home="home", ledger_url="sqlite:///new.db"')
    )
    run("restore")
    assert [run(each) for each in commands] == before
    assert "The source is now in/1_3.csv" in run("why raw")


def test_status_counts_what_a_sink_has_not_taken(lab):
    define(PIPELINE)
    deliver("1_1", 2)
    (lab.engine.home / "events.jsonl").mkdir(parents=True)
    run("materialize raw")
    assert sum(run("status raw --json")["undelivered"].values()) == 1
    assert run("status counts --json")["undelivered"] == {}
    assert "Not delivered yet: 1 for" in run("status")


def test_get_writes_any_version_and_never_overwrites(revised):
    assert pd.read_parquet(run("get counts --partition 1 --json")["path"]).n.tolist() == [1, 5]
    run("get counts --partition 1 --sequence 1 --output old.parquet")
    assert "exists already" in run("get counts --partition 1 --output old.parquet", code=2)
    assert pd.read_parquet("old.parquet").n.tolist() == [1, 2]
    assert "Parquet" in run("get counts --partition 1 --output x.csv", code=2)
    assert "no version 9" in run("get counts --partition 1 --sequence 9", code=1)
    assert "no rejected" in run("get counts --partition 1 --rejected", code=1)
    deliver("1_3", -4)
    run("materialize", code=1)
    assert "counts[1] is rejected: positive" in run("status")
    assert pd.read_parquet(run("get counts --partition 1 --rejected --json")["path"]).n.tolist() == [1, -4]


def test_diff_shows_keys_only_for_public_data(revised):
    assert "1 row changed: Wichita" in run("diff counts --partition 1 --key place")
    private = run("diff raw --partition 1 --key place --json")
    assert (private["rows"]["changed"], private["changed_columns"]) == (1, {"n": 1})
    assert "Wichita" not in str(private) + run("diff raw --partition 1 --key place")
    assert run("diff total --json")["differences"]
    assert "no earlier version" in run("diff total --to 1", code=1)


def test_a_held_result_is_published_only_once_it_is_approved(revised, monkeypatch):
    monkeypatch.setenv("KFM_ACTOR", "steward")
    assert "no result that waits" in run("approve counts --partition 1 --reason ok --yes", code=1)
    deliver("1_3", 500)
    assert outcomes("materialize", code=1)["counts[1]"] == "held"
    assert "kfm approve counts --partition 1" in run("status")
    assert "n must be under 100" in run("approve counts --partition 1 --reason ok", stdin="n\n", code=1)
    run("reject counts --partition 1 --reason typo")
    assert "steward rejected it: typo" in run("status counts")
    assert revised.state("counts", "1").sequence == 2
    assert run("approve counts --partition 1 --reason checked --json", stdin="y\n")["sequence"] == 3
    assert revised.io.load("counts", "1").n.tolist() == [1, 500]


def test_rollback_names_what_it_leaves_stale_and_tells_dagster(revised, monkeypatch):
    monkeypatch.setenv(
        "DAGSTER_HOME", str(revised.write("d/dagster.yaml", "telemetry: {enabled: false}").parent)
    )
    plan = run("rollback raw --partition 1 --reason bad --dry-run --downstream --json")
    assert [name(each["slot"]) for each in plan["moved"]] == ["raw[1]", "counts[1]", "total"]
    assert revised.state("raw", "1").sequence == 2
    assert "left stale: counts[1], total" in run("rollback raw --partition 1 --reason bad")
    with dg.DagsterInstance.get() as instance:
        told = instance.get_latest_materialization_event(dg.AssetKey("raw")).asset_materialization
    assert told.metadata["kfm/checksum"].value == revised.state("raw", "1").artifact.checksum
    assert "reuse. Input raw[1] changed." in run("why counts")
    assert "rolled_back" in run("why raw")
    assert [each["revoked"] for each in run("history raw --json")] == [False, True, False]
    run("rollback raw --partition 1 --to 2 --reason fine")
    assert revised.io.load("raw", "1").n.tolist() == [1, 5]


def test_a_run_is_taken_back_with_all_that_was_built_from_it(revised):
    first, second = (each["run_id"] for each in run("history raw --json"))
    assert "has been replaced since" in run(f"rollback --run {first} --reason bad", code=1)
    assert "either" in run(f"rollback total --run {second} --reason bad", code=2)
    assert "either" in run("rollback --reason bad", code=2)
    run(f"rollback --run {second} --downstream --reason bad")
    assert revised.io.load("total") == 3


def test_an_argument_that_is_not_utf_8_is_bad_usage():
    assert "b'caf\\xe9' is not UTF-8" in run("freeze --reason caf\udce9", code=2)


def test_a_store_that_cannot_be_reached_is_an_error_that_points_to_the_doctor(lab, monkeypatch):
    define(PIPELINE)
    run("status")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        monkeypatch.setenv("KFM_STORE_URL", "s3://bucket/store")
        said = run("verify", code=1)
    assert "EndpointConnectionError" in said
    assert said.strip().endswith("Check with: kfm doctor")


def test_a_dataset_that_has_left_the_definitions_is_rolled_back_with_its_input(lab):
    define(PIPELINE)
    for revision in (1, 2):
        deliver(f"1950_{revision}", revision)
        run("materialize")
    define(PIPELINE.partition("@kfm.asset(ins=")[0])
    assert "total: from version 2 to version 1" in run(
        "rollback raw --partition 1950 --downstream --reason r"
    )
