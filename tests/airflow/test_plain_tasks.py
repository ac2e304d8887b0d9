"""Data that reaches our tasks by plain tasks, templates and other DAGs."""

from kfm_dagster.engine.queries import versions
from kfm_dagster.model.records import Slot

FED = """
from airflow.sdk import ObjectStoragePath

@task(source=kfm.Source("rate.txt"))
def rate(step: kfm.Step):
    return int(step.source.read_text())

@plain
def pull():
    return int(Path("order.txt").read_text())

@task
def priced(step: kfm.Step, order, rate, fee):
    return [*(step.previous or []), order * rate + fee]

@task
def orders(step: kfm.Step, order):
    return [*(step.previous or []), order]

@task
def by_file(step: kfm.Step, rate, path):
    return [*(step.previous or []), path.read_text()]

with DAG("fed"):
    order, rates = pull(), rate()
    priced(order=order, rate=rates, fee=FEE), orders(order=order)
    order >> by_file(rate=rates, path=ObjectStoragePath(Path("order.txt").absolute().as_uri()))
"""


def test_each_batch_from_a_plain_task_is_merged_once(project):
    project.write("rate.txt", "10")
    for order, fee in (("1", "0"), ("2", "0"), ("2", "5")):
        project.define(FED.replace("FEE", fee))
        project.write("order.txt", order)
        ran = project.test("fed")
        assert set(ran.states.values()) == {"success"}, ran.log
    found = {name: project.load(name) for name in ("priced", "orders", "by_file")}
    assert found == {"priced": [10, 25], "orders": [1, 2], "by_file": ["1", "2"]}


LOADED = """
def labelled(label):
    return kfm.Governance(care_label=label, license="CC0-1.0", steward="Clinic")

@task(volatile=False, governance=labelled("restricted"))
def patients():
    "Names."
    return ["Ann"]

@plain
def fetch():
    return Manager().load("patients")[0]

@task(governance=labelled("public"))
def shown(name):
    "A name."
    return name

@task(volatile=False)
def kept(name):
    return name

def poll(step):
    return Manager().load("patients")[0].encode()

@task(source=kfm.Fetch(poll))
def polled(step: kfm.Step):
    return step.source.read_text()

with DAG("clinic"):
    patients()

with DAG("site"):
    shown(name := fetch()), kept(name)
    polled(), polled.override(task_id="queried", inlets=[Asset("patients"), Asset("s3://bucket/key")])()
"""


def test_protection_follows_inlets_and_what_a_plain_task_loads(project, kfm):
    project.define(LOADED)
    project.test("clinic")
    ran = project.test("site")
    assert ran.outcomes == {"shown": "held", "kept": "published", "polled": "failed", "queried": "published"}
    assert "The Fetch of polled loads patients, whose protection would not reach the result" in ran.log
    assert [each["action"] for each in kfm("plan kept --json")["slots"]] == ["current"]
    kfm("takedown patients --reason asked --yes")
    for dataset in ("kept", "queried"):
        state = versions.state(project.engine, Slot(dataset))
        assert state.head.protection.label == "restricted"
        assert state.head.protection.takedowns or state.marked(state.head.sequence).takedowns


FACTORY = """
def read(step: kfm.Step):
    return step.source.read_text()

def echo(shop):
    return shop

for shop in ("north", "south"):
    with DAG(shop):
        task(read, task_id="by_source", source=kfm.Source(f"{shop}.txt"))()
        task(echo, task_id="by_argument")(shop)
        task(echo, task_id="stated", dataset_id="stated")(shop)
        task(read, task_id="alike", source=kfm.Source("both_{revision}.txt"))()
"""


def test_dags_from_one_factory_do_not_overwrite_each_others_results(project):
    project.define(FACTORY)
    for name in ("north", "south", "both_1"):
        project.write(f"{name}.txt", name)
    project.test("north")
    project.write("both_2.txt", "both_2")
    ran = project.test("south")
    assert "by_source holds what a task with the same id made in the DAG north" in ran.log
    assert {name: (state, project.load(name)) for name, state in ran.states.items()} == {
        "by_source": ("failed", "north"),
        "by_argument": ("failed", "north"),
        "stated": ("success", "south"),
        "alike": ("success", "both_2"),
    }


HANDED = """
CLOSED = kfm.Governance(care_label="restricted", license="CC0-1.0", steward="Clinic")

@task(source=kfm.Source("names.txt"), governance=CLOSED)
def patients(step: kfm.Step):
    "Names."
    return step.source.read_text().split()

@plain
def names(result, params):
    return load(result, protected=True)[: params["most"]]

@task
def counted(names, most=0):
    return len(names) + int(most)

@task
def spread(config):
    return len(config["rows"])

@task_group
def group(name):
    counted.override(task_id="member")(name)

with DAG("handed", params={"most": 1}):
    found = names(patients())
    counted(found, "{{ params.most }}"), spread({"rows": found})
    found >> counted.override(task_id="pulled")("{{ ti.xcom_pull('names') }}")
    counted.override(task_id="each").expand(names=found), group.expand(name=found)
    counted.override(task_id="numbered", partition="{{ ti.map_index }}").expand(names=found)
"""


def test_rows_that_a_plain_task_hands_over_can_be_erased(project, kfm):
    project.define(HANDED)
    project.write("names.txt", "Annabel Bartholomew")
    ran = project.test("handed")
    assert {name for name, state in ran.states.items() if state != "success"} == {"each 0", "group.member 0"}
    assert "each is mapped over values that may come from patients" in ran.log
    assert set(project.test("handed", conf={"kfm/replay": True}).outcomes.values()) == {"replayed"}
    ran = project.test("handed", conf={"kfm/replay": True, "most": 2})
    assert "counted cannot be replayed, since a plain task now gives another names" in ran.log
    kfm("takedown patients --reason asked --erase --yes")
    files = (each for each in (project.folder / "home").rglob("*") if each.is_file())
    assert [each for each in files if b"Annabel" in each.read_bytes()] == []
