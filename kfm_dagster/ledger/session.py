"""One connection to the ledger, with its locks and transactions."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, Protocol

import sqlalchemy as sa

from kfm_dagster.model.errors import LockBusy, LockLost, UsageError
from kfm_dagster.model.names import LIMITS, is_text

Release = Callable[[], None]

# Postgres's code for a row that is too large for an index.
_TOO_LARGE = "54000"


class Dialect(Protocol):
    """What differs between the databases. Connections run in autocommit, and do not wait for the disk."""

    engine: sa.Engine

    def locate(self, connection: sa.Connection) -> None:
        """Find the ledger's place in the database. Raises if a second one would be made by accident."""

    def transaction(self, connection: sa.Connection, exclusive: bool) -> AbstractContextManager[None]:
        """Open a durable write transaction, which the caller ends with COMMIT or ROLLBACK."""

    def try_lock(self, connection: sa.Connection, name: str) -> Release | None:
        """Take a lock that the holder's death frees, or return None at once if it is taken."""

    def replaced(self) -> bool:
        """Whether the database that the connections point at is no longer the one at this URL."""


class Session:
    """A holder commits on the connection that holds its locks, so on Postgres it cannot outlive them."""

    def __init__(self, dialect: Dialect, connection: sa.Connection) -> None:
        self._dialect = dialect
        self.connection = connection
        # Whether the open transaction is exclusive, or None if there is none.
        self._exclusive: bool | None = None
        # Raises if the ledger may not be written. It is told whether the transaction is exclusive.
        self.guard: Callable[[bool], None] = lambda _: None

    def execute(self, statement: sa.Executable, parameters: Any = None) -> sa.CursorResult[*tuple[Any, ...]]:
        self._check_connected()
        try:
            return self.connection.execute(statement, parameters)
        except sa.exc.OperationalError as error:
            if getattr(error.orig, "pgcode", None) == _TOO_LARGE:
                raise UsageError(f"A name is too long for the ledger. {LIMITS}") from None
            raise
        except ValueError:
            if _unfit(parameters):
                raise UsageError(f"The ledger cannot hold some of this text. {LIMITS}") from None
            raise

    @contextmanager
    def another(self) -> Iterator["Session"]:
        """A session on a new connection to the same ledger, for another thread."""
        with self._dialect.engine.connect() as connection:
            yield Session(self._dialect, connection)

    def _check_connected(self) -> None:
        # SQLAlchemy would connect again by itself, without the locks.
        if self.connection.invalidated:
            raise LockLost("The connection to the ledger was lost, and its locks with it.")

    @contextmanager
    def transaction(self, *, exclusive: bool = False) -> Iterator[None]:
        """All or nothing, and on disk when it ends. A write outside one may be lost in a power cut.

        An `exclusive` one waits for those that are open, and all later ones wait for it. Inside another
        transaction, this joins that one.
        """
        self._check_connected()
        if self._exclusive is not None:
            assert self._exclusive or not exclusive
            yield
            return
        self.guard(exclusive)
        with self._dialect.transaction(self.connection, exclusive):
            try:
                self._exclusive = exclusive
                yield
                self.connection.exec_driver_sql("COMMIT")
            except BaseException:
                if not self.connection.invalidated:
                    with suppress(sa.exc.SQLAlchemyError):
                        self.connection.exec_driver_sql("ROLLBACK")
                raise
            finally:
                self._exclusive = None

    @contextmanager
    def lent(self) -> Iterator[sa.Connection]:
        """The connection, inside a transaction, for a user's code that must not end that transaction."""

        def refuse(_: sa.Connection) -> None:
            raise UsageError(
                "on_publish runs inside the commit, so it may not commit or roll back by itself."
            )

        for name in ("commit", "rollback"):
            sa.event.listen(self.connection, name, refuse)
        try:
            yield self.connection
        except UsageError:
            # After a refused commit SQLAlchemy takes no more statements, not even our ROLLBACK.
            self.connection.invalidate()
            raise
        finally:
            for name in ("commit", "rollback"):
                sa.event.remove(self.connection, name, refuse)
        # Postgres answers COMMIT with a silent rollback if the user's code swallowed an error. This raises.
        self.connection.exec_driver_sql("SELECT 1")

    @contextmanager
    def locked(self, names: Iterable[str], wait: float) -> Iterator[None]:
        """Hold the named locks. They are taken in one order, within `wait` seconds in all."""
        self._check_connected()
        deadline = time.monotonic() + wait
        with ExitStack() as held:
            for name in sorted(set(names)):
                pause = 0.002
                while (release := self._dialect.try_lock(self.connection, name)) is None:
                    if time.monotonic() >= deadline:
                        raise LockBusy(
                            f"Another run has held the lock on {name} for more than {wait:g} s. "
                            "Run again when it has ended, or raise lock_timeout."
                        )
                    time.sleep(pause)
                    pause = min(pause * 2, 0.2)
                held.callback(release)
            yield


def _unfit(parameters: Any) -> bool:
    if isinstance(parameters, dict | list):
        return any(map(_unfit, parameters.values() if isinstance(parameters, dict) else parameters))
    return isinstance(parameters, str) and not is_text(parameters)
