"""Which of its slot's own versions an incremental body is built on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Feed, Upstream
from kfm_dagster.engine.inputs import as_input
from kfm_dagster.engine.reads import Reads
from kfm_dagster.ledger.reader import Reader
from kfm_dagster.model import keys
from kfm_dagster.model.errors import ArtifactDamaged, Blocked
from kfm_dagster.model.labels import combined
from kfm_dagster.model.reads import OF_CODE, Kind, Read
from kfm_dagster.model.records import Input, Operation, Publication, Recipe, Revision
from kfm_dagster.model.state import SlotState
from kfm_dagster.sources.order import natural

_OUTWARD = {Kind.DATABASE, Kind.NETWORK, Kind.SUBPROCESS, Kind.REWRITTEN}


def is_used_by(operation: Operation) -> bool:
    return any(each.kind is Kind.PREVIOUS for each in operation.recipe.reads or ())


def base(
    reads: Reads,
    reader: Reader,
    state: SlotState,
    head: Operation | None,
    recipe: Recipe,
    *,
    volatile: bool = False,
) -> Input | None:
    """The head, unless the body is given the head's own batch again. Then, what the head was built on."""
    if head is None or state.head is None:
        return None
    if is_used_by(head) and _is_older(recipe.source, head.recipe.source):
        raise Blocked(
            f"{recipe.slot} is blocked. Its source has gone back to an earlier revision, and a run would "
            "not take the later one out of it. Take that back first: "
            f"{recipe.slot.command('rollback')} --reason REASON"
        )
    definition = reads.definition
    is_fed = definition.volatile is None and any(map(definition.feed.by_field, recipe.config))
    polls = volatile and not recipe.source and not is_fed
    if polls or _batch(recipe) != _batch(head.recipe) or _brings_its_own_batch(reads, head, recipe):
        return _as_base(state, state.head)
    if head.recipe.reads is not None:
        return marked(state, head.recipe.previous)
    # Format 1 does not say what a result was built on.
    for each in reversed(reader.publications(recipe.slot)):
        made = reader.operation(each.key)
        if made and made.artifact.checksum not in state.revoked and _batch(made.recipe) != _batch(recipe):
            return _as_base(state, each)
    return None


def head_of(state: SlotState) -> Input | None:
    return _as_base(state, state.head) if state.head else None


def marked(state: SlotState, version: Input | None) -> Input | None:
    """With the protection that has come to it since it was published."""
    return version and replace(
        version, protection=combined([version.protection, state.marked(version.sequence)])
    )


def why_unknown(head: Operation, doubts: Sequence[Read], feed: Feed) -> str | None:
    """Built on the head, it might merge a batch twice. Built on the version before, it might lose one."""
    recipe = head.recipe
    if (
        is_used_by(head)
        and (recipe.source or recipe.inputs)
        and any(each.kind in _OUTWARD or feed.by_read(each) for each in doubts)
    ):
        every_run = "" if recipe.source else "volatile=True if every run adds, or "
        return (
            "It adds to its own version, and nothing shows whether there is more to add. Get the new data "
            f"with source=kfm.Fetch(...), or add {every_run}volatile=False if none of that matters."
        )
    return None


def load(engine: Engine, version: Input) -> Any:
    assert version.artifact
    try:
        return engine.load(version.artifact)
    except ArtifactDamaged:
        raise ArtifactDamaged(
            f"{version.slot} is built on its own version {version.sequence}, which is missing or damaged. "
            f"Put it back from a backup, or go to another: {version.slot.command('rollback')} --to N. "
            "If only the code has changed, keep the published version: "
            f"{version.slot.command('accept')} --verify 0 --reason REASON"
        ) from None


def _is_older(source: Revision | None, than: Revision | None) -> bool:
    return bool(source and than and source.revision and natural(source.revision) < natural(than.revision))


def _as_base(state: SlotState, version: Publication) -> Input | None:
    read = as_input(Upstream(argument="previous", slot=version.slot), version)
    return marked(state, replace(read, rejected=False))


def _batch(recipe: Recipe) -> object:
    """What a body is given to add. A source that has only moved is the same."""
    source = recipe.source and (recipe.source.revision, keys.source_content(recipe.source), recipe.parameters)
    return source, sorted((each.slot, keys.input_content(each)) for each in recipe.inputs)


def _brings_its_own_batch(reads: Reads, head: Operation, recipe: Recipe) -> bool:
    """Its feed is data. With no source and no inputs, so are all its config and reads."""
    feed, then = reads.definition.feed, head.recipe
    if any(feed.by_field(name) and then.config.get(name) != each for name, each in recipe.config.items()):
        return True
    if recipe.source or recipe.inputs:
        feeding = [each for each in then.reads or () if feed.by_read(each)]
        return any(reads.moved(feeding, recipe))
    found = reads.compare(head, recipe)
    data = [now for _, now in found.changed if now.kind not in {*OF_CODE, Kind.LIBRARY}]
    return bool(data or found.doubts or found.unrecorded) or recipe.config != head.recipe.config
