"""A project in a folder, whose modules are imported anew for each command, as a new process would."""

import importlib
import sys
import textwrap
from pathlib import Path

import click
import dagster as dg

import kfm_dagster as kfm
from kfm_dagster.cli.main import main
from kfm_dagster.cli.workspace import Workspace
from tests.cli import shell
from tests.lab import SILENT

HEADER = """
import os, sqlite3, subprocess, sys
from pathlib import Path
import dagster as dg
import pandas as pd
import kfm_dagster as kfm
IO = kfm.IdempotentIOManager(home="home", allow_pickle=True)
RESOURCES = {}

@kfm.asset(source=kfm.Source("seed.txt"))
def seed(step: kfm.Step):
    return int(step.source.read_text())
"""
FOOTER = """
ASSETS = [each for each in list(globals().values()) if isinstance(each, dg.AssetsDefinition)]
defs = dg.Definitions(ASSETS, resources={"io_manager": IO, **RESOURCES}, sensors=kfm.sensors(ASSETS))
"""


class Project:
    def __init__(self, folder):
        self.folder, self.cursor, self.instance = folder, None, dg.DagsterInstance.ephemeral()
        self._earlier = dict(sys.modules)
        self.write({"seed.txt": "10"})

    def define(self, source):
        self.write({"definitions.py": HEADER + textwrap.dedent(source) + FOOTER})

    def write(self, files):
        for name, text in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            text(path) if callable(text) else path.write_text(textwrap.dedent(text))

    def edit(self, old, new, name="definitions.py"):
        text = Path(name).read_text()
        assert old in text
        Path(name).write_text(text.replace(old, new))

    def unload(self):
        for name, module in list(sys.modules.items()):
            if module is self._earlier.get(name):
                continue
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(self.folder)):
                del sys.modules[name]
        importlib.invalidate_caches()

    def kfm(self, line, **options):
        self.unload()
        return shell.run(line, **options)

    def outcomes(self, line="materialize", **options):
        return {shell.name(each): each["outcome"] for each in self.kfm(f"{line} --json", **options)}

    def plan(self, dataset="it"):
        [slot] = self.kfm(f"plan {dataset} --json")["slots"]
        return {**slot, "reasons": " ".join(slot["reasons"])}

    def value(self, dataset="it", partition=None):
        return kfm.IdempotentIOManager(home="home", allow_pickle=True).load(dataset, partition)

    def definitions(self):
        self.unload()
        return Workspace(None, click.Context(main)).definitions

    def step(self, dataset="it", **options):
        """A real step, which `kfm materialize` spares a slot that is current."""
        job = self.definitions().resolve_implicit_global_asset_job_def()
        config = {**SILENT, **options.pop("run_config", {})}
        self.result = job.execute_in_process(
            config, self.instance, asset_selection=[dg.AssetKey(dataset)], raise_on_error=False, **options
        )
        return self.kfm(f"why {dataset} --json")[0]["last"]["outcome"]

    def tick(self):
        """The assets that the sensor asks for."""
        definitions = self.definitions()
        repository, resources = (
            definitions.get_repository_def(),
            {"io_manager": definitions.resources["io_manager"]},
        )
        with dg.build_sensor_context(
            self.instance, self.cursor, repository_def=repository, resources=resources
        ) as context:
            tick = repository.get_sensor_def("kfm_sources").evaluate_tick(context)
        self.cursor = tick.cursor
        return sorted(key.to_user_string() for each in tick.run_requests for key in each.asset_selection)
