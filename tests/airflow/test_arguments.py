"""The many ways in which a DAG can give a task its arguments, its settings and its name."""

SHAPES = """
from pydantic import BaseModel

class Settings(BaseModel):
    factor: int = 2
    since: datetime = datetime(2000, 1, 1)

@task(source=kfm.Source("{partition}_{revision}.txt"))
def read(step: kfm.Step) -> str:
    return step.source.read_text()

@task(volatile=False)
def scaled(config: Settings):
    return config.factor * config.since.year

@task(source=kfm.Fetch(lambda step: b"fetched"))
def fetched(step: kfm.Step):
    return step.source.read_text()

@task
def joined(*parts, glue="-"):
    return glue.join(parts)

@task(volatile=False)
def grid(x, y):
    return x * y

@task
def collected(cells):
    return cells

@plain
def names():
    return ["a", "a_b"]

with DAG("shapes", params={"factor": 3}) as dag:
    files = read.expand(partition=names())
    other = read.override(task_id="other", source=kfm.Source("other.txt"))()
    joined(other, fetched())
    scaled.override(task_id="by_default")()
    scaled(config={"factor": dag.param("factor")})
    collected(grid.expand_kwargs([{"x": 1, "y": 2}, {"x": 3, "y": 4}]))
    collected.override(task_id="texts")(files)
"""


def test_arguments_of_every_shape_reach_the_body_and_a_replay(project):
    project.define(SHAPES)
    for name, text in (("a_1", "of a"), ("a_b_2", "of a_b"), ("other", "other")):
        project.write(f"{name}.txt", text)
    ran = project.test("shapes", conf={"factor": 5})
    assert set(ran.states.values()) == {"success"}, ran.log
    assert {
        name: project.load(name) for name in ("joined", "by_default", "scaled", "collected", "texts")
    } == {
        "joined": "other-fetched",
        "by_default": 4000,
        "scaled": 10000,
        "collected": {"1|2": 2, "3|4": 12},
        "texts": {"a": "of a", "a_b": "of a_b"},
    }
    replay = project.test("shapes", conf={"kfm/replay": True})
    assert set(replay.outcomes.values()) == {"replayed"}, replay.log


NAMESAKES = """
@task(task_id="extract", volatile=False)
def ours():
    return "ours"

@plain
def meanwhile():
    "Does what a task with the same id in another DAG would."
    from kfm_dagster.engine import lifecycle
    from kfm_dagster.engine.definition import Definition
    from kfm_dagster.engine.work import Produced, Work
    from kfm_dagster.model.journal import Run

    theirs, made = Definition(dataset="extract"), Produced(value="theirs")
    lifecycle.run(Manager().engine, [Work(definition=theirs, run=Run("sales/1"), body=lambda *_: made)])

@task
def report(extract):
    return extract

with DAG("namesakes"):
    (extracted := ours()) >> meanwhile() >> report(extracted)
"""


def test_a_task_never_takes_the_result_of_a_namesake_in_another_dag(project):
    project.define(NAMESAKES)
    ran = project.test("namesakes")
    assert ran.states["report"] == "failed"
    assert "extract now holds what the DAG sales made, and not this run's result" in ran.log
    remote = project.test("namesakes", AIRFLOW__CORE__EXECUTOR="KubernetesExecutor")
    assert "The executor KubernetesExecutor may run steps on other machines" in remote.log


CONNECTED = """
@task
def writer():
    return Connection.get("warehouse").host

with DAG("connected"):
    writer(), writer.override(task_id="reader", read_only=True)()
"""


def test_on_a_branch_only_a_task_that_writes_nothing_gets_a_connection(project):
    project.define(CONNECTED)
    project.engine.require_pair()
    ran = project.test("connected", KFM_BRANCH="trial", AIRFLOW_CONN_WAREHOUSE="postgres://one.invalid")
    assert ran.states == {"writer": "failed", "reader": "success"}, ran.log
    assert "writer is blocked on a branch, since its body gets the Connection warehouse" in ran.log
