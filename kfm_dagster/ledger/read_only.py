"""Read a ledger as it is at one moment, with no write, lock or migration. Read-only rights are enough."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

import sqlalchemy as sa

from kfm_dagster.ledger.database import Database, is_embedded, safe_url
from kfm_dagster.ledger.schema import VERSION_TABLE
from kfm_dagster.ledger.session import Dialect, Session, connect
from kfm_dagster.model.errors import LedgerError, TransientError

_BUSY_SECONDS = 60


class Torn(LedgerError, TransientError):
    """A SQLite ledger was written while it was read without locks. What was read must be thrown away."""


class _File:
    """As much of a dialect as reading needs."""

    def __init__(self, path: Path, mode: str) -> None:
        opener = partial(sqlite3.connect, f"{path.as_uri()}?{mode}", _BUSY_SECONDS, uri=True)
        self.engine = sa.create_engine(
            "sqlite://", creator=opener, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT"
        )

    def replaced(self) -> bool:
        return False


@contextmanager
def snapshot(url: str) -> Iterator[Session]:
    """Nothing that was read may be relied on until this has ended without an error."""
    if not is_embedded(url):
        begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        with _reading(_server(os.getpid(), url), url, begin) as session:
            yield session
        return
    path = Path(url.removeprefix("sqlite:///")).resolve()
    # With no log beside it, nobody has the file open. An ordinary reader would make that log, which fails in
    # a folder that it cannot write, and otherwise leaves a file that the ledger's owner may not write.
    at_rest, before = not Path(f"{path}-wal").exists(), _stamp(path)
    try:
        with _reading(_file(path, "immutable=1" if at_rest else "mode=ro"), url, "BEGIN") as session:
            yield session
    finally:
        if at_rest and _stamp(path) != before:
            raise Torn(f"The ledger at {safe_url(url)} changed while it was read. Try again.")


def revision(session: Session) -> str | None:
    """The ledger's format, or None if it has no tables."""
    if not has_table(session, VERSION_TABLE):
        return None
    return cast(str | None, session.execute(sa.text(f"SELECT version_num FROM {VERSION_TABLE}")).scalar())


def has_table(session: Session, name: str) -> bool:
    with session.explained():
        return sa.inspect(session.connection).has_table(name)


@contextmanager
def _reading(dialect: Dialect, url: str, begin: str) -> Iterator[Session]:
    def refuse(_: bool) -> None:
        raise LedgerError(f"The ledger at {safe_url(url)} is open only for reading.")

    with connect(dialect, safe_url(url)) as session:
        session.guard = refuse
        session.execute(sa.text(begin))
        try:
            yield session
        finally:
            if not session.connection.invalidated:
                with suppress(sa.exc.SQLAlchemyError):
                    session.connection.exec_driver_sql("ROLLBACK")


@lru_cache(maxsize=4)
def _server(process: int, url: str) -> Dialect:
    """Connections must not cross a fork."""
    return Database(url, upgrade=False).dialect


@lru_cache(maxsize=8)
def _file(path: Path, mode: str) -> Any:
    return _File(path, mode)


def _stamp(path: Path) -> tuple[int, ...] | None:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
