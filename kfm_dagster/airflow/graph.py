"""DAGs as the planner sees them.

Some partitions, inputs and config are known only to a run. The ledger and the sources' files stand in for
those partitions, and a slot's last run for the rest.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from kfm_dagster.airflow import lineage
from kfm_dagster.airflow.declaration import CONFIG, PARTITION
from kfm_dagster.airflow.hints import task_of
from kfm_dagster.airflow.nodes import Edge, Node
from kfm_dagster.airflow.ordering import before
from kfm_dagster.engine import configs
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.expected_inputs import Dependencies, Requirement
from kfm_dagster.engine.partial_config import PartialConfig
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.records import Operation, Slot
from kfm_dagster.sources.order import natural

if TYPE_CHECKING:
    from kfm_dagster.airflow.project import DagProject


class DagGraph:
    """The planner's `Graph`. Make one for each question, since it remembers what the ledger had."""

    def __init__(self, project: "DagProject", engine: Engine) -> None:
        self._project, self._engine, self.keys = project, engine, project.keys
        self._states, self._family = cache(partial(versions.states, engine)), cache(self._family_of)
        self._shared = cache(self._of_family)
        self._assumed: dict[object, set[str]] = defaultdict(set)

    def definition(self, dataset: str) -> Definition:
        return self._project.definition(dataset)

    def parents(self, dataset: str) -> Collection[str]:
        return self._project.parents[dataset]

    def is_dynamic(self, dataset: str) -> bool:
        return self._project.is_dynamic(dataset)

    def partitions(self, dataset: str) -> Sequence[str]:
        tasks = self.keys[dataset]
        found = list(dict.fromkeys(each for node in tasks for each in self._of_task(node)))
        return found if len(tasks) == 1 else sorted(found, key=natural)

    def assume_partitions(self, dataset: str, partitions: Collection[str]) -> None:
        for node in (each for each in self.keys[dataset] if each.partitions is None):
            self._assumed[self._family(node)].update(partitions)
        self._shared.cache_clear()

    def add_assumed_partitions(self) -> None:
        """Airflow keeps no list of them."""

    def _of_task(self, node: Node) -> Sequence[str]:
        return self._shared(self._family(node)) if node.partitions is None else node.partitions

    def _family_of(self, node: Node) -> object:
        """The same for the tasks that have the same partitions in every run."""
        if PARTITION not in node.expanded and node.partition is not None:
            return node.operator.dag_id, str(node.partition)
        edges = self._project.nodes(node).edges(node)
        mapped = [
            each.upstream for each in edges if each.argument and each.upstream.mapped and not each.fans_in
        ]
        if len(mapped) == 1 and node.expanded.keys() <= {each.argument for each in edges}:
            return self._family(mapped[0])
        over = [str(each) for each in node.expanded.values()]
        return (node.operator.dag_id, *over) if over else node

    def _of_family(self, family: object) -> Sequence[str]:
        found = set(self._assumed[family])
        for dataset, tasks in self.keys.items():
            if any(each.partitions is None and self._family(each) == family for each in tasks):
                listed = {partition for each in tasks for partition in each.partitions or ()}
                found |= {slot.partition for slot in self._states(dataset)} - listed
        return sorted(found - {""}, key=natural)

    def dependencies(self, dataset: str, partitions: Sequence[str]) -> dict[str, Dependencies]:
        heads = configs.heads(self._engine, [Slot(dataset, each) for each in partitions])
        by_task, found = defaultdict(list), dict[str, Dependencies]()
        for partition in partitions:
            by_task[task_of(self.keys[dataset], partition)].append(partition)
        for node, own in by_task.items():
            edges = [
                self._along(node, edge, {each: heads.get(Slot(dataset, each)) for each in own})
                for edge in self._project.nodes(node).edges(node)
            ]
            edges.append(self._indirect(node, {each: heads.get(Slot(dataset, each)) for each in own}))
            together = cache(Dependencies.together)
            found |= {each: together(tuple(edge[each] for edge in edges)) for each in own}
        return found

    def _indirect(self, node: Node, heads: Mapping[str, Operation | None]) -> dict[str, Dependencies]:
        """Plain tasks are taken to load what they did in each slot's last run."""
        nodes = self._project.nodes(node)
        of = cache(lambda loaded: Dependencies(lineage.indirect(self._engine, nodes, node, dict(loaded))))
        return {partition: of(lineage.loaded_for(head)) for partition, head in heads.items()}

    def _along(
        self, node: Node, edge: Edge, heads: Mapping[str, Operation | None]
    ) -> dict[str, Dependencies]:
        """What each partition takes along one edge."""
        nodes, dataset = self._project.nodes(node), edge.upstream.dataset
        known = tuple(self._of_task(edge.upstream))
        among = set(known)
        taken = {each: self._taken(node, edge, each, head, known, among) for each, head in heads.items()}
        lists = {id(each): each for each in taken.values()}
        slots = [Slot(dataset, each) for each in dict.fromkeys(it for keys in lists.values() for it in keys)]
        declared = nodes.declared([edge.upstream])
        found = (
            [Upstream(argument=edge.argument, slot=each, protection=declared) for each in slots]
            if edge.argument
            else before(nodes, node, edge, slots)
        )
        upstreams = {each.slot.partition: each for each in found}
        # By any other rule, Airflow may start the task though some before it have failed.
        strict = node.operator.trigger_rule == "all_success"

        def of(keys: Sequence[str]) -> Dependencies:
            along = tuple(upstreams[each] for each in keys)
            needed = [each.slot for each in along] or [Slot(dataset)]
            return Dependencies(along, [Requirement(needed, whole=strict, optional=not strict)])

        shared = {name: of(keys) for name, keys in lists.items()}
        return {partition: shared[id(keys)] for partition, keys in taken.items()}

    def _taken(
        self,
        node: Node,
        edge: Edge,
        partition: str,
        head: Operation | None,
        known: Sequence[str],
        among: Collection[str],
    ) -> Sequence[str]:
        """The upstream's partitions that one partition is built from. Its `known` ones are also `among`."""
        upstream = edge.upstream
        if upstream.partitions is not None and (edge.fans_in or not upstream.mapped):
            return known
        same = upstream.mapped or self._family(node) == self._family(upstream)
        if same and partition in among and not edge.fans_in:
            return [partition]
        if head is None:
            return known if edge.fans_in else [partition] if partition in among else known[-1:]
        place = edge.argument, upstream.dataset
        had = {
            each.slot.partition for each in head.recipe.inputs if (each.argument, each.slot.dataset) == place
        }
        if edge.fans_in and not partition:
            # A run may map over some partitions only, so those that it has passed over stay out.
            states = self._states(upstream.dataset)
            latest = {each.partition: state.latest for each, state in states.items() if state.latest}
            had |= {each for each in known if each not in latest or latest[each].at > head.at}
        return sorted(had, key=natural)

    def config(self, dataset: str, partition: str | None) -> Mapping[str, Any]:
        node = task_of(self.keys[dataset], partition or "")
        if not node.unknown:
            return node.config
        # These two stand for fields whose names only a run knows.
        return PartialConfig(node.config, None if node.unknown & {"", CONFIG} else node.unknown)
