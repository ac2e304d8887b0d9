"""What a command costs when there is nothing to do, counted in calls and imports."""

import subprocess
import sys
from pathlib import Path

import dagster as dg
import pytest

from kfm_dagster.cli import commands
from kfm_dagster.cli.main import main
from tests.cli.shell import define, outcomes, run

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
        for name, (_, line) in listed.items():
            assert f"{name} {line}" in " ".join(section.split())
            assert line == main.get_command(None, name).get_short_help_str(200)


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
