"""When a body runs, and what each outcome does to the head."""

import os
import shutil
from functools import partial
from pathlib import Path

import dagster as dg
import pandas as pd
import pytest
from pydantic import Field

import kfm_dagster as kfm
from kfm_dagster.engine import execute
from kfm_dagster.engine.admin import decisions
from kfm_dagster.model.records import Slot
from tests.lab import Lab


@pytest.fixture
def ran():
    return []


@pytest.fixture
def chain(ran):
    @kfm.asset(source=kfm.Source("in/v{revision}.txt"))
    def raw(step: kfm.Step) -> str:
        ran.append("raw")
        return step.source.read_text()

    @kfm.asset
    def first_word(raw: str) -> str:
        ran.append("first_word")
        return raw.split()[0]

    @kfm.asset
    def shout(first_word: str) -> str:
        ran.append("shout")
        return first_word.upper()

    return raw, first_word, shout


def artifact_path(lab, dataset):
    return Path(lab.engine.store.uri(lab.state(dataset).artifact).removeprefix("file://"))


def test_a_second_run_runs_no_body_and_announces_nothing(each_lab, chain, ran):
    each_lab.write("in/v1.txt", "hail storm")
    assert set(each_lab.run(*chain).outcomes.values()) == {"published"}
    again = each_lab.run(*chain)
    assert set(again.outcomes.values()) == {"duplicate"}
    assert ran == ["raw", "first_word", "shout"]
    assert len(each_lab.events()) == 3
    assert each_lab.io.load("shout") == "HAIL"
    shown = again.metadata("shout")
    assert all(
        isinstance(shown[f"kfm/{name}"], str) for name in ("outcome", "reason", "key", "checksum", "uri")
    )
    event = again.result.get_asset_materialization_events()[-1].materialization
    assert event.tags["dagster/data_version"] == shown["kfm/checksum"]


def test_the_same_bytes_stop_the_work_downstream(lab, chain, ran):
    lab.write("in/v1.txt", "hail storm")
    lab.run(*chain)
    lab.write("in/v2.txt", "hail stones")
    run = lab.run(*chain)
    assert run.outcomes == {"raw": "published", "first_word": "unchanged", "shout": "duplicate"}
    assert "The source is now in/v2.txt" in run.metadata("raw")["kfm/reason"]
    assert "Input raw changed" in run.metadata("first_word")["kfm/reason"]
    assert len(lab.events()) == 4


def test_a_late_older_revision_changes_nothing(lab, chain):
    lab.write("in/v10.txt", "new")
    lab.run(*chain)
    lab.write("in/v9.txt", "old")
    assert lab.run(*chain).outcomes["raw"] == "duplicate"


def test_a_reverted_source_reuses_the_stored_result(each_lab, chain, ran):
    for text in ("one", "two", "one"):
        each_lab.write("in/v1.txt", text)
        run = each_lab.run(*chain)
    assert set(run.outcomes.values()) == {"reused"}
    assert len(ran) == 6
    assert each_lab.io.load("shout") == "ONE"
    assert [e["payload"]["sequence"] for e in each_lab.events() if e["payload"]["dataset_id"] == "raw"] == [
        1,
        2,
        3,
    ]


def test_a_file_revised_under_its_name_size_and_time_is_seen(lab, chain):
    path = lab.write("in/v1.txt", "one")
    before = path.stat()
    lab.run(*chain)
    lab.run(*chain)
    path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    lab.run(*chain)
    assert lab.io.load("raw") == "two"


def test_a_snapshot_stands_in_for_a_file_that_has_gone(lab, chain):
    lab.write("in/v1.txt", "old")
    newest = lab.write("in/v2.txt", "new")
    lab.run(*chain)
    newest.unlink()
    run = lab.run(*chain, tags={"kfm/force": "true"})
    assert lab.io.load("raw") == "new"
    assert any("in/v2.txt has gone" in each.user_message for each in lab.instance.all_logs(run.result.run_id))


