"""Bytes on their way into or out of the store, hashed as they pass."""

import errno
import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import partial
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
# For a larger write Linux takes larger blocks of memory, which in a virtual machine can cost twice the time.
_PIECE = 64 << 10
_WRITE_BACK = 16 << 20
# How far the hash may fall behind, so that neither thread waits for each hiccup of the other.
_BEHIND = 8 << 20


class Spool(Out):
    """Keeps what is written to it: in memory while that is small, and then in a file."""

    def __init__(self, temporary: Callable[[], Path], scratch: Path) -> None:
        self._temporary, self._scratch = temporary, scratch
        self._hash = blake3()
        self._file: BinaryIO = io.BytesIO()
        self._path: Path | None = None
        self._size = self._flushed = 0
        # Their threads start only for a file. One hashes and one starts the disk, while more is written.
        self._hasher, self._flusher = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        # The chunks that may not be hashed yet, by where they end.
        self._hashing: deque[tuple[int, Future[Any]]] = deque()

    def room(self) -> AbstractContextManager[Path]:
        return room(self._scratch)

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        # A large view is not copied. Its owner may change it afterwards, so it is hashed before this returns.
        borrowed = isinstance(data, memoryview) and data.c_contiguous and data.nbytes >= CHUNK
        chunk = data.cast("B").toreadonly() if borrowed else bytes(data)
        self._size += len(chunk)
        if self._size > _IN_MEMORY and isinstance(self._file, io.BytesIO):
            held = self._file.getvalue()
            self._path = self._temporary()
            self._file = self._path.open("x+b")
            self._file.write(held)
        if self._path:
            self._hashing.append((self._size, self._hasher.submit(self._hash.update, chunk)))
        else:
            self._hash.update(chunk)
        view = memoryview(chunk)
        self._file.writelines(view[at : at + _PIECE] for at in range(0, len(view), _PIECE))
        self._write_back()
        self._hash_up_to(self._size if borrowed else self._size - _BEHIND)
        return len(chunk)

    def copy(self, file: BinaryIO) -> None:
        """The kernel copies a large file, and what has arrived is hashed on another core."""
        start = self._size
        self.write(file.read(_IN_MEMORY + 1))
        if self._path:
            self._file.flush()
            while sent := _send(self._file, file, self._size - start):
                hashing = self._hasher.submit(self._hash_stored, self._size, self._size + sent)
                self._size += sent
                self._hashing.append((self._size, hashing))
                self._hash_up_to(self._size - 2 * _BEHIND)
                self._write_back()
            self._file.seek(self._size)
            file.seek(self._size - start)
        self.writelines(iter(partial(file.read, CHUNK), b""))

    def finish(self) -> tuple[str, bytes | Path]:
        """The checksum, and the bytes or the file that holds them."""
        self._hash_up_to(self._size)
        self._stop()
        with self._file as file:
            file.seek(0)
            return "blake3:" + self._hash.hexdigest(), self._path or file.read()

    def abandon(self) -> None:
        self._stop()
        if self._path:
            self._path.unlink(missing_ok=True)
        self._file.close()

    def _write_back(self) -> None:
        if self._size - self._flushed > _WRITE_BACK and hasattr(os, "posix_fadvise"):
            # This sets the disk to work now, which leaves little for the final fsync to wait for.
            span = self._flushed, self._size - self._flushed
            self._flusher.submit(os.posix_fadvise, self._file.fileno(), *span, os.POSIX_FADV_DONTNEED)
            self._flushed = self._size

    def _hash_stored(self, start: int, end: int) -> None:
        buffer = memoryview(bytearray(CHUNK // 4))
        while start < end:
            if not (count := os.preadv(self._file.fileno(), [buffer[: end - start]], start)):
                raise OSError(errno.EIO, "The store's temporary file was cut short", str(self._path))
            self._hash.update(buffer[:count].toreadonly())
            start += count

    def _hash_up_to(self, position: int) -> None:
        while self._hashing and self._hashing[0][0] <= position:
            self._hashing.popleft()[1].result()

    def _stop(self) -> None:
        self._hasher.shutdown()
        self._flusher.shutdown(cancel_futures=True)


def _send(target: BinaryIO, source: BinaryIO, offset: int) -> int:
    """Gives 0 where the system cannot do it. A fault of the disk shows again when the rest is written."""
    with suppress(OSError):
        return os.sendfile(target.fileno(), source.fileno(), offset, _BEHIND)
    return 0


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
