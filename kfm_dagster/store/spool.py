"""Bytes on their way into or out of the store, hashed as they pass."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO

from blake3 import blake3

from kfm_dagster.model.errors import ArtifactDamaged
from kfm_dagster.model.records import Artifact
from kfm_dagster.store.codecs import Out
from kfm_dagster.store.copies import room

CHUNK = 1 << 20
_IN_MEMORY = 4 << 20
_THREADED = 8 << 20
_WRITE_BACK = 16 << 20


class Spool(Out):
    """Keeps what is written to it: in memory while that is small, and then in a file."""

    def __init__(self, temporary: Callable[[], Path], scratch: Path) -> None:
        self._temporary, self._scratch = temporary, scratch
        self._hash = blake3()
        self._file: BinaryIO = io.BytesIO()
        self._path: Path | None = None
        self._size = self._flushed = 0
        # Its thread starts only for a file, and hashes one chunk while the next is made and written.
        self._hasher = ThreadPoolExecutor(1)
        self._hashing: Future[Any] | None = None

    def room(self) -> AbstractContextManager[Path]:
        return room(self._scratch)

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        chunk = bytes(data)
        self._size += len(chunk)
        if self._size > _IN_MEMORY and isinstance(self._file, io.BytesIO):
            held = self._file.getvalue()
            self._path = self._temporary()
            self._file = self._path.open("xb")
            self._file.write(held)
        if self._hashing:
            self._hashing.result()
        if self._path:
            self._hashing = self._hasher.submit(self._hash.update, chunk)
        else:
            self._hash.update(chunk)
        self._file.write(chunk)
        if self._size - self._flushed > _WRITE_BACK and hasattr(os, "posix_fadvise"):
            # This sets the disk to work now, which leaves little for the final fsync to wait for.
            os.posix_fadvise(self._file.fileno(), self._flushed, 0, os.POSIX_FADV_DONTNEED)
            self._flushed = self._size
        return len(chunk)

    def finish(self) -> tuple[str, bytes | Path]:
        """The checksum, and the bytes or the file that holds them."""
        self._hasher.shutdown()
        with self._file as file:
            file.seek(0)
            return "blake3:" + self._hash.hexdigest(), self._path or file.read()

    def abandon(self) -> None:
        self._hasher.shutdown()
        if self._path:
            self._path.unlink(missing_ok=True)
        self._file.close()


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(CHUNK):
            yield chunk


def verified(chunks: Iterable[bytes], artifact: Artifact) -> Iterator[bytes]:
    """Pass the chunks on, and raise after the last one if they were not the artifact's."""
    # A pool of its own, because the library's shared one does not survive a fork.
    hasher = blake3(max_threads=min(os.cpu_count() or 1, 4) if artifact.size > _THREADED else 1)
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
