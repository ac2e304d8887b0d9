"""Whether new work may be done, and how often it is tried."""

import os
import shlex
from contextlib import ExitStack
from dataclasses import replace

from kfm_dagster.engine.budgets import objectives_of, recent_standing
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.turn import Turn
from kfm_dagster.engine.work import Definition
from kfm_dagster.ledger import slots, tallies
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.errors import Frozen, Refused
from kfm_dagster.model.journal import Decided
from kfm_dagster.model.records import Slot
from kfm_dagster.model.retries import Retry
from kfm_dagster.model.state import SlotState
from kfm_dagster.telemetry.budget import Band, Budget

KILL_SWITCH = "KFM_KILL_SWITCH_ETL"


def kill_switch_is_set() -> bool:
    # An unknown value stops work: whoever set it meant something by it.
    return os.environ.get(KILL_SWITCH, "").strip().lower() not in ("", "0", "false", "no", "off")


def freeze(controls: SlotState, dataset: str) -> str | None:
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
    budget = _binding(engine, session, pipeline)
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
    return freeze(controls, definition.dataset) or spent_budget(
        engine, session, controls, definition.pipeline
    )


def admit(turn: Turn, controls: SlotState, *, repair: bool = False) -> None:
    """Asked before the body, and again inside the commit. A `repair` builds the head's lost bytes again."""
    cause = freeze(controls, turn.slot.dataset)
    if not cause and (not repair or turn.protection.sovereignty):
        cause = spent_budget(turn.engine, turn.session, controls, turn.definition.pipeline)
    if cause:
        raise _frozen(turn, cause)
    if not turn.began and _needs_canary(turn) and (refusal := _after_failed_canary(turn)):
        raise refusal


def wait_for_canary(turn: Turn) -> Frozen | None:
    """Let a backfill's partitions in one at a time until one succeeds. Gives the refusal if one has failed.

    Call it before taking any other lock.
    """
    if not _needs_canary(turn):
        return None
    with ExitStack() as lock:
        name = f"the canary of {turn.slot.dataset} in {turn.run.backfill}"
        lock.enter_context(turn.session.locked([name], turn.engine.lock_timeout))
        if not _needs_canary(turn):
            return None
        if refusal := _after_failed_canary(turn):
            return refusal
        turn.held.enter_context(lock.pop_all())
    return None


def refuse_purged(slot: Slot, controls: SlotState, checksum: str) -> None:
    for decision in controls.decisions("purge", checksum):
        raise Refused(
            f"{slot} would bring back {checksum}, which {decision.who} purged ({decision.reason}). "
            "Change the source or the code, or allow these bytes again: "
            f"{slot.command('purge')} --checksum {checksum} --lift --reason REASON"
        )


def retry_policy(turn: Turn, *, retried_outside: bool) -> Retry:
    explicit = turn.definition.retry or turn.engine.retry
    if retried_outside or (turn.protection.guarded and not explicit):
        return Retry(1)
    retry = explicit or Retry()
    return replace(retry, attempts=(retry.attempts + 1) // 2) if _is_low(turn) else retry


def _binding(engine: Engine, session: Session, pipeline: str) -> Budget | None:
    if engine.objectives and (objectives := objectives_of(engine, pipeline)).enforce_after:
        return recent_standing(engine, session, objectives).binding
    return None


def _is_low(turn: Turn) -> bool:
    budget = _binding(turn.engine, turn.session, turn.definition.pipeline)
    return budget is not None and budget.band is not Band.GREEN


def _needs_canary(turn: Turn) -> bool:
    backfill = turn.run.backfill
    return bool(
        backfill and _is_low(turn) and not tallies.has_succeeded(turn.session, backfill, turn.slot.dataset)
    )


def _after_failed_canary(turn: Turn) -> Frozen | None:
    canary = tallies.first_failed(turn.session, turn.run.backfill or "", turn.slot.dataset)
    if canary is None or canary == turn.slot:
        return None
    return _frozen(
        turn,
        f"the error budget of pipeline {turn.definition.pipeline} is low, and the backfill's canary "
        f"{canary} failed. Fix that, and start the backfill again. See: {canary.command('why')}",
    )


def _frozen(turn: Turn, cause: str) -> Frozen:
    return Frozen(f"{turn.slot} is frozen, and its published version is untouched: {cause}")
