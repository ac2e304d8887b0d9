"""The text of a slot's last error. It may quote a value, so it is kept where a purge can erase it."""

import traceback
from contextlib import suppress

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.model.labels import Protection
from kfm_dagster.model.records import Slot
from kfm_dagster.outbox.public import error_key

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
