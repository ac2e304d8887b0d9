"""Bytes on their way into or out of the store, hashed as they pass."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from blake3 import blake3

from kfm_dagster.model.errors import ArtifactDamaged
from kfm_dagster.model.records import Artifact

CHUNK = 1 << 20
_IN_MEMORY = 4 << 20
_WRITE_BACK = 16 << 20


class Spool(io.RawIOBase):
    """Keeps what is written to it: in memory while that is small, and then in a file."""

    def __init__(self, temporary: Callable[[], Path]) -> None:
        self._temporary = temporary
        self._hash = blake3()
        self._file: BinaryIO = io.BytesIO()
        self._path: Path | None = None
        self._size = self._flushed = 0

    @property
    def checksum(self) -> str:
        return "blake3:" + self._hash.hexdigest()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        self._size += len(view)
        if self._size > _IN_MEMORY and isinstance(self._file, io.BytesIO):
            held = self._file.getvalue()
            self._path = self._temporary()
            self._file = self._path.open("xb")
            self._file.write(held)
        self._hash.update(view)
        self._file.write(view)
        if self._size - self._flushed > _WRITE_BACK and hasattr(os, "posix_fadvise"):
            # This sets the disk to work now, which leaves little for the final fsync to wait for.
            os.posix_fadvise(self._file.fileno(), self._flushed, 0, os.POSIX_FADV_DONTNEED)
            self._flushed = self._size
        return len(view)

    def finish(self) -> bytes | Path:
        with self._file as file:
            file.seek(0)
            return self._path or file.read()

    def abandon(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
        self._file.close()


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(CHUNK):
            yield chunk


def verified(chunks: Iterable[bytes], artifact: Artifact) -> Iterator[bytes]:
    """Pass the chunks on, and raise after the last one if they were not the artifact's."""
    hasher = blake3()
    for chunk in chunks:
        hasher.update(chunk)
        yield chunk
    if "blake3:" + hasher.hexdigest() != artifact.checksum:
        raise damaged(artifact, "does not match its checksum")


def damaged(artifact: Artifact, how: str) -> ArtifactDamaged:
    return ArtifactDamaged(
        f"Artifact {artifact.checksum} {how}. Materialize its asset again to rebuild it, "
        "or restore the store from a backup."
    )
