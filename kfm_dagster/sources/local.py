"""Files on a file system."""

import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from kfm_dagster.model.errors import SourceError, SourceGone
from kfm_dagster.model.records import Revision, Slot
from kfm_dagster.model.stamps import is_settled, stamp_of
from kfm_dagster.sources.base import CHUNK, SourceUnavailable, Stage, Staged
from kfm_dagster.sources.pattern import PLACEHOLDER


def names(pattern: str, start: Path) -> list[str]:
    """Paths that may fit the pattern, spelled as it is. Only folders that hold a placeholder are listed."""
    found = [""]
    for index, segment in enumerate(pattern.split("/")):
        folders = [f"{path}/" if index else "" for path in found]
        first, *rest = PLACEHOLDER.split(segment)
        found = []
        for folder in folders:
            listed = _entries(str(start / folder)) if rest else [segment]
            found += [folder + name for name in listed if name.startswith(first)]
    return found


def _entries(folder: str) -> list[str]:
    with suppress(SourceGone), _explained(folder):
        return os.listdir(folder)  # noqa: PTH208
    return []


def require_folder(folder: Path, slot: Slot) -> None:
    """Without its folder, as when a disk is not mounted, nobody can tell what the newest file is."""
    if not folder.exists():
        raise SourceError(
            f"{slot} is blocked, since its source folder {folder.absolute()} has gone. "
            "Put the folder back, even if empty, or correct the source."
        )


def placed(revision: Revision, start: Path) -> Revision:
    """The revision with the folder where its path starts, for lineage that is sent from somewhere else."""
    return revision if Path(revision.uri).is_absolute() else replace(revision, folder=str(start.absolute()))


def probe(path: str) -> str:
    with _explained(path):
        return stamp_of(Path(path).stat())


def read(
    path: str, trusted: str | None, stage: Stage[Staged], guard: Callable[[str], None] | None = None
) -> tuple[str | None, Staged | None]:
    """`guard` is shown where the open file really lies, so that a link swapped in late is caught too."""
    now = time.time_ns()
    with _explained(path):
        before = Path(path).stat()
    if not stat.S_ISREG(before.st_mode):
        kind = "a directory" if stat.S_ISDIR(before.st_mode) else "a pipe, socket or device"
        raise SourceError(f"The source {path} is {kind}. A source must be one regular file.")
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
            if stamp_of(real.lstat()) != stamp_of(before):
                raise changed
            while stamp_of(os.fstat(file.fileno())) == stamp_of(before):
                if not (chunk := file.read(CHUNK)):
                    return
                yield chunk
            raise changed

    changed = SourceUnavailable(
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
