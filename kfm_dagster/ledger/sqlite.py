"""The embedded ledger: SQLite in WAL mode, with lock files beside it."""

import hashlib
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock, lock_descriptor, unlock_descriptor

from kfm_dagster.ledger.driver import run
from kfm_dagster.ledger.session import Release
from kfm_dagster.model.errors import LockBusy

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
                # A journal entry takes 2 or 3 KB, which leaves much of a default page empty.
                first.execute("PRAGMA page_size=8192")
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

    def locate(self, connection: sa.Connection) -> None:
        """A file holds one ledger."""

    @contextmanager
    def transaction(self, connection: sa.Connection, exclusive: bool) -> Iterator[None]:
        driver = connection.connection.dbapi_connection
        assert isinstance(driver, sqlite3.Connection)
        driver.execute("PRAGMA synchronous=FULL")
        try:
            self._begin(connection, exclusive)
            yield
        finally:
            with suppress(sqlite3.Error):
                driver.execute("PRAGMA synchronous=NORMAL")

    def _begin(self, connection: sa.Connection, exclusive: bool) -> None:
        """SQLite has one writer and no queue, so all others give way while an exclusive one waits."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while time.monotonic() < deadline:
            if not exclusive:
                # A read that is upgraded to a write fails at once if another writer came between.
                run(connection, "BEGIN IMMEDIATE")
            if release := self.try_lock(connection, "the order of transactions"):
                try:
                    if exclusive:
                        connection.exec_driver_sql("BEGIN IMMEDIATE")
                finally:
                    release()
                return
            if not exclusive:
                connection.exec_driver_sql("ROLLBACK")
            time.sleep(0.01)
        raise LockBusy(f"A decision has kept the ledger busy for {_BUSY_SECONDS} s. Try again.")

    def spelt_out(self, connection: sa.Connection, text: str, parameters: object) -> None:
        """A statement costs no round trip."""

    def try_locks(self, connection: sa.Connection, names: Sequence[str]) -> tuple[list[bool], Release]:
        with ExitStack() as held:
            taken = [
                bool((free := self.try_lock(connection, name)) and held.callback(free)) for name in names
            ]
            return taken, held.pop_all().close

    def try_lock(self, connection: sa.Connection, name: str, holder: str = "") -> Release | None:
        # A whole FileLock costs a fifth of a duplicate's time.
        path = self._lock_file(name)
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
        except FileNotFoundError:
            self._locks.mkdir(exist_ok=True)
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
        _held[descriptor] = token = object()
        if not lock_descriptor(descriptor, blocking=False):
            _release(descriptor, token)
            return None
        if not os.fstat(descriptor).st_nlink:
            # gc has removed the file meanwhile, so the next holder would lock another.
            _release(descriptor, token)
            return self.try_lock(connection, name, holder)
        if holder:
            # The file may be another user's, or the disk full. The lock holds without a name too.
            with suppress(OSError), path.open("r+b", buffering=0) as file:
                file.write(holder.encode(errors="replace") + b"\n")
        return partial(_release, descriptor, token, path if holder else None)

    def holder(self, connection: sa.Connection, name: str) -> str:
        with suppress(OSError):
            return self._lock_file(name).read_text(errors="replace").partition("\n")[0]
        return ""

    def _lock_file(self, name: str) -> Path:
        return self._locks / hashlib.sha256(name.encode()).hexdigest()[:32]

    def replaced(self) -> bool:
        try:
            return self._path.stat().st_ino != self._inode
        except FileNotFoundError:
            return True


def _release(descriptor: int, token: object, named: Path | None = None) -> None:
    if _held.get(descriptor) is token:
        del _held[descriptor]
        if named:
            with suppress(OSError):
                os.truncate(named, 0)
        unlock_descriptor(descriptor)
        os.close(descriptor)


def _leave_to_parent() -> None:
    """A body's forked workers must not keep its locks after its own process has died."""
    while _held:
        os.close(_held.popitem()[0])


os.register_at_fork(after_in_child=_leave_to_parent)
