"""Announcements as lines of a file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from filelock import lock_descriptor, unlock_descriptor

from kfm_dagster.model.delivery import OutboxEntry
from kfm_dagster.model.text import to_text
from kfm_dagster.store.local import close_to_others, make_folder, sync

_BLOCK = 4096
_OURS = b'{"outbox_id":'


class JsonLinesSink:
    """Appends each announcement to `path` as one line of JSON. Processes may share the file."""

    _local = True

    def __init__(self, path: str | os.PathLike[str], *, name: str = "json_lines") -> None:
        self._given = Path(path).expanduser()
        self.path = self._given.absolute()
        self.name = name

    def within(self, folder: Path) -> "JsonLinesSink":
        """The same sink, with a relative path starting at `folder`."""
        return JsonLinesSink(folder / self._given, name=self.name)

    def send(self, entry: OutboxEntry) -> None:
        self._send_all([entry])

    def _send_all(self, entries: Sequence[OutboxEntry]) -> None:
        append_lines(self.path, "".join(f"{to_text(each)}\n" for each in entries).encode(), _OURS)


def append_lines(path: Path, lines: bytes, ours: bytes) -> None:
    """Add whole lines durably. `ours` is how each of them starts."""
    make_folder(path.parent)
    with _locked(path) as file:
        close_to_others(path)
        size = file.seek(0, os.SEEK_END)
        start = _last_line_start(file.fileno(), size)
        unfinished = os.pread(file.fileno(), len(ours), start)
        if unfinished and ours.startswith(unfinished):
            # A killed writer's line. It was never marked as sent, so it comes again.
            file.truncate(start)
        elif unfinished:
            file.write(b"\n")
        file.write(lines)
        file.flush()
        unlock_descriptor(file.fileno())
        os.fsync(file.fileno())
    if not size:
        sync(path.parent)


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    """The file that has this name now. gc may rotate it while a writer waits for the lock."""
    while True:
        # Events name restricted data, so the file is for its owner and group alone.
        with open(path, "a+b", opener=partial(os.open, mode=0o660)) as file:
            lock_descriptor(file.fileno(), poll_interval=0.001)
            try:
                named = path.stat()
            except FileNotFoundError:
                continue
            if os.path.samestat(named, os.fstat(file.fileno())):
                yield file
                return


def _last_line_start(descriptor: int, end: int) -> int:
    while end:
        start = max(0, end - _BLOCK)
        if (found := os.pread(descriptor, end - start, start).rfind(b"\n")) >= 0:
            return start + found + 1
        end = start
    return 0
