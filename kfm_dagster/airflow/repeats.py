"""Clearing an old run gives an incremental task a batch that it has merged already."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kfm_dagster.airflow import context
from kfm_dagster.airflow.nodes import Node
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.queries import versions
from kfm_dagster.model import keys
from kfm_dagster.model.errors import NoResult
from kfm_dagster.model.reads import FOUND, OF_CODE, UNWATCHED, Kind
from kfm_dagster.model.records import Input, Slot

_OF_THE_RUN = re.compile(r"\b(ds|ts|logical_date|data_interval|run_id|partition_key|partition_date)(\b|_)")
# With one of these, the same arguments may bring other data.
_MORE_DATA = {*FOUND, *UNWATCHED} - {*OF_CODE, Kind.CODEC, Kind.WRITTEN, Kind.CLOCK}


def skip_if_merged(
    node: Node, definition: Definition, slot: Slot, config: Mapping[str, Any], inputs: Sequence[Input]
) -> None:
    """A date or an input's partition names a batch. Only the latest batch of that name is compared."""
    if definition.source or definition.volatile or not definition.is_incremental:
        return
    now, dated = keys.config_digests(config), _dated(node)
    if not dated and all(each.slot.partition in ("", slot.partition) for each in inputs):
        return
    if not (head := versions.heads(node.engine, [slot]).get(slot)):
        return
    made, slots = head[1], sorted(each.slot for each in inputs)
    published = {each.key: each for each in versions.publications(node.engine, slot)}
    while sorted(each.slot for each in made.recipe.inputs) != slots or any(
        made.recipe.config.get(name) != now.get(name) for name in dated
    ):
        base = made.recipe.previous
        if not base or not (earlier := versions.operation(node.engine, published.get(base.key or ""))):
            return
        made = earlier
    then = made.recipe
    fed = filter(definition.feed.by_field, now)
    # The engine merges the head's own batch again from the start.
    if made is head[1] or any(then.config.get(name) != now[name] for name in fed):
        return
    merged = {keys.input_place(each): each for each in then.inputs}
    pairs = [(each, merged.get(keys.input_place(each))) for each in inputs]
    others = [(it, was) for it, was in pairs if not was or keys.input_content(it) != keys.input_content(was)]
    if others:
        # A partition that the head was not built from has all its versions given in turn, from the first.
        is_merged = all(was and it.sequence < was.sequence for it, was in others)
    else:
        is_merged = not any(each.kind in _MORE_DATA for each in then.reads or ())
    if is_merged:
        raise NoResult("An earlier run has merged this batch, and others have come since, so it is left out.")


def _dated(node: Node) -> set[str]:
    taken = node.unknown & context.VALUES - node.written.keys()
    templates = {name for name, each in node.written.items() if isinstance(each, str)} & node.unknown
    return {name for name in taken | templates if _OF_THE_RUN.search(node.written.get(name, name))}
