"""Which version of each upstream an operation reads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from blake3 import blake3

from kfm_dagster.engine.work import Definition, Upstream
from kfm_dagster.ledger import history, revisions, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import InputsMoved
from kfm_dagster.model.labels import Label, Protection, combined
from kfm_dagster.model.records import Artifact, Input, Publication, Recipe, Slot
from kfm_dagster.model.revisions import revision_id

_NONE = Artifact(f"blake3:{blake3(b'null').hexdigest()}", 4, "json")


def read_inputs(session: Session, upstreams: Sequence[Upstream]) -> tuple[Input, ...]:
    latest = history.latest(session, (each.slot for each in upstreams if each.in_ledger))
    found = (as_input(each, latest.get(each.slot) if each.in_ledger else None) for each in upstreams)
    return tuple(_with_effect(session, each) if _NONE.same_content(each.artifact) else each for each in found)


def _with_effect(session: Session, read: Input) -> Input:
    """An asset that writes a table and returns nothing has one checksum for ever, so its runs count."""
    operation = history.operation(session, read.key)
    always_runs = operation is not None and operation.recipe.result is not None
    return replace(
        read, effect=f"{read.key} {slots.state(session, read.slot).position if always_runs else 0}"
    )


def as_input(upstream: Upstream, latest: Publication | None) -> Input:
    protection = combined([upstream.protection, latest.protection if latest else Protection()])
    if upstream.read:
        return replace(upstream.read, protection=combined([protection, upstream.read.protection]))
    return Input(
        argument=upstream.argument,
        slot=upstream.slot,
        version=latest.artifact.checksum if latest and latest.artifact else upstream.version,
        artifact=latest.artifact if latest else None,
        sequence=latest.sequence if latest else 0,
        key=latest.key if latest else None,
        protection=protection,
    )


def inherited(inputs: Sequence[Input]) -> Protection:
    return combined(each.protection for each in inputs)


def inherited_today(
    session: Session,
    definition: Definition,
    recipe: Recipe,
    planned: Mapping[Slot, Publication] | None = None,
) -> Protection:
    """What flows from an earlier operation's inputs. Bytes that are no longer a head keep their label."""
    latest = history.latest(session, (each.slot for each in recipe.inputs if each.artifact)) | dict(
        planned or {}
    )
    found = [definition.declared_upstream]
    for each in recipe.inputs:
        now = latest.get(each.slot) if each.artifact else None
        if now:
            found.append(now.protection)
        if not (now and each.artifact and each.artifact.same_content(now.artifact)):
            found.append(each.protection)
    return combined(found)


def envelope_label(session: Session, recipe: Recipe) -> Label | None:
    """The label of the recipe's envelope as it stands today."""
    if recipe.source is None or recipe.envelope is None:
        return None
    known = revisions.find(session, recipe.slot, revision_id(recipe.source))
    return (known.revision.envelope or recipe.envelope if known else recipe.envelope).care_label


def recheck(slot: Slot, before: Sequence[Input], now: Sequence[Input]) -> None:
    """Start again if a label changed under the body, or something that the body reads by itself did."""

    def unpinned(inputs: Sequence[Input]) -> set[tuple[Slot, str | None, int]]:
        # With the sequence number, a version that went away and came back is noticed too.
        return {
            (each.slot, each.effect or each.version, each.sequence) for each in inputs if not each.argument
        }

    if inherited(before) != inherited(now) or unpinned(before) != unpinned(now):
        raise InputsMoved(
            f"The dependencies of {slot} kept changing while it ran. Run it when they have settled."
        )


def superseded(session: Session, ours: Recipe, heads: Recipe) -> bool:
    """Whether the head was built from a newer version of some input than `ours` was."""
    theirs = {(each.argument, each.slot): each for each in heads.inputs if each.artifact}
    pairs = [(each, theirs.get((each.argument, each.slot))) for each in ours.inputs if each.artifact]
    differing = [(mine, other) for mine, other in pairs if other and other.version != mine.version]
    latest = history.latest(session, (mine.slot for mine, _ in differing))
    return any(
        other.sequence > mine.sequence
        or (mine.slot in latest and latest[mine.slot].artifact == other.artifact)
        for mine, other in differing
    )
