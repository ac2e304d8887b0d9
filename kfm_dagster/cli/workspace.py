"""Finding the user's project: Dagster's definitions and our resource in them, or Airflow's DAGs."""

import getpass
import os
import sys
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import click
import dagster as dg

from kfm_dagster.cli import collector, on_branch
from kfm_dagster.cli.output import printable
from kfm_dagster.engine import project_plans
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.plan import Plan
from kfm_dagster.engine.project import BaseProject, Orchestrator
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.errors import KfmError, UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin import bulk_events
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.io_manager import IdempotentIOManager, engine_of
from kfm_dagster.plugin.location import Location
from kfm_dagster.plugin.on_branch import BranchInstance
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.temporary_instance import TemporaryInstance

if TYPE_CHECKING:
    from kfm_dagster.airflow.project import DagProject


@dataclass
class Workspace:
    """Nothing is loaded until a command asks for it."""

    file: Path | None
    context: click.Context

    @cached_property
    def definitions(self) -> dg.Definitions:
        if self.dags:
            raise UsageError(f"This command needs Dagster, and {self.file} has Airflow's DAGs.")
        chosen = _named_in(self._module)
        chosen = chosen() if callable(chosen) else chosen
        if not isinstance(chosen, dg.Definitions):
            raise UsageError(f"{self._module.__file__} has no Definitions. Name yours `defs`.")
        return chosen

    @cached_property
    def dags(self) -> "DagProject | None":
        """The project, if the user has named a folder, or a file that uses Airflow and has no Definitions."""
        if self.file is None or not (self.file.is_dir() or _has_dags(self._module)):
            return None
        with _loading():
            from kfm_dagster.airflow.project import DagProject

            found = DagProject.at(self.file)
        on_branch.check_command(found.engine, self.context)
        return found

    @cached_property
    def _module(self) -> ModuleType:
        with _loading():
            return _load(self.file)

    @cached_property
    def project(self) -> BaseProject:
        if self.dags:
            return self.dags
        on_branch.check_command(self._assets.engine, self.context)
        return self._assets

    @property
    def orchestrator(self) -> Orchestrator:
        return self.dags or self.dagster

    @cached_property
    def dagster(self) -> Location:
        """For the commands that launch Dagster's runs."""
        on_branch.check_command(self._assets.engine, self.context)
        return Location(self._assets, self.instance)

    def worded(self, message: str) -> str:
        """The message with Airflow's commands in it, if the DAGs have been loaded."""
        return self.dags.hints.worded(message) if vars(self).get("dags") and self.dags else message

    @cached_property
    def _assets(self) -> Project:
        resources = self.definitions.resources or {}
        ours = {key: each for key, each in resources.items() if isinstance(each, IdempotentIOManager)}
        key = "io_manager" if "io_manager" in ours or len(ours) != 1 else next(iter(ours))
        if key not in ours:
            raise UsageError(
                "The definitions need one kfm.IdempotentIOManager among their resources, or, "
                'if they have several, one under the key "io_manager".'
            )
        try:
            graph = self.definitions.resolve_asset_graph()
        except dg.DagsterInvalidDefinitionError as error:
            raise UsageError(f"The definitions are not valid: {error}") from None
        return Project(engine_of(ours[key]), Graph(graph), key)

    @property
    def engine(self) -> Engine:
        return self.project.engine

    @cached_property
    def instance(self) -> dg.DagsterInstance:
        """The instance in DAGSTER_HOME, so that runs show in the UI. Without one, a temporary instance."""
        if os.environ.get("DAGSTER_HOME") and self.engine.branch:
            real = self.context.with_resource(dg.DagsterInstance.get())
            return self.context.with_resource(BranchInstance(real))
        if os.environ.get("DAGSTER_HOME"):
            return self.context.with_resource(bulk_events.tuned(dg.DagsterInstance.get()))
        return self.context.with_resource(TemporaryInstance())

    def asked(self, reason: str) -> Asked:
        """A decision by whoever runs the command. KFM_ACTOR names them where the login does not."""
        self.engine.require_ledger()
        return Asked(os.environ.get("KFM_ACTOR") or getpass.getuser(), reason)

    def dataset(self, name: str) -> str:
        """A declared dataset, or one that only the ledger still knows."""
        try:
            return self.project.dataset(name)
        except UsageError:
            if name in versions.datasets(self.engine):
                return name
            raise

    def partitions(self, name: str) -> Sequence[str]:
        return self.orchestrator.partitions(name)

    def plan(
        self,
        datasets: Collection[str] = (),
        *,
        partition: str | None = None,
        run_config: Mapping[str, Any] | None = None,
    ) -> list[Plan]:
        graph = self.orchestrator.graph
        return project_plans.full(self.project, lambda it: graph(it, run_config or {}), datasets, partition)

    def quick_plans(self, datasets: Collection[str] = ()) -> dict[str, list[Plan]]:
        return project_plans.quick(self.project, self.orchestrator.graph(self.engine, {}), datasets)

    def report(self, slots: Collection[Slot]) -> None:
        """Call it after any decision that may have moved these heads."""
        if left := self.orchestrator.report(slots):
            self.context.call_on_close(partial(click.echo, printable(left), err=True))

    def slots(self, name: str, partition: str | None) -> list[Slot]:
        """The slot that was named, or with no partition, all of the dataset's that the ledger knows."""
        if partition is not None:
            return [self.slot(name, partition)]
        return list(versions.states(self.engine, self.dataset(name)))

    def slot(self, name: str, partition: str | None) -> Slot:
        """Exactly one slot. A partitioned dataset needs its partition named."""
        slot = Slot(self.dataset(name), partition or "")
        if slot.dataset not in self.project.keys or versions.state(self.engine, slot).position:
            return slot
        if not self.project.is_partitioned(slot.dataset):
            if partition:
                raise UsageError(f"{slot.dataset} has no partitions. Leave out --partition.")
        elif slot.partition not in (known := self.partitions(slot.dataset)):
            problem = f"has no partition {partition!r}" if partition else "is partitioned"
            example = f", such as {known[-1]}" if known else ""
            raise UsageError(f"{slot.dataset} {problem}. Name one with --partition{example}.")
        return slot


