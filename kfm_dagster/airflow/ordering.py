"""The inputs that a task has because other tasks come before it, though it takes no argument from them."""

from collections.abc import Sequence
from dataclasses import replace

from kfm_dagster.airflow.nodes import Edge, Node, Nodes
from kfm_dagster.engine.definition import Upstream
from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.queries.elsewhere import passed_on
from kfm_dagster.model.labels import combined
from kfm_dagster.model.records import Slot


def before(nodes: Nodes, node: Node, edge: Edge, slots: Sequence[Slot]) -> list[Upstream]:
    """The upstream's `slots` count by their versions. A plain task may have read any of its versions."""
    upstream, engine = edge.upstream, edge.upstream.engine
    found = Upstream(argument="", slot=Slot(upstream.dataset), protection=nodes.declared([upstream]))
    ours = engine.ledger == node.engine.ledger
    if not (edge.direct and ours and slots):
        protection = combined([found.protection, passed_on(engine, upstream.dataset).always])
        found = replace(found, protection=protection, behind=(found.slot,) if ours else ())
    if not slots:
        return [replace(found, in_ledger=False, version="no result")]
    if ours:
        return [replace(found, slot=each) for each in slots]
    heads = versions.as_inputs(engine, slots)
    return [
        replace(found, slot=each.slot, in_ledger=False, version=each.effect or each.version) for each in heads
    ]
