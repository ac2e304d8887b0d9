"""One file, byte for byte."""

import os
from collections.abc import Iterable
from pathlib import Path

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.store.codecs import Out


def write(value: Path, out: Out) -> None:
    if not value.is_file():
        raise NotStorable(
            "The Path is missing, or is neither a regular file nor a directory. Return one that still "
            "exists when the body has ended, or str(path) to store only the name."
        )
    before = value.stat()
    with value.open("rb") as file:
        out.copy(file)
    refuse_if_changed(value, before)


def refuse_if_changed(path: Path, before: os.stat_result) -> None:
    after = path.stat()
    if (before.st_ino, before.st_size, before.st_mtime_ns) != (
        after.st_ino,
        after.st_size,
        after.st_mtime_ns,
    ):
        raise NotStorable("A file changed while it was being stored. Finish writing it before returning it.")


def unpack(chunks: Iterable[bytes], destination: Path) -> None:
    with destination.open("xb") as file:
        file.writelines(chunks)
