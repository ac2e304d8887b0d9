"""What a second run, or an old one that is cleared, must neither repeat nor miss."""

DAILY = """
@task(source=kfm.Source("{partition}.txt"), partition="{{ ds }}")
def day(step: kfm.Step):
    return int(step.source.read_text())

@task
def running(step: kfm.Step, rain):
    return [*(step.previous or []), rain]

@task
def days(step: kfm.Step, ds):
    return [*(step.previous or []), ds[-1]]

with DAG("daily"):
    running(day()), days()
"""


def test_clearing_an_old_run_does_not_merge_its_batch_twice(project):
    project.define(DAILY)
    for day, rain, state, merged in (
        (1, 10, "success", [10]),
        (2, 20, "success", [10, 20]),
        (2, 20, "success", [10, 20]),
        (1, 10, "skipped", [10, 20]),
        (1, 11, "success", [10, 20, 11]),
        (2, 20, "skipped", [10, 20, 11]),
        (3, 20, "success", [10, 20, 11, 20]),
        (1, 10, "success", [10, 20, 11, 20, 10]),
    ):
        project.write(f"2024-01-0{day}.txt", str(rain))
        ran = project.test("daily", f"2024-01-0{day}")
        assert (ran.states["running"], project.load("running")) == (state, merged), ran.log
    assert project.load("days") == ["1", "2", "3"]


AROUND = """
from airflow.configuration import conf as core
from airflow.sdk import conf

@task(volatile=False)
def one():
    return conf.getint("shop", "rate", fallback=0)

@task(volatile=False)
def section():
    return core.getsection("email").get("rate")

@plain
def empty():
    Path("table").mkdir(exist_ok=True)

@task(source=kfm.Source("rows.txt"))
def fill(step: kfm.Step) -> None: ...

@plain.sensor
def ready():
    return True

@plain.short_circuit
def go_on():
    return True

with DAG("around"):
    ready() >> go_on() >> fill.override(task_id="awaited")()
    one(), section()
    empty() >> [fill(), fill.override(task_id="settled", volatile=False)()]
"""


def test_an_option_is_a_read_and_an_effect_after_a_plain_task_is_in_doubt(project):
    project.define(AROUND)
    project.write("rows.txt", "1")
    assert set(project.test("around").states.values()) == {"success"}
    options = {"AIRFLOW__SHOP__RATE": "2", "AIRFLOW__EMAIL__RATE": "3"}
    ran = project.test("around", **options)
    assert (project.load("one"), project.load("section")) == (2, 3), ran.log
    assert [ran.outcomes[each] for each in ("fill", "settled", "awaited")] == ["blocked", *["duplicate"] * 2]
    assert "the work of the plain task empty before it" in ran.log
    assert not project.test("around", **options).bodies
