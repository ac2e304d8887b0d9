"""The error that a step raises for the slots that failed."""

from collections.abc import Sequence

import dagster as dg

from kfm_dagster.engine import errors
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.work import Result
from kfm_dagster.model.errors import KfmError, Outage, TransientError, is_quotable
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.plugin.hints import with_jobs

_MOST_NAMED = 5


def failure(
    definition: Definition, failed: Sequence[Result], io_manager_key: str = "io_manager"
) -> Exception:
    """A body's own error is raised as it is, unless the data is protected. Ours become failures."""
    private = any(errors.are_private(definition, each.attempt.protection) for each in failed)
    for result in failed:
        if private and result.error and not is_quotable(result.error):
            return _withheld(result.attempt.slot, result.error)
        if result.error and not isinstance(result.error, KfmError):
            if len(failed) > 1:
                result.error.add_note(
                    f"This is the error of {result.attempt.slot}. {len(failed)} partitions failed."
                )
            return result.error
    reasons = [errors.reason(each) for each in failed]
    # A service that is down ends a range.
    down = (
        number for number, each in enumerate(failed, 1) if isinstance(each.error, Outage) and each.error.down
    )
    tried = next(down, len(failed))
    named = min(tried, _MOST_NAMED)
    counts = {"failed": tried - named, "not tried": len(failed) - tried}
    more = [f"Further partitions {fate}: {count}." for fate, count in counts.items() if count]
    first = failed[0]
    # One checksum cannot answer for several outputs.
    held = {
        each.attempt.slot: each.checks[0].checksum
        for each in failed
        if each.attempt.outcome is Outcome.HELD and each.checks and len(definition.find_outputs()) < 2
    }
    raised = dg.Failure(
        with_jobs("\n".join(reasons[:named] + more), io_manager_key=io_manager_key, held=held),
        metadata={
            "kfm/outcome": first.attempt.outcome.value,
            "kfm/reason": reasons[0],
            "kfm/key": first.attempt.key or "",
        },
        allow_retries=any(isinstance(result.error, TransientError | Outage) for result in failed),
    )
    # Dagster logs the whole chain, even the errors that `from None` hides.
    raised.__cause__ = None if private or errors.is_of_a_service(first.error) else first.error
    return raised


def _withheld(slot: Slot, error: Exception) -> Exception:
    """An error that says only where this one was raised, and that Dagster retries as it would this one."""
    if isinstance(error, dg.RetryRequested):
        return dg.RetryRequested(error.max_retries, error.seconds_to_wait)
    return dg.Failure(
        errors.withheld(slot, error),
        allow_retries=error.allow_retries if isinstance(error, dg.Failure) else True,
    )
