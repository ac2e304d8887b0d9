"""Staged results meet production's decisions, crashes, gc and restore."""

import os
import re
import shlex
import shutil
from datetime import timedelta
from pathlib import Path

import pytest
from click.testing import CliRunner

from kfm_dagster.cli.main import main
from kfm_dagster.model import clock, failpoints
from kfm_dagster.model.records import Artifact
from tests.branches.homes import made_once
from tests.cli.shell import PIPELINE, define, deliver, name, outcomes, run
from tests.plugin.launching import ASKED, Launchpad
from tests.proof.pipeline import killed_at
from tests.servers import ROOT

STAGE = "branch stage fix --reason merged"
DOUBLED = PIPELINE.replace("    return raw\n", "    return raw.assign(n=raw.n * 2)\n")


def try_doubling():
    """Production has a year, and the branch `fix` doubles its counts. The code is the branch's."""
    define(PIPELINE)
    deliver("2020_1", 2)
    run("materialize")
    define(DOUBLED)
    run("--branch fix materialize")


tried = made_once(try_doubling)


def stage(line=STAGE):
    return {name(each): each for each in run(f"{line} --json")["results"]}


def why_not(results):
    return {slot: " ".join(each["reasons"]) for slot, each in results.items() if not each["reuse"]}


def ran(line="materialize", code=0):
    return {name(each) for each in run(f"{line} --json", code=code) if each["body_ran"]}


def has(lab, result):
    return lab.engine.store.exists(Artifact(result["checksum"], 0, ""))


def run_in(folder, variables, line):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    run(line)


