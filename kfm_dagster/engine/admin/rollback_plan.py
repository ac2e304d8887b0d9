"""Working out which heads a rollback moves, and where to. Nothing here writes."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from kfm_dagster.engine.definition import Upstream
from kfm_dagster.engine.inputs import read_inputs
from kfm_dagster.engine.previous import is_used_by
from kfm_dagster.engine.reads import SIBLING
from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.errors import NotPublished, Refused
from kfm_dagster.model.keys import recipe_key
from kfm_dagster.model.records import Operation, Publication, Slot
from kfm_dagster.model.state import SlotState


@dataclass(frozen=True, slots=True)
class Move:
    """With no `target`, the slot is left without a head. `behind` is the slot that takes this one with it."""

    slot: Slot
    state: SlotState
    target: Publication | None
    behind: Slot | None = None
    # The set of outputs that the head belongs to, which no run may publish again.
    bars: str | None = None

    @property
    def checksum(self) -> str | None:
        return self.target.artifact.checksum if self.target and self.target.artifact else None

    @property
    def revokes(self) -> str | None:
        """The head's checksum, unless the target has the same bytes."""
        replaced = self.state.artifact.checksum if self.state.artifact else None
        return None if replaced == self.checksum else replaced


@dataclass(frozen=True, slots=True)
class Plan:
    """`moves` are in order, upstream first. `left` are slots that have moved on since the run in question.

    `again` are the effects that it reaches, which cannot go back and must run again.
    """

    moves: dict[Slot, Move]
    left: list[Slot] = field(default_factory=list)
    again: list[Slot] = field(default_factory=list)

    @property
    def first(self) -> Slot:
        return next(iter([*self.moves, *self.again]))


def of_slot(session: Session, slot: Slot, sequence: int | None) -> Plan:
    state = slots.state(session, slot)
    if state.head and state.artifact and state.artifact.is_effect:
        operation = history.operation(session, state.head.key)
        inputs = sorted(
            {each.slot for each in (operation.recipe.all_inputs if operation else ()) if each.artifact}
        )
        instead = (
            f"Roll its input back instead, and it runs again: {inputs[0].command('rollback')} --downstream"
            if inputs
            else "Put right what it reads, and run it again."
        )
        raise Refused(
            f"{slot} returns nothing, so its work is elsewhere and has no earlier version. {instead}"
        )
    if sequence is None:
        if state.artifact is None:
            raise NotPublished(
                f"{slot} has no published version to take back. To bring one back, find its number with "
                f"{slot.command('history')} and give it as --to."
            )
        target = _last_good(session, slot, state, lambda each: _differ(session, each, state.latest))
    else:
        target = history.version(session, slot, sequence, None)
        if target is None or target.artifact is None:
            raise NotPublished(f"{slot} has no version {sequence}. See: {slot.command('history')}")
        if not _differ(session, target, state.latest):
            raise Refused(f"Version {sequence} of {slot} has the bytes that are published now.")
    moves = _with_outputs(session, Move(slot, state, target))
    for each in (each for each in moves.values() if each.state.artifact and each.state.artifact.is_effect):
        raise Refused(
            f"{slot} is made with {each.slot}, which returns nothing and so cannot go back. "
            "Put right what they read."
        )
    return Plan(moves)


def of_run(session: Session, run_id: str) -> Plan:
    """Take back what a run published, in each slot that still shows it."""
    moved, effects = defaultdict(list), {}
    for each in history.of_run(session, run_id):
        if each.artifact and each.artifact.is_effect:
            effects[each.slot] = each.key
        elif each.slot in moved or _changed_bytes(session, each):
            moved[each.slot].append(each)
    if not (moved or effects):
        raise NotPublished(f"Run {run_id} published nothing new, so there is nothing to take back.")
    plan = Plan({})
    for slot, latest in history.latest(session, effects).items():
        (plan.again if latest.key == effects[slot] else plan.left).append(slot)
    for slot, made in moved.items():
        first, last = made[0], made[-1]
        if any(_changed_bytes(session, each) for each in history.of_slot(session, slot, last.sequence)):
            plan.left.append(slot)
        else:
            state = slots.state(session, slot)
            target = _last_good(session, slot, state, lambda each, n=first.sequence: each.sequence < n)  # type: ignore[misc]
            plan.moves.update({} if slot in plan.moves else _with_outputs(session, Move(slot, state, target)))
    return plan


