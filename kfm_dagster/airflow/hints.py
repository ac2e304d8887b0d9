"""Naming Airflow's commands where a message says `kfm materialize` or `kfm replay`."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kfm_dagster.airflow.nodes import Node, Nodes
from kfm_dagster.airflow.triggers import Trigger
from kfm_dagster.model.commands import RunCommand, with_runs_as
from kfm_dagster.model.flags import REPLAY
from kfm_dagster.model.records import Slot


@dataclass(frozen=True, kw_only=True)
class Hints:
    """`tasks` and `partitions` are by dataset. A command that names no slot stands for the `pending` ones."""

    tasks: Mapping[str, Sequence[Node]]
    partitions: Callable[[str], Sequence[str]]
    pending: Callable[[], Sequence[Slot]]

    def worded(self, message: str) -> str:
        def words(asked: RunCommand) -> str | None:
            datasets = [asked.dataset] if asked.dataset else list(self.tasks)
            return self.command(asked, datasets) if datasets[0] in self.tasks else None

        return with_runs_as(message, words)

    def command(self, asked: RunCommand, datasets: Sequence[str]) -> str:
        slots = self._slots(asked, datasets)
        runs = self.runs(slots, replay=asked.replay)
        if not asked.force:
            return runs
        # In a run's conf, force would reach every task, and repeat their effects too.
        forced = slots if asked.span else dict.fromkeys(Slot(each.dataset) for each in slots)
        return " && ".join([*(f"{each.command('invalidate')} --reason REASON" for each in forced), runs])

    def runs(self, slots: Sequence[Slot], *, replay: bool = False) -> str:
        conf = {REPLAY: True} if replay else {}
        return " && ".join(each.command(keys, conf) for each, keys in self._triggers(slots).items())

    def _slots(self, asked: RunCommand, datasets: Sequence[str]) -> list[Slot]:
        if asked.span:
            whole = {name for name in datasets if all(each.partitions == [""] for each in self.tasks[name])}
            keys = {name: [""] if name in whole else self._between(name, *asked.span) for name in datasets}
            return [Slot(name, each) for name in datasets for each in keys[name]]
        if asked.replay or asked.force:
            return [Slot(name, each) for name in datasets for each in self.partitions(name) or [""]]
        return [each for each in self.pending() if each.dataset in datasets] or list(map(Slot, datasets))

    def _between(self, dataset: str, first: str, last: str) -> Sequence[str]:
        if first != last and first in (known := self.partitions(dataset)) and last in known:
            return known[known.index(first) : known.index(last) + 1]
        return list(dict.fromkeys([first, last]))

    def _triggers(self, slots: Sequence[Slot]) -> dict[Trigger, list[str]]:
        found: dict[Trigger, dict[str, None]] = defaultdict(dict)
        others = {}
        for slot in slots:
            trigger = _trigger(task_of(self.tasks[slot.dataset], slot.partition))
            if trigger.template and slot.partition:
                found[trigger][slot.partition] = None
            else:
                others[trigger.dag.dag_id] = trigger
        for dag_id in sorted(others.keys() - {each.dag.dag_id for each in found}):
            # Any run will do, but it must be one that the DAG's other tasks can take part in.
            tasks = (node for each in self.tasks.values() for node in each if node.operator.dag_id == dag_id)
            if node := next((each for each in tasks if _trigger(each).template), None):
                found[_trigger(node)] = dict.fromkeys(self.partitions(node.dataset)[-1:])
            else:
                found[others[dag_id]] = {}
        return {trigger: list(partitions) for trigger, partitions in found.items()}


def task_of(tasks: Sequence[Node], partition: str) -> Node:
    """Which of a dataset's tasks makes the partition: one that lists it, or else one that may make any."""
    return min(
        tasks, key=lambda each: 1 if each.partitions is None else 2 * (partition not in each.partitions)
    )


def _trigger(node: Node) -> Trigger:
    by_run = isinstance(node.partition, str) and node.partitions is None and not node.mapped
    return Trigger(node.operator.dag, node.partition if by_run else None, node.engine.branch)


def for_task(message: str, nodes: Nodes, slot: Slot) -> str:
    """The message for the log of the task that makes `slot`."""
    tasks = defaultdict(list)
    for node in nodes.all.values():
        tasks[node.dataset].append(node)
    own = [slot.partition] if slot.partition else []
    return Hints(tasks=dict(tasks), partitions=lambda _: own, pending=lambda: [slot]).worded(message)