def test_a_missing_source_is_named(lab, chain):
    assert "No file fits in/v{revision}.txt for raw" in lab.run(*chain, ok=False).error


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda path: path.write_bytes(b'"hxil"')], ids=["deleted", "overwritten"]
)
def test_a_lost_or_damaged_artifact_is_rebuilt(each_lab, chain, harm):
    each_lab.write("in/v1.txt", "hail storm")
    each_lab.run(*chain)
    harm(artifact_path(each_lab, "first_word"))
    with pytest.raises(kfm.KfmError):
        each_lab.io.load("first_word")
    assert each_lab.run(*chain).outcomes == {
        "raw": "duplicate",
        "first_word": "rebuilt",
        "shout": "duplicate",
    }
    assert each_lab.io.load("first_word") == "hail"
    assert len(each_lab.events()) == 3


def test_a_rebuild_that_differs_fails_until_the_slot_is_invalidated(lab):
    noise = kfm.asset(name="noise", volatile=False)(lambda: os.urandom(8))
    lab.run(noise)
    artifact_path(lab, "noise").unlink()
    run = lab.run(noise, ok=False)
    assert run.outcomes == {"noise": "diverged"}
    assert "kfm invalidate noise" in run.error
    decisions.invalidate(lab.engine, [Slot("noise")], decisions.Asked("a test", "accept a new result"))
    assert lab.run(noise).outcomes == {"noise": "published"}


def test_an_asset_with_nothing_to_go_by_always_runs(lab):
    answers = lab.write("answer", "a")
    polled = kfm.asset(name="polled")(lambda: answers.read_text())
    outcomes = []
    for text in "aaba":
        answers.write_text(text)
        outcomes.append(lab.run(polled).outcomes["polled"])
    assert outcomes == ["published", "unchanged", "published", "published"]
    assert lab.io.load("polled") == "a"


class Factor(dg.Config):
    factor: float = 1.0


def scaled(ran, offset=0, **options):
    @kfm.asset(volatile=False, **options)
    def value(config: Factor):
        ran.append(1)
        return config.factor + offset

    return value


@pytest.mark.parametrize(
    ("change", "run", "reason"),
    [
        ({"offset": 1}, {}, "The code changed"),
        ({"code_version": "2"}, {}, "The code changed"),
        ({"dataset_version": "v2"}, {}, "The version is now v2"),
        ({}, {"config": {"value": {"factor": 2.0}}}, "Config factor changed"),
        ({}, {"tags": {"kfm/force": "true"}}, "The slot was invalidated"),
    ],
)
def test_each_kind_of_change_runs_the_body_and_is_named(lab, ran, change, run, reason):
    lab.run(scaled(ran))
    assert lab.run(scaled(ran)).outcomes == {"value": "duplicate"}
    assert lab.run(scaled(ran, **change), **run).metadata("value")["kfm/reason"].startswith(reason)
    assert len(ran) == 2


def test_a_forced_backfill_invalidates_once_however_often_it_is_retried(lab, ran):
    for backfill in ("a", "a", "b", "a"):
        lab.run(scaled(ran), tags={"kfm/force": "true", "dagster/backfill": backfill})
    assert len(ran) == 2


def test_a_config_value_with_no_canonical_form_is_named(lab):
    asset = kfm.asset(name="a", volatile=False, config_schema={"shape": dg.Any})(lambda: 1)
    deep = []
    for _ in range(70):
        deep = [deep]
    assert "config.shape" in lab.run(asset, config={"a": {"shape": deep}}, ok=False).error


def test_equal_bytes_of_another_type_are_a_change(lab):
    kind = kfm.asset(name="kind", ins={"up": dg.AssetIn()})(lambda up: type(up).__name__)
    lab.run(kfm.asset(name="up")(lambda: 1), kind)
    lab.run(kfm.asset(name="up")(lambda: b"1"), kind)
    assert lab.io.load("kind") == "bytes"


