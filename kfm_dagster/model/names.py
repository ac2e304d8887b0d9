"""Naming things: slots in paths and object keys, and counts and times in messages."""

import hashlib
import re
from collections.abc import Sequence

from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.model.text import is_unicode

# Together, with a sink's name, they fit the 2,704 bytes of an entry in a Postgres index.
_PARTITION_BYTES, _NAME_BYTES = 2000, 500
LIMITS = (
    f"A partition key may have {_PARTITION_BYTES:,} bytes of UTF-8, and a dataset's or pipeline's name "
    f"{_NAME_BYTES}. None may hold a NUL."
)

_PLAIN = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")


def is_text(text: str) -> bool:
    """Whether both ledgers can hold it."""
    return "\0" not in text and is_unicode(text)


def check_limits(slot: Slot, pipeline: str) -> None:
    """Refuse names that one of the ledgers could not hold, so that a project can move between them."""
    for what, name, most in (
        ("dataset", slot.dataset, _NAME_BYTES),
        ("pipeline", pipeline, _NAME_BYTES),
        ("partition key", slot.partition, _PARTITION_BYTES),
    ):
        if not is_text(name):
            cause = "holds a NUL" if "\0" in name else "is not UTF-8"
        elif (size := len(name.encode())) > most:
            cause = f"has {size:,} bytes"
        else:
            continue
        raise UsageError(f"The {what} {name[:60]!r}{'...' * (len(name) > 60)} {cause}. {LIMITS}")


def path_segment(name: str) -> str:
    """One readable segment that no other name shares, even on a file system that ignores case."""
    if _PLAIN.fullmatch(name):
        return name
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:48]
    return f"{readable or '_'}.{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:16]}"


def slot_path(slot: Slot) -> str:
    """`<dataset>/<partition>`, with `_` for no partition."""
    return f"{path_segment(slot.dataset)}/{path_segment(slot.partition) if slot.partition else '_'}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds:.2f} s"


def listed(things: Sequence[object], most: int = 8) -> str:
    more = [f"{len(things) - most:,} more"] if len(things) > most else []
    *first, last = [*map(str, things[:most]), *more] or [""]
    return f"{', '.join(first)} and {last}" if first else last
