"""Files on a file system."""

import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from kfm_dagster.model.errors import SourceError, SourceGone
from kfm_dagster.model.records import Revision, Slot
from kfm_dagster.model.stamps import is_settled, stamp_of
from kfm_dagster.sources.base import CHUNK, SourceChanged, Stage, Staged
from kfm_dagster.sources.pattern import Pattern
from kfm_dagster.sources.places import Seen


class Disk:
    """The place of paths, which begin at `start` unless they are absolute."""

    def __init__(self, start: Path) -> None:
        self._start = start

    def list(self, pattern: Pattern, wanted: Callable[[str], object]) -> dict[str, Seen]:
        # Making a Path for each file would cost more than asking for its stamp.
        found, start = {}, "" if self._start == Path() else os.fspath(self._start)
        for name in filter(wanted, pattern.names(cache(self._entries))):
            path = os.path.join(start, name.rstrip("/") or name or ".")  # noqa: PTH118
            try:
                with _explained(path):
                    status = os.stat(path)  # noqa: PTH116
            except SourceError as error:
                if os.path.islink(path) and not os.path.exists(path):  # noqa: PTH110, PTH114
                    found[name] = Seen("", 0, kind="broken link")
                elif not isinstance(error, SourceGone):
                    raise
                continue
            regular = stat.S_ISREG(status.st_mode)
            found[name] = Seen(
                stamp_of(status), status.st_size, _changed(status), "file" if regular else "other"
            )
        return found

    def _entries(self, name: str) -> dict[str, bool]:
        folder = self._start / name
        with suppress(SourceGone), _explained(str(folder)), os.scandir(folder) as entries:
            return {
                each.name: _leads_on(each, folder) if each.is_symlink() else each.is_dir() for each in entries
            }
        return {}

    def probe(self, uri: str) -> str:
        return probe(str(self._start / uri))

    def read(self, uri: str, trusted: str | None, stage: Stage[Staged]) -> tuple[str | None, Staged | None]:
        return read(str(self._start / uri), trusted, stage)


def _leads_on(link: os.DirEntry[str], folder: Path) -> bool:
    """Whether a link leads to a folder, other than one that we came through."""
    with suppress(OSError):
        return link.is_dir() and not any(each.samefile(link.path) for each in (folder, *folder.parents))
    return False


def look(path: str) -> tuple[str, float]:
    """The file's stamp, and when it last changed."""
    with _explained(path):
        status = Path(path).stat()
    return stamp_of(status), _changed(status)


def _changed(status: os.stat_result) -> float:
    # A copy may keep its original's modification time, and anyone may set one in the future.
    return max(status.st_ctime, status.st_mtime if status.st_mtime <= time.time() else 0)


def require_folder(folder: Path, slot: Slot) -> None:
    """Without its folder, as when a disk is not mounted, nobody can tell what the newest file is."""
    if not folder.exists():
        raise SourceError(
            f"{slot} is blocked, since its source folder {folder.absolute()} has gone. "
            "Put the folder back, even if empty, or correct the source."
        )


def placed(revision: Revision, start: Path) -> Revision:
    """The revision with the folder where its path starts, for lineage that is sent from somewhere else."""
    folder = os.fspath(start if start.is_absolute() else start.absolute())
    settled = revision.folder == folder or os.path.isabs(revision.uri)  # noqa: PTH117
    return revision if settled else replace(revision, folder=folder)


def probe(path: str) -> str:
    return look(path)[0]


def read(
    path: str,
    trusted: str | None,
    stage: Stage[Staged],
    guard: Callable[[str], None] | None = None,
    *,
    settled: str | None = None,
) -> tuple[str | None, Staged | None]:
    """`guard` is shown where the open file really lies, so that a link swapped in late is caught too.

    `settled` is the stamp that the file had come to rest at.
    """
    now = time.time_ns()
    with _explained(path):
        before = Path(path).stat()
    if not stat.S_ISREG(before.st_mode):
        kind = "a directory" if stat.S_ISDIR(before.st_mode) else "a pipe, socket or device"
        raise SourceError(
            f"The source {path} is {kind}. A source must be one regular file; for several, use kfm.Files."
        )
    if stamp_of(before) == trusted:
        return trusted, None

    def chunks() -> Iterator[bytes]:
        # Opening without blocking, in case a pipe has taken the file's place.
        with (
            _explained(path),
            open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file,
        ):
            real = Path(path).resolve()
            if guard:
                guard(str(real))
            if stamp_of(real.lstat()) != stamp_of(before) or settled not in (None, stamp_of(before)):
                raise changed
            while stamp_of(os.fstat(file.fileno())) == stamp_of(before):
                if not (chunk := file.read(CHUNK)):
                    return
                yield chunk
            raise changed

    changed = SourceChanged(
        f"The source {path} changed while it was being read. Run again once it is complete; "
        "writing under another name and then renaming avoids this."
    )
    return stamp_of(before) if is_settled(before, now) else None, stage(chunks(), Path(path).name)


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise SourceGone(f"The source {path} does not exist. Put it back, or deliver a newer one.") from None
    except OSError as error:
        raise SourceError(f"The source {path} cannot be read: {error.strerror}.") from error
