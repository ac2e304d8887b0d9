"""The datasets that reach a task without an edge from one of ours: by `inlets`, or by a plain task's `load`.

They pass on their protection. Their versions do not count, since a task's arguments and reads show a change.
"""

from collections.abc import Mapping
from typing import Any

from airflow.sdk import Asset, get_current_context
from pydantic import TypeAdapter

from kfm_dagster.airflow.nodes import Node, Nodes
from kfm_dagster.engine import watched
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Upstream
from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.queries.elsewhere import passed_on
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.records import Operation, Slot

# The key of a plain task's XCom. Its value has the protection of each dataset that the task has loaded.
_LOADED = "kfm_loaded"
_RECORD = TypeAdapter(dict[str, Protection])
_ANY = "any"


def _tell(engine: Engine, slot: Slot) -> None:
    try:
        context: Any = get_current_context()
    except RuntimeError:
        return
    loaded = context.setdefault(_LOADED, {})
    if slot.dataset not in loaded:
        found = {**loaded, slot.dataset: passed_on(engine, slot.dataset).always}
        context["ti"].xcom_push(_LOADED, _RECORD.dump_python(found, mode="json"))
        loaded.update(found)


watched.told_of_loads.append(_tell)


def loaded_before(nodes: Nodes, node: Node, instance: Any) -> dict[str, Protection]:
    """What the plain tasks before a task have loaded in this run."""
    found: dict[str, Protection] = {}
    tasks = sorted(nodes.plain_before(node))
    for record in filter(None, instance.xcom_pull(task_ids=tasks, key=_LOADED) if tasks else ()):
        for dataset, protection in _RECORD.validate_python(record).items():
            found[dataset] = combined([protection, found.get(dataset, protection)])
    return found


def loaded_for(made: Operation | None) -> tuple[tuple[str, Protection], ...]:
    """The same for an earlier run, from its result."""
    inputs = made.recipe.inputs if made else ()
    return tuple(
        (it.slot.dataset, it.protection) for it in inputs if it.behind and it.version in (None, _ANY)
    )


def indirect(engine: Engine, nodes: Nodes, node: Node, loaded: Mapping[str, Protection]) -> list[Upstream]:
    edges = nodes.edges(node)
    tasks = [node.operator, *(nodes.dag.task_dict[each] for each in nodes.plain_before(node))]
    inlets = {each.name for task in tasks for each in task.inlets if isinstance(each, Asset)}
    named = inlets.intersection(versions.datasets(engine)) if inlets else set()
    covered = {node.dataset, *(each.upstream.dataset for each in edges if not each.direct)}
    # With no version, it leaves a task volatile that has nothing else to go by.
    version = None if not edges and node.declared.definition.is_volatile(()) else _ANY
    return [
        Upstream(
            argument="",
            slot=Slot(each),
            in_ledger=False,
            version=version,
            protection=combined([passed_on(engine, each).always, loaded.get(each, Protection())]),
            behind=(Slot(each),),
        )
        for each in sorted({*named, *loaded} - covered)
    ]
