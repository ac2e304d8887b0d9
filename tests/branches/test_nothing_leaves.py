"""A branch under Dagster and the commands: what is blocked, what is refused, and that nobody hears of it."""

import os
from pathlib import Path

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.model.commands import FOR_PRODUCTION
from kfm_dagster.model.errors import UsageError
from tests.branches.world import governed
from tests.cli.shell import PIPELINE, define, deliver, name, outcomes, run
from tests.lab import Lab

pytestmark = pytest.mark.usefixtures("lab")

WRITERS = """
import sqlite3

@kfm.asset(volatile=False)
def base():
    return 1

@kfm.asset
def effect(base) -> None:
    pass

@kfm.asset
def to_database(base):
    with sqlite3.connect("warehouse.db") as database:
        database.execute(f"CREATE TABLE t{base} (n)")
    return base

@kfm.asset
def to_file(base):
    Path("report.txt").write_text(str(base))
    return base

@dg.asset
def plain(base):
    return base

@dg.asset(io_manager_key="other")
def elsewhere(base):
    return base

@dg.asset(io_manager_key="other")
def outside():
    return 10

@kfm.asset
def both(base, outside):
    return base + outside
"""


def files(*folders):
    found = (
        each for folder in folders for each in (Path(folder), *Path(folder).rglob("*")) if each.is_file()
    )
    ours = (each for each in found if "branches" not in each.parts and not each.name.endswith("-shm"))
    return {each: each.read_bytes() for each in ours}


def test_the_command_blocks_what_could_write_and_passes_over_what_the_change_does_not_reach(lab, monkeypatch):
    monkeypatch.setenv("DAGSTER_HOME", str(lab.write("d/dagster.yaml", "telemetry: {enabled: false}").parent))
    define(WRITERS)
    run("materialize")
    with dg.DagsterInstance.get() as instance:
        runs, before = instance.get_run_ids(), files("home", "other", "warehouse.db", "report.txt")
        same = outcomes("--branch x materialize")
        assert {each for each, outcome in same.items() if outcome != "duplicate"} == {
            "to_database",
            "plain",
            "elsewhere",
            "outside",
        }

        define(WRITERS.replace("return 1\n", "return 2\n"))
        writers = {"effect", "to_database", "to_file", "plain", "elsewhere"}
        plans = {name(each): each for each in run("--branch x plan --json")["slots"]}
        assert plans["both"]["blocked_by"] is None
        assert {plans[each]["blocked_by"] for each in writers - {"elsewhere"}} == {"branch"}
        blocked = dict.fromkeys(writers, "blocked")
        assert outcomes("--branch x materialize") == blocked | {
            "base": "published",
            "both": "published",
            "outside": "skipped",
        }
        plans = run("--branch x plan --json")["slots"]
        assert {name(each) for each in plans if each["blocked_by"] == "branch"} == writers - {"elsewhere"}
        assert "report.txt" in run("--branch x materialize to_file", code=1)
        assert "could write outside the branch x" in run("--branch x replay to_database", code=1)
        assert instance.get_run_ids() == runs
    assert files("home", "other", "warehouse.db", "report.txt") == before
    assert kfm.IdempotentIOManager(home="home", branch="x").load("both") == 12
    assert "KFM_BRANCH" not in os.environ


def test_each_command_works_on_the_branch_or_says_that_it_is_for_production():
    define(PIPELINE)
    deliver("1_1", 2)
    run("materialize")
    before = files("home")
    run("--branch x plan"), run("--branch x doctor")
    assert run("branch list --json") == []
    define(PIPELINE.replace("return raw\n", "return raw.assign(n=raw.n * 100)\n"))
    deliver("2_1", 3)
    assert outcomes("--branch x materialize", code=1)["counts[1]"] == "held"
    assert "kfm --branch x approve counts" in run("--branch x why counts --partition 1")
    for year in "12":
        run(f"--branch x approve counts --partition {year} --reason fine --yes")
    run("--branch x invalidate total --reason again")
    assert outcomes("--branch x materialize")["total"] == "published"
    for line in (
        "status",
        "history total",
        "lineage total",
        "audit",
        "replay total",
        "events list",
        "get total --output t",
        "report",
    ):
        run(f"--branch x {line}")
    arguments = {
        "rollback": "total",
        "takedown": "total --yes",
        "purge": "total --yes",
        "override": "default --hours 1",
    }
    arguments = {each: f"{arguments.get(each, '')} --reason r" for each in (*arguments, "freeze", "unfreeze")}
    arguments |= {"checkout": "total --output out", "export": "audit", "outbox": "drain"}
    for command in FOR_PRODUCTION:
        said = run(f"--branch x {command} {arguments.get(command, '')}", code=2)
        assert "is for production, and this is the branch x" in said, said
    assert files("home") == before

    [listed] = run("branch list --json")
    assert (listed["name"], listed["datasets"], listed["results"]) == ("x", ["counts", "raw", "total"], 4)
    assert "counts, raw and total" in run("branch list")
    assert "There is no branch y in the home. There is: x." in run("branch delete y", code=1)
    Path("home/branches/y").mkdir()
    [missed] = run("purge raw --partition 1 --downstream --reason r --yes --json")["out_of_reach"]
    assert missed.startswith("the branch y")
    run("branch delete x"), run("branch delete y"), run("verify --deep")
    assert "There is no branch." in run("branch list")
    assert "not a branch's name" in run("--branch= materialize", code=2)
    Path("definitions.py").write_text(
        Path("definitions.py").read_text().replace('"home"', '"home", branch="z"')
    )
    assert "insists on the branch z" in run("--branch x materialize", code=2)


