"""Keep a `copy_to` resource, such as a warehouse, at each slot's head."""

import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kfm_dagster.engine import errors
from kfm_dagster.engine.admission import retry_policy
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.work import Result, Work
from kfm_dagster.engine.writer import Writer
from kfm_dagster.ledger import attempts, history, slots
from kfm_dagster.model import clock, failpoints
from kfm_dagster.model.errors import ArtifactDamaged, KfmError, LockLost, Outage, describe
from kfm_dagster.model.journal import Copied
from kfm_dagster.model.records import Outcome
from kfm_dagster.model.secrets import without_secrets
from kfm_dagster.model.state import SlotState
from kfm_dagster.store.codecs import table_library
from kfm_dagster.store.tables import collected


class CopyFailed(KfmError):
    """The `copy_to` resource did not take a head."""


def is_behind(engine: Engine, definition: Definition, state: SlotState) -> bool:
    """An invalidation asks for the copy too, since the target may have lost it."""
    if engine.branch or definition.copy_to is None or state.latest is None or state.latest.rejected:
        return False
    if state.copy_is_behind(definition.copy_to):
        return True
    if (copied := state.copied) is None:
        return False
    moved = definition.target is not None and copied.target != _target(engine, definition, create=False)
    return state.head is not None and (moved or copied.invalidations != state.invalidations)


def catch_up(writer: Writer, work: Work, result: Result) -> Result:
    """However the step ended, hand the head to the target if that lacks it. The slot is still locked."""
    definition = writer.definition
    if not (definition.copy_to and work.copy) or work.replay or writer.fence is None:
        return result
    state = slots.state(writer.session, writer.slot)
    if not is_behind(writer.engine, definition, state):
        return result
    event = Copied(
        run=writer.run,
        to=definition.copy_to,
        target=_target(writer.engine, definition, create=True),
        checksum=state.artifact.checksum if state.artifact else None,
        invalidations=state.invalidations,
    )
    _record(writer, event)
    failpoints.reached("copy.began")
    try:
        copy, policy = work.copy, retry_policy(writer, work, result.attempt.protection)
        writer.retrying(policy, lambda: copy(_value(writer, state)))
    except (Outage, LockLost):
        raise
    except Exception as error:
        return _failed(writer, result, error)
    failpoints.reached("copy.written")
    _record(writer, replace(event, ended=True))
    return result


def _record(writer: Writer, event: Copied) -> None:
    with writer.transaction() as state:
        writer.engine.append(
            writer.session, writer.slot, state, event, writer.definition.pipeline, announce=False
        )


def _target(engine: Engine, definition: Definition, *, create: bool) -> str:
    settings = {name: without_secrets(name, each) for name, each in (definition.target or {}).items()}
    return engine.store.keyed_digest(settings, create=create)


def _value(writer: Writer, state: SlotState) -> Any:
    """The head, with a lazy table collected. If none is left, an empty table like the last one."""
    if state.artifact:
        return collected(writer.engine.load(state.artifact))
    import pandas as pd

    last = next(each for each in reversed(history.of_slot(writer.session, writer.slot)) if each.artifact)
    made = history.operation(writer.session, last.key)
    assert made
    with suppress(ArtifactDamaged):
        if table_library(value := collected(writer.engine.load(made.artifact))):
            return value[:0]
    empty = pd.DataFrame(columns=[name for name, _ in made.profile.columns] if made.profile else [])
    if made.artifact.codec in ("polars", "polars.lazy"):
        import polars as pl

        return pl.from_pandas(empty)
    return empty


def _failed(writer: Writer, result: Result, cause: Exception) -> Result:
    """A step that has failed already reports its own error."""
    slot = writer.slot
    error = CopyFailed(
        f"The copy of {slot} to {writer.definition.copy_to} failed: {describe(cause)} The published "
        "version is untouched, and assets that have it in deps wait. See the cause with: "
        f"{slot.command('why')}. When that is mended, this makes the copy: {slot.command('materialize')}"
    )
    error.__cause__ = cause
    if not result.attempt.outcome.ok:
        return result
    errors.keep(writer.engine, slot, cause)
    attempt = replace(
        result.attempt,
        id=str(uuid.uuid4()),
        at=clock.now(),
        outcome=Outcome.FAILED,
        reason=str(error),
        body_ran=False,
        validated=None,
        saved_seconds=0.0,
        error_withheld=True,
    )
    attempts.add(writer.session, attempt)
    return replace(result, attempt=attempt, error=error)


def interrupted(result: Result, error: LockLost) -> Result:
    """A decision moved the head under the copy, so the slot starts again."""
    attempt = replace(result.attempt, outcome=Outcome.FAILED, reason=str(error))
    return replace(result, attempt=attempt, error=error)