def test_staging_is_killed_at_each_point_and_repeated_and_survives_gc_and_a_restore(tried, monkeypatch):
    heads, sent, public = tried.engine.heads("counts"), tried.events(None), tried.public()
    lineage = Path("home/openlineage.jsonl").read_text()
    for point in ("stage.one_copied", "stage.copied", "stage.before_commit", "stage.committed"):
        killed_at(point, run_in, Path.cwd(), dict(os.environ), STAGE)
        run("verify")
    results = stage()
    assert {slot: (each["staged"], each["reuse"]) for slot, each in results.items()} == dict.fromkeys(
        ["counts[2020]", "total"], (False, True)
    )
    assert [(each["action"], each["subject"], each["reason"]) for each in run("audit --json")] == [
        ("stage", "fix", "merged")
    ] * 2
    assert (tried.engine.heads("counts"), tried.events(None), tried.public()) == (heads, sent, public)
    assert Path("home/openlineage.jsonl").read_text() == lineage
    assert results["total"]["key"] not in run("export keys")

    run("branch delete fix")
    for path in Path("home/store/private/artifacts").rglob("*"):
        os.utime(path, (0, 0))
    assert run("gc --yes --json")["garbage"] == []
    with monkeypatch.context() as patch:
        later = clock.now() + timedelta(days=60)
        patch.setattr(clock, "now", lambda: later)
        assert [each["kind"] for each in run("gc --json")["garbage"]] == ["staged", "staged"]
    for path in Path("home").glob("ledger.db*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    run("restore")
    assert outcomes("materialize") == {"raw[2020]": "duplicate", "counts[2020]": "reused", "total": "reused"}
    assert tried.io.load("total") == 6
    assert run("lineage total").count("computed on the branch fix") == 2
    assert '"branch": "fix"' in Path("home/openlineage.jsonl").read_text()
    assert "the branch fix computed" in run("history total")
    run("verify --deep")


def test_a_damaged_or_unknown_branch_stages_nothing(tried):
    assert "nowhere" in run("branch stage nowhere --reason merged", code=1)
    assert "is for production" in run(f"--branch fix {STAGE}", code=2)
    path = max(Path("home/branches/fix").glob("**/artifacts/*/*"), key=lambda each: each.stat().st_size)
    path.chmod(0o600)
    path.write_bytes(path.read_bytes()[::-1])
    assert "The branch fix is damaged in counts[2020], so nothing was staged" in run(STAGE, code=1)
    assert run("audit --json") == []
    run("--branch fix materialize")
    assert why_not(stage()) == {}


def test_a_late_repeat_renews_and_what_a_branch_only_accepted_is_left_out(tried, monkeypatch):
    stage()
    later = clock.now() + timedelta(days=2)
    monkeypatch.setattr(clock, "now", lambda: later)
    assert [each["staged"] for each in stage().values()] == [True, True]
    define(DOUBLED.replace("raw.n * 2", "raw.n * 30"))
    run("--branch fix accept counts --verify 0 --reason same")
    assert "accepted on the branch" in why_not(stage())["counts[2020]"]
    assert ran("materialize counts") == {"counts[2020]"}


READING = """
import os

class Scale(dg.ConfigurableResource):
    by: int

class Offset(dg.Config):
    n: int = 3

@kfm.asset(volatile=False)
def by_variable(config: Offset):
    return os.environ["UNIT"] * config.n

@kfm.asset(read_only=True, volatile=False)
def by_resource(scale: Scale):
    return scale.by

@kfm.asset(volatile=True)
def always():
    return 1

@kfm.asset
def after_always(always):
    return always + 1

@kfm.asset(source=kfm.Source("in/2020_1.csv"))
def running(step: kfm.Step):
    return (step.previous or 0) + 1

@kfm.asset(source={"one": kfm.Source("in/2020_1.csv"), "all": kfm.Files("in/*.csv")})
def unread(step: kfm.Step):
    return step.sources["one"].read_text()

@kfm.multi_asset(outs={"left": dg.AssetOut(), "right": dg.AssetOut()})
def pair(running):
    return running + 10, running + 20

@kfm.asset(gates=[lambda value: False])
def bad():
    return 5
"""


def test_it_says_which_results_production_will_not_reuse(lab, monkeypatch):
    def deploy(source, by):
        define(source)
        code = Path("definitions.py").read_text()
        Path("definitions.py").write_text(code.replace('"other": other', f'"scale": Scale(by={by})'))

    define("@kfm.asset\ndef first():\n    return 0\n")
    deliver("2020_1", 2)
    run("materialize")
    monkeypatch.setenv("UNIT", "hunter2")
    deploy(READING, 1)
    run("--branch fix materialize", code=1)

    define("@kfm.asset\ndef first():\n    return 0\n")
    assert "This code is not the branch's" in run(STAGE)
    assert [each["dataset"] for each in run("plan --json")["slots"]] == ["first"]
    run("verify")
    monkeypatch.setenv("UNIT", "another")
    deploy(READING, 20)
    reasons = why_not(results := stage())
    for slot, cause in {
        "by_variable": "the environment variable UNIT changed",
        "by_resource": "the resource setting scale.by changed",
        "always": "every step runs its body",
        "after_always": "if its inputs come out as they did on the branch",
        "running": "its own earlier version",
        "bad": "rejected on the branch",
    }.items():
        assert cause in reasons[slot]
    assert "hunter2" not in str(results)
    assert results.keys() - reasons.keys() == {"unread"}

    monkeypatch.setenv("UNIT", "hunter2")
    run("branch delete fix")
    assert ran(code=1) == {"by_resource", "always", "running", "bad"}
    for each in ("by_variable", "left", "unread"):
        assert set(outcomes(f"replay {each}").values()) == {"replayed"}
    run("verify --deep")


def test_a_result_is_recorded_on_productions_own_inputs_and_labels(tried):
    # The branch's numbers now differ from production's.
    define(PIPELINE.replace("    return raw\n", "    return raw.assign(n=raw.n * 30)\n"))
    run("--branch fix materialize")
    define(DOUBLED)
    run("--branch fix materialize")
    stage()
    define(DOUBLED.replace('care_label="public"', 'care_label="restricted"'))
    assert ran() == set()
    [read] = tried.journal("total")[-1].operation.recipe.inputs
    assert (read.sequence, read.protection.label) == (tried.state("counts", "2020").sequence, "restricted")
    assert (tried.state("total").head.protection.label, tried.public()) == ("restricted", [])


def test_a_freeze_a_hold_an_invalidation_and_a_rollback_all_stand(tried):
    stage()
    run("freeze counts --reason wait")
    assert outcomes("materialize counts", code=1) == {"counts[2020]": "frozen"}
    run("unfreeze counts --reason go")
    run("invalidate total --reason doubt")
    assert ran() == {"total"}
    run("rollback counts --partition 2020 --downstream --reason wrong")
    assert stage() == {}
    assert outcomes("materialize counts") == {"counts[2020]": "revoked"}

    define(PIPELINE.replace("    return raw\n", "    return raw.assign(n=raw.n * 500)\n"))
    assert outcomes("--branch big materialize counts", code=1) == {"counts[2020]": "held"}
    stage("branch stage big --reason merged")
    assert ran("materialize counts", code=1) == set()
    assert tried.io.load("counts", "2020").n.max() == 2
    run("approve counts --partition 2020 --reason fine --yes")
    assert tried.io.load("counts", "2020").n.max() == 1000
    run("verify --deep")


@pytest.mark.parametrize("when", ["before", "during", "after"])
def test_an_erasure_reaches_what_is_staged_at_any_remove(tried, monkeypatch, when):
    erase = "purge raw --partition 2020 --downstream --reason asked --yes"
    own = [Artifact(f"blake3:{each.name}", 0, "") for each in Path("home/branches").glob("**/artifacts/*/*")]
    assert len(own) == 2

    def purge(point="stage.copied"):
        if point == "stage.copied":
            Path("home/branches").rename("moved")
            run(erase)
            Path("moved").rename("home/branches")

    if when == "before":
        purge()
    monkeypatch.setattr(failpoints, "observers", [purge] if when == "during" else [])
    results = stage()
    if when == "after":
        assert all(has(tried, each) for each in results.values())
        purge()
    else:
        assert not any(each["reuse"] or each["staged"] for each in results.values())
    assert not any(map(tried.engine.store.exists, own))
    run("verify --deep")


def test_staging_a_renamed_dataset_ends_no_takedown(tried):
    renamed = DOUBLED.replace("counts", "tallies")
    define(renamed)
    run("--branch fix materialize")
    stage()
    define(PIPELINE)
    run("takedown counts --reason consent --yes")
    define(renamed)
    assert ran() == set()
    assert tried.state("tallies", "2020").head
    assert tried.public() == []


def test_the_job_stages_a_branch(tried):
    launch = Launchpad(tried.instance)
    first = launch("stage", branch="fix", **ASKED)
    assert "Staged 2 new results" in first.text
    assert [each["Reused"] for each in first.rows("results")] == ["yes", "yes"]
    assert "Staged 0 new results" in launch.again(first).text
    assert "nowhere" in launch("stage", branch="nowhere", ok=False, **ASKED).text
    assert {each["who"] for each in run("audit --json")} == {"steward"}
    assert ran() == set()


def test_the_manuals_recipe_for_ci_works(lab, monkeypatch):
    page = (ROOT / "docs/staging.md").read_text()
    push, merge, deploy = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    [deployment] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)

    def execute(script):
        """Our commands run in this process. Gives what they print, and writes it where the line says."""
        said = []
        for line in (each for each in script.replace("$PR", "7").splitlines() if each.startswith("kfm ")):
            command, _, file = line.partition(" || ")[0].partition(" > ")
            result = CliRunner().invoke(main, shlex.split(command)[1:], catch_exceptions=False)
            assert result.exit_code == 0, result.output
            said.append(result.stdout)
            if file:
                Path(file).write_text(result.stdout)
        return "".join(said)

    def check_out(source):
        define(source)
        Path("definitions.py").write_text(Path("definitions.py").read_text() + deployment)

    monkeypatch.setenv("KFM_HOME", "home")
    check_out(PIPELINE)
    deliver("2020_1", 2)
    run("materialize")
    check_out(DOUBLED)
    with monkeypatch.context() as patch:
        patch.setenv("DAGSTER_CLOUD_IS_BRANCH_DEPLOYMENT", "1")
        patch.setenv("DAGSTER_CLOUD_PULL_REQUEST_ID", "7")
        assert ran("materialize counts") == {"counts[2020]"}
    execute(push)
    [posted] = re.findall(r"--body-file (\S+)", push)
    assert "| `counts` | 1 changed | 0 | 0 | 2 |  | passed |" in Path(posted).read_text()
    assert lab.io.load("total") == 3
    assert "production will reuse 2 of 2" in execute(merge)
    execute(deploy)
    assert (lab.io.load("total"), lab.journal("total")[-1].outcome) == (6, "reused")
    assert "pr-7" not in run("branch list")
