"""Our tasks in a DAG, as far as they are known without a run."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any

import pendulum
from airflow.sdk import DAG, BaseSensorOperator, XComArg

from kfm_dagster.airflow import config, context, internals
from kfm_dagster.airflow.declaration import CONFIG, PARTITION, Declaration
from kfm_dagster.airflow.inputs import PLACE, replacing
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition, Feed, made_from
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.reads import OF_PATHS, Kind
from kfm_dagster.model.rules import Owner
from kfm_dagster.sources.dimensions import BETWEEN, Dimension
from kfm_dagster.sources.named import partitioned


def _start(key: str) -> Any:
    return pendulum.parse(key)


# Airflow has no list of a task's partitions. Any key may be a time.
DIMENSIONS = [Dimension(name=PARTITION, start=_start)]
# The reads in which a plain task may leave data for a later task.
_HANDED_OVER = {*OF_PATHS, Kind.SETTING} - {Kind.WRITTEN}


@dataclass(frozen=True, eq=False)
class Node:
    """One of our tasks. `operator` is the DAG's own, which a run has not rendered."""

    operator: Any
    declared: Declaration

    @classmethod
    def of(cls, operator: Any) -> "Node | None":
        declared = _setting(operator, "declared")
        return cls(operator, declared) if isinstance(declared, Declaration) else None

    @property
    def task_id(self) -> str:
        return str(self.operator.task_id)

    @cached_property
    def dataset(self) -> str:
        return str(_setting(self.operator, "dataset_id") or self.task_id)

    @property
    def states_dataset(self) -> bool:
        return bool(_setting(self.operator, "dataset_id"))

    @property
    def engine(self) -> Engine:
        return self.declared.engine

    @property
    def mapped(self) -> bool:
        return bool(self.operator.is_mapped or self.operator.get_closest_mapped_task_group())

    @cached_property
    def written(self) -> dict[str, Any]:
        """The arguments that all its instances share."""
        return self.declared.named(_setting(self.operator, "op_args"), _setting(self.operator, "op_kwargs"))

    @cached_property
    def expanded(self) -> dict[str, Any]:
        """The arguments that differ between its instances. If only a run knows their names, that is ""."""
        given = internals.expansion(self.operator) if self.operator.is_mapped else {}
        if isinstance(given, Mapping):
            return dict(given)
        if isinstance(given, list) and all(isinstance(each, Mapping) for each in given):
            names = dict.fromkeys(name for each in given for name in each)
            return {name: [each.get(name) for each in given] for name in names}
        return {"": given}

    @property
    def partition(self) -> Any:
        """As the task states it for all its instances: a template, a key, an XCom or None."""
        return self.written.get(PARTITION, _setting(self.operator, PARTITION))

    @cached_property
    def partitions(self) -> list[str] | None:
        """None if only a run knows them."""
        if PARTITION not in self.expanded and (self.partition is not None or not self.mapped):
            return None if _needs_a_run(self.partition) else [key_of(self.partition) or ""]
        lists = [self.expanded[PARTITION]] if PARTITION in self.expanded else list(self.expanded.values())
        if len(lists) != 1:
            return None
        if isinstance(lists[0], internals.PlainXComArg) and (upstream := Node.of(lists[0].operator)):
            return upstream.partitions
        keys = [key_of(each) for each in lists[0]] if isinstance(lists[0], list | tuple) else [None]
        return [each for each in keys if each] if all(keys) else None

    @cached_property
    def unknown(self) -> set[str]:
        """The arguments that enter its key as config, and that only a run knows."""
        expanded = {name for name, each in self.expanded.items() if not _is_result(each)}
        written = {name for name, each in self._beside_inputs.items() if _needs_a_run(each)}
        asked = context.taken(self.declared, self.written) & context.VALUES
        return (expanded | written | asked) - ({PARTITION} - self.declared.parameters.keys())

    @cached_property
    def config(self) -> dict[str, Any]:
        """The rest of its config, as it enters the key."""
        known = {name: each for name, each in self._beside_inputs.items() if name not in self.unknown}
        whole = known if self.unknown else config.completed(self.declared, known)
        return config.keyed(self.declared, whole)

    @cached_property
    def _beside_inputs(self) -> dict[str, Any]:
        return {
            name: replacing(name, value, lambda place, each: PLACE + place if _is_result(each) else each)
            for name, value in self.written.items()
            if not _is_result(value) and (name != PARTITION or name in self.declared.parameters)
        }


