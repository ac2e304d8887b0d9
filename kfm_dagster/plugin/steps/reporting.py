"""Telling Dagster how slots ended: check results, partial successes and failures."""

import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import dagster as dg

from kfm_dagster.engine import errors
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.work import Definition, Result
from kfm_dagster.model.errors import KfmError, Outage, TransientError, is_quotable
from kfm_dagster.model.records import Check, Slot
from kfm_dagster.plugin.event_log import CHECKSUM
from kfm_dagster.plugin.steps import metadata
from kfm_dagster.versioning.project import installed

_MOST_NAMED = 5


def check_results(
    judged: Iterable[tuple[Slot, str | None, Check]],
) -> Iterator[tuple[str, dg.AssetCheckResult]]:
    """One result for each gate, from (slot, its head's checksum, check). A range shows its worst slot."""
    by_gate = defaultdict(list)
    for each in judged:
        by_gate[each[2].gate].append(each)
    for gate, found in by_gate.items():
        slot, head, check = min(
            found, key=lambda each: (each[2].verdict.passed, each[2].verdict.action == "warn")
        )
        verdict = check.verdict
        description = f"{slot}: {verdict.message or 'passed'}"
        if check.checksum != head:
            description += " (This is about a candidate that was not published.)"
        shown = {
            CHECKSUM: check.checksum,
            "kfm/partition": slot.partition or None,
            "kfm/failed_rows": verdict.failed_rows,
            "kfm/gate_error": check.error or None,
            "kfm/partitions_failed": sum(not c.verdict.passed for _, _, c in found)
            if len(found) > 1
            else None,
        }
        yield (
            gate,
            dg.AssetCheckResult(
                passed=verdict.passed,
                description=description,
                severity=dg.AssetCheckSeverity.WARN
                if verdict.action == "warn"
                else dg.AssetCheckSeverity.ERROR,
                metadata={name: value for name, value in shown.items() if value is not None},
            ),
        )


def materialization(engine: Engine, key: dg.AssetKey, result: Result) -> dg.AssetMaterialization:
    """One slot's head as an event of its own, for when no Output can carry it."""
    version = {
        "dagster/data_version": result.attempt.checksum or "",
        "dagster/data_version_is_user_provided": "true",
    }
    return dg.AssetMaterialization(
        key,
        partition=result.attempt.slot.partition or None,
        metadata=metadata.of_slot(engine, result),
        tags=version,
    )


def failure(definition: Definition, failed: Sequence[Result]) -> Exception:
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
    reasons = [
        str(each.error) if each.error and not isinstance(each.error, Outage) else each.attempt.reason
        for each in failed
    ]
    more = [f"{len(reasons) - _MOST_NAMED} more partitions failed."] if len(reasons) > _MOST_NAMED else []
    first = failed[0]
    raised = dg.Failure(
        "\n".join(reasons[:_MOST_NAMED] + more),
        metadata={
            "kfm/outcome": first.attempt.outcome.value,
            "kfm/reason": reasons[0],
            "kfm/key": first.attempt.key or "",
        },
        allow_retries=any(isinstance(result.error, TransientError | Outage) for result in failed),
    )
    # Dagster logs the whole chain, even the errors that `from None` hides.
    raised.__cause__ = None if private else first.error
    return raised


def _withheld(slot: Slot, error: Exception) -> Exception:
    """An error that says only where this one was raised, and that Dagster retries as it would this one."""
    if isinstance(error, dg.RetryRequested):
        return dg.RetryRequested(error.max_retries, error.seconds_to_wait)
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not installed(each.filename)] or frames
    place = f" in {own[-1].name}, at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return dg.Failure(
        f"{type(error).__name__} was raised{place}. Its message may quote protected data, so it is not "
        f"logged. See it with: {slot.command('why')}",
        allow_retries=error.allow_retries if isinstance(error, dg.Failure) else True,
    )
