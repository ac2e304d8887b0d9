"""Keep Dagster from running, on a branch, the bodies that it calls without asking the engine."""

from collections.abc import Sequence
from typing import Any

import dagster as dg

from kfm_dagster.engine.branches import blocks
from kfm_dagster.engine.core import Engine
from kfm_dagster.model.names import listed
from kfm_dagster.plugin import internals
from kfm_dagster.plugin.declaration import declaration_of
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.temporary_instance import TemporaryInstance


def refuse_reader(engine: Engine, step: internals.StepInfo) -> None:
    """A step that is about to be handed a value fails before its body, unless it is ours or only a check."""
    assets = step.assets
    if engine.branch and not (assets and (declaration_of(assets) or not assets.keys)):
        raise dg.Failure(f"{step.key} is blocked. {blocks.plain(engine.branch)}", allow_retries=False)


def refuse_run(engine: Engine, ours: type) -> None:
    """Where a step would not come to us for an input, only the start of its process can stop it."""
    if not engine.branch or (starting := internals.starting_steps()) is None:
        return
    job, running = starting
    graph = Graph.of_job(job)

    def is_ours(key: dg.AssetKey) -> bool:
        manager = job.resource_defs.get(graph.io_manager_key(key) or "")
        maker = manager and internals.resource_parts(manager, {})[0]
        return isinstance(maker, type) and issubclass(maker, ours)

    def asks_us_first(assets: dg.AssetsDefinition) -> bool:
        own = {each.name for each in assets.node_def.input_defs if not each.input_manager_key}
        return isinstance(assets.node_def, dg.OpDefinition) and any(
            edge.argument in own and edge.key not in assets.keys and is_ours(edge.key)
            for key in assets.keys
            for edge in graph.edges(key)
        )

    unwatched = [
        each for each in running if each.keys and each.is_materializable and not declaration_of(each)
    ]
    if keys := {key.to_user_string() for each in unwatched if not asks_us_first(each) for key in each.keys}:
        raise dg.Failure(
            f"The run selects {listed(sorted(keys))}, so no step starts here. {blocks.plain(engine.branch)} "
            "Select the other assets, or run kfm materialize, which passes over it.",
            allow_retries=False,
        )


class BranchInstance(TemporaryInstance):
    """A branch's runs must not start production's automation, so they go to a temporary instance.

    It reads the dynamic partitions, and the versions of assets stored elsewhere, from the real one.
    """

    __slots__ = ("_real",)

    def __init__(self, real: dg.DagsterInstance) -> None:
        super().__init__()
        self._real = real

    def fetch_materializations(self, *arguments: Any, **named: Any) -> Any:
        return self._real.fetch_materializations(*arguments, **named)

    def fetch_observations(self, *arguments: Any, **named: Any) -> Any:
        return self._real.fetch_observations(*arguments, **named)

    def get_dynamic_partitions(self, partitions_def_name: str) -> Sequence[str]:
        own = super().get_dynamic_partitions(partitions_def_name)
        return list(dict.fromkeys([*self._real.get_dynamic_partitions(partitions_def_name), *own]))

    def has_dynamic_partition(self, partitions_def_name: str, partition_key: str) -> bool:
        asked = partitions_def_name, partition_key
        return self._real.has_dynamic_partition(*asked) or super().has_dynamic_partition(*asked)
