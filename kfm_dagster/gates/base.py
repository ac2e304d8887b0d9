"""What the built-in gates share: their names, their error, and how they reach a table or a file."""

import json
import logging
import math
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

from kfm_dagster.model.errors import KfmError, UsageError
from kfm_dagster.model.gate import Candidate
from kfm_dagster.store.codecs import records, table_library

_MUTING = threading.RLock()


class GateError(KfmError):
    """A gate could not judge. This says nothing about the data, and still blocks it."""


class NotFinite(ValueError):
    """A document holds NaN or an infinity, which JSON does not have."""


def gate_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_]+", name):
        raise UsageError(f"{name!r} cannot name a gate. Use letters, digits and underscores.")
    return name


def table(value: Any, gate: str) -> Any:
    """The value as a pandas DataFrame, in which whole numbers stay whole beside nulls."""
    from kfm_dagster.store.tables import as_pandas, collected, with_whole_numbers

    value = collected(value)
    frame = with_whole_numbers(value) if table_library(value) in ("polars", "pyarrow") else as_pandas(value)
    if frame is None:
        raise GateError(f"The gate {gate} checks tables, and was given a {type(value).__name__}.")
    return frame


def absent(frame: Any, *columns: str | None) -> str:
    """A sentence naming those of the columns that the table lacks, or nothing."""
    names = [column for column in columns if column is not None and column not in frame.columns]
    return f"the table has no column {', '.join(names)}" if names else ""


def quotable(candidate: Candidate) -> bool:
    """Whether a message may name a group or a JSON key, which are values too."""
    return candidate._quotable and candidate.public and not candidate.guarded


def read_rules(path: Path) -> str:
    """The text of a file that holds a gate's rules."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_rules(path))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} is not JSON: {error}. Correct the file.") from None
    except RecursionError:
        raise UsageError(f"{path} nests too deeply to be read. Flatten it.") from None


def document(value: Any, gate: str) -> Any:
    """The value as JSON data. Raises ValueError if it does not parse, or a number is not finite."""
    if isinstance(value, Path) and value.is_file():
        value = value.read_bytes()
    if isinstance(value, bytes):
        value = json.loads(value)
    elif not (isinstance(value, dict | list | tuple) or records.family(type(value))):
        raise GateError(f"The gate {gate} checks JSON documents, and was given a {type(value).__name__}.")
    return _as_json(value)


def _as_json(value: Any) -> Any:
    """Tuples are arrays, and records objects. NaN would pass every limit, being neither above nor below."""
    if not isinstance(value, tuple):
        value = records.as_data(value)
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, Real | Decimal) and (value != value or value in (math.inf, -math.inf)):
        raise NotFinite
    return value


@contextmanager
def muted(library: str) -> Iterator[None]:
    """Keep a library's logs and warnings, which quote the data, from reaching anyone."""
    logger = logging.getLogger(library)
    with _MUTING, warnings.catch_warnings(action="ignore"):
        before = logger.handlers, logger.propagate
        logger.handlers, logger.propagate = [logging.NullHandler()], False
        try:
            yield
        finally:
            logger.handlers, logger.propagate = before
