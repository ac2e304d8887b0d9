"""How slots end when the ledger or the store fails under them."""

import uuid
from collections.abc import Iterable
from dataclasses import replace

from kfm_dagster.engine.work import Result, Work
from kfm_dagster.model import clock
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.errors import Outage
from kfm_dagster.model.records import Outcome, Slot


def reason(slot: Slot, error: Outage) -> str:
    if error.committed:
        return error.saying(f"{slot} is published, but its copy_to target may be behind.")
    if error.in_doubt:
        return error.saying(
            f"A commit of {slot} got no answer, so it may have been published. "
            "The next run finds out, and publishes nothing twice."
        )
    return error.saying(f"Nothing was published for {slot}.")


def unrecorded(work: Work, error: Outage) -> Result:
    """The result of a slot that the outage kept from beginning, or from ending on record."""
    attempt = Attempt(
        id=str(uuid.uuid4()),
        slot=work.slot,
        pipeline=work.definition.pipeline,
        at=clock.now(),
        outcome=Outcome.FAILED,
        reason=reason(work.slot, error),
        run_id=work.run.id,
        replay=work.replay,
    )
    return Result(attempt=attempt, error=error)


def stopping(errors: Iterable[BaseException | None]) -> Outage | None:
    """The outage, if these errors show a service that is down. Each further slot would wait for it too."""
    for each in errors:
        if isinstance(each, Outage) and each.down:
            return type(each)(each.problem, each.repair, original=each.original, down=True)
    return None


def doubted(error: Outage, earlier: Iterable[BaseException | None]) -> Outage:
    """The error that ends a slot's starts. It keeps what an earlier start may have committed."""
    for each in earlier:
        if isinstance(each, Outage):
            error.in_doubt |= each.in_doubt
            error.committed |= each.committed
    return error


def during_copy(result: Result, error: Outage) -> Result:
    """The outage came after the step's own work. One that had failed already keeps its own error."""
    if not result.attempt.outcome.ok:
        return result
    error.committed = True
    attempt = replace(result.attempt, outcome=Outcome.FAILED, reason=reason(result.attempt.slot, error))
    return replace(result, attempt=attempt, error=error)
