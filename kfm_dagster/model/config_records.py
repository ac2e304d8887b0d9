"""Config as it is recorded for a replay, without its secrets."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from kfm_dagster.model.secrets import holds_a_secret, names_a_secret

ENVIRONMENT, WITHHELD = "kfm/env", "kfm/withheld"
# Beside the fields of a record: what its run was given, in the form of run config.
GIVEN = "kfm/given"


def hide(name: str, value: Any, written: Any = None, also: Callable[[str], bool] = lambda _: False) -> Any:
    """JSON with a mark in place of each secret. `written` is the same config, as its run spelled it."""
    if isinstance(written, Mapping) and set(written) == {"env"} and not isinstance(value, dict):
        return {ENVIRONMENT: written["env"], "text": isinstance(value, str)}
    if isinstance(value, dict):
        given = written if isinstance(written, Mapping) else {}
        secret = name if names_a_secret(name) else ""
        return {key: hide(secret or key, item, given.get(key), also) for key, item in value.items()}
    if isinstance(value, list):
        items = written if isinstance(written, list) and len(written) == len(value) else [None] * len(value)
        return [hide(name, one, other, also) for one, other in zip(value, items, strict=True)]
    if isinstance(value, str) and (names_a_secret(name) or holds_a_secret(value) or also(value)):
        return {WITHHELD: True}
    return value


def restored(record: Any, today: Any) -> Any:
    """The recorded config, with its secrets taken from the environment and from today's config."""
    if isinstance(record, list):
        items = today if isinstance(today, list) and len(today) == len(record) else [None] * len(record)
        return [restored(*pair) for pair in zip(record, items, strict=True)]
    if not isinstance(record, Mapping):
        return record
    if ENVIRONMENT in record and (value := os.environ.get(record[ENVIRONMENT])) is not None:
        return value if record["text"] else int(value) if value.lstrip("-").isdigit() else bool(value)
    if ENVIRONMENT in record or WITHHELD in record:
        return today
    given = today if isinstance(today, Mapping) else {}
    return {key: restored(item, given.get(key)) for key, item in record.items() if key != GIVEN}
