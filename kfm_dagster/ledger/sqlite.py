"""The embedded ledger: SQLite in WAL mode, with lock files beside it."""

import fcntl
import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock

from kfm_dagster.ledger.dialect import Release

_BUSY_SECONDS = 60
# The descriptors of the lock files that this process holds, each with a token of its holder's.
_held: dict[int, object] = {}


class SQLite:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._locks = path.with_name(path.name + ".locks")
        self._locks.mkdir(parents=True, exist_ok=True)
        # Changing the journal mode fails at once, whatever the time-out, if another process is doing it too.
        with FileLock(self._locks / "create"), closing(sqlite3.connect(path, _BUSY_SECONDS)) as first:
            if path.stat().st_size == 0:
                path.chmod(0o660)
            first.execute("PRAGMA journal_mode=WAL")
            self._inode = path.stat().st_ino
        self.engine = sa.create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=sa.QueuePool,
            max_overflow=-1,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
        )

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, _BUSY_SECONDS, check_same_thread=False)
        for pragma in ("synchronous=NORMAL", "foreign_keys=ON", "recursive_triggers=ON"):
            connection.execute(f"PRAGMA {pragma}")
        return connection

    @contextmanager
    def transaction(self, connection: sa.Connection) -> Iterator[None]:
        driver = connection.connection.dbapi_connection
        assert isinstance(driver, sqlite3.Connection)
        driver.execute("PRAGMA synchronous=FULL")
        try:
            # A read that is upgraded to a write fails at once if another writer came between.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield
        finally:
            with suppress(sqlite3.Error):
                driver.execute("PRAGMA synchronous=NORMAL")

    def try_lock(self, connection: sa.Connection, name: str) -> Release | None:
        # A FileLock costs a fifth of a duplicate's whole time.
        path = self._locks / hashlib.sha256(name.encode()).hexdigest()[:32]
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
        except FileNotFoundError:
            self._locks.mkdir(exist_ok=True)
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
        _held[descriptor] = token = object()
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _release(descriptor, token)
            return None
        return partial(_release, descriptor, token)

    def replaced(self) -> bool:
        try:
            return self._path.stat().st_ino != self._inode
        except FileNotFoundError:
            return True


def _release(descriptor: int, token: object) -> None:
    if _held.get(descriptor) is token:
        del _held[descriptor]
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _leave_to_parent() -> None:
    """A body's forked workers must not keep its locks after its own process has died."""
    while _held:
        os.close(_held.popitem()[0])


os.register_at_fork(after_in_child=_leave_to_parent)
