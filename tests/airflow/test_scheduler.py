"""Under Airflow's own scheduler, with a process for each task."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import requests

from tests.servers import free_port, wait_for

DAGS = """
import os, signal
from kfm_dagster.model import failpoints

def die_once(point):
    if point == "delivered" and Path("die").exists():
        Path("die").unlink()
        os.kill(os.getpid(), signal.SIGKILL)

failpoints.observers.append(die_once)

@task(source=kfm.Source("{partition}.txt"), partition="{{ ds }}", retries=1, retry_delay=timedelta(0))
def day(step: kfm.Step) -> str:
    return step.source.read_text() + Variable.get("suffix")

@task(partition="{{ (triggering_asset_events.values() | first | last).extra.partition }}")
def follower(step: kfm.Step) -> str:
    return Manager().load("day", step.partition).upper()

first = datetime(2024, 1, 1)
with DAG("producer", schedule="@daily", start_date=first, end_date=first, catchup=True):
    day()

with DAG("consumer", schedule=[Asset("day")]):
    follower()
"""


@contextmanager
def service(project, environment, *arguments):
    with (project.folder / f"{arguments[0]}.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "airflow", *arguments],
            cwd=project.folder,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_a_publication_reaches_its_consumers_once_though_its_task_died_and_was_cleared(project):
    project.define(DAGS)
    project.write("2024-01-01.txt", "rain")
    project.write("die", "")
    airflow, port = project.airflow, free_port()
    for arguments in (["dags", "reserialize"], ["variables", "set", "suffix", "y"]):
        code, log = project.command(*arguments)
        assert code == 0, log
    url = f"http://127.0.0.1:{port}"
    environment = {
        **airflow.environment,
        **project.environment,
        "AIRFLOW__API__BASE_URL": url,
        "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{url}/execution/",
        "AIRFLOW__CORE__PARALLELISM": "1",
        "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.3",
    }

    def ended(dag_id, tries):
        query = (
            "SELECT run.run_id FROM dag_run run JOIN task_instance task USING (dag_id, run_id) "
            "WHERE dag_id = ? AND run.state IN ('success', 'failed') AND task.try_number >= ?"
        )
        [(run_id,)] = wait_for(lambda: airflow.rows(query, dag_id, tries), f"a run of {dag_id}", 400)
        return project.ran(dag_id, run_id)

    with ExitStack() as running:
        running.enter_context(
            service(
                project,
                environment,
                "api-server",
                "--apps",
                "execution",
                "--host",
                "127.0.0.1",
                "--port",
                str(port),
            )
        )
        wait_for(lambda: requests.get(f"{url}/execution/health", timeout=30).ok, "Airflow's API", 400)
        running.enter_context(service(project, environment, "scheduler", "--skip-serve-logs"))

        # The first try committed and was killed, so the second is a duplicate that tells Airflow.
        produced = ended("producer", 1)
        assert (produced.states, produced.tries) == ({"day": "success"}, {"day": 2})
        assert (produced.outcomes, produced.told) == ({"day[2024-01-01]": "published"}, ["day[2024-01-01]"])
        assert ended("consumer", 1).states == {"follower": "success"}
        assert project.load("follower", "2024-01-01") == "RAINY"

        code, log = project.command("tasks", "clear", "producer", "--yes")
        assert code == 0, log
        assert ended("producer", 3).told == ["day[2024-01-01]"]
    for attempt in (2, 3):
        [log] = airflow.home.glob(f"logs/dag_id=producer/*/task_id=day/attempt={attempt}.log")
        assert "duplicate. Nothing changed" in log.read_text()
    assert airflow.rows("SELECT count(*) FROM dag_run WHERE dag_id = 'consumer'") == [(1,)]
