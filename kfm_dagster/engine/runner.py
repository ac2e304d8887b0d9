"""Taking a step's slots through the lifecycle, one by one, so that a failure in one loses no other."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import sqlalchemy as sa

from kfm_dagster.engine.budgets import objectives_of, recent_standing
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.lifecycle import operate
from kfm_dagster.engine.stages import snapshots
from kfm_dagster.engine.stages.canary import wait_for_canary
from kfm_dagster.engine.stages.retrying import declared_policy
from kfm_dagster.engine.stages.turn import new_turn
from kfm_dagster.engine.work import Result, Work
from kfm_dagster.ledger import history
from kfm_dagster.ledger.database import LedgerUnreachable
from kfm_dagster.model import faults
from kfm_dagster.model.errors import InputsMoved, LockLost
from kfm_dagster.model.records import Operation, Slot
from kfm_dagster.model.retries import Retry
from kfm_dagster.telemetry import tracing

# How often a slot starts from the top after it lost its lock or its inputs moved. This is no retry of a
# failure, so it applies to every label.
_STARTS = Retry(
    6, initial=0.1, maximum=5, classify=lambda error: isinstance(error, _Again | LedgerUnreachable)
)


class _Again(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


def run(engine: Engine, works: Sequence[Work], known_partitions: Collection[str] = ()) -> list[Result]:
    """Bring slots of one dataset up to date. A slot's error comes back in its result."""
    if len(works) > 1:
        works = [_in_backfill(work) for work in works]
    try:
        scan_error = _observe(engine, works, known_partitions)
        heads = _look_up_heads(engine, works)
        return [run_slot(engine, work, scan_error, heads.get(work.slot)) for work in works]
    finally:
        faults.reached("unlocked")
        # What is not delivered now stays in the outbox, so this must not hide how the slots ended.
        with suppress(LedgerUnreachable, LockLost, sa.exc.DBAPIError):
            engine.deliver([work.slot for work in works])
            if works and tracing.wants_metrics():
                _report_standing(engine, works[0].definition.pipeline)
        tracing.flush()
        faults.reached("delivered")


def _in_backfill(work: Work) -> Work:
    """A step over a range of partitions is a backfill, even if the orchestrator names none."""
    return replace(work, run=replace(work.run, backfill=work.run.backfill or work.run.id))


def _report_standing(engine: Engine, pipeline: str) -> None:
    with engine.session() as session:
        tracing.report_standing(recent_standing(engine, session, objectives_of(engine, pipeline)))


def _observe(engine: Engine, works: Sequence[Work], known: Collection[str]) -> Exception | None:
    """List the source once for all the slots. Its error waits until each slot's label has been tightened."""
    if not works or works[0].replay:
        return None
    definition = works[0].definition
    retry = declared_policy(engine, works[0], definition.protection)
    try:
        retry.call(lambda: snapshots.observe(engine, definition, [work.partition for work in works], known))
    except Exception as error:
        return error
    return None


def _look_up_heads(engine: Engine, works: Sequence[Work]) -> dict[Slot, Operation]:
    """What a range's duplicates will turn out to be, in bulk. Each is still confirmed under its lock."""
    if len(works) > 1:
        # The slots wait for a ledger that is away.
        with suppress(LedgerUnreachable, sa.exc.DBAPIError), engine.session() as session:
            return history.head_operations(session, (work.slot for work in works))
    return {}


def run_slot(
    engine: Engine, work: Work, scan_error: Exception | None = None, known: Operation | None = None
) -> Result:
    try:
        return _STARTS.call(lambda: _take_turn(engine, work, scan_error, known))
    except _Again as last:
        return last.result


def _take_turn(engine: Engine, work: Work, scan_error: Exception | None, known: Operation | None) -> Result:
    slot = work.slot
    with (
        tracing.span("kfm.operation", dataset=slot.dataset, partition=slot.partition),
        new_turn(engine, work.definition, slot, work.run) as turn,
    ):
        if known:
            turn.know(known)
        refusal = None
        try:
            refusal = None if work.replay else wait_for_canary(turn)
            result = operate(turn, work, scan_error)
        except BaseException as raised:
            # Behind a failed canary a duplicate still passes, and nothing else may burn the budget.
            error = refusal if refusal and isinstance(raised, Exception) else raised
            lost = turn.session.connection.invalidated and isinstance(error, sa.exc.DBAPIError)
            result = turn.failed(error)
            tracing.report(result.attempt, error)
            if not isinstance(error, Exception):
                raise
            if lost or isinstance(error, LockLost | InputsMoved):
                raise _Again(replace(result, error=error)) from None
            return replace(result, error=error)
        tracing.report(result.attempt)
        return result
