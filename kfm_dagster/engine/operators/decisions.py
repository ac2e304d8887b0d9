"""Decisions that an operator takes. Each is journalled with who took it and why."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.stages.commit import commit, refuse
from kfm_dagster.engine.stages.derive import Derived
from kfm_dagster.engine.stages.inputs import envelope_label, inherited_today
from kfm_dagster.engine.stages.judge import judge
from kfm_dagster.engine.stages.turn import Turn, new_turn
from kfm_dagster.engine.work import Definition, Result
from kfm_dagster.ledger import slots
from kfm_dagster.model import clock
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.model.journal import CONTROLS, Decided, Decision, Run, Waiting
from kfm_dagster.model.labels import combined
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.state import SlotState


@dataclass(frozen=True, slots=True)
class Asked:
    """Who asks for a decision, and why."""

    who: str
    reason: str
    run: Run = field(default_factory=Run)

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise UsageError("A decision needs a reason, for the record.")

    def to(self, action: Decision, subject: str | None = None) -> Decided:
        return Decided(
            action=action, who=self.who, reason=self.reason.strip(), at=clock.now(), subject=subject
        )


def invalidate(engine: Engine, targets: Sequence[Slot], asked: Asked) -> None:
    """Make the next run of each slot run its body. A run that is under way starts again."""
    with engine.session() as session, session.transaction():
        for slot in sorted(targets):
            _, state = slots.raise_fence(session, slot)
            engine.append(session, slot, state, asked.to("invalidate"))
    engine.deliver(targets)


def freeze(engine: Engine, dataset: str | None, asked: Asked) -> None:
    """Once this returns, no commit of a new publication is under way or can start."""
    _control(engine, asked.to("freeze", dataset))


def unfreeze(engine: Engine, dataset: str | None, asked: Asked) -> None:
    with engine.session() as session:
        freezes = [each.subject for each in slots.controls(session).standing if each.action == "freeze"]
    if dataset not in freezes:
        others = ", ".join(each or "everything" for each in freezes) or "nothing"
        raise Refused(f"There is no freeze on {dataset or 'everything'} to lift. Frozen now: {others}.")
    _control(engine, asked.to("unfreeze", dataset))


def override(engine: Engine, pipeline: str, until: datetime, asked: Asked) -> None:
    """Let a pipeline publish with its error budget spent, for a while."""
    if until <= clock.now():
        raise UsageError("An override must end in the future.")
    _control(engine, replace(asked.to("override", pipeline), until=until))


def _control(engine: Engine, decision: Decided) -> None:
    with engine.session() as session, session.transaction():
        engine.append(session, CONTROLS, slots.for_update(session, CONTROLS), decision)
    engine.deliver([CONTROLS])


def approve(engine: Engine, definition: Definition, slot: Slot, checksum: str | None, asked: Asked) -> Result:
    """Publish the held result. `checksum` is the one that the approver was shown, if any."""
    try:
        with new_turn(engine, definition, slot, asked.run) as turn:
            turn.lock()
            return _approve(turn, held_result(slot, turn.state, checksum), asked)
    finally:
        engine.deliver([slot])


def _approve(turn: Turn, waiting: Waiting, asked: Asked) -> Result:
    operation, definition = waiting.operation, turn.definition
    recipe = operation.recipe
    if recipe.mask != definition.mask_settings:
        raise Refused(f"The mask of {turn.slot} has changed since its result was held. Run it again first.")
    for read in recipe.inputs if turn.state.artifact != operation.artifact else ():
        if read.artifact and read.artifact.checksum in slots.state(turn.session, read.slot).revoked:
            raise Refused(
                f"The held result of {turn.slot} was built from a version of {read.slot} "
                f"that has been rolled back. Run it again first."
            )
    turn.set_recipe(recipe)
    turn.changes = (f"{asked.who} approved it",)
    # Labels that the held step saw only in declarations still count.
    flows = combined(
        [inherited_today(turn.session, definition, recipe), *(each.protection for each in recipe.inputs)]
    )
    label = envelope_label(turn.session, recipe)
    # An operator may change their mind about a result that they rejected.
    state = replace(
        turn.state, standing=tuple(each for each in turn.state.standing if each.action != "reject")
    )
    judgment = judge(turn.engine, definition, state, operation, flows, label)
    turn.protection = judgment.ruling.protection
    shown = {check.gate: check.verdict.message for check in waiting.checks}
    held = (check for check in judgment.checks if check.fails("hold"))
    unseen = any(not shown.get(each.gate, "").startswith(each.verdict.message.rstrip(".")) for each in held)
    if judgment.refusal and (
        judgment.refusal is Outcome.REJECTED or unseen or turn.protection != waiting.protection
    ):
        reason = refuse(turn, Derived(operation), judgment).attempt.reason
        raise Refused(
            f"Nothing was approved, since today's rules say otherwise than what was shown. {reason}"
        )
    approval = replace(
        asked.to("approve", operation.artifact.checksum),
        label=turn.protection.label,
        grounds=judgment.grounds,
    )
    granted = replace(state, standing=(*state.standing, approval), checks=judgment.checks)
    return commit(
        turn,
        Derived(operation),
        judge(turn.engine, definition, granted, operation, flows, label),
        approval=approval,
    )


def reject(engine: Engine, definition: Definition, slot: Slot, checksum: str | None, asked: Asked) -> None:
    """Turn the held result down. The same bytes are not held again."""
    with new_turn(engine, definition, slot, asked.run) as turn:
        turn.lock()
        waiting = held_result(slot, turn.state, checksum)
        with turn.transaction():
            turn.append(asked.to("reject", waiting.operation.artifact.checksum))
    engine.deliver([slot])


def held_result(slot: Slot, state: SlotState, checksum: str | None = None) -> Waiting:
    """The result that is held, or that an operator rejected and may yet approve."""
    waiting = state.waiting
    overruled = waiting and state.decisions("reject", waiting.operation.artifact.checksum)
    if waiting is None or not (waiting.outcome is Outcome.HELD or overruled):
        raise Refused(f"{slot} has no result that waits for approval. See: {slot.command('why')}")
    if checksum not in (None, waiting.operation.artifact.checksum):
        raise Refused(f"A newer result of {slot} has replaced {checksum}. Look at that one, and ask again.")
    return waiting