def test_a_run_announces_and_copies_nothing_and_its_metadata_names_the_branch(lab, monkeypatch):
    heard = []

    class Heard(dg.IOManager):
        name = "heard"

        def send(self, entry):
            heard.append("sink")

        def handle_output(self, context, obj):
            heard.append("copy_to")

        def load_input(self, context):
            raise NotImplementedError

    def declared(number):
        @kfm.asset(
            volatile=False,
            governance=governed("public"),
            copy_to="warehouse",
            on_publish=lambda *_: heard.append("on_publish"),
        )
        def data():
            """A number."""
            return number

        return data

    production, resources = Lab(lab.folder, sinks=[Heard()]), {"warehouse": Heard()}
    production.run(declared(1), resources=resources)
    assert set(heard) == {"sink", "copy_to", "on_publish"}
    heard.clear()
    before = files("home")
    monkeypatch.setenv("KFM_BRANCH", "x")
    branch = Lab(lab.folder, sinks=[Heard()])
    shown = branch.run(declared(2), resources=resources).metadata("data")
    assert (shown["kfm/branch"], shown["kfm/outcome"], heard) == ("x", "published", [])
    assert "/branches/x/store/private/" in shown["kfm/uri"]
    assert "kfm/public_copy" not in shown
    assert files("home") == before
    kept = {each.name for each in branch.engine.home.glob("**/") if each.parent.name in ("store", "private")}
    assert kept <= {"private", "artifacts", "tmp"}
    assert not list(branch.engine.home.glob("*.jsonl"))


def test_dagster_runs_no_body_that_could_write(lab):
    ran = dg.ResourceDefinition.hardcoded_resource(log := [])
    resources = {"log": ran, "other": dg.InMemoryIOManager()}

    @kfm.asset(volatile=False)
    def base():
        return 1

    @kfm.asset(volatile=False)
    def takes(base, log: dg.ResourceParam[list]):
        log.append("takes")
        return base

    @kfm.asset(read_only=True, volatile=False)
    def reads(base, log: dg.ResourceParam[list]):
        log.append("reads")
        return base

    def fetch(log: dg.ResourceParam[list]):
        log.append("fetch")
        return [1]

    @kfm.asset(source=kfm.Fetch(fetch))
    def fetched(step: kfm.Step):
        return 1

    @dg.asset
    def plain(base):
        log.append("plain")

    @dg.asset(io_manager_key="other")
    def elsewhere(base):
        log.append("elsewhere")

    @dg.asset(io_manager_key="other", deps=[base])
    def unasked():
        log.append("unasked")

    @dg.asset_check(asset=base)
    def check(base):
        return dg.AssetCheckResult(passed=base == 1)

    lab.run(base)
    branch = Lab(lab.folder, branch="x")
    done = branch.run(base, takes, reads, fetched, plain, elsewhere, check, resources=resources, ok=False)
    assert done.outcomes == {
        "base": "duplicate",
        "takes": "blocked",
        "fetched": "blocked",
        "reads": "published",
    }
    assert (log, done.checks["check"].passed) == (["reads"], True)
    assert done.error.count("could write outside the branch x") >= 4
    done = branch.run(base, unasked, resources=resources, ok=False)
    assert (log, done.outcomes) == (["reads"], {})
    assert "The run selects unasked" in str([each.event_specific_data for each in done.result.all_events])


def test_sensors_ask_for_the_branchs_runs_and_jobs_take_none_of_productions_decisions(lab):
    def declared(number):
        @kfm.asset(volatile=False)
        def base():
            return number

        @kfm.asset
        def effect(base) -> None:
            pass

        return [base, effect]

    lab.run(*declared(1))
    branch, assets = Lab(lab.folder, branch="x"), declared(2)
    sensors = kfm.sensors(assets, queue_url="http://127.0.0.1:9/000000000000/queue")
    jobs = kfm.jobs(assets=assets)
    defs = dg.Definitions(assets=assets, sensors=sensors, jobs=jobs, resources={"io_manager": branch.io})

    def tick(name):
        with dg.build_sensor_context(branch.instance, definitions=defs, resources=defs.resources) as context:
            return defs.resolve_sensor_def(name).evaluate_tick(context)

    before = files("home")
    assert [each.asset_selection for each in tick("kfm_sources").run_requests] == [[dg.AssetKey("base")]]
    branch.run(assets[0])
    assert not tick("kfm_sources").run_requests
    assert tick("kfm_queue").skip_message == "The branch x leaves the queue to production."
    assert tick("kfm_outbox").skip_message == "Delivered: 0."
    tick("kfm_heads")
    for job, form in (("rollback", {"dataset": "base"}), ("freeze", {"dataset": "base"}), ("verify", None)):
        config = (
            {"ops": {f"kfm_{job}_form": {"config": {"who": "me", "reason": "r", **form}}}} if form else {}
        )
        done = defs.resolve_job_def(f"kfm_{job}").execute_in_process(
            config, branch.instance, raise_on_error=False
        )
        assert "is for production" in str(done.get_step_failure_events()[0].step_failure_data.error)
    assert files("home") == before


def test_our_own_manager_as_fallback_points_to_branches(lab):
    with pytest.raises(UsageError, match="KFM_BRANCH"):
        kfm.IdempotentIOManager(home="staging", fallback=lab.io)


def test_a_home_inside_a_folder_that_an_asset_depends_on_changes_no_key(lab):
    @kfm.asset(depends_on=[lab.folder])
    def counted():
        return 1

    lab.write("data.csv", "1")
    lab.run(counted)
    assert Lab(lab.folder, branch="x").run(counted).outcomes == {"counted": "duplicate"}
    assert lab.run(counted).outcomes == {"counted": "duplicate"}
