"""`kfm -f` on DAG files, and the weather example under both orchestrators."""

import html
import json
import re
import shlex
import shutil
from functools import partial

import pytest

from tests import servers
from tests.airflow.command_line import CommandLine
from tests.cli.shell import name


def needs(kfm, line="plan"):
    """What each slot needs, unless it is current."""
    slots = kfm(f"{line} --json")["slots"]
    return {name(each): each["blocked_by"] or each["action"] for each in slots if each["action"] != "current"}


@pytest.fixture
def weather(project, shared):
    """Puts the example into Airflow's home, and gives a function that delivers one of NOAA's files."""
    home = project.airflow.home
    shutil.copytree(servers.ROOT / "examples/weather", home, dirs_exist_ok=True, ignore=_not_source)
    (home / "incoming").mkdir()

    def deliver(file):
        shutil.copy(
            shared / f"data/storm_events/StormEvents_details-ftp_v1.0_{file}.csv.gz", home / "incoming"
        )

    yield deliver
    shutil.rmtree(home / "incoming")
    (home / "definitions.py").unlink()


def _not_source(_, names):
    return {"incoming", ".kfm", "__pycache__"} & set(names)


def test_the_storm_files_are_worked_on_once_under_either_orchestrator(project, weather, kfm):
    home = project.airflow.home
    dags, assets = partial(kfm, file=home / "dags/weather.py"), partial(kfm, file=home / "definitions.py")

    def bodies_under_dagster():
        return {name(each) for each in assets("materialize --json") if each["body_ran"]}

    weather("d1956_c20160223")
    weather("d1965_c20170619")
    everything = {"storms[1956]", "storms[1965]", "kansas[1956]", "kansas[1965]", "casualties"}
    assert needs(dags) == dict.fromkeys(everything, "run")
    assert project.test("weather", "2024-01-01").bodies == everything
    assert project.load("casualties").year.tolist() == [1956, 1965]
    assert project.test("weather", "2024-01-02").outcomes == dict.fromkeys(everything, "duplicate")
    assert (needs(dags), bodies_under_dagster()) == ({}, set())

    # This revision changes nothing in Kansas.
    weather("d1956_c20170717")
    assert needs(dags) == {"storms[1956]": "run", "kansas[1956]": "maybe", "casualties": "maybe"}
    assert project.test("weather", "2024-01-03").bodies == {"storms[1956]", "kansas[1956]"}
    assert bodies_under_dagster() == set()

    weather("d1965_c20190301")
    weather("d1950_c20170120")
    assert needs(dags) == needs(assets) != {}
    reached = {"storms[1950]", "kansas[1950]", "storms[1965]", "kansas[1965]", "casualties"}
    assert bodies_under_dagster() == reached
    assert needs(dags) == {}
    assert project.test("weather", "2024-01-04").outcomes == dict.fromkeys(everything | reached, "duplicate")
    assert dags("verify --deep --json")["ok"]


DAILY = """
OPEN = kfm.Governance(care_label="public", license="CC0-1.0", steward="Data office")

@task(source=kfm.Source("FOLDER/in_{partition}.txt"), partition="{{ ds }}")
def raw(step: kfm.Step):
    return int(step.source.read_text())

@task(partition="{{ ds }}", gates=[lambda n: kfm.Verdict(n < 100, "too many", "hold")], governance=OPEN)
def scaled(raw, factor, day):
    "The day's count."
    return raw * factor

@task(partition="{{ ds }}", volatile=False)
def noted():
    return "done"

with DAG("daily", schedule="0 6 * * *", start_date=datetime(2024, 1, 1)):
    scaled(raw(), FACTOR, "{{ ds_nodash }}") >> noted()
"""


def test_an_operator_plans_approves_and_rolls_back_with_steps_that_airflow_takes(project, kfm, command_line):
    def define(factor):
        project.define(DAILY.replace("FOLDER", str(project.folder)).replace("FACTOR", str(factor)))

    def of_the_day(**actions):
        return {f"{dataset}[2024-01-02]": action for dataset, action in actions.items()}

    define(2)
    project.write("in_2024-01-02.txt", "5")
    assert needs(kfm) == of_the_day(raw="run", scaled="run", noted="run")
    project.test("daily", "2024-01-02")
    assert needs(kfm) == {}
    assert "may be promoted" in kfm("gate")

    # A literal argument is seen before a run, beside one that only a run knows.
    define(30)
    assert needs(kfm) == of_the_day(scaled="run", noted="maybe")
    backfill = kfm("plan scaled --json")["slots"][0]["reasons"][-1].removeprefix("Next: ")
    assert backfill in kfm("materialize scaled", code=2)
    code, log = project.command(*shlex.split(backfill)[1:], "--dry-run")
    assert (code, re.findall(r"\| (2024\S+ [\d:]+)", log)) == (0, ["2024-01-02 06:00:00"]), log

    assert project.test("daily", "2024-01-02").outcomes["scaled[2024-01-02]"] == "held"
    [held] = kfm("status --json")["waiting"]
    assert held["next"].startswith(f"kfm -f {project.file} approve scaled --partition 2024-01-02")
    assert "is partitioned" in kfm("approve scaled --reason checked --yes", code=2)
    assert kfm("approve scaled --partition 2024-01-02 --reason checked --yes --json")["public"]
    assert backfill in command_line.said
    assert (project.load("scaled", "2024-01-02"), needs(kfm)) == (150, of_the_day(noted="run"))
    kfm("report")
    kfm("rollback scaled --partition 2024-01-02 --reason doubtful")
    assert (project.load("scaled", "2024-01-02"), needs(kfm)["scaled[2024-01-02]"]) == (10, "rollback")

    project.write("in_2024-01-03.txt", "not a number")
    project.test("daily", "2024-01-03")
    assert "then run airflow backfill create --dag-id daily --from-date 2024-01-03" in kfm("why raw")
    kfm("report")
    page = html.unescape((project.folder / "kfm-report.html").read_text())
    assert f"kfm -f {project.file} why raw --partition 2024-01-03" in page
    assert "materialize" not in page

    assert "in_2024-01-02.txt" in kfm("lineage scaled --partition 2024-01-02")
    kfm("checkout scaled --output out")
    assert len(list((project.folder / "out/scaled").iterdir())) == 1
    kfm("takedown scaled --reason asked --yes")
    assert [each["public"] for each in kfm("status scaled --json")["slots"]] == [False]
    assert kfm("verify --deep --json")["ok"]
    assert all(each["status"] != "fault" for each in kfm("doctor --json"))
    kfm("gc")


