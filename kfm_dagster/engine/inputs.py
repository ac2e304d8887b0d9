"""Which version of each upstream an operation reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.reader import Reader
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import InputsMoved
from kfm_dagster.model.keys import revision_id
from kfm_dagster.model.labels import Label, Protection, combined, strictest
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Input, Operation, Publication, Recipe, Slot
from kfm_dagster.model.shared_lists import once_for_each_list
from kfm_dagster.model.snapshots import parts
from kfm_dagster.model.state import SlotState


@dataclass(frozen=True, slots=True)
class Origin:
    """What a result is built from, and the protection that reaches it from there."""

    inputs: tuple[Input, ...]
    inherited: Protection
    envelope: Label | None

    @classmethod
    def of(cls, recipe: Recipe) -> "Origin":
        """For a recipe that has just been read."""
        return cls(recipe.all_inputs, inherited(recipe.all_inputs), recipe.care_label)


def read_inputs(session: Session, upstreams: Sequence[Upstream]) -> tuple[Input, ...]:
    latest = history.latest(session, (each.slot for each in upstreams if each.in_ledger))
    found = [as_input(each, latest.get(each.slot) if each.in_ledger else None) for each in upstreams]
    # Whoever names a slot only in `deps` may be after what its body did, and not after its value.
    acting = {
        each.slot
        for upstream, each in zip(upstreams, found, strict=True)
        if upstream.in_ledger and (not each.argument or not each.artifact or each.artifact.is_effect)
    }
    heads, states = history.head_operations(session, acting), slots.states_of(session, acting)
    return tuple(
        with_effect(each, heads.get(each.slot), states[each.slot], upstream.copied_to)
        if each.slot in states
        else each
        for upstream, each in zip(upstreams, found, strict=True)
    )


def with_effect(read: Input, head: Operation | None, state: SlotState, copied_to: str | None = None) -> Input:
    """An asset that writes a table and returns nothing has one checksum for ever, so its runs count."""
    effect = None
    if read.artifact and head and (read.artifact.is_effect or not read.argument):
        effect = head.effect if head.key == read.key else None
        if effect is None and read.artifact.is_effect:
            # In format 1, an effect that always runs keeps its key.
            effect = f"{read.key} {state.position if head.recipe.result else 0}"
    if copied_to and read.version and state.invalidations:
        # A forced copy may have mended the target, though the bytes are the same.
        effect = f"{effect or read.version} {state.invalidations}"
    behind = copied_to is not None and state.copy_is_behind(copied_to)
    return replace(read, effect=effect, unfinished=state.unfinished or behind)


def as_input(upstream: Upstream, latest: Publication | None) -> Input:
    own = latest.protection if latest else Protection()
    # A slot with no head passes on no data that a takedown could be about.
    protection = combined(
        [upstream.protection, own if latest and latest.artifact else replace(own, takedowns=())]
    )
    if upstream.read:
        return replace(upstream.read, protection=combined([protection, upstream.read.protection]))
    return Input(
        argument=upstream.argument,
        slot=upstream.slot,
        version=latest.artifact.checksum if latest and latest.artifact else upstream.version,
        artifact=latest.artifact if latest else None,
        sequence=latest.sequence if latest else 0,
        key=latest.key if latest else None,
        rejected=bool(latest and latest.rejected),
        behind=upstream.behind,
        unfinished=upstream.outdated,
        required=upstream.required,
        protection=protection,
    )


def _inherited(inputs: Sequence[Input]) -> Protection:
    return combined(each.protection for each in inputs)


inherited = once_for_each_list(_inherited, combined)


def origin_today(
    reader: Reader,
    definition: Definition,
    recipe: Recipe,
    *,
    at_least: Sequence[Protection] = (),
    instead_of: Operation | None = None,
    planned: Mapping[Slot, Publication] | None = None,
) -> Origin:
    """What flows to an earlier operation today. Inputs that are no longer a head keep their label.

    The envelope of the operation that it stands `instead_of` counts too. `planned` are heads to come.
    """
    latest = reader.latest(each.slot for each in recipe.all_inputs if each.artifact) | dict(planned or {})
    replaced = [each for each in recipe.all_inputs if not is_current(each, latest.get(each.slot))]
    inputs, states = [], reader.states(each.slot for each in replaced if each.artifact)
    for each in recipe.all_inputs:
        now = latest.get(each.slot) if each.artifact else None
        past = []
        if not is_current(each, now):
            past = [each.protection, states.get(each.slot, SlotState()).marked(each.sequence)]
        inputs.append(replace(each, protection=combined([*past, *([now.protection] if now else [])])))
    sources = [
        part for each in (recipe, instead_of and instead_of.recipe) if each for part in parts(each.source)
    ]
    named = {revision_id(each) for each in sources if each.envelope}
    # An envelope that came again may have brought a stricter label.
    sources += [each for each in reader.revisions(recipe.slot) if revision_id(each) in named] if named else []
    flows = combined([definition.declared_upstream, inherited(inputs), *at_least])
    return Origin(tuple(inputs), flows, strictest(*(each.care_label for each in sources)))


def is_current(read: Input, latest: Publication | None) -> bool:
    """Whether the version that was read is still its slot's head."""
    return bool(latest and read.artifact and read.artifact.same_content(latest.artifact))


def _why_waiting(inputs: Sequence[Input]) -> str:
    for each in inputs:
        if each.rejected:
            return f"It depends on {each.slot}, which fails today's gates. See: {each.slot.command('why')}"
        if each.unfinished and each.behind:
            return f"It depends on {each.slot}, which may still hold rows that were erased. Run that first."
        if each.unfinished:
            return f"It depends on {each.slot}, whose work is unfinished. Run that first."
    if missing := [each.slot for each in inputs if each.required and not each.version]:
        return (
            f"It waits for the rest of its window, since nothing is published for {listed(missing, 3)}. "
            "To build on what there is, give its mapping allow_nonexistent_upstream_partitions=True."
        )
    return ""


_waits = once_for_each_list(_why_waiting, lambda reasons: None if any(reasons) else "")


def why_waiting(inputs: Sequence[Input]) -> str | None:
    """Why nothing may be built on these inputs for now."""
    return _waits(inputs) or None


def recheck(slot: Slot, before: Sequence[Input], now: Sequence[Input]) -> None:
    """Start again if a label changed under the body, or something that the body reads by itself did."""

    def unpinned(inputs: Sequence[Input]) -> set[tuple[object, ...]]:
        # With the sequence number, a version that went away and came back is noticed too.
        return {
            (each.slot, each.effect or each.version, each.sequence, each.unfinished)
            for each in inputs
            if not each.is_pinned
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
