"""Tasks of two DAGs that are one dataset only because they have the same id."""

from collections.abc import Mapping, Sequence
from typing import Any

from kfm_dagster.airflow.nodes import Node
from kfm_dagster.airflow.references import dag_of
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.errors import Blocked
from kfm_dagster.model.keys import config_digests
from kfm_dagster.model.records import Recipe, Slot
from kfm_dagster.sources.files import Files
from kfm_dagster.sources.named import patterns
from kfm_dagster.sources.source import Source


def refuse_to_overwrite(
    node: Node, definition: Definition, slot: Slot, config: Mapping[str, Any], upstreams: Sequence[Upstream]
) -> None:
    """A task that states no `dataset_id` takes over another DAG's slot only if it does the same work."""
    if node.states_dataset or not (found := versions.heads(node.engine, [slot]).get(slot)):
        return
    if (dag_id := dag_of(node.engine, found[0])) in (None, node.operator.dag_id):
        return
    made = found[1].recipe
    same = {
        "other code": made.code_version == definition.code_version,
        "other arguments": dict(made.config) == config_digests(config),
        "other inputs": {it.slot.dataset for it in made.inputs} == {it.slot.dataset for it in upstreams},
        "another source": _has_the_source(node.engine, definition, made),
    }
    if difference := next((name for name, holds in same.items() if not holds), None):
        raise Blocked(
            f"{slot} holds what a task with the same id made in the DAG {dag_id}, with {difference}. Give "
            f'this task a dataset_id= of its own or, if both are one dataset, dataset_id="{slot.dataset}".'
        )


def _has_the_source(engine: Engine, definition: Definition, made: Recipe) -> bool:
    if made.source is None or made.envelope or definition.fetch:
        return bool(made.source) == bool(definition.source or definition.fetch)
    located = patterns(engine.anchored(definition.source))
    parts = [each for each in located if isinstance(each, Source | Files)]
    whole = {each.unread(made.slot).uri if isinstance(each, Files) else each.describe() for each in parts}
    return all(
        read.uri in whole or any(each.matches(made.slot.dataset, read.uri) for each in parts)
        for read in made.source.parts or [made.source]
    )
