"""Blobs as files."""

import errno
import os
import re
import shutil
import stat
import uuid
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote, urlsplit

from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.full_disk import writing_to
from kfm_dagster.store.blobs import Blob, Temporary, checked

_TEMPORARY = re.compile(r"\.kfm-[0-9a-f]{32}\.tmp")
_SECOND = 10**9
# Owner and group only.
PRIVATE = 0o770
# What a web server needs of a folder with public files, and of one that lies above such a folder.
READ, PASS = 0o555, 0o001


def temporary_in(folder: Path) -> Path:
    return folder / f".kfm-{uuid.uuid4().hex}.tmp"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path, mode: int = 0o777, *, grant: int = 0) -> None:
    """Create it durably. Only the last folder gets `mode`. Each gets `grant`, whatever the umask."""
    if not folder.is_dir():
        make_folder(folder.parent, grant=grant)
        with suppress(FileExistsError):
            folder.mkdir(mode)
            if grant:
                folder.chmod(stat.S_IMODE(folder.stat().st_mode) | grant)
        sync(folder.parent)


def open_to_all(path: Path) -> None:
    """Let a web server read it, whatever the umask."""
    path.chmod(stat.S_IMODE(path.stat().st_mode) | (READ if path.is_dir() else 0o444))


def close_to_others(path: Path) -> None:
    """Only its owner can change that, so another member of the group leaves it as it is."""
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & 0o007:
        with suppress(PermissionError):
            path.chmod(mode & ~0o007)


def make_home(home: Path) -> None:
    """It holds the ledger and private data, so `git add` must pass over it."""
    ignore = home / ".gitignore"
    # With the ledger and the store on servers, a worker may have no home to write to.
    with suppress(OSError):
        # A home that is also the project's folder must not hide the project.
        if not (ignore.exists() or any(home.glob("*.py")) or (home / ".git").exists()):
            make_folder(home, grant=PASS)
            ignore.write_text("*\n")


class LocalBlobs:
    def __init__(self, root: Path, *, private: bool = False) -> None:
        self.root = root
        self._mode, self._grant = (PRIVATE, 0) if private else (0o777, READ)

    def url(self, key: str) -> str:
        return (self._path(key) if key else self.root).as_uri()

    def exists(self, key: str) -> bool:
        return self._path(key).is_file()

    def read(self, key: str) -> bytes:
        with self.open(key) as file:
            return file.read()

    def open(self, key: str) -> BinaryIO:
        try:
            # Making a Path costs as much as reading a small artifact.
            return open(f"{self.root}/{checked(key)}", "rb")  # noqa: PTH123
        except (IsADirectoryError, NotADirectoryError):
            raise FileNotFoundError(self.url(key)) from None

    def put(self, key: str, data: bytes | Path, *, overwrite: bool = False) -> bool:
        with self.writing():
            return self._put(key, data, overwrite, sealed=False)

    def note(self, key: str, data: bytes) -> None:
        path, temporary = self._path(key), self.temporary()
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(data)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)

    def put_sealed(self, key: str, data: bytes | Path, *, overwrite: bool) -> bool:
        with self.writing():
            return self._put(key, data, overwrite, sealed=True)

    def writing(self) -> AbstractContextManager[None]:
        return writing_to("private store" if self._mode == PRIVATE else "public store", self.root)

    def delete(self, key: str) -> None:
        path = self._path(key)
        with suppress(FileNotFoundError):
            path.unlink()
            sync(path.parent)
        # Only an empty folder can be removed, and a writer that loses its folder makes it again.
        with suppress(OSError):
            for folder in Path(key).parents[:-1]:
                (self.root / folder).rmdir()

    def list(self, prefix: str) -> Iterator[Blob]:
        folder, slash, start = prefix.rpartition("/")
        for entry in _entries(self._path(folder) if slash else self.root):
            if (
                not entry.name.startswith(start)
                or _TEMPORARY.fullmatch(entry.name)
                or entry.name == ".gitignore"
            ):
                continue
            key = folder + slash + entry.name
            if entry.is_dir():
                yield from self.list(key + "/")
            elif found := _measure(entry):
                yield Blob(key, *found)

    def inspect(self, key: str) -> tuple[int, bool]:
        status = os.stat(f"{self.root}/{checked(key)}")  # noqa: PTH116
        return status.st_size, status.st_mtime_ns == _sealed_time(key, status)

    def reseal(self, key: str) -> None:
        # A reader may lack the right, and then merely hashes the file again next time.
        with suppress(OSError):
            _seal(self._path(key), key)

    def temporary(self) -> Path:
        """A free name on the same disk as the blobs."""
        if not self.root.is_dir():
            # The public half lies beside the private one, and must be reachable.
            make_folder(self.root.parent, grant=PASS)
            make_folder(self.root, self._mode, grant=self._grant)
            if not self._grant:
                (self.root / ".gitignore").write_text("*\n")
        return temporary_in(self.root)

    def temporaries(self) -> Iterator[Temporary]:
        for entry in _entries(self.root):
            if _TEMPORARY.fullmatch(entry.name) and (found := _measure(entry)):
                yield Temporary(Path(entry).as_uri(), *found)

    def discard(self, temporary: Temporary) -> None:
        Path(unquote(urlsplit(temporary.url).path)).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.root / checked(key)

    def _put(self, key: str, data: bytes | Path, overwrite: bool, *, sealed: bool) -> bool:
        path = self._path(key)
        if not overwrite and path.is_file():
            return False
        temporary = self.temporary()
        try:
            if isinstance(data, bytes):
                temporary.write_bytes(data)
            elif sealed:
                temporary.hardlink_to(data)
                os.utime(temporary)
            else:
                shutil.copyfile(data, temporary)
            temporary.chmod(temporary.stat().st_mode & self._mode)
            if self._grant:
                open_to_all(temporary)
            if sealed:
                _seal(temporary, key)
            sync(temporary)
            return self._place(temporary, path, overwrite)
        finally:
            temporary.unlink(missing_ok=True)

    def _place(self, temporary: Path, path: Path, overwrite: bool) -> bool:
        while True:
            try:
                make_folder(path.parent, grant=self._grant)
                if overwrite:
                    temporary.replace(path)
                else:
                    path.hardlink_to(temporary)
                break
            except FileExistsError:
                return False
            except FileNotFoundError:
                # A delete pruned the folder between the two steps.
                if not temporary.exists() or any(p.is_symlink() and not p.exists() for p in path.parents):
                    raise
            except OSError as error:
                if error.errno == errno.EXDEV:
                    raise UsageError(f"{self.root} spans two file systems. Keep it on one.") from error
                raise
        with suppress(FileNotFoundError):
            sync(path.parent)
        return True


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name + "/" * entry.is_dir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _measure(entry: os.DirEntry[str]) -> tuple[int, datetime] | None:
    try:
        status = entry.stat()
    except FileNotFoundError:
        return None
    return status.st_size, datetime.fromtimestamp(status.st_mtime, UTC)


def _sealed_time(key: str, status: os.stat_result) -> int:
    """The file's time, moved back by under a second to a nanosecond that its key and size decide."""
    mark = zlib.crc32(f"{key} {status.st_size}".encode()) % (_SECOND - 1) + 1
    return status.st_mtime_ns - (status.st_mtime_ns - mark) % _SECOND


def _seal(path: Path, key: str) -> None:
    status = path.stat()
    os.utime(path, ns=(status.st_atime_ns, _sealed_time(key, status)))
