"""Plan a whole project, with the datasets that only the ledger has."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.plan import Plan
from kfm_dagster.engine.planner import Graph, Planner, has_work
from kfm_dagster.engine.project import BaseProject
from kfm_dagster.model.errors import UsageError


class WholeGraph(Graph, Protocol):
    @property
    def keys(self) -> Mapping[str, Any]:
        """All that the project builds, upstream first, wherever it is stored."""

    def add_assumed_partitions(self) -> None:
        """Tell the orchestrator, so that runs can name them."""


def full(
    project: BaseProject,
    graph_on: Callable[[Engine], WholeGraph],
    datasets: Collection[str] = (),
    partition: str | None = None,
) -> list[Plan]:
    """Plan these datasets or all, as a run would. Nothing is written, not even a new ledger."""
    with project.engine.without_new_ledger() as engine:
        graph = graph_on(engine)
        # A run of one partition of a running total builds none of the earlier ones.
        chains = () if partition is None else project.chains()
        planner = Planner(
            engine=engine,
            graph=graph,
            expects=lambda plan: (
                has_work(plan) and (plan.slot.dataset not in chains or plan.slot.partition == partition)
            ),
        )
        orphans = planner.orphans(project.keys, datasets)
        wanted = [each if each in orphans else project.dataset(each) for each in datasets] or [
            *project.keys,
            *orphans,
        ]
        planned = planner.plan_all(list(graph.keys), wanted) | {
            name: each for name, each in orphans.items() if name in wanted
        }
    plans = [plan for each in planned.values() for plan in each]
    if partition is not None and not any(partition and each.slot.partition == partition for each in plans):
        raise UsageError(f"No dataset{' of those' if datasets else ''} has the partition {partition!r}.")
    return [each for each in plans if partition is None or each.slot.partition in ("", partition)]


def quick(project: BaseProject, graph: Graph, datasets: Collection[str] = ()) -> dict[str, list[Plan]]:
    """A quick plan of these datasets or of all, for views. It sees what a sensor would see."""
    planner = Planner(engine=project.engine, graph=graph, quick=True, expects=lambda plan: plan.due)
    planned = planner.plan_all(list(project.keys), datasets or project.keys)
    planned |= planner.orphans(project.keys, datasets)
    return {name: each for name, each in planned.items() if name in datasets or not datasets}
