"""Rotating a JSON Lines file beside its writers. No line is lost: the older ones go to a gzip file."""

import gzip
import os
import re
import shutil
from datetime import UTC
from functools import partial
from pathlib import Path

from filelock import lock_descriptor

from kfm_dagster.model import clock
from kfm_dagster.outbox.sinks.json_lines import append_lines
from kfm_dagster.store.local import sync

ROTATES_AT = 1 << 18
_SAME_START = 12
_STAMP = r"\.\d{8}T\d{6}\.\d{6}Z"


def due(path: Path) -> int:
    """The file's size if it is to be rotated, and else 0."""
    size = path.stat().st_size if path.is_file() else 0
    return size if size >= ROTATES_AT else 0


def archives(path: Path, ending: str = ".gz") -> list[Path]:
    """Oldest first."""
    path = path.resolve()
    pattern = re.compile(re.escape(path.name) + _STAMP + re.escape(ending))
    beside = path.parent.iterdir() if path.parent.is_dir() else ()
    return sorted(each for each in beside if pattern.fullmatch(each.name))


def rotate(path: Path) -> None:
    """It also finishes a rotation that was interrupted. Only one may run at a time."""
    path = path.resolve()
    aside = f"{path}.{clock.now().astimezone(UTC):%Y%m%dT%H%M%S.%f}Z"
    if due(path) and not (Path(aside).exists() or Path(f"{aside}.gz").exists()):
        with path.open("rb") as file:
            # This takes away what a killed writer left of a line, which starts like the others.
            append_lines(path, b"", file.read(_SAME_START))
            # A writer who opened the file before this sees, under the lock, that its name is gone.
            lock_descriptor(file.fileno(), poll_interval=0.001)
            path.rename(aside)
    for plain in archives(path, ""):
        opener = partial(os.open, mode=plain.stat().st_mode & 0o660)
        with plain.open("rb") as lines, open(f"{plain}.gz", "wb", opener=opener) as out:
            with gzip.GzipFile(fileobj=out, mode="wb", compresslevel=6) as packed:
                shutil.copyfileobj(lines, packed)
            out.flush()
            os.fsync(out.fileno())
        sync(path.parent)
        plain.unlink()
