"""The datasets of some DAGs, for commands. They read the ledger, and never Airflow's database."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from kfm_dagster.airflow.graph import DagGraph
from kfm_dagster.airflow.hints import Hints
from kfm_dagster.airflow.loading import load_dags
from kfm_dagster.airflow.nodes import Node, Nodes
from kfm_dagster.engine import project_plans
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.plan import Action
from kfm_dagster.engine.project import BaseProject
from kfm_dagster.engine.queries.conditions import FailedRun
from kfm_dagster.engine.queries.plans import NEEDS_WORK
from kfm_dagster.model.errors import KfmError, UsageError
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Slot
from kfm_dagster.model.rules import Owner


@dataclass(frozen=True)
class DagProject(BaseProject):
    """It is its own `Orchestrator`. `dags` are by id."""

    dags: Mapping[str, Nodes]

    @classmethod
    def at(cls, path: Path) -> "DagProject":
        """That of a DAG file, or of a folder of them."""
        dags = {each.dag_id: nodes for each in load_dags(path) if (nodes := Nodes(each)).all}
        if not (tasks := [node for each in dags.values() for node in each.all.values()]):
            raise UsageError(f"{path} has no Definitions, and no DAG with a task from kfm_dagster.airflow.")
        first = tasks[0]
        for other in (each for each in tasks if _places(each.engine) != _places(first.engine)):
            raise UsageError(
                f"The tasks {_name(first)} and {_name(other)} differ in their ledger, store or sinks, and a "
                "command works on one of each. Give both the same manager=, or name a file that has only one."
            )
        return cls(first.engine, dags)

    @cached_property
    def keys(self) -> dict[str, list[Node]]:
        """The tasks that make each dataset."""
        try:
            order = TopologicalSorter({name: sorted(each) for name, each in self.parents.items()})
            return {each: self._tasks[each] for each in order.static_order()}
        except CycleError as error:
            raise UsageError(
                f"The datasets {listed(error.args[1][1:])} are built from each other. Give one of their "
                "tasks a dataset_id= of its own."
            ) from None

    @cached_property
    def _tasks(self) -> dict[str, list[Node]]:
        found = defaultdict(list)
        for node in (each for nodes in self.dags.values() for each in nodes.all.values()):
            found[node.dataset].append(node)
        return dict(found)

    @cached_property
    def parents(self) -> dict[str, set[str]]:
        return {
            name: {edge.upstream.dataset for each in tasks for edge in self.nodes(each).edges(each)} - {name}
            for name, tasks in self._tasks.items()
        }

    @cached_property
    def _definitions(self) -> dict[str, Definition]:
        found = {}
        for name, tasks in self.keys.items():
            found[name], *others = (self.nodes(each).definition(each) for each in tasks)
            for task, other in zip(tasks[1:], others, strict=True):
                # A decision must not pass by the gates and rules of whichever task happens to come first.
                if _terms(other) != _terms(found[name]):
                    raise UsageError(
                        f"The tasks {_name(tasks[0])} and {_name(task)} are both the dataset {name}, with "
                        "other code, gates or governance. Give one a dataset_id= of its own, or name a file "
                        "that has only one."
                    )
        return found

    def nodes(self, node: Node) -> Nodes:
        return self.dags[node.operator.dag_id]

    def definition(self, dataset: str) -> Definition:
        return self._definitions[self.dataset(dataset) if dataset not in self.keys else dataset]

    def names(self) -> dict[str, str]:
        tasks = {node.task_id: name for name, each in self.keys.items() for node in each}
        return tasks | super().names()

    def owners(self, location: str | None = None) -> dict[Owner, Collection[str]]:
        found: dict[Owner, set[str]] = defaultdict(set)
        for nodes in self.dags.values():
            for node in nodes.all.values():
                found[nodes.owner(node)].add(node.dataset)
        return dict(found)

    def is_partitioned(self, dataset: str) -> bool:
        return any(each.partitions != [""] for each in self.keys[dataset])

    def is_dynamic(self, dataset: str) -> bool:
        return any(each.partitions is None for each in self.keys.get(dataset, ()))

    def can_add(self, slot: Slot) -> bool:
        return bool(slot.partition)

    def beyond(self, datasets: Collection[str]) -> list[str]:
        """The plain tasks that come after them, which may have kept what they read."""
        found: dict[str, None] = {}
        for node in (each for name in datasets for each in self.keys.get(name, ())):
            nodes, after = self.nodes(node), node.operator.get_flat_relative_ids(upstream=False)
            found |= dict.fromkeys(f"{nodes.dag.dag_id}.{each}" for each in sorted(after - nodes.all.keys()))
            found |= dict.fromkeys(self.definition(node.dataset).beyond)
        return list(found)

    @cached_property
    def hints(self) -> Hints:
        return Hints(tasks=self.keys, partitions=self.partitions, pending=lambda: self._pending)

    @cached_property
    def _pending(self) -> list[Slot]:
        """The message that asks may be about the very fault that stops a plan."""
        try:
            with self.engine.without_new_ledger() as engine:
                project = DagProject(engine, self.dags)
                planned = project_plans.quick(project, DagGraph(self, engine))
        except (KfmError, OSError):
            return []
        return [
            each.slot
            for plans in planned.values()
            for each in plans
            if each.due or (each.action in (*NEEDS_WORK, Action.MAYBE) and not each.blocked_by)
        ]

    @property
    def project(self) -> "DagProject":
        return self

    def graph(self, engine: Engine, run_config: Mapping[str, Any]) -> DagGraph:
        if run_config:
            raise UsageError("--config is Dagster's run config. A task's config is its arguments in the DAG.")
        return DagGraph(self, engine)

    def partitions(self, dataset: str) -> Sequence[str]:
        with self.engine.without_new_ledger() as engine:
            return DagGraph(self, engine).partitions(dataset)

    def failed_runs(self, only: str | None) -> Mapping[Slot, FailedRun]:
        """Every body runs inside the engine, so the ledger has its failures."""
        return {}

    def unseen(self, only: str | None) -> Sequence[str]:
        return ()

    def run_ids(self) -> Collection[str]:
        return ()

    def active_runs(self) -> Collection[str]:
        return ()

    def report(self, slots: Collection[Slot]) -> str | None:
        """Only a task can update an asset, which it does for a head that Airflow has not heard of."""
        if self.engine.branch or not (ours := [each for each in slots if each.dataset in self.keys]):
            return None
        return f"Airflow hears of this at the task's next run. To start one: {self.hints.runs(sorted(ours))}"


def _name(node: Node) -> str:
    return f"{node.operator.dag_id}.{node.task_id}"


def _places(engine: Engine) -> object:
    return (
        engine.ledger,
        engine.store_url or engine.home,
        engine.public_url,
        [it.name for it in engine.receivers],
    )


def _terms(definition: Definition) -> object:
    return definition.code_version, definition.fingerprints, definition.rules
