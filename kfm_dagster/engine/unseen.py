"""The versions of its inputs that an incremental body has yet to be given."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache, partial

from kfm_dagster.engine import previous
from kfm_dagster.engine.definition import Upstream
from kfm_dagster.engine.inputs import as_input
from kfm_dagster.ledger import history, journal, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Decided
from kfm_dagster.model.records import Input, Outcome, Publication, Slot


def at_next(session: Session, outputs: Collection[Slot], upstreams: Sequence[Upstream]) -> Sequence[Upstream]:
    """Each upstream is `read` at the first version that the body has not had, unless that is its latest."""
    heads = history.head_operations(session, outputs)
    # An optional output may have been left out of the last run.
    slot, head = max(heads.items(), key=lambda each: each[1].at, default=(None, None))
    if slot is None or head is None or not previous.is_used_by(head):
        return upstreams
    waiting = slots.state(session, slot).waiting
    # A version whose result was rejected has had its turn.
    last = waiting.operation if waiting and waiting.outcome is Outcome.REJECTED else head
    seen = {(each.argument, each.slot): each for each in last.recipe.inputs}
    arguments = {argument for argument, _ in seen if argument}
    asked = [
        each
        for each in upstreams
        if each.argument in arguments and each.in_ledger and each.slot.dataset != slot.dataset
    ]
    latest, found = history.latest(session, (each.slot for each in asked)), {}
    since = cache(partial(_turned_down, session, slot))
    for each in asked:
        had = seen.get((each.argument, each.slot)) or Input(argument=each.argument, slot=each.slot)
        if each.slot in latest and latest[each.slot].sequence > had.sequence + 1:
            found[each] = _after(session, had, since())
    return [replace(each, read=found[each]) if found.get(each) else each for each in upstreams]


def named(upstreams: Sequence[Upstream]) -> str | None:
    """What a step is given first, and how to pass that over."""
    if (read := next((each.read for each in upstreams if each.read), None)) is None:
        return None
    return (
        f"It has yet to add version {read.sequence} of {read.slot}, which comes before the latest. If that "
        f"can never be added, erase it: {read.slot.command('purge')} --checksum {read.version} --only "
        "--reason REASON"
    )


def _turned_down(session: Session, slot: Slot) -> datetime | None:
    """When the slot was last rolled back for its own sake. What it had been given by then stays out."""
    events = (each.entry.event for each in journal.entries(session, slot, kind="decided"))
    own = (
        each.at
        for each in events
        if isinstance(each, Decided) and each.action == "rollback" and not each.target
    )
    return max(own, default=None)


def _after(session: Session, had: Input, since: datetime | None) -> Input | None:
    versions, state = history.of_slot(session, had.slot), slots.state(session, had.slot)
    bad = {each.artifact.checksum for each in versions if each.artifact and each.rejected} | set(
        state.revoked
    )
    good = [
        each
        for each in _standing(versions)
        if each.sequence > had.sequence and each.artifact and not (since and each.at < since)
        if each.artifact.checksum not in bad and not state.decisions("purge", each.artifact.checksum)
    ]
    first = next(
        (each for each in good if each.artifact and not each.artifact.same_content(had.artifact)), None
    )
    if first is None or first.artifact is None:
        return None
    if all(
        first.artifact.same_content(each.artifact) for each in versions if each.sequence >= first.sequence
    ):
        return None
    return previous.marked(state, as_input(Upstream(argument=had.argument, slot=had.slot), first))


def _standing(versions: Sequence[Publication]) -> list[Publication]:
    """Without those that a rollback has passed over."""
    kept: list[Publication] = []
    for each in versions:
        if each.outcome is Outcome.ROLLED_BACK and each.artifact:
            same = [at for at, one in enumerate(kept) if each.artifact.same_content(one.artifact)]
            kept = kept[: same[-1] + 1] if same else [*kept, each]
        elif each.artifact:
            kept.append(each)
    return kept
