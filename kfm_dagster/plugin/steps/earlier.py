"""Finding the stale earlier partitions of an asset that is built on its own, such as a running total."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.plan import Block
from kfm_dagster.engine.planner import Planner
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.planning import ProjectGraph
from kfm_dagster.plugin.project import Project


def stale_before(
    engine: Engine,
    graph: Graph,
    key: dg.AssetKey,
    partitions: Sequence[str],
    run: dg.DagsterRun,
    instance: dg.DagsterInstance,
) -> Callable[[str], str | None]:
    """Gives, for each of a step's partitions, why it must wait. The dataset is planned once, if need be."""
    totals = [each for each in graph.inseparable(key) if any(edge.key == each for edge in graph.edges(key))]

    @cache
    def reasons() -> dict[str, str]:
        manager, own, found = graph.io_manager_key(key) or "", set(partitions), dict[str, str]()
        given: Mapping[str, Any] = run.run_config.get("resources") or {}  # type: ignore[assignment]
        resources = {name: each for name, each in given.items() if name != manager}
        project = ProjectGraph(Project(engine, graph, manager), instance, {"resources": resources})
        planner = Planner(
            engine=engine, graph=project, quick=True, expects=lambda plan: plan.slot.partition in own
        )
        for dataset in map(graph.dataset, totals):
            known = project.partitions(dataset)
            last = max((at for at, each in enumerate(known) if each in own), default=-1)
            plans = planner.plan(dataset, known[: last + 1])
            found |= {
                each.slot.partition: each.reasons[-1] for each in plans if each.blocked_by is Block.EARLIER
            }
        return found

    return lambda partition: reasons().get(partition) if totals else None
