"""Which of a project's asset checks judge before publication."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import dagster as dg

from kfm_dagster.engine.definition import Definition
from kfm_dagster.plugin import internals
from kfm_dagster.plugin.checks.gate import CheckGate
from kfm_dagster.plugin.checks.given import checks_among
from kfm_dagster.versioning import home_of
from kfm_dagster.versioning.reads.reach import reach

if TYPE_CHECKING:
    from kfm_dagster.plugin.graph import Graph

_QUESTIONS = {
    name
    for name in dir(dg.DagsterInstance)
    if name.startswith(("get_", "fetch_", "all_", "has_", "event_", "run_"))
}


def with_checks(definition: Definition, graph: "Graph", key: dg.AssetKey) -> Definition:
    """The definition, with the checks that it lists and its blocking checks among its gates."""
    gates = [each for each in _candidates(definition, graph, key) if not _why_later(each, definition)]
    return replace(
        definition,
        gates=(*definition.gates, *gates),
        find_gate_reaches=lambda: {each.name: each.reach() for each in gates},
    )


def left_to_dagster(definition: Definition, graph: "Graph", key: dg.AssetKey) -> Iterator[str]:
    """A warning for each blocking check that can only judge what is published already."""
    for each in _candidates(definition, graph, key):
        if why := _why_later(each, definition):
            judges = f"The blocking check {each.name} judges {definition.dataset}"
            yield f"{judges} only after it is published. {why}"


def without_adopted(definition: Definition) -> Definition:
    """The definition with only the checks that it lists."""
    kept = [each for each in definition.gates if not isinstance(each, CheckGate) or each.listed]
    return replace(definition, gates=kept)


def check_gates(definition: Definition) -> dict[str, CheckGate]:
    return {each.name: each for each in definition.gates if isinstance(each, CheckGate)}


def _candidates(definition: Definition, graph: "Graph", key: dg.AssetKey) -> Iterator[CheckGate]:
    loaded = {each.spec.name: each for each in graph.checks(key)}
    listed = {each.spec.name: each for each in checks_among(definition.asset_checks, key)}
    for name, each in sorted({**loaded, **listed}.items()):
        if name in listed or each.spec.blocking:
            # The project's copy has its resources.
            same = name in loaded and loaded[name].definition.node_def is each.definition.node_def
            yield CheckGate(
                asked=loaded[name] if same else each,
                key=key,
                listed=name in listed,
                graph=graph,
                step=graph.step,
            )


def _why_later(gate: CheckGate, definition: Definition) -> str | None:
    function = internals.function_of(gate.asked.definition)
    if gate.listed:
        return None
    if function is None:
        return "It is a graph of ops."
    if _reads_the_log(function):
        return "It reads Dagster's event log."
    if not gate.takes_value and (definition.copy_to or definition.on_publish):
        return "Let it take the value as an argument, since copies and hooks get only what is published."
    if definition.plain and gate.others & gate.graph.assets(gate.key).keys:
        return "It reads another output of the same body. Use @kfm.multi_asset."
    return None


@lru_cache(maxsize=256)
def _reads_the_log(function: Callable[..., Any]) -> bool:
    """As all of Dagster's ready-made checks do."""
    if str(home_of(function).get("__name__")).startswith("dagster."):
        return True
    mentions = reach(function).mentions
    return bool(mentions & {"instance", "DagsterInstance"} and mentions & _QUESTIONS)
