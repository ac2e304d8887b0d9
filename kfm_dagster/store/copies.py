"""The local copies through which users read files and directories.

Every load gets a real copy, since a write through a link would reach the store. A process keeps its
copies in one folder and holds a lock on it, so that later processes can tell when to remove it.
"""

import glob
import os
import shutil
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PosixPath
from typing import TypeVar

from filelock import lock_descriptor

from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Artifact
from kfm_dagster.store.local import PRIVATE, make_folder

T = TypeVar("T")

# A copy whose Path was dropped may still be in use by name, so the latest ones stay, up to this size.
SPARE_BYTES = 1 << 30
_LEAST_BYTES = 4 << 20

_lock = threading.Lock()
_folders: dict[tuple[int, Path], Path] = {}
_dropped: deque[tuple[int, Path, int]] = deque()


class LocalCopy(PosixPath):
    """Unlike a plain Path, it can be watched for the moment when its last user drops it."""


def make_copy(scratch: Path, artifact: Artifact, fill: Callable[[Path], None]) -> Path:
    with _lock:
        _trim()
        folder = _own_folder(scratch) / f"{artifact.checksum.partition(':')[2]}.{uuid.uuid4().hex[:12]}"
    folder.mkdir()
    path = LocalCopy(folder, safe_name(artifact.name))
    try:
        fill(path)
        for each in (path, *path.rglob("*")):
            if each.is_file():
                each.chmod(each.stat().st_mode & 0o555)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(path, _dropped.append, (os.getpid(), folder, max(artifact.size, _LEAST_BYTES)))
    return path


def held_by(value: T, copy: Path) -> T:
    """Keep the copy for as long as the value, which may still read it. Not every value can be watched."""
    with suppress(TypeError):
        weakref.finalize(value, id, copy)
    return value


def make_scratch_folder(scratch: Path) -> Path:
    """An empty folder. If this process dies before it removes that, a later one does."""
    with _lock:
        folder = _own_folder(scratch) / f"step.{uuid.uuid4().hex[:12]}"
    folder.mkdir()
    return folder


@contextmanager
def room(scratch: Path) -> Iterator[Path]:
    folder = make_scratch_folder(scratch)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def erase_copies(scratch: Path, checksum: str) -> None:
    # Path.glob fails if another process sweeps a folder away meanwhile.
    for folder in glob.glob(f"copies/*/{checksum.partition(':')[2]}.*", root_dir=scratch):  # noqa: PTH207
        with suppress(FileNotFoundError):
            shutil.rmtree(scratch / folder)


def sweep(scratch: Path) -> None:
    """Remove the copies of processes that have ended."""
    with suppress(FileNotFoundError):
        guard = _locked(scratch / "copies")
        try:
            _remove_unused(scratch / "copies")
        finally:
            os.close(guard)


def _remove_unused(root: Path) -> None:
    for other in root.iterdir():
        with suppress(OSError):
            os.close(_locked(other, blocking=False))
            shutil.rmtree(other)


def _trim() -> None:
    spare = sum(size for _, _, size in _dropped.copy())
    while spare > SPARE_BYTES and len(_dropped) > 1:
        process, folder, size = _dropped.popleft()
        spare -= size
        if process == os.getpid():
            shutil.rmtree(folder, ignore_errors=True)


def _own_folder(scratch: Path) -> Path:
    folder = _folders.get((os.getpid(), scratch))
    if folder and folder.is_dir():
        return folder
    root = scratch / "copies"
    with suppress(OSError):
        make_folder(root, PRIVATE)
    if not os.access(root, os.W_OK):
        raise UsageError(f"Loading a file needs a copy in {root}, which cannot be written. Set KFM_HOME.")
    # The lock on the root keeps others from sweeping a folder that is made but not yet locked.
    guard = _locked(root)
    try:
        _remove_unused(root)
        folder = _folders[os.getpid(), scratch] = root / uuid.uuid4().hex[:12]
        folder.mkdir()
        _locked(folder)
    finally:
        os.close(guard)
    return folder


def _locked(folder: Path, *, blocking: bool = True) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    if not lock_descriptor(descriptor, blocking=blocking, poll_interval=0.001):
        os.close(descriptor)
        raise BlockingIOError
    return descriptor


def safe_name(name: str) -> str:
    """The name itself if a file can have it, or else the nearest one that stays inside its folder."""
    last = name.rpartition("/")[2].replace("\0", "_")
    return "data" if last in ("", ".", "..") else os.fsdecode(os.fsencode(last)[-255:])
