"""The versions of its inputs that an incremental body has yet to be given."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache, partial

from kfm_dagster.engine import previous
from kfm_dagster.engine.definition import Upstream
from kfm_dagster.engine.inputs import as_input
from kfm_dagster.ledger import history, journal, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Decided
from kfm_dagster.model.records import Artifact, Input, Operation, Outcome, Publication, Slot


def at_next(
    session: Session,
    outputs: Collection[Slot],
    upstreams: Sequence[Upstream],
    *,
    feeds: bool = False,
    again: bool = False,
    given: Sequence[Upstream] = (),
    from_first: Callable[[Artifact], bool] | None = None,
) -> Sequence[Upstream]:
    """Each upstream is `read` at the first version that the body has not had, unless that is its latest.

    A body that `feeds` an incremental one takes turns as that does. With `again`, a version whose result
    was rejected has another turn. With no head, it starts at the first version that `from_first` accepts.
    What this step has `given` it has had its turn, even if that moved no head.
    """
    heads = history.head_operations(session, outputs)
    # An optional output may have been left out of the last run.
    slot, head = max(heads.items(), key=lambda each: each[1].at, default=(next(iter(outputs)), None))
    if not (feeds or previous.is_used_by(head) if head else from_first):
        return upstreams
    seen = _by_place(head)
    for place, tried in _by_place(rejected(session, slot)).items():
        before = seen.get(place) or Input(argument=tried.argument, slot=tried.slot)
        seen[place] = replace(before, sequence=max(before.sequence, tried.sequence - 1)) if again else tried
    arguments = {argument for argument, _ in seen} if head else {each.argument for each in upstreams}
    asked = [
        each
        for each in upstreams
        if each.argument and each.argument in arguments and each.in_ledger
        if each.slot.dataset != slot.dataset
    ]
    latest, found = history.latest(session, (each.slot for each in asked)), {}
    turned_down = cache(partial(_turned_down, session, slot))
    recent = cache(partial(_since_last_body, session, slot))
    passed = {(each.argument, each.slot): each.read.sequence for each in given if each.read}
    for each in asked:
        had = seen.get((each.argument, each.slot)) or Input(argument=each.argument, slot=each.slot)
        had = replace(had, sequence=max(had.sequence, passed.get((each.argument, each.slot), 0)))
        if each.slot in latest and latest[each.slot].sequence > had.sequence + 1:
            if head:
                had = replace(had, sequence=max(had.sequence, _reached(session, had, recent())))
            if turned_down():
                had = replace(had, sequence=max(had.sequence, _reached(session, had, turned_down())))
            found[each] = _after(session, had, None if head else from_first)
    return [replace(each, read=found[each]) if found.get(each) else each for each in upstreams]


def rejected(session: Session, slot: Slot) -> Operation | None:
    """The slot's last result, if a gate rejected it."""
    waiting = slots.state(session, slot).waiting
    return waiting.operation if waiting and waiting.outcome is Outcome.REJECTED else None


def _since_last_body(session: Session, slot: Slot) -> list[tuple[Operation, datetime | None]]:
    """The last result that was first made here, and those that came again after it, with when."""
    kept: list[Publication] = []
    for each in (versions := history.of_slot(session, slot)):
        back = each.outcome is Outcome.ROLLED_BACK
        same = [at for at, one in enumerate(kept) if one.key == each.key] if back else []
        if same:
            del kept[same[-1] + 1 :]
        elif back and not each.artifact:
            kept.clear()
        else:
            kept.append(each)
    firsts = {each.key: each for each in reversed(versions)}
    found = []
    for each in reversed(kept):
        if operation := history.operation(session, each.key) if each.artifact else None:
            is_first = firsts[each.key] is each and not operation.branch
            found.append((operation, None if is_first else each.at))
            if is_first:
                break
    return found[::-1]


def _reached(session: Session, had: Input, recent: Sequence[tuple[Operation, datetime | None]]) -> int:
    """The input's version that the head stands for. A reused result names the one it was first made of."""
    every, place = history.of_slot(session, had.slot), (had.argument, had.slot)
    versions, reached = _standing(every), 0
    for operation, when in recent:
        if (read := _by_place(operation).get(place)) is None or read.artifact is None:
            continue
        if when is None:
            # A branch may get a version of production's later than a result that was made of it.
            found = (
                each.sequence for each in every if each.sequence >= read.sequence and each.key == read.key
            )
            reached = next(found, read.sequence)
            continue
        same = (
            each.sequence
            for each in versions
            if each.sequence >= reached and each.at <= when and read.artifact.same_content(each.artifact)
        )
        reached = next(same, reached)
    return reached


def _by_place(operation: Operation | None) -> dict[tuple[str, Slot], Input]:
    return {(each.argument, each.slot): each for each in operation.recipe.inputs} if operation else {}


def named(upstreams: Sequence[Upstream], branch: str | None) -> str | None:
    """What a step is given first, and how production can pass that over."""
    if (read := next((each.read for each in upstreams if each.read), None)) is None:
        return None
    said = f"It has yet to add version {read.sequence} of {read.slot}, which comes before the latest."
    purge = f"{read.slot.command('purge')} --checksum {read.version} --only --reason REASON"
    return said if branch else f"{said} If that can never be added, erase it: {purge}"


def _turned_down(session: Session, slot: Slot) -> list[tuple[Operation, datetime | None]]:
    """Its results before it was last rolled back for its own sake. What they were given stays out."""
    events = (each.entry.event for each in journal.entries(session, slot, kind="decided"))
    own = (
        each.at
        for each in events
        if isinstance(each, Decided) and each.action == "rollback" and not each.target
    )
    if (last := max(own, default=None)) is None:
        return []
    return [
        (operation, each.at if each.sequence > 1 or operation.branch else None)
        for each in history.of_slot(session, slot)
        if each.at <= last and each.outcome is not Outcome.ROLLED_BACK
        if (operation := history.operation(session, each.key))
    ]


def _after(session: Session, had: Input, from_first: Callable[[Artifact], bool] | None) -> Input | None:
    versions, state = history.of_slot(session, had.slot), slots.state(session, had.slot)
    bad = {each.artifact.checksum for each in versions if each.artifact and each.rejected} | set(
        state.revoked
    )
    good = [
        each
        for each in _standing(versions)
        if each.sequence > had.sequence and each.artifact
        if each.artifact.checksum not in bad and not state.decisions("purge", each.artifact.checksum)
        # A new table does not start with what was taken down or removed before it was made.
        if not from_first or (from_first(each.artifact) and not state.marked(each.sequence).takedowns)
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
        elif each.outcome is Outcome.ROLLED_BACK:
            kept = []
    return kept