def with_downstream(session: Session, plan: Plan) -> Plan:
    """Also take back every head that was built from bytes which the plan revokes."""
    readers, effects, adding = defaultdict(list), {}, defaultdict[Slot, list[tuple[Slot, str]]](list)
    for dataset in slots.datasets(session):
        for slot, head in history.latest_of_dataset(session, dataset).items():
            operation = history.operation(session, head.key)
            for read in _reads(operation):
                readers[read].append(slot)
                adding[read[0]] += [(slot, read[1])] if operation and is_used_by(operation) else []
            if operation and operation.artifact.is_effect:
                effects[slot] = read_inputs(session, [Upstream(argument="", slot=slot)])[0].effect or ""
    moves, again = dict(plan.moves), dict.fromkeys(plan.again)
    bad = {(move.slot, move.revokes) for move in moves.values() if move.revokes}
    bad |= {(slot, effects[slot]) for slot in again}
    # An incremental reader keeps what it has read, so also the versions that the rollback passes over.
    for move in (each for each in plan.moves.values() if adding[each.slot]):
        later = history.of_slot(session, move.slot, move.target.sequence if move.target else 0)
        passed = {each.artifact.checksum for each in later if each.artifact} - {move.checksum}
        for slot in (slot for slot, read in adding[move.slot] if read in passed):
            readers[move.slot, move.revokes or ""].append(slot)
    while waiting := sorted({slot for read in bad for slot in readers.get(read, ())} - set(plan.moves)):
        # A slot with several bad inputs is planned again as each is found, and then goes after them.
        before = len(bad)
        for slot in waiting:
            if slot in effects:
                again[slot] = None
                bad.add((slot, effects[slot]))
                continue
            move = replace(_downstream_move(session, slot, bad, moves), behind=plan.first)
            together = _with_outputs(session, move)
            # An optional output's last good version may be far older than its body's.
            rivals = (
                _downstream_move(session, each, bad, moves)
                for each in together
                if each != slot and each in waiting
            )
            other_sets = (
                each.target
                for each in rivals
                if _outputs(session, each.target) != _outputs(session, move.target)
            )
            if any(_made_at(session, each) > _made_at(session, move.target) for each in other_sets):
                continue
            for each in together.values():
                if moves.get(each.slot) != each and each.slot not in plan.moves:
                    moves.pop(each.slot, None)
                    moves[each.slot] = each
        bad |= {(move.slot, move.revokes) for move in moves.values() if move.revokes}
        if len(bad) == before:
            break
    return Plan(moves, plan.left, list(again))


def _downstream_move(
    session: Session, slot: Slot, bad: set[tuple[Slot, str]], moves: dict[Slot, Move]
) -> Move:
    state = slots.state(session, slot)

    def clean(publication: Publication) -> bool:
        return not bad & _reads(history.operation(session, publication.key))

    # What was built from exactly the planned heads is right even if it was once revoked itself.
    for earlier in reversed(history.of_slot(session, slot)):
        reads = _reads(history.operation(session, earlier.key))
        planned = [moves[read].checksum == version for read, version in reads if read in moves]
        if planned and all(planned) and _usable(state, earlier) and not reads & bad:
            return Move(slot, state, earlier)
    return Move(slot, state, _last_good(session, slot, state, clean))


def _reads(operation: Operation | None) -> set[tuple[Slot, str]]:
    """What it was built from, but for its own slot and its body's other outputs."""
    inputs = (*operation.recipe.inputs, *operation.recipe.loaded) if operation else ()
    return {
        (each.slot, each.effect or "" if each.artifact.is_effect else each.artifact.checksum)
        for each in inputs
        if each.artifact and each.argument != SIBLING
    }


def _last_good(
    session: Session, slot: Slot, state: SlotState, fits: Callable[[Publication], bool]
) -> Publication | None:
    for each in reversed(history.of_slot(session, slot)):
        if (
            each.artifact
            and each.artifact.checksum not in state.revoked
            and _usable(state, each)
            and fits(each)
            and _good_together(session, state, each)
        ):
            return each
    return None


