"""The report, `status` and `slo` give no all-clear while anything is unresolved."""

import subprocess
import sys
from pathlib import Path

import dagster as dg
import pytest

from kfm_dagster.engine.pairing import PAIR_KEY
from tests.cli.shell import PIPELINE, define, deliver, run

ALL_CLEAR = "Nothing is frozen, failing or waiting"
WORDS = """
import os, signal

@kfm.asset(source=kfm.Source("in.txt"), code_version="1", volatile=False, ignore_reads=["env:*"])
def words(step: kfm.Step):
    text = os.environ.get("GIVE") or step.source.read_text()
    if text == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if text == "stop":
        signal.raise_signal(signal.SIGINT)
    assert text != "bad"
    return text
"""
PLAIN = """
letters = dg.StaticPartitionsDefinition(["a", "b"])

@dg.asset
def plain():
    return int(Path("in.txt").read_text())

@dg.asset
def reader(plain):
    return plain

@dg.asset(partitions_def=letters)
def parts(context):
    return int(Path("in.txt").read_text()) if context.partition_key == "b" else 0

@dg.asset(io_manager_key="other")
def elsewhere():
    return int(Path("in.txt").read_text())
"""


@pytest.fixture(autouse=True)
def _fresh_definitions(lab, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.delenv("DAGSTER_HOME", raising=False)


def listed():
    """The report's list, which `status` must share."""
    titles = run("report --json")["attention"]
    assert [each["title"] for each in run("status --json")["attention"]] == titles
    assert not titles or ALL_CLEAR not in Path("kfm-report.html").read_text()
    return titles


def write(text, code=0):
    Path("in.txt").write_text(text)
    run("materialize", code=code)


def test_a_dynamic_partition_that_was_rejected_is_listed_until_it_is_corrected():
    define(PIPELINE)
    deliver("1_1", 2)
    deliver("2_1", -2)
    run("materialize", code=1)
    assert listed() == ["counts[2] was rejected by a gate"]
    assert run("slo --json")[0]["unresolved"] == [{"dataset": "counts", "partition": "2"}]
    deliver("2_2", 2)
    assert listed() == ["counts[2] was rejected by a gate"]
    run("materialize")
    assert listed() == []
    assert "budget for success and validation red" in Path("kfm-report.html").read_text()


def test_a_rejected_partition_that_no_file_names_is_listed(monkeypatch):
    define("""
        @kfm.asset(partitions_def=dg.DynamicPartitionsDefinition(name="sites"), gates=[lambda value: False])
        def site():
            return 1

        if not Path("home").exists():
            instance = dg.DagsterInstance.ephemeral()
            instance.add_dynamic_partitions("sites", ["x"])
            resources = {"io_manager": kfm.IdempotentIOManager(home="home")}
            where = {"instance": instance, "resources": resources}
            dg.materialize([site], partition_key="x", raise_on_error=False, **where)
    """)
    assert listed() == ["site[x] was rejected by a gate"]


def test_no_replay_freeze_or_restore_hides_a_failure():
    define(WORDS)
    write("good")
    write("bad", code=1)
    run("replay words")
    assert listed() == ["words failed"]
    run("freeze --reason look")
    run("materialize", code=1)
    run("unfreeze --reason seen")
    assert listed() == ["words failed"]
    assert "Unresolved in default: words." in run("slo")
    for each in filter(Path.is_file, Path("home").glob("ledger.db*")):
        each.unlink()
    run("restore")
    assert listed() == ["words failed"]
    assert run("status --json")["datasets"][0]["failed"] == 1
    Path("in.txt").write_text("good")
    assert listed() == []


def test_no_duplicate_hides_a_replay_that_diverged(monkeypatch):
    define(WORDS)
    write("good")
    with monkeypatch.context() as patch:
        patch.setenv("GIVE", "other")
        run("replay words", code=1)
    run("materialize")
    assert listed() == ["words failed"]
    run("replay words")
    assert listed() == []


def test_a_body_is_running_only_while_its_lock_is_held(lab):
    define(WORDS)
    write("good")
    Path("in.txt").write_text("die")
    assert subprocess.run([sys.executable, "-m", "kfm_dagster.cli", "materialize"]).returncode == -9
    assert listed() == ["words failed"]
    assert "It was interrupted" in run("status words")
    with lab.engine.session() as session, session.locked(["words"], 0):
        assert listed() == []
        assert run("status words --json")["slots"][0]["condition"] == "running"


def test_a_terminated_run_is_listed_and_burns_no_budget():
    define(WORDS)
    write("good")
    write("stop", code=130)
    [item] = run("status --json")["attention"]
    assert (item["detail"], item["command"]) == ("Its run was terminated.", "kfm materialize words")
    success = run("slo --json")[0]["objectives"][0]
    assert (success["events"], success["bad"]) == (1, 0)


@pytest.mark.parametrize(
    ("source", "name"), [(WORDS, "words"), (PLAIN.split("@dg.asset\ndef reader")[0], "plain")]
)
def test_a_rollback_is_listed_until_it_is_undone(source, name):
    define(source)
    write("1")
    write("2")
    run(f"rollback {name} --reason wrong")
    assert listed() == [f"{name} was rolled back"]
    run("materialize")
    assert listed() == [f"{name} was rolled back"]
    run(f"rollback {name} --to 2 --reason right")
    assert listed() == []
    assert "rolled back" not in run(f"status {name}")


def test_a_plain_assets_failure_is_read_from_dagster_or_said_to_be_unseen(lab, monkeypatch):
    define(PLAIN)
    lab.write("dagster/dagster.yaml", "telemetry: {enabled: false}")
    monkeypatch.setenv("DAGSTER_HOME", str(lab.folder / "dagster"))
    write("1")
    assert (listed(), run("status --json")["notes"]) == ([], [])
    write("no number", code=1)
    assert sorted(listed()) == ["elsewhere failed", "parts[b] failed", "plain failed"]
    with monkeypatch.context() as patch:
        patch.delenv("DAGSTER_HOME")
        assert listed() == []
        page = Path("kfm-report.html").read_text()
        assert (ALL_CLEAR in page, "cannot be seen from here" in page) == (False, True)
    write("2")
    assert listed() == []


def test_a_head_that_is_public_against_todays_declaration_is_listed():
    define(PIPELINE)
    deliver("1_1", 2)
    run("materialize")
    define(PIPELINE.replace('care_label="public"', 'care_label="restricted"'))
    assert listed() == ["counts[1] is blocked"]
    run("materialize counts --partition 1")
    assert listed() == []


def test_a_fan_in_that_lacks_an_input_is_listed():
    define("""
        letters = dg.StaticPartitionsDefinition(["a", "b"])

        @kfm.asset(source=kfm.Source("in/{partition}.csv"), partitions_def=letters)
        def raw(step: kfm.Step):
            return step.source.read_text()

        @kfm.asset
        def whole(raw):
            return len(raw)
    """)
    deliver("a", 1)
    run("materialize raw")
    assert listed() == ["whole is blocked"]
    deliver("b", 1)
    assert listed() == []
    assert "Still to be brought up to date: raw[b] and whole" in run("status")


def test_a_store_that_cannot_be_read_is_listed():
    define(WORDS)
    write("good")
    pair = Path("home/store/private", PAIR_KEY)
    pair.unlink()
    pair.symlink_to(pair.name)
    assert listed() == ["The store cannot be read"]


def test_a_copy_that_failed_is_listed_until_it_has_caught_up():
    define("""
        @kfm.asset(source=kfm.Source("in.txt"), copy_to="other")
        def table(step: kfm.Step):
            return pd.DataFrame({"n": [step.source.read_text()]})
    """)
    Path("other").write_text("a file where the folder should be")
    write("1", code=1)
    assert listed() == ["table failed"]
    Path("other").unlink()
    write("2")
    assert (listed(), "Still to be" in run("status")) == ([], False)
    run("rollback table --reason wrong")
    assert listed() == ["table was rolled back"]
    assert "copy" in run("plan")


def test_running_totals_need_a_person_only_once_a_day_has_failed():
    define("""
        days = dg.DailyPartitionsDefinition("2024-03-01", end_date="2024-03-04")
        before = dg.AssetIn(partition_mapping=dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1))

        @kfm.asset(source=kfm.Source("in/{partition}.csv"), partitions_def=days, ins={"total": before})
        def total(step: kfm.Step, total):
            return (total or 0) + int(step.source.read_text().split(",")[-1])
    """)
    for day in "123":
        deliver(f"2024-03-0{day}", 1)
    run("materialize")
    deliver("2024-03-01", 2)
    assert listed() == []
    deliver("2024-03-01", "many")
    run("materialize", code=1)
    assert listed()[0] == "total[2024-03-01] failed"
    assert "total[2024-03-03]" in run("status")


def test_a_plain_failure_outlasts_a_replay_and_a_run_that_never_reaches_it(lab, monkeypatch):
    define("""
    @dg.asset
    def first():
        assert not Path("first fails").exists()
        return 1

    @dg.asset(io_manager_key="other")
    def export(first):
        return int(Path("in.txt").read_text())

    @dg.asset
    def after():
        yield dg.Output(1)
        int(Path("in.txt").read_text())
    """)
    lab.write("dagster/dagster.yaml", "telemetry: {enabled: false}")
    monkeypatch.setenv("DAGSTER_HOME", str(lab.folder / "dagster"))
    write("no number", code=1)
    lab.write("in.txt", "1")
    run("replay after")
    marker, names = lab.write("first fails", ""), {}
    exec(Path("definitions.py").read_text(), names)
    with dg.DagsterInstance.get() as instance:
        job = names["defs"].get_implicit_global_asset_job_def()
        selected = [dg.AssetKey("first"), dg.AssetKey("export")]
        job.execute_in_process(instance=instance, asset_selection=selected, raise_on_error=False)
    marker.unlink()
    run("materialize first")
    assert sorted(listed()) == ["after failed", "export failed"]
    assert len(run("slo --json")[0]["unresolved"]) == 2
    write("1")
    assert listed() == []
