"""Tasks under `airflow dags test`: what runs, what is published, and what Airflow hears."""

import json

import dagster as dg

import kfm_dagster as kfm
from kfm_dagster.engine.admin.decisions import Asked, freeze
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.records import Slot
from tests.test_docs import PAGES, examples

BODIES = """
def raw(step: kfm.Step) -> list:
    return [int(each) for each in step.source.read_text().split()]

def large(raw: list, config: dict) -> list:
    return [each for each in raw if each >= config["least"]]

def total(large: dict) -> dict:
    return {year: sum(each) for year, each in large.items()}
"""
MAPPED = """
with DAG("mapped"):
    years = task(raw, source=kfm.Source("raw_{partition}.txt")).expand(partition=["1950", "1951"])
    kept = plain.kfm(large, gates=[lambda value: max(value) < 100], retries=2, retry_delay=timedelta(0))
    task(total)(kept.partial(config={"least": 2}).expand(raw=years))
"""
SLOTS = ["large[1950]", "large[1951]", "raw[1950]", "raw[1951]", "total"]


def test_each_body_runs_once_for_each_change_and_dagster_finds_it_done(project):
    project.define(BODIES + MAPPED)
    project.write("raw_1950.txt", "1 2 3")
    project.write("raw_1951.txt", "4")
    first = project.test("mapped")
    assert (sorted(first.bodies), first.told) == (SLOTS, SLOTS), first.log
    assert project.load("total") == {"1950": 5, "1951": 4}
    assert not project.airflow.has_imported_dagster
    assert len((project.engine.home / "events.jsonl").read_text().splitlines()) == 5
    lineage = map(json.loads, (project.engine.home / "openlineage.jsonl").read_text().splitlines())
    assert "large" in {read["name"] for each in lineage for read in each["inputs"]}

    # Only one file changes, and only in what the next task leaves out.
    project.write("raw_1950.txt", "0 2 3")
    second = project.test("mapped")
    assert (second.bodies, second.told) == ({"raw[1950]", "large[1950]"}, ["raw[1950]"])
    assert set(second.states.values()) == {"success"}
    assert "total: duplicate. Nothing changed" in second.log

    exec(BODIES, bodies := {"kfm": kfm, "__name__": "bodies"})
    years = dg.StaticPartitionsDefinition(["1950", "1951"])
    assets = [
        kfm.asset(source=kfm.Source("raw_{partition}.txt"), partitions_def=years)(bodies["raw"]),
        kfm.asset(partitions_def=years)(bodies["large"]),
        kfm.asset(ins={"large": dg.AssetIn(partition_mapping=dg.AllPartitionMapping())})(bodies["total"]),
    ]
    resources = {"io_manager": kfm.IdempotentIOManager(home=str(project.engine.home))}
    config = {"ops": {"large": {"config": {"least": 2}}}}
    runs = [
        dg.materialize(
            assets, resources=resources, selection=["raw", "large"], partition_key="1950", run_config=config
        ),
        dg.materialize(assets, resources=resources, selection=["total"]),
    ]
    attempts = [
        each for run in runs for each, _ in versions.attempts_of_run(project.engine, run.run_id).values()
    ]
    assert [each.outcome.value for each in attempts] == ["duplicate"] * 3

    project.write("raw_1951.txt", "400")
    refused = project.test("mapped")
    assert refused.outcomes["large[1951]"] == "rejected"
    assert (refused.states["large 1"], refused.tries["large 1"]) == ("failed", 1)
    assert (refused.states["total"], refused.told) == ("upstream_failed", ["raw[1951]"])
    assert f"kfm -f {project.file} get large --partition 1951 --rejected" in refused.log
    assert project.load("large", "1951") == [4]


STEERED = """
@task(source=kfm.Source("{partition:%Y%m%d}.txt"), partition="{{ ds }}", retries=1, retry_delay=timedelta(0))
def daily(step: kfm.Step, params, logical_date) -> str:
    return f"{step.source.read_text() * params['times']} {logical_date.hour}"

@task(volatile=False)
def loaded() -> None:
    with open("table.log", "a") as table:
        table.write("row\\n")

with DAG("steered", params={"times": 1}):
    daily() >> loaded()
"""


def test_replay_force_freeze_rollback_and_a_branch(project):
    project.define(STEERED)
    project.write("20240101.txt", "a")
    slot, table = "daily[2024-01-01]", project.folder / "table.log"
    assert project.test("steered", conf={"times": 2}).told == [slot, "loaded"]

    # A replay has the recorded arguments, and not its own run's.
    replay = project.test("steered", "2024-01-01T05:00:00", {"kfm/replay": True})
    assert (replay.outcomes, replay.told) == ({slot: "replayed", "loaded": "duplicate"}, [])
    forced = project.test("steered", conf={"times": 2, "kfm/force": "true"})
    assert (forced.outcomes[slot], forced.told) == ("unchanged", ["loaded"])
    assert project.test("steered", conf={"times": 3}).bodies == {slot, "loaded"}
    assert table.read_text() == "row\n" * 3

    branch = project.test("steered", conf={"times": 4}, KFM_BRANCH="trial")
    assert (branch.states, branch.told) == ({"daily": "success", "loaded": "failed"}, [])
    assert "published on the branch trial" in branch.log
    assert project.load("daily", "2024-01-01") == "aaa 0"

    # Airflow has not heard of the version that a rollback brings back.
    asked = Asked("a test", "It was wrong.")
    rollback(project.engine, lambda name: Definition(dataset=name), asked, slot=Slot("daily", "2024-01-01"))
    back = project.test("steered", conf={"times": 3})
    assert (back.outcomes[slot], back.told) == ("revoked", [slot, "loaded"])

    freeze(project.engine, "daily", asked)
    frozen = project.test("steered", conf={"times": 5})
    assert (frozen.outcomes, frozen.tries["daily"]) == ({slot: "frozen"}, 1)
    assert table.read_text() == "row\n" * 4