@dataclass(frozen=True, slots=True, kw_only=True)
class Edge:
    """`argument` is empty if it only comes before. Unless it is `direct`, plain tasks lie between."""

    argument: str
    upstream: Node
    fans_in: bool
    direct: bool = True


class Nodes:
    def __init__(self, dag: DAG) -> None:
        self.dag = dag
        order = TopologicalSorter({each.task_id: sorted(each.upstream_task_ids) for each in dag.tasks})
        nodes = (Node.of(dag.task_dict[each]) for each in order.static_order() if each in dag.task_dict)
        # Upstream tasks come first.
        self.all = {each.task_id: each for each in nodes if each}
        self._edges: dict[Node, list[Edge]] = {}
        self._refuse_shared_datasets()

    def _refuse_shared_datasets(self) -> None:
        """Several calls of one function may each make partitions of their own."""
        by_dataset: dict[str, list[Node]] = {}
        for node in self.all.values():
            for other in by_dataset.setdefault(node.dataset, []):
                if other.declared is not node.declared or repr(other.partition) == repr(node.partition):
                    raise UsageError(
                        f"The tasks {other.task_id} and {node.task_id} are both the dataset {node.dataset}. "
                        "Change one's dataset_id."
                    )
            by_dataset[node.dataset].append(node)

    def owner(self, node: Node) -> Owner:
        return node.engine.owner(self.dag.dag_id)

    def edges(self, node: Node) -> list[Edge]:
        if node not in self._edges:
            self._edges[node] = [*(given := self._given(node)), *self._before(node, given)]
        return self._edges[node]

    def _given(self, node: Node) -> list[Edge]:
        found: list[Edge] = []

        def take(place: str, value: Any) -> Any:
            whole = isinstance(value, internals.PlainXComArg) and name not in node.expanded
            for operator, _ in value.iter_references() if isinstance(value, internals.ResolveMixin) else ():
                if upstream := self.all.get(operator.task_id):
                    found.append(
                        Edge(argument=place, upstream=upstream, fans_in=whole and _gathers(node, upstream))
                    )
            return value

        for name, value in {**node.written, **node.expanded}.items():
            replacing(name, value, take)
        return found

    def plain_before(self, node: Node) -> set[str]:
        """The plain tasks that lead to a task with none of ours between."""
        return (self._by_plain_tasks(node) - self.all.keys()) & self.dag.task_dict.keys()

    def working_before(self, node: Node) -> list[str]:
        """Those of them that do anything."""
        plain = map(self.dag.get_task, sorted(self.plain_before(node)))
        return [each.task_id for each in plain if each.operator_name != "EmptyOperator"]

    def acting_before(self, node: Node) -> list[str]:
        """Those of them that do more than wait, or choose what runs."""
        return [
            each.task_id
            for each in map(self.dag.get_task, self.working_before(node))
            if not (issubclass(each.operator_class, BaseSensorOperator) or each.inherits_from_skipmixin)
        ]

    def _by_plain_tasks(self, node: Node) -> set[str]:
        seen = set(waiting := list(node.operator.upstream_task_ids - self.all.keys()))
        while waiting:
            if (task_id := waiting.pop()) not in self.all and task_id in self.dag.task_dict:
                waiting += (new := self.dag.task_dict[task_id].upstream_task_ids - seen)
                seen |= new
        return seen

    def _before(self, node: Node, given: Sequence[Edge]) -> Iterator[Edge]:
        """A plain task may pass on anything that came before it."""
        direct, seen = set(node.operator.upstream_task_ids), self._by_plain_tasks(node)
        only_before = direct - {each.upstream.task_id for each in given}
        for upstream in (self.all[each] for each in sorted((seen | only_before) & self.all.keys())):
            fans_in, by_plain_tasks = _gathers(node, upstream), upstream.task_id in seen
            yield Edge(argument="", upstream=upstream, fans_in=fans_in, direct=not by_plain_tasks)

    def definition(self, node: Node) -> Definition:
        found = node.declared.definition
        return replace(
            found,
            dataset=node.dataset,
            pipeline=self.dag.dag_id,
            description=inspect.getdoc(node.declared.function) or "",
            source=partitioned(found.source, [] if node.partitions == [""] else DIMENSIONS),
            find_declared_upstream=lambda: self.declared([each.upstream for each in self.edges(node)]),
            find_ancestors=lambda: [self.definition(each) for each in self._governed_ancestors(node)],
            find_fillers=lambda: self._fillers(node),
            find_beyond=lambda: self._beyond(node),
            find_feeds=lambda: node in self._feeding,
            find_made_from=lambda: self._made_from[node],
            find_project=lambda: {each.dataset: self._made_from[each] for each in self.beside(node)},
            knows_project=not self.dag.partial,
            feed=self._feed(node),
        )

    def _feed(self, node: Node) -> Feed:
        """Templates, the context and plain tasks bring data where a Dagster asset would have an input."""
        unnamed, after_plain = bool(node.unknown & {"", CONFIG}), bool(self.working_before(node))
        return Feed(
            by_field=lambda name: name in node.unknown or (unnamed and name not in node.config),
            by_read=lambda read: (
                read.name.startswith((context.OF_CONTEXT, context.UNSEEN))
                or (after_plain and read.kind in _HANDED_OVER)
            ),
        )

    @cached_property
    def _feeding(self) -> set[Node]:
        """The tasks whose values an incremental task is given, directly or by way of others."""
        found, waiting = set[Node](), [each for each in self.all.values() if self._adds_inputs(each)]
        while waiting:
            waiting += (new := {each.upstream for each in self.edges(waiting.pop()) if each.argument} - found)
            found |= new
        return found

    def _adds_inputs(self, node: Node) -> bool:
        return any(each.argument for each in self.edges(node)) and node.declared.definition.is_incremental

    def beside(self, node: Node) -> list[Node]:
        """The tasks that have the same ledger."""
        return [each for each in self.all.values() if each.engine.ledger == node.engine.ledger]

    def declared(self, nodes: Sequence[Node]) -> Protection:
        """What is declared on the tasks and, where they have no label of their own, on those before them."""
        seen = set(waiting := list(nodes))
        while waiting:
            if not (node := waiting.pop()).declared.definition.protection.label:
                waiting += (new := {each.upstream for each in self.edges(node)} - seen)
                seen |= new
        declared = (each.declared.definition.protection for each in seen)
        return combined(Protection(each.label, each.sovereignty) for each in declared)

    def _governed_ancestors(self, node: Node) -> list[Node]:
        before = node.operator.get_flat_relative_ids(upstream=True)
        return [
            each
            for each in self.beside(node)
            if each.task_id in before and each.declared.definition.governance
        ]

    def _fillers(self, node: Node) -> list[str]:
        before = node.operator.get_flat_relative_ids(upstream=True)
        upstream = (each for each in self.beside(node) if each.task_id in before)
        return [each.dataset for each in upstream if each.declared.definition.on_publish]

    def _beyond(self, node: Node) -> list[str]:
        built, found = {node}, []
        for each in self.all.values():
            if edges := [edge for edge in self.edges(each) if edge.upstream in built]:
                built.add(each)
                found += [] if all(edge.direct for edge in edges) else [each.dataset]
        return found

    @cached_property
    def _made_from(self) -> dict[Node, str]:
        found: dict[Node, str] = {}
        for node in self.all.values():
            inputs = [found[each] for each in {edge.upstream for edge in self.edges(node)}]
            found[node] = made_from(node.dataset, node.declared.definition.source, inputs)
        return found


def key_of(*values: Any) -> str | None:
    """The partition that these values name, if they are texts, numbers or dates."""
    named = all(isinstance(each, str | int | float) or hasattr(each, "isoformat") for each in values)
    return BETWEEN.join(map(str, values)) if values and named else None


def _setting(operator: Any, name: str) -> Any:
    return operator.partial_kwargs.get(name) if operator.is_mapped else getattr(operator, name, None)


def _gathers(node: Node, upstream: Node) -> bool:
    group = upstream.operator.get_closest_mapped_task_group()
    inside = any(each is group for each in node.operator.iter_mapped_task_groups())
    return bool(upstream.operator.is_mapped or (group and not inside))


def _is_result(value: Any) -> bool:
    return isinstance(value, internals.PlainXComArg) and Node.of(value.operator) is not None


def _needs_a_run(value: Any) -> bool:
    found = []

    def look(_: str, part: Any) -> Any:
        is_template = isinstance(part, str) and any(mark in part for mark in ("{{", "{%", "{#"))
        found.append(is_template or isinstance(part, internals.ResolveMixin | XComArg))
        return part

    replacing("", value, look)
    return any(found)