SHAPES = """
@task(volatile=False)
def part(n):
    return n

@task(volatile=False, dataset_id="day")
def day():
    return 1

@task
def added(values, more=0):
    return sum(values.values()) if isinstance(values, dict) else values + more

@plain
def between(result):
    return [1]

with DAG("shapes", schedule=None):
    listed = part.expand(n=NUMBERS)
    today = day.override(partition="{{ ds }}")()
    added.override(task_id="total")(listed)
    added.override(task_id="latest")(today, 5)
    chosen = part.override(task_id="chosen").expand(n=between(today))
    added.override(task_id="of_chosen")(chosen)
"""


def test_a_plan_has_the_keys_that_runs_had_whatever_the_dags_shape(project, kfm):
    project.define(SHAPES.replace("NUMBERS", "[1, 2]"))
    ran = project.test("shapes")
    planned = {name(each): each["action"] for each in kfm("plan --json")["slots"]}
    assert (planned, len(planned)) == (dict.fromkeys(ran.bodies, "current"), 7)
    assert "shapes.between" in kfm("takedown day --dry-run --reason asked")
    project.define(SHAPES.replace("NUMBERS", "[2, 3]"))
    assert needs(kfm) == {"part[1]": "orphan", "part[3]": "run", "total": "run"}


SEVERAL = """
def dag(name, schedule, partition, **more):
    with DAG(name, schedule=schedule, start_date=datetime(2020, 1, 1), **more):
        task(lambda: 1, task_id=name, partition=partition, volatile=False)()

dag("whole", None, None)
dag("yearly", "@yearly", "{{ logical_date.year }}")
dag("late", "@daily", "{{ macros.ds_add(ds, -1) }}")
dag("asked", None, "{{ params.year }}", params={"year": 2000})
dag("by_hand", None, "{{ ds_nodash }}")
dag("odd", None, "{{ run_id }}")
"""


def test_what_only_airflow_can_do_is_refused_with_its_command(project, kfm):
    def told(line):
        return kfm(line, code=2, file=project.airflow.dags).partition("Run: ")[2].strip()

    project.define(SEVERAL)
    assert told("materialize whole") == "airflow dags trigger whole"
    # In a run's conf, force would reach the DAG's other tasks.
    assert told("materialize whole --force").endswith(
        "invalidate whole --reason REASON && airflow dags trigger whole"
    )
    assert (
        told("materialize asked --partition 1950") == "airflow dags trigger asked --conf '{\"year\": 1950}'"
    )
    span = told("materialize yearly --partition-range 2021...2023")
    assert "--from-date 2021-01-01T00:00:00+00:00 --to-date 2023-12-31T23:59:59+00:00" in span
    assert "--from-date 2024-03-01T" in told("materialize late --partition 2024-02-29")
    assert told("materialize odd --partition x").startswith("the DAG odd in Airflow for x")
    assert told("--branch trial materialize whole") == "KFM_BRANCH=trial airflow dags test whole"

    project.test("by_hand", "2024-01-02")
    code, log = project.command(*shlex.split(told("replay by_hand"))[1:])
    assert code == 0, log
    query = "SELECT logical_date, conf FROM dag_run WHERE dag_id = 'by_hand' AND state = 'queued'"
    [(date, conf)] = project.airflow.rows(query)
    assert (date[:10], json.loads(conf)) == ("2024-01-02", {"kfm/replay": True})
    project.command("dags", "delete", "by_hand", "--yes")

    project.define(SEVERAL.replace("lambda: 1", "lambda: 2 - 1 or name"))
    assert "airflow dags trigger by_hand" in kfm("accept by_hand --reason tidied", code=1)
    kfm("accept by_hand --verify 0 --reason tidied")
    assert needs(kfm, "plan by_hand") == {}


def test_dags_that_are_not_one_project_are_refused(project, kfm):
    project.define("")
    assert "no DAG with a task" in kfm("plan", code=2)
    project.define(SEVERAL)
    (project.airflow.dags / "broken.py").write_text("from airflow.sdk import DAG\n1 / 0")
    assert "Loading broken.py failed" in kfm("verify", code=2, file=project.airflow.dags)
    other = "with DAG('other'):\n    task(lambda: 1, task_id='whole', {})()"
    project.define(SEVERAL + other.format("manager=Manager(home='elsewhere')"))
    assert "differ in their ledger" in kfm("plan", code=2)
    project.define(SEVERAL + other.format("gates=[kfm.Within((0, 0, 1, 1))]"))
    assert "are both the dataset whole" in kfm("plan", code=2)


def test_a_dagster_project_never_imports_airflow(project, tmp_path):
    fresh = CommandLine(project.airflow.environment, tmp_path)
    try:
        fresh.run(project, f"-f {servers.ROOT / 'examples/weather/definitions.py'} status")
    finally:
        fresh.close()
    assert not fresh.has_imported_airflow
