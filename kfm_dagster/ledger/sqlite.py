"""The embedded ledger: SQLite in WAL mode, with lock files beside it."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock, Timeout

from kfm_dagster.ledger.dialect import Release

_BUSY_SECONDS = 60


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
        lock = FileLock(self._locks / hashlib.sha256(name.encode()).hexdigest()[:32])
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return None
        return lock.release

    def replaced(self) -> bool:
        try:
            return self._path.stat().st_ino != self._inode
        except FileNotFoundError:
            return True
