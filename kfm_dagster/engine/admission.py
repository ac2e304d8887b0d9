"""Whether new work may be done: freezes, error budgets, the canary of a backfill, and retries."""

import os
import shlex
from contextlib import ExitStack
from dataclasses import replace

from kfm_dagster.engine.budgets import binding_budget, is_low
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.work import Work
from kfm_dagster.engine.writer import Writer
from kfm_dagster.ledger import statistics
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.errors import Frozen, Refused
from kfm_dagster.model.journal import Decided
from kfm_dagster.model.labels import Protection
from kfm_dagster.model.records import Slot
from kfm_dagster.model.retries import Retry
from kfm_dagster.model.state import SlotState
from kfm_dagster.telemetry.budget import Band

KILL_SWITCH = "KFM_KILL_SWITCH_ETL"


def kill_switch_is_set() -> bool:
    # An unknown value stops work: whoever set it meant something by it.
    return os.environ.get(KILL_SWITCH, "").strip().lower() not in ("", "0", "false", "no", "off")


def why_frozen(controls: SlotState, dataset: str, *, isolated: bool = False) -> str | None:
    """Why the dataset is frozen and how to lift that, or None."""
    if kill_switch_is_set() and not isolated:
        return f"{KILL_SWITCH} is set. Unset it to go on"
    for decision in controls.decisions("freeze", None, dataset):
        command = Slot(dataset).command("unfreeze") if decision.subject else "kfm unfreeze"
        return f"{decision.who} froze it ({verbatim(decision.reason)}). To go on: {command} --reason REASON"
    return None


def override_of(controls: SlotState, pipeline: str) -> Decided | None:
    standing = controls.decisions("override", pipeline)
    return next((each for each in standing if each.until and each.until > clock.now()), None)


def spent_budget(engine: Engine, session: Session, controls: SlotState, definition: Definition) -> str | None:
    """Which budget stops the dataset's pipeline and how to get out, or None."""
    budget, pipeline = binding_budget(engine, session, definition), definition.pipeline
    if budget is None or budget.band is not Band.RED or override_of(controls, pipeline):
        return None
    return (
        f"the {budget.name} budget of pipeline {pipeline} is red, with {budget.bad} bad of {budget.events} "
        f"events. Wait for them to leave the window (see: kfm slo), or go on for a while: "
        f"kfm override {shlex.quote(pipeline)} --hours 4 --reason REASON"
    )


def why_stopped(
    engine: Engine, session: Session, controls: SlotState, definition: Definition, *, repair: bool = False
) -> str | None:
    """Why the dataset may publish nothing new now, or None. No budget stops the `repair` of a head."""
    freeze = why_frozen(controls, definition.dataset, isolated=engine.isolated)
    return freeze or (None if repair else spent_budget(engine, session, controls, definition))


def frozen(slot: Slot, cause: str) -> Frozen:
    return Frozen(f"{slot} is frozen, and its published version is untouched: {cause}")


def refuse_purged(slot: Slot, controls: SlotState, checksum: str) -> None:
    for decision in controls.decisions("purge", checksum):
        raise Refused(
            f"{slot} would bring back {checksum}, which {decision.who} purged ({verbatim(decision.reason)}). "
            "Change the source or the code, or allow these bytes again: "
            f"{slot.command('purge')} --checksum {checksum} --lift --reason REASON"
        )


def declared_policy(engine: Engine, work: Work, protection: Protection) -> Retry:
    explicit = work.definition.retry or engine.retry
    if work.retried_outside or (protection.guarded and not explicit):
        return Retry(1)
    return explicit or Retry()


def retry_policy(writer: Writer, work: Work, protection: Protection) -> Retry:
    """The declared policy, with half its attempts while the error budget is low."""
    retry = declared_policy(writer.engine, work, protection)
    low = retry.attempts > 1 and is_low(writer.engine, writer.session, writer.definition)
    return replace(retry, attempts=(retry.attempts + 1) // 2) if low else retry


def wait_for_canary(writer: Writer) -> Frozen | None:
    """While the error budget is low, let a backfill's partitions in one at a time until one succeeds.

    Gives the refusal if one has failed. Call it before taking any other lock.
    """
    if not _needs_canary(writer):
        return None
    with ExitStack() as lock:
        name = f"the canary of {writer.slot.dataset} in {writer.run.backfill}"
        lock.enter_context(writer.session.locked([name], writer.engine.lock_timeout))
        refusal = after_failed_canary(writer)
        if refusal is None and _needs_canary(writer):
            writer.cleanup.enter_context(lock.pop_all())
        return refusal


def after_failed_canary(writer: Writer) -> Frozen | None:
    if not _needs_canary(writer):
        return None
    canary = statistics.first_failed(writer.session, writer.run.backfill or "", writer.slot.dataset)
    if canary is None or canary == writer.slot:
        return None
    return frozen(
        writer.slot,
        f"the error budget of pipeline {writer.definition.pipeline} is low, and the backfill's canary "
        f"{canary} failed. Fix that, and start the backfill again. See: {canary.command('why')}",
    )


def _needs_canary(writer: Writer) -> bool:
    backfill = writer.run.backfill
    return bool(
        backfill
        and is_low(writer.engine, writer.session, writer.definition)
        and not statistics.has_succeeded(writer.session, backfill, writer.slot.dataset)
    )