@contextmanager
def _loading() -> Iterator[None]:
    """What a project prints, and the log that Airflow sets up, must stay out of a command's JSON."""
    with collector.seldom(), redirect_stdout(sys.stderr):
        yield


def _named_in(module: ModuleType) -> object:
    found = [each for each in vars(module).values() if _is_definitions(each)]
    return getattr(module, "defs", found[0] if len(found) == 1 else None)


def _is_definitions(value: object) -> bool:
    return type(value).__name__ in ("Definitions", "LazyDefinitions")


def _has_dags(module: ModuleType) -> bool:
    """It never imports Airflow to find out."""
    names = vars(module)
    return "airflow" in sys.modules and not ("defs" in names or any(map(_is_definitions, names.values())))


def _load(file: Path | None) -> ModuleType:
    path = file or Path("definitions.py")
    package = _dg_module() if file is None and not path.exists() else None
    if not package and not path.is_file():
        raise UsageError(f"There is no {path}. Name your definitions with: kfm -f FILE COMMAND")
    sys.path[:0] = [
        str(path.absolute().parent),
        str(Path.cwd()),
        *([str(Path("src").absolute())] if package else []),
    ]
    try:
        if package:
            return import_module(package)
        spec = spec_from_file_location(path.stem, path)
        if spec is None or spec.loader is None:
            raise UsageError(f"{path} is not a Python file.")
        sys.modules[path.stem] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except KfmError:
        raise
    except Exception as error:
        raise UsageError(f"Loading {package or path} failed. {type(error).__name__}: {error}") from error


def _dg_module() -> str | None:
    """The definitions module of the `dg` project in this folder, if it is one."""
    path = Path("pyproject.toml")
    tools = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {}) if path.is_file() else {}
    project = tools.get("dg", {}).get("project", {})
    root = project.get("root_module")
    return project.get("code_location_target_module") or (f"{root}.definitions" if root else None)