def _usable(state: SlotState, publication: Publication) -> bool:
    return publication.artifact is not None and not state.decisions("purge", publication.artifact.checksum)


def _changed_bytes(session: Session, publication: Publication) -> bool:
    return _differ(
        session, publication, history.version(session, publication.slot, publication.sequence - 1, None)
    )


def _differ(session: Session, one: Publication, other: Publication | None) -> bool:
    """Whether two versions have other bytes, in this output or in any that was made with it."""
    was, now = other.artifact if other else None, one.artifact
    if now is None or not now.same_content(was):
        return now is not None or was is not None
    made = {_outputs(session, each) for each in (one, other)}
    return len(made) > 1 and all(made)


def _made_at(session: Session, version: Publication | None) -> float:
    operation = history.operation(session, version.key) if version else None
    return operation.at.timestamp() if operation else 0.0


def _outputs(session: Session, version: Publication | None) -> tuple[tuple[str, str], ...]:
    operation = history.operation(session, version.key) if version else None
    return operation.outputs if operation else ()


def _good_together(session: Session, state: SlotState, version: Publication) -> bool:
    operation = history.operation(session, version.key)
    if operation is None or not operation.outputs:
        return True
    for dataset, checksum in operation.outputs:
        other = slots.state(session, Slot(dataset, version.slot.partition))
        if checksum in other.revoked or other.decisions("purge", checksum):
            return False
    return operation.identity not in state.revoked_sets


def _with_outputs(session: Session, move: Move) -> dict[Slot, Move]:
    """The move, and those that take its body's other outputs to the versions made with its target."""
    head = history.operation(session, move.state.head.key) if move.state.head else None
    wanted = _outputs(session, move.target)
    made = (*(head.outputs if head else ()), *wanted)
    bars = head.identity if head and head.outputs and not move.behind else None
    moves, stood_until = {move.slot: replace(move, bars=bars)}, move.target.at if move.target else clock.now()
    for slot in (
        Slot(dataset, move.slot.partition) for dataset in dict(made) if dataset != move.slot.dataset
    ):
        state = slots.state(session, slot)
        versions = (each for each in reversed(history.of_slot(session, slot)) if _usable(state, each))
        # One that was not made with the target goes to the version that stood beside it.
        fitting = (
            each
            for each in (versions if move.target else ())
            if (_outputs(session, each) == wanted if slot.dataset in dict(wanted) else each.at < stood_until)
        )
        if (target := next(fitting, None)) != state.latest or slot.dataset in dict(wanted):
            moves[slot] = Move(slot, state, target, move.behind, bars)

    def built_on(each: Move) -> int:
        operation = history.operation(session, each.target.key) if each.target else None
        return sum(read.argument == SIBLING for read in operation.recipe.loaded) if operation else 0

    return {each.slot: each for each in sorted(moves.values(), key=built_on)} if made else moves


def outdated(session: Session, plan: Plan) -> list[Slot]:
    """The slots that go back with an input, to a version that lacks what has come since from elsewhere."""
    found: dict[Slot, None] = {}
    for slot, move in ((slot, each) for slot, each in plan.moves.items() if each.behind):
        then = history.operation(session, move.target.key) if move.target else None
        now = history.operation(session, move.state.head.key) if move.state.head else None
        if then is None or now is None:
            found[slot] = None
            continue
        inputs = [each for each in then.recipe.inputs if each.artifact]
        latest = history.latest(session, (each.slot for each in inputs))
        heads = {each: version.artifact.checksum for each, version in latest.items() if version.artifact}
        heads |= {each: plan.moves[each].checksum or "" for each in latest if each in plan.moves}
        rest = {recipe_key(replace(each.recipe, inputs=())) for each in (then, now)}
        if len(rest) > 1 or any(
            each.slot in found or heads.get(each.slot) != each.version for each in inputs
        ):
            found[slot] = None
    return list(found)


def incremental(session: Session, reached: Collection[Slot]) -> list[Slot]:
    heads = history.head_operations(session, reached)
    return sorted(slot for slot, each in heads.items() if is_used_by(each))
