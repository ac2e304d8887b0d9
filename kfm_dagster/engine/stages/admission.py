"""Whether new work may be done."""

import os
import shlex

from kfm_dagster.engine.budgets import binding_budget
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.stages.canary import after_failed_canary
from kfm_dagster.engine.stages.turn import Turn
from kfm_dagster.engine.work import Definition
from kfm_dagster.ledger import slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.errors import Frozen, Refused
from kfm_dagster.model.journal import Decided
from kfm_dagster.model.records import Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.telemetry.budget import Band

KILL_SWITCH = "KFM_KILL_SWITCH_ETL"


def kill_switch_is_set() -> bool:
    # An unknown value stops work: whoever set it meant something by it.
    return os.environ.get(KILL_SWITCH, "").strip().lower() not in ("", "0", "false", "no", "off")


def why_frozen(controls: SlotState, dataset: str) -> str | None:
    """Why the dataset is frozen and how to lift that, or None."""
    if kill_switch_is_set():
        return f"{KILL_SWITCH} is set. Unset it to go on"
    for decision in controls.decisions("freeze", None, dataset):
        command = Slot(dataset).command("unfreeze") if decision.subject else "kfm unfreeze"
        return f"{decision.who} froze it ({decision.reason}). To go on: {command} --reason REASON"
    return None


def override_of(controls: SlotState, pipeline: str) -> Decided | None:
    standing = controls.decisions("override", pipeline)
    return next((each for each in standing if each.until and each.until > clock.now()), None)


def spent_budget(engine: Engine, session: Session, controls: SlotState, pipeline: str) -> str | None:
    """Which budget stops the pipeline and how to get out, or None."""
    budget = binding_budget(engine, session, pipeline)
    if budget is None or budget.band is not Band.RED or override_of(controls, pipeline):
        return None
    return (
        f"the {budget.name} budget of pipeline {pipeline} is red, with {budget.bad} bad of {budget.events} "
        f"events. Wait for them to leave the window (see: kfm slo), or go on for a while: "
        f"kfm override {shlex.quote(pipeline)} --hours 4 --reason REASON"
    )


def must_wait(engine: Engine, session: Session, definition: Definition) -> str | None:
    """Why a run of the dataset could not publish now, or None."""
    controls = slots.controls(session)
    return why_frozen(controls, definition.dataset) or spent_budget(
        engine, session, controls, definition.pipeline
    )


def admit(turn: Turn, controls: SlotState, *, repair: bool = False) -> None:
    """Asked before the body, and again inside the commit. A `repair` builds the head's lost bytes again."""
    cause = why_frozen(controls, turn.slot.dataset)
    if not cause and (not repair or turn.protection.sovereignty):
        cause = spent_budget(turn.engine, turn.session, controls, turn.definition.pipeline)
    if cause:
        raise Frozen(f"{turn.slot} is frozen, and its published version is untouched: {cause}")
    if not turn.began and (refusal := after_failed_canary(turn)):
        raise refusal


def refuse_purged(slot: Slot, controls: SlotState, checksum: str) -> None:
    for decision in controls.decisions("purge", checksum):
        raise Refused(
            f"{slot} would bring back {checksum}, which {decision.who} purged ({decision.reason}). "
            "Change the source or the code, or allow these bytes again: "
            f"{slot.command('purge')} --checksum {checksum} --lift --reason REASON"
        )
