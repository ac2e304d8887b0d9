"""What the ledger takes on disk, and giving back what it no longer needs."""

import os
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import sqlalchemy as sa
from filelock import lock_descriptor

from kfm_dagster.ledger import schema
from kfm_dagster.ledger.database import is_embedded, safe_url
from kfm_dagster.ledger.session import Session

# Commits wait while the file is written anew, which must take far less than they are willing to wait.
_LARGEST_COMPACTED = 500_000_000
_BUSY_SECONDS = 5
_LOCK_NAME = re.compile("[0-9a-f]{32}")
_DECIDED = schema.journal.c.kind == "decided"
_KINDS: dict[str, list[tuple[sa.Table, sa.ColumnElement[bool]]]] = {
    "journal": [(schema.journal, ~_DECIDED), (schema.input_lists, sa.true())],
    "audit log": [(schema.journal, _DECIDED)],
    "history": [
        (table, sa.true())
        for table in (schema.slots, schema.operations, schema.publications, schema.revisions)
    ],
    "attempts": [(schema.attempts, sa.true())],
    "outbox": [(schema.outbox, sa.true())],
}


def held(session: Session) -> dict[str, tuple[int, int]]:
    """For each kind of row, how many there are, and the length of their records."""
    found = {}
    for kind, tables in _KINDS.items():
        rows = size = 0
        for table, chosen in tables:
            text = table.c.message if table is schema.outbox else table.c.record
            query = sa.select(sa.func.count(), sa.func.sum(sa.func.length(text))).where(chosen)
            count, length = session.execute(query).one()
            rows, size = rows + count, size + (length or 0)
        found[kind] = rows, size
    return found


def idle_locks(url: str, *, remove: bool) -> int:
    """How many lock files nobody holds. One who opened a file before it went notices, and makes another."""
    folder, count = Path(f"{_file(url)}.locks"), 0
    for name in filter(_LOCK_NAME.fullmatch, os.listdir(folder) if is_embedded(url) else ()):  # noqa: PTH208
        with suppress(FileNotFoundError, PermissionError), (folder / name).open("rb") as file:
            # Only its holder removes a file, so a file that still has its name keeps it until then.
            if lock_descriptor(file.fileno(), blocking=False) and os.fstat(file.fileno()).st_nlink:
                if remove:
                    (folder / name).unlink()
                count += 1
    return count


def compact(url: str) -> None:
    """Shrink SQLite's file, unless it is busy or the disk is full. Else new rows reuse the free space."""
    if not is_embedded(url):
        return
    with closing(sqlite3.connect(_file(url), _BUSY_SECONDS)) as own, suppress(sqlite3.OperationalError):
        pages, free, size = (
            own.execute(f"PRAGMA {each}").fetchone()[0]
            for each in ("page_count", "freelist_count", "page_size")
        )
        if (pages - free) * size <= _LARGEST_COMPACTED:
            own.execute("VACUUM")
            own.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _file(url: str) -> str:
    return safe_url(url).removeprefix("sqlite:///")
