"""The default home belongs to the project, wherever a command is started."""

import subprocess
import sys

import pytest

from tests.cli.shell import run
from tests.lab import kfm_command, write_definitions

PROJECT = """
    import dagster as dg, kfm_dagster as kfm

    PUBLIC = kfm.Governance(care_label="public", license="MIT", steward="Data office")

    @kfm.asset(source=kfm.Source("rain_{revision}.txt"), governance=PUBLIC)
    def rain(step: kfm.Step):
        "Rain."
        return step.source.read_bytes()

    io = kfm.IdempotentIOManager(public_url="www", sinks=[kfm.ExportSink("export")])
    defs = dg.Definitions([rain], resources={"io_manager": io})

    if __name__ == "__main__":
        dg.materialize([rain], resources={"io_manager": io})
"""
FROM_OUTSIDE = ("-f", "../project/definitions.py")


@pytest.fixture
def folders(tmp_path):
    project, outside = tmp_path / "project", tmp_path / "outside"
    for each in (project, outside):
        each.mkdir()
    write_definitions(project, PROJECT)
    (project / "rain_1.txt").write_text("one")
    return project, outside


def test_commands_and_runs_from_another_folder_work_on_the_project(folders):
    project, outside = folders
    kfm_command(project, "materialize")
    kfm_command(outside, *FROM_OUTSIDE, "freeze", "--reason", "audit")
    (project / "rain_2.txt").write_text("two")
    assert "is frozen" in kfm_command(project, "materialize", code=1)
    kfm_command(outside, *FROM_OUTSIDE, "unfreeze", "--reason", "done")
    subprocess.run([sys.executable, FROM_OUTSIDE[1]], cwd=outside, check=True, capture_output=True)
    assert [each.read_text() for each in project.glob("export/rain/_/*")] == ["two"]
    assert (len(list(project.glob("www/data/rain/_/*"))), list(outside.iterdir())) == (2, [])


def test_no_decision_makes_a_ledger(folders):
    project, _ = folders
    for decision in ("freeze", "unfreeze", "invalidate rain", "approve rain", "rollback rain", "purge rain"):
        assert "There is no ledger" in run(f"-f {project}/definitions.py {decision} --reason why", code=1)
    assert not (project / ".kfm").exists()


def test_a_home_that_would_be_left_behind_is_named(folders):
    project, outside = folders
    kfm_command(project, "materialize", env={"KFM_HOME": str(outside / ".kfm")})
    for command in (["materialize"], ["freeze", "--reason", "audit"]):
        assert f"KFM_HOME={outside / '.kfm'}" in kfm_command(outside, *FROM_OUTSIDE, *command, code=2)
    (outside / ".kfm").rename(project / ".kfm")
    assert "1 duplicate" in kfm_command(outside, *FROM_OUTSIDE, "materialize")


def test_a_home_at_the_root_of_a_repository_stays_in_use(folders):
    project, outside = folders
    (project.parent / ".git").mkdir()
    kfm_command(project, "materialize", env={"KFM_HOME": str(project.parent / ".kfm")})
    kfm_command(outside, *FROM_OUTSIDE, "freeze", "--reason", "audit")
    assert "is frozen" in kfm_command(project, "status")
    assert not (project / ".kfm").exists()