def test_moving_the_project_changes_no_key(tmp_path, monkeypatch, chain):
    first = Lab(tmp_path / "first")
    first.write("in/v1.txt", "hail")
    monkeypatch.chdir(first.folder)
    first.run(*chain)
    shutil.copytree(first.folder, tmp_path / "second")
    monkeypatch.chdir(tmp_path / "second")
    shutil.rmtree(first.folder)
    assert set(Lab(tmp_path / "second").run(*chain).outcomes.values()) == {"duplicate"}


def test_a_library_upgrade_is_no_change_of_data(lab, monkeypatch):
    import pyarrow.parquet as pq

    table = kfm.asset(name="table")(lambda: pd.DataFrame({"a": range(100)}))
    lab.run(table)
    checksum, tools, start = lab.state("table").artifact.checksum, execute._tools(), pq.ParquetWriter.__init__
    monkeypatch.setattr(execute, "_tools", lambda: {**tools, "pyarrow": "99"})
    monkeypatch.setattr(
        pq.ParquetWriter, "__init__", lambda *a, **k: start(*a, **{**k, "compression": "gzip"})
    )
    with lab.engine.store.stage(pd.DataFrame({"a": range(100)})) as staged:
        assert staged.artifact.checksum != checksum
    assert lab.run(table).outcomes == {"table": "unchanged"}
    assert lab.state("table").artifact.checksum == checksum


def test_a_failed_body_leaves_the_head_and_no_trace_of_its_message(lab):
    def fail():
        raise ValueError("site at 38.1234")

    lab.run(kfm.asset(name="a")(lambda: 1))
    run = lab.run(kfm.asset(name="a")(fail), ok=False)
    assert "site at 38.1234" in run.error
    assert "38.1234" not in f"{run.attempts}{lab.journal('a')}"
    assert lab.io.load("a") == 1


def test_loading_what_was_never_published_says_so(lab):
    with pytest.raises(kfm.KfmError, match=r"storms\[1950\] has no published version"):
        lab.io.load("storms", "1950")


@pytest.mark.parametrize("kind", ["plain", "volatile", "sourced"])
def test_an_upstream_that_returns_nothing_counts_by_its_work(lab, kind):
    def write():
        lab.write("table", Path("in").read_text())

    decorators = {
        "plain": dg.asset,
        "volatile": kfm.asset,
        "sourced": partial(kfm.asset, source=kfm.Source("in")),
    }
    table = decorators[kind](name="table")(write)
    report = kfm.asset(name="report", deps=[table], volatile=False)(lambda: Path("table").read_text())
    for text in "12":
        lab.write("in", text)
        lab.run(table, report)
    assert lab.io.load("report") == "2"
    assert lab.run(table, report, selection=[report]).outcomes == {"report": "duplicate"}


def test_config_from_a_default_factory_counts_and_is_replayed(lab, monkeypatch):
    class Day(dg.Config):
        day: str = Field(default_factory=lambda: os.environ["DAY"])
        tokenizer: str = "words"

    @kfm.asset(volatile=False)
    def a(context, config: Day):
        return [config.day, config.tokenizer, context.op_execution_context.op_config["tokenizer"]]

    for day in "12":
        monkeypatch.setenv("DAY", day)
        lab.run(a, config={"a": {"tokenizer": "letters"}})
    assert lab.io.load("a") == ["2", "letters", "letters"]
    monkeypatch.setenv("DAY", "3")
    assert lab.run(a, tags={"kfm/replay": "true"}).outcomes == {"a": "replayed"}


def test_two_assets_cannot_be_one_dataset(lab):
    both = [kfm.asset(name=name, dataset_id="x")(lambda: 1) for name in "ab"]
    assert "both the dataset x" in lab.run(*both, ok=False).error
