"""A real Airflow, in processes of its own. Importing it here would change the logging of all other tests."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from dataclasses import dataclass

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.records import Slot
from tests import servers

HEADER = """
from datetime import datetime, timedelta
from pathlib import Path

import kfm_dagster as kfm
from airflow.sdk import DAG, Asset, Connection, Variable, get_current_context, task_group
from airflow.sdk import task as plain
from kfm_dagster.airflow import Manager, load, task
"""


class Airflow:
    """One migrated home. `environment` is for any other process that should use it."""

    def __init__(self, home):
        self.home, self.dags = home, home / "dags"
        self.dags.mkdir()
        self.environment = {
            **{name: each for name, each in os.environ.items() if not name.startswith("AIRFLOW")},
            "PYTHONPATH": str(servers.ROOT),
            "AIRFLOW_HOME": str(home),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "0",
            "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",
            "AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL": "0",
            "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "false",
            "AIRFLOW__METRICS__OTEL_ON": "false",
            "AIRFLOW__TRACES__OTEL_ON": "false",
        }
        self._worker = subprocess.Popen(
            [sys.executable, "-m", "tests.airflow.worker"],
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.has_imported_dagster = False
        code, log = self.command("db", "migrate")
        assert code == 0, log

    def close(self):
        self._worker.kill()
        self._worker.communicate()

    def command(self, *arguments, folder=None, environment=None):
        """`airflow ARGUMENTS`. Gives its exit code and all that it printed."""
        log = self.home / "command.log"
        asked = {"arguments": arguments, "folder": folder or self.home, "environment": environment or {}}
        print(json.dumps({**asked, "log": log}, default=str), file=self._worker.stdin, flush=True)
        code, self.has_imported_dagster = json.loads(self._worker.stdout.readline())
        return code, log.read_text()

    def dump(self):
        """All that Airflow's database holds, but for the text of the DAG files."""
        with closing(sqlite3.connect(self.home / "airflow.db", timeout=60)) as database:
            return "\n".join(each for each in database.iterdump() if '"dag_code"' not in each)

    def rows(self, query, *parameters):
        with closing(sqlite3.connect(self.home / "airflow.db", timeout=60)) as database:
            return database.execute(query, parameters).fetchall()


@dataclass(frozen=True)
class Ran:
    """`states` are by task id, with a mapped task's index. `outcomes` and `bodies` are by slot."""

    log: str
    states: dict[str, str]
    tries: dict[str, int]
    outcomes: dict[str, str]
    bodies: set[str]
    # The slots for which the run updated an asset.
    told: list[str]


class Project:
    """A test's own DAGs, working directory and home, in the Airflow that all share."""

    def __init__(self, airflow, folder):
        self.airflow, self.folder = airflow, folder
        self.environment = {"KFM_HOME": str(folder / "home")}
        self.engine, self.file = Engine(home=folder / "home"), airflow.dags / "pipeline.py"
        shutil.rmtree(airflow.dags)
        airflow.dags.mkdir()

    def define(self, text):
        self.file.write_text(HEADER + textwrap.dedent(text))
        # Python would take a file of the same size and second for the old one.
        shutil.rmtree(self.airflow.dags / "__pycache__", ignore_errors=True)

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def command(self, *arguments, **environment):
        return self.airflow.command(
            *arguments, folder=self.folder, environment=self.environment | environment
        )

    def test(self, dag_id, date="2024-01-01", conf=None, **environment):
        """`airflow dags test`."""
        [(before,)] = self.airflow.rows("SELECT coalesce(max(id), 0) FROM asset_event")
        given = ["--conf", json.dumps(conf)] if conf else []
        _, log = self.command("dags", "test", dag_id, date, *given, **environment)
        run_id = re.search(r"DagRun Finished: .*?run_id=([^,]+)", log)
        assert run_id, log
        return self.ran(dag_id, run_id[1], log, after=before)

    def ran(self, dag_id, run_id, log="", after=0):
        query = (
            "SELECT task_id, map_index, state, try_number FROM task_instance WHERE dag_id = ? AND run_id = ?"
        )
        tasks = {
            name if index < 0 else f"{name} {index}": rest
            for name, index, *rest in self.airflow.rows(query, dag_id, run_id)
        }
        query = "SELECT extra FROM asset_event WHERE source_dag_id = ? AND source_run_id = ? AND id > ?"
        events = [json.loads(each) for (each,) in self.airflow.rows(query, dag_id, run_id, after)]
        attempts = versions.attempts_of_run(self.engine, f"{dag_id}/{run_id}")
        return Ran(
            log=log,
            states={name: state for name, (state, _) in tasks.items()},
            tries={name: tries for name, (_, tries) in tasks.items()},
            outcomes={str(slot): each.outcome.value for slot, (each, _) in attempts.items()},
            bodies={str(slot) for slot, (each, _) in attempts.items() if each.body_ran},
            told=sorted(str(Slot(each["dataset_id"], each["partition"] or "")) for each in events),
        )

    def load(self, dataset, partition=""):
        return self.engine.load(self.engine.artifact(Slot(dataset, partition)))
