"""A home with our IO manager, and short ways to run assets and commands against it."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import dagster as dg

import kfm_dagster as kfm
from kfm_dagster.ledger import attempts, journal, slots
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.io_manager import engine_of

SILENT = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


@dataclass
class Ran:
    result: dg.ExecuteInProcessResult
    attempts: list

    @property
    def outcomes(self):
        """By slot, as in {"storms[1950]": "published"}."""
        return {str(each.slot): each.outcome.value for each in self.attempts}

    @property
    def checks(self):
        return {each.check_name: each for each in self.result.get_asset_check_evaluations()}

    @property
    def error(self):
        return "\n".join(
            str(event.step_failure_data.error) for event in self.result.get_step_failure_events()
        )

    def metadata(self, name):
        found = [event.materialization for event in self.result.get_asset_materialization_events()]
        last = [each for each in found if each.asset_key.to_user_string() == name][-1]
        return {key: value.value for key, value in last.metadata.items()}


class Lab:
    def __init__(self, folder, **settings):
        self.folder = folder
        self.io = kfm.IdempotentIOManager(home=folder / "home", **settings)
        self.engine = engine_of(self.io)
        self.instance = dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}})

    def run(
        self, *assets, partition=None, span=None, ok=True, config=None, resources=None, tags=None, **options
    ):
        """Materialize in this process. `span` is the first and last key of a range."""
        if span:
            names = ("dagster/asset_partition_range_start", "dagster/asset_partition_range_end")
            tags = {**(tags or {}), **dict(zip(names, span, strict=True))}
        result = dg.materialize(
            assets,
            partition_key=partition,
            instance=self.instance,
            resources={"io_manager": self.io, **(resources or {})},
            run_config={**SILENT, "ops": {name: {"config": each} for name, each in (config or {}).items()}},
            raise_on_error=False,
            tags=tags,
            **options,
        )
        with self.engine.session() as session:
            ran = Ran(result, attempts.of_run(session, result.run_id))
        assert result.success is ok, ran.error or ran.outcomes
        return ran

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def state(self, dataset, partition=""):
        with self.engine.session() as session:
            return slots.state(session, Slot(dataset, partition))

    def journal(self, dataset, partition=""):
        with self.engine.session() as session:
            return [each.entry.event for each in journal.entries(session, Slot(dataset, partition))]

    def events(self, name="artifact_published"):
        """What the default sink has been sent."""
        path = self.engine.home / "events.jsonl"
        sent = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
        return [each for each in sent if name in (None, each["event_name"])]

    def public(self):
        """The keys of the public copies."""
        return sorted(blob.key for blob in self.engine.store.public.list("data/"))


def kfm_command(folder, *arguments, code=0, env=None, stdin=None):
    """Run `kfm` in a process of its own, in a folder that has a definitions.py. Gives its output."""
    done = subprocess.run(
        [sys.executable, "-m", "kfm_dagster.cli", *map(str, arguments)],
        cwd=folder,
        env={**os.environ, **(env or {})},
        input=stdin or "",
        capture_output=True,
        text=True,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout if code == 0 or "--json" in arguments else done.stdout + done.stderr


def write_definitions(folder, source):
    (folder / "definitions.py").write_text(textwrap.dedent(source))
