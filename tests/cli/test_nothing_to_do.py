"""What a command costs when there is nothing to do, counted in calls and imports."""

import subprocess
import sys
from pathlib import Path

import dagster as dg
import pytest

from kfm_dagster.cli import backfill, commands
from kfm_dagster.cli.main import main
from tests.cli.shell import define, name, outcomes, run

pytestmark = pytest.mark.usefixtures("lab")

FILES = """
keys = dg.StaticPartitionsDefinition([f"{n:02}" for n in range(%d)])

@kfm.asset(source=kfm.Source("in/{partition}.txt"), partitions_def=keys)
def up(step: kfm.Step):
    return step.source.read_text()
"""


def deliver(count):
    Path("in").mkdir(exist_ok=True)
    for number in range(count):
        Path(f"in/{number:02}.txt").write_text(str(number))


def test_help_lists_the_commands_by_task_and_imports_none():
    command = [sys.executable, "-X", "importtime", "-m", "kfm_dagster.cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"dagster", "sqlalchemy", "pydantic", "rich"}
    for task, listed in commands.BY_TASK.items():
        section = done.stdout.partition(f"\n{task}:\n")[2].partition("\n\n")[0]
        for verb, (_, line) in listed.items():
            assert f"{verb} {line}" in " ".join(section.split())
            assert line == main.get_command(None, verb).get_short_help_str(200)


def test_with_nothing_to_do_no_instance_is_set_up_and_a_long_stretch_is_one_row(monkeypatch):
    define(FILES % 22)
    deliver(22)
    run("materialize")
    with monkeypatch.context() as patched:
        patched.setattr(dg.DagsterInstance, "ephemeral", lambda **_: pytest.fail("An instance was set up."))
        assert "up[00...21] (22)   duplicate" in run("materialize")
        assert "22 current" in run("plan")
        assert len(run("status up --json")["slots"]) == 22
    Path("in/21.txt").write_text("other")
    said = run("materialize")
    assert "up[00...20] (21)" in said
    assert "21 duplicate, 1 published. Bodies run: 1." in said
    assert len(outcomes("materialize")) == 22


def test_a_multi_asset_gets_a_step_only_where_one_of_its_outputs_has_work():
    source = """
    @kfm.multi_asset(
        source=kfm.Source("in/{partition}.txt"),
        partitions_def=dg.StaticPartitionsDefinition(["00", "01"]),
        outs={"left": dg.AssetOut(), "right": dg.AssetOut()},
        gates={"right": [%s]},
    )
    def split(step: kfm.Step):
        return f"left {step.source.read_text()}", f"right {step.source.read_text()}"
    """

    def with_steps(code=0):
        ended = run("materialize --json", code=code)
        assert len(ended) == 4
        return {name(each): each["outcome"] for each in ended if each["run_id"]}

    define(source % "")
    deliver(2)
    assert len(with_steps()) == 4
    assert with_steps() == {}
    next(each for each in Path("home").glob("**/artifacts/*/*") if b"right 1" in each.read_bytes()).unlink()
    assert with_steps()["right[01]"] == "rebuilt"
    assert with_steps() == {}
    define(source % "lambda value: value != 'right 0'")
    assert with_steps(code=1)["right[00]"] == "rejected"


def test_a_long_running_total_takes_a_fixed_number_of_runs(monkeypatch):
    monkeypatch.setattr(backfill, "_MOST_IN_A_RUN", 1)
    monkeypatch.setattr(backfill, "_MOST_RUNS_OF_A_CHAIN", 2)
    define("""
    days = dg.DailyPartitionsDefinition(start_date="2024-01-01", end_date="2024-01-06")
    before = dg.AssetIn(partition_mapping=dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1))

    @kfm.asset(partitions_def=days, ins={"total": before})
    def total(total):
        return 1 + (total or 0)
    """)
    ended = run("materialize --json")
    assert [each["outcome"] for each in ended] == ["published"] * 5
    assert len({each["run_id"] for each in ended}) == 2
