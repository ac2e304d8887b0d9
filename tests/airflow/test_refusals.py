"""What would give a task a wrong value is refused."""

MISUSED = """
from airflow.sdk.exceptions import AirflowSkipException

@task(partition="{{ ds }}")
def same(number):
    return number

@task
def listed():
    return [1, 2]

@plain
def each(item):
    return item

@task
def skipping():
    raise AirflowSkipException

@task(trigger_rule="all_done")
def needing(skipping):
    return skipping

@task(trigger_rule="all_done")
def lenient(skipping="nothing"):
    return skipping

@task
def doubled(number):
    return number * 2

@task
def gathered(doubled):
    return doubled

@task_group
def group(number):
    return doubled.override(task_id="again")(doubled(number))

@task(gates=[lambda value: kfm.Verdict(False, action="hold")], retries=1, retry_delay=timedelta(0))
async def held():
    return 1

with DAG("misused", default_args={"dataset_id": "of_bigquery", "do_xcom_push": True}):
    held()
    for wrong in (
        lambda: task(multiple_outputs=True)(held.function),
        lambda: task(depends_on=[lambda database: 1])(held.function),
        lambda: task(source=kfm.Source("{region}.csv"))(held.function),
        lambda: task(manager="home"),
    ):
        try:
            wrong()
        except kfm.KfmError as error:
            print(error)
    try:
        with DAG("in_text"):
            doubled([f"x {listed()}"])
    except kfm.KfmError as error:
        print(error)
    same.expand(number=[1, 2])
    each.expand(item=listed())
    needing(nothing := skipping()), lenient(nothing)
    gathered(group.expand(number=[3]))
"""


def test_what_would_give_a_wrong_value_is_refused(project):
    project.define(MISUSED)
    ran = project.test("misused")
    assert sorted([ran.states["same 0"], ran.states["same 1"]]) == ["failed", "success"], ran.log
    assert "would both make same[2024-01-01]" in ran.log
    assert "doubled has the result of listed inside a text" in ran.log
    assert "each is mapped over the result of listed" in ran.log
    assert [ran.states[each] for each in ("skipping", "needing", "lenient")] == [
        "skipped",
        "failed",
        "success",
    ]
    assert (project.load("lenient"), project.load("gathered")) == ("nothing", {"3": 12})
    assert (ran.outcomes["held"], ran.states["held"], ran.tries["held"]) == ("held", "failed", 1)
    for message in ("cannot have multiple_outputs", "gives it only `step`", "has {region}", "manager= takes"):
        assert message in ran.log


OVERTAKEN = """
@task(volatile=False)
def unpartitioned(ds):
    return ds

@task
def middle(value):
    return value

@task(partition="{{ ds }}")
def last(middle):
    return middle

@plain
def overtake(ds):
    "Does what a run for another day would, between two tasks of this one."
    if ds == "2024-01-02":
        from kfm_dagster.engine import lifecycle
        from kfm_dagster.engine.definition import Definition
        from kfm_dagster.engine.work import Produced, Work

        other, made = Definition(dataset="unpartitioned"), Produced(value="2030")
        lifecycle.run(Manager().engine, [Work(definition=other, config={"ds": "2030"}, body=lambda *_: made)])

OPEN = kfm.Governance(care_label="public", steward="A council", license="CC0-1.0", contact="a@example.org")

@task(governance=OPEN, volatile=False)
def dropped():
    "A synthetic number."
    return 1

with DAG("overtaken"):
    first = unpartitioned()
    first >> overtake() >> (second := middle(first))
    last(second)
"""


def test_a_task_never_takes_another_runs_value_and_a_removed_task_leaves_no_public_copy(project):
    project.define(OVERTAKEN + "    dropped()")
    ran = project.test("overtaken")
    assert project.load("last", "2024-01-01") == "2024-01-01", ran.log
    assert any(project.engine.store.public.list("data/dropped/"))

    project.define(OVERTAKEN)
    ran = project.test("overtaken", "2024-01-02")
    assert (ran.states["middle"], ran.states["last"]) == ("failed", "upstream_failed")
    assert "unpartitioned now holds what another run made from other arguments" in ran.log
    assert not any(project.engine.store.public.list("data/dropped/"))


DEFAULTS = """
from airflow.sdk import TaskGroup

@task
def one():
    return 1

def refused():
    try:
        one()
    except kfm.KfmError as error:
        print(error)

with DAG("labelled", default_args={"governance": kfm.Governance(care_label="restricted")}):
    refused()

with DAG("gated"), TaskGroup("outer", default_args={"gates": []}), TaskGroup("inner"):
    refused()
"""


def test_a_label_or_a_gate_in_default_args_is_not_silently_dropped(project):
    project.define(DEFAULTS)
    log = project.test("gated").log
    assert "governance in default_args does not reach one." in log
    assert "gates in default_args does not reach outer.inner.one." in log
