"""The text of a slot's last error. It may quote a value, so it is kept where a purge can erase it."""

import traceback
from contextlib import suppress

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.work import Result
from kfm_dagster.model.errors import Outage
from kfm_dagster.model.labels import Protection
from kfm_dagster.model.records import Slot
from kfm_dagster.outbox.public import error_key
from kfm_dagster.versioning.project import installed

_MOST_CHARACTERS = 20_000


def are_private(definition: Definition, protection: Protection) -> bool:
    """Behind a mask or in a protected area, even the body of a public dataset has protected values."""
    governed = definition.mask_settings or definition.rules.areas
    return bool(protection.guarded or protection.areas or protection.takedowns or governed)


def keep(engine: Engine, slot: Slot, error: BaseException) -> None:
    text = "".join(traceback.format_exception(error, limit=0))[-_MOST_CHARACTERS:]
    engine.store.private.put(error_key(slot), text.encode(errors="replace"), overwrite=True)


def last(engine: Engine, slot: Slot) -> str | None:
    with suppress(FileNotFoundError):
        return engine.store.private.read(error_key(slot)).decode().strip()
    return None


def reason(result: Result) -> str:
    """Why an attempt failed, if that was for one of our errors or for none."""
    return (
        str(result.error) if result.error and not isinstance(result.error, Outage) else result.attempt.reason
    )


def withheld(slot: Slot, error: Exception) -> str:
    """What a log may say of an error that may quote protected data: only where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not installed(each.filename)] or frames
    place = f" in {own[-1].name}, at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return (
        f"{type(error).__name__} was raised{place}. Its message may quote protected data, so it is not "
        f"logged. See it with: {slot.command('why')}"
    )


def is_of_a_service(error: Exception | None) -> bool:
    """Its message says all. A trace would add only the AWS library's, which can quote a credential."""
    cause = error.__cause__ if error else None
    return isinstance(error, Outage) or type(cause).__module__.startswith("botocore.")
