"""While a pipeline's error budget is low, a backfill tries one partition before the rest."""

from contextlib import ExitStack

from kfm_dagster.engine.budgets import is_low
from kfm_dagster.engine.stages.turn import Turn
from kfm_dagster.ledger import tallies
from kfm_dagster.model.errors import Frozen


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
        if refusal := after_failed_canary(turn):
            return refusal
        turn.cleanup.enter_context(lock.pop_all())
    return None


def after_failed_canary(turn: Turn) -> Frozen | None:
    if not _needs_canary(turn):
        return None
    canary = tallies.first_failed(turn.session, turn.run.backfill or "", turn.slot.dataset)
    if canary is None or canary == turn.slot:
        return None
    return Frozen(
        f"{turn.slot} is frozen, and its published version is untouched: the error budget of pipeline "
        f"{turn.definition.pipeline} is low, and the backfill's canary {canary} failed. "
        f"Fix that, and start the backfill again. See: {canary.command('why')}"
    )


def _needs_canary(turn: Turn) -> bool:
    backfill = turn.run.backfill
    return bool(
        backfill
        and is_low(turn.engine, turn.session, turn.definition.pipeline)
        and not tallies.has_succeeded(turn.session, backfill, turn.slot.dataset)
    )
