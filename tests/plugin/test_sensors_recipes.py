"""The recipes of docs/automation.md, under one real daemon."""

import re
import time

import dagster as dg

from kfm_dagster.model.errors import NotPublished
from tests.lab import write_definitions
from tests.plugin.test_sensors_daemon import daemon
from tests.servers import wait_for
from tests.test_docs import examples

# Beside the recipes: what the page warns of, a source that is broken throughout, and a run to terminate.
OTHERS = """
@kfm.asset(automation_condition=when.data_version_changed())
def bare(readings): ...

@kfm.asset(automation_condition=when.on_cron("0 0 1 1 *"))
def new_year(readings): ...

@kfm.asset(source=kfm.Source("broken/{revision}.txt"))
def broken(): ...

@kfm.asset(source=kfm.Source("endless.txt"))
def endless():
    import time

    for _ in range(6000):
        time.sleep(0.1)

assets = [bare, new_year, broken, endless, """


def project():
    """The page's own code, with every time at each minute, and no pause between ticks."""
    code = re.sub(r'"0 \d \* \* \*"', '"* * * * *"', "\n".join(examples("automation.md")))
    for old, new in {
        "assets = [": OTHERS,
        "kfm.sensors(assets)": "kfm.sensors(assets, minimum_interval_seconds=1)",
        '"conditions",': '"conditions", minimum_interval_seconds=1,',
        "IdempotentIOManager()},": 'IdempotentIOManager(home="home")}, executor=dg.in_process_executor,',
    }.items():
        assert code.count(old) == 1
        code = code.replace(old, new)
    return f"import dagster as dg\nimport kfm_dagster as kfm\n{code}"


def test_each_recipe_starts_its_asset_when_the_manual_says_and_the_sensor_leaves_it_alone(lab):
    write_definitions(lab.folder, project())

    def value(dataset):
        try:
            return lab.io.load(dataset)
        except NotPublished:
            return None

    def wait_until(**expected):
        wait_for(lambda: {name: value(name) for name in expected} == expected, str(expected), 400)

    def deliver(revision, text):
        lab.write("partial", text).rename(lab.folder / f"incoming/readings_{revision}.txt")

    (lab.folder / "incoming").mkdir()
    lab.write("broken/1.txt", "")
    lab.write("broken/stray.txt", "")
    with daemon(lab) as instance:

        def runs(dataset, sensor=None):
            chosen = dg.RunsFilter(tags={"dagster/sensor_name": sensor} if sensor else None)
            return [
                run
                for run in instance.get_runs(chosen)
                if dg.AssetKey(dataset) in (run.asset_selection or ())
            ]

        def evaluations():
            return len(
                instance.schedule_storage.get_auto_materialize_asset_evaluations(dg.AssetKey("lowest"), 100)
            )

        def ticks(sensor):
            [state] = [each for each in instance.all_instigator_state() if each.instigator_name == sensor]
            return instance.get_ticks(state.instigator_origin_id, state.selector_id, limit=3)

        def last_failure():
            return next((str(each.error) for each in ticks("kfm_sources") if each.error), "")

        def settle(count):
            """`eager()` forgets a change that comes before it has seen the end of its own last run."""
            wait_for(lambda: sum(each.is_success for each in runs("lowest")) == count, "eager()", 400)
            ended = time.time()
            wait_for(lambda: any(each.timestamp > ended for each in ticks("conditions")[1:]), "a tick", 400)

        # A condition counts only what happens after its first evaluation.
        wait_for(evaluations, "the conditions' first evaluation", 400)
        deliver(1, "1 3")
        wait_until(
            highest=3,
            lowest=1,
            count=2,
            model={"trees": 500, "mean": 2},
            bulletin="The highest reading is 3.0.",
        )
        # From here on, only our sensor starts the model.
        for state in instance.all_instigator_state():
            if state.instigator_name in ("nightly", "mornings"):
                instance.stop_schedule(state.instigator_origin_id, state.selector_id, None)

        settle(1)
        deliver(2, "1.0 3.0")
        settle(2)
        assert len(runs("highest")) == 1

        deliver(3, "2 10")
        wait_until(highest=10, lowest=2, model={"trees": 500, "mean": 6})
        assert runs("model", "kfm_sources")[0].run_config == {"ops": {"model": {"config": {"trees": 500}}}}
        assert len(runs("highest")) == 2
        assert runs("bare") == runs("new_year") == []
        for each in ("bulletin", "highest", "lowest", "count"):
            assert runs(each, "kfm_sources") == []

        lab.write("endless.txt", "")
        wait_for(lambda: lab.state("endless").running, "the endless body", 400)
        [run] = runs("endless")
        assert instance.run_launcher.terminate(run.run_id)
        wait_for(lambda: f"Its run {run.run_id[:8]} was terminated" in last_failure(), "the tick's word", 400)
        assert "broken/stray.txt" in last_failure()
        assert len(runs("endless")) == 1