READING = """
@plain
def limit():
    return int(Path("limit.txt").read_text())

def settled(function):
    return task(function, depends_on=["never.txt"])

@settled
def given(number, text):
    return [number, len(text)]

@settled
def variable():
    return Variable.get("colour", "none")

@settled
def connection():
    return Connection.get("warehouse").host

@settled
def current():
    return get_current_context()["params"]["word"]

@settled
def rest(**context):
    return context["params"]["word"]

@settled
def pulled(ti):
    return ti.xcom_pull(task_ids="limit")

@task(volatile=False)
def loader() -> None:
    Connection.get("warehouse")

@task(volatile=False, gates=[lambda value: Variable.get("colour", "none") == "none"])
def judged():
    return 1

with DAG("reading", params={"word": "one"}):
    given(number := limit(), "{{ conn.warehouse.password }}")
    number >> pulled()
    variable(), connection(), current(), rest(), loader(), judged()
"""


def test_all_that_a_body_takes_from_airflow_counts(project):
    project.define(READING)
    project.write("limit.txt", "1")
    settings = {"AIRFLOW_CONN_WAREHOUSE": "postgres://user:first-password@one.invalid/db"}
    everything = {"given", "variable", "connection", "current", "rest", "pulled"}
    first = project.test("reading", **settings)
    assert first.bodies == {*everything, "loader", "judged"}, first.log
    assert "Airflow's ti" in first.log
    # A new password repeats no effect.
    settings = {"AIRFLOW_CONN_WAREHOUSE": "postgres://user:other-password@one.invalid/db"}
    assert project.test("reading", "2024-01-02", **settings).bodies == {"pulled", "given", "connection"}

    project.write("limit.txt", "2")
    settings = {"AIRFLOW_CONN_WAREHOUSE": "postgres://user:first-password@two.invalid/db"}
    last = project.test("reading", conf={"word": "two"}, AIRFLOW_VAR_COLOUR="red", **settings)
    assert {name: project.load(name) for name in everything} == {
        "given": [2, len("first-password")],
        "variable": "red",
        "connection": "two.invalid",
        "current": "two",
        "rest": "two",
        "pulled": 2,
    }
    assert (last.outcomes["loader"], last.outcomes["judged"]) == ("published", "rejected")
    assert "The variable colour is there now" in last.log
    records = [each for each in project.engine.home.glob("store/**/*") if each.is_file()]
    assert any(each.parent.name == "config" for each in records)
    assert not any(b"first-password" in each.read_bytes() for each in records)
    assert "first-password" not in first.log + last.log + project.airflow.dump()


PROTECTED = """
SENSITIVE = kfm.Governance(care_label="sensitive", steward="A council", license="CC-BY-4.0")

@task(source=kfm.Source("sites.txt"), governance=SENSITIVE)
def sites(step: kfm.Step) -> list:
    "Synthetic sites."
    return step.source.read_text().split()

@task(retries=1, retry_delay=timedelta(0))
def broken(sites: list):
    return int(sites[0])

@plain
def careless(result):
    return load(result)

@plain
def careful(result):
    return len(load(result, protected=True))

@plain
def handed_on(result):
    return result

@task
def counted(number):
    return number

@task
def nested(tables: dict):
    return tables["all"][0] + tables["more"]

with DAG("protected"):
    found = sites()
    broken(found), careless(found), counted(careful(found))
    nested({"all": [handed_on(found)], "more": ["x"]})
"""


def test_protection_flows_through_plain_tasks_and_no_value_reaches_airflow(project):
    project.define(PROTECTED)
    project.write("sites.txt", "hidden-spring")
    ran = project.test("protected")
    assert {name for name, state in ran.states.items() if state != "success"} == {"broken", "careless"}, (
        ran.log
    )
    assert ran.tries["broken"] == 2
    assert "ValueError was raised in broken" in ran.log
    assert "sites is protected" in ran.log
    assert (project.load("counted"), project.load("nested")) == (1, ["hidden-spring", "x"])
    for dataset in ("counted", "nested"):
        assert versions.state(project.engine, Slot(dataset)).head.protection.label == "sensitive"
    assert "hidden-spring" not in ran.log + project.airflow.dump()


SURFACE = """
import inspect, json
from kfm_dagster import airflow

names = {name: list(inspect.signature(getattr(airflow, name)).parameters) for name in airflow.__all__}
Path("surface.json").write_text(json.dumps(names))
"""


def test_the_manuals_examples_run_and_it_names_every_argument(project):
    project.define("\n".join([*examples("airflow.md"), SURFACE]))
    (project.folder / "incoming").mkdir()
    for partition in ("2024-01-01", "1950", "1951"):
        project.write(f"incoming/storms_{partition}.csv", "EVENT_ID,STATE\n1,KANSAS\n2,IOWA\n")
    assert project.test("weather").told == ["kansas[2024-01-01]", "storms[2024-01-01]"]
    assert "2 storms" in project.test("notices").log
    project.test("years")
    assert project.load("total") == 2
    manual = PAGES["airflow.md"].read_text() + PAGES["reference.md"].read_text()
    names = json.loads((project.folder / "surface.json").read_text())
    unnamed = [each for some in names.values() for each in some if f"`{each}`" not in manual]
    assert sorted(unnamed) == ["protected", "python_callable", "result", "task_arguments"]
