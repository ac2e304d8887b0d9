"""One connection to the ledger, with its locks and transactions."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, Protocol, TypeVar

import sqlalchemy as sa

from kfm_dagster.ledger import driver
from kfm_dagster.ledger.driver import Parameters, Rows
from kfm_dagster.model.errors import (
    LedgerLost,
    LedgerOutage,
    LedgerUnreachable,
    LockBusy,
    UsageError,
    raise_alone,
)
from kfm_dagster.model.names import LIMITS, is_text
from kfm_dagster.model.retries import machine_fault

Release = Callable[[], None]
T = TypeVar("T")

# Postgres's code for a row that is too large for an index.
_TOO_LARGE = "54000"
# Postgres's codes for a database that is read-only, a missing right, and damage.
_UNUSABLE = ("25006", "42501", "XX000", "XX001", "XX002")
_SQLITE_DAMAGED = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
# A wait for a lock is mentioned after this many seconds, and its holder is looked up as often.
_QUIET_SECONDS = 1.0
_MOST_UNSENT = 500
_START = "Start its server, or correct KFM_LEDGER_URL, and run again. Check with: kfm doctor"
_MEND = "Mend the database, and run again. Check with: kfm doctor"


class Dialect(Protocol):
    """What differs between the databases. Connections run in autocommit, and do not wait for the disk."""

    engine: sa.Engine

    def locate(self, connection: sa.Connection) -> None:
        """Find the ledger's place in the database. Raises if a second one would be made by accident."""

    def transaction(self, connection: sa.Connection, exclusive: bool) -> AbstractContextManager[str | None]:
        """Open a durable write transaction, or yield the text that opens it. The caller ends it."""

    def spelt_out(self, connection: sa.Connection, text: str, parameters: Any) -> str | None:
        """The statement with its values, to be sent along with others. None where that saves nothing."""

    def try_lock(self, connection: sa.Connection, name: str, holder: str = "") -> Release | None:
        """Take a lock that the holder's death frees, or return None at once if it is taken."""

    def try_locks(self, connection: sa.Connection, names: Sequence[str]) -> tuple[list[bool], Release]:
        """Take those of the locks that are free, and say which."""

    def holder(self, connection: sa.Connection, name: str) -> str:
        """What the lock's present holder calls itself, or nothing."""

    def replaced(self) -> bool:
        """Whether the database that the connections point at is no longer the one at this URL."""


class Session:
    """A holder commits on the connection that holds its locks, so on Postgres it cannot outlive them."""

    def __init__(self, dialect: Dialect, connection: sa.Connection, name: str) -> None:
        self._dialect = dialect
        self._name = name
        # What others are told of whoever holds this session's locks, and who is told that this one waits.
        self.holder = ""
        self.on_wait: Callable[[str], None] = lambda _: None
        self.connection = connection
        # Whether the open transaction is exclusive, or None if there is none.
        self._exclusive: bool | None = None
        # Raises if the ledger may not be written. It is told whether the transaction is exclusive.
        self.guard: Callable[[bool], None] = lambda _: None
        # Writes of the open transaction that go with its next statement.
        self._unsent: list[str] = []
        # What callers have noted in transactions. The notes of one that fails are taken out again.
        self.committed: list[Any] = []

    @property
    def usable(self) -> bool:
        return not (self.connection.invalidated or self._dialect.replaced())

    def execute(self, statement: sa.Executable, parameters: Any = None) -> sa.CursorResult[*tuple[Any, ...]]:
        self._flush()
        return self._checked(self.connection.execute, statement, parameters)

    def rows(self, statement: sa.ClauseElement, parameters: Parameters) -> Rows:
        """A quicker `execute`, for a statement that is made once and run often."""
        return self._checked(self._send, statement, parameters)

    def value(self, statement: sa.ClauseElement, parameters: Parameters) -> Any:
        """The first value of `rows`, or None."""
        return found[0][0] if (found := self.rows(statement, parameters)) else None

    def write(self, statement: sa.ClauseElement, *each: Parameters) -> None:
        """Run it for each set of parameters. In a transaction, its error may come from a later statement."""
        try:
            for parameters in each:
                self._checked(self._queue, statement, parameters)
                if len(self._unsent) >= _MOST_UNSENT:
                    self._flush()
            if self._exclusive is None:
                self._flush()
        finally:
            if self._exclusive is None:
                self._unsent.clear()

    def _queue(self, statement: sa.ClauseElement, parameters: Parameters) -> None:
        text, values = driver.bound(self.connection, statement, parameters)
        if whole := self._dialect.spelt_out(self.connection, text, values):
            self._unsent.append(whole)
        else:
            driver.run(self.connection, text, values)

    def _send(self, statement: sa.ClauseElement, parameters: Parameters) -> Rows:
        if not self._unsent:
            return driver.run(self.connection, *driver.bound(self.connection, statement, parameters))
        self._queue(statement, parameters)
        return self._send_unsent()

    def _send_unsent(self, *last: str) -> Rows:
        unsent, self._unsent = self._unsent, []
        return driver.run(self.connection, "; ".join([*unsent, *last]))

    def _flush(self) -> None:
        if self._unsent:
            self._checked(self._send_unsent)

    def _checked(self, call: Callable[..., T], *arguments: Any, committing: bool = False) -> T:
        self._check_connected()
        try:
            return call(*arguments)
        except sa.exc.DBAPIError as error:
            if getattr(error.orig, "pgcode", None) == _TOO_LARGE:
                raise UsageError(f"A name is too long for the ledger. {LIMITS}") from None
            self._raise_if_outage(error, committing=committing)
            raise
        except ValueError:
            if _unfit(list(arguments)):
                raise UsageError(f"The ledger cannot hold some of this text. {LIMITS}") from None
            raise

    def _raise_if_outage(self, error: sa.exc.DBAPIError, *, committing: bool = False) -> None:
        """Raises if the fault of one of our own statements lies with the database."""
        if self.connection.invalidated:
            raise_alone(self._lost(error, in_doubt=committing))
        code = getattr(error.orig, "pgcode", None) or getattr(error.orig, "sqlite_errorname", None)
        if isinstance(error, sa.exc.OperationalError) or code in (*_UNUSABLE, *_SQLITE_DAMAGED):
            problem = f"The ledger at {self._name} has failed: {_first_line(error)}."
            down = machine_fault(error) is not None or code in _UNUSABLE
            raise_alone(LedgerOutage(problem, _MEND, original=error, down=down))

    @contextmanager
    def explained(self) -> Iterator[None]:
        """For statements of our own that do not go through `execute`."""
        try:
            yield
        except sa.exc.DBAPIError as error:
            self._raise_if_outage(error)
            raise

    def _lost(self, error: Exception | None = None, *, in_doubt: bool = False) -> LedgerLost:
        problem = f"The connection to the ledger at {self._name} was lost, and its locks with it."
        return LedgerLost(problem, _START, original=error, down=True, in_doubt=in_doubt)

    def another(self) -> AbstractContextManager["Session"]:
        """A session on a new connection to the same ledger, for another thread."""
        return connect(self._dialect, self._name)

    def _check_connected(self) -> None:
        # SQLAlchemy would connect again by itself, without the locks.
        if self.connection.invalidated:
            raise_alone(self._lost())

    @contextmanager
    def transaction(self, *, exclusive: bool = False, lazy: bool = False) -> Iterator[None]:
        """All or nothing, and on disk when it ends. A write outside one may be lost in a power cut.

        An `exclusive` one waits for those that are open, and all later ones wait for it. Inside another
        transaction, this joins that one. A `lazy` one may begin only with its first statement.
        """
        self._check_connected()
        if self._exclusive is not None:
            assert self._exclusive or not exclusive
            yield
            return
        self.guard(exclusive)
        noted = len(self.committed)
        with ExitStack() as opened:
            with self.explained():
                begin = opened.enter_context(self._dialect.transaction(self.connection, exclusive))
            try:
                self._exclusive, self._unsent = exclusive, [begin] if begin else []
                if not lazy:
                    self._flush()
                yield
                self._checked(self._send_unsent, "COMMIT", committing=True)
            except BaseException:
                del self.committed[noted:]
                if not self.connection.invalidated:
                    with suppress(sa.exc.SQLAlchemyError):
                        self.connection.exec_driver_sql("ROLLBACK")
                raise
            finally:
                self._exclusive = None
                self._unsent.clear()

    @contextmanager
    def lent(self) -> Iterator[sa.Connection]:
        """The connection, inside a transaction, for a user's code that must not end that transaction."""

        def refuse(_: sa.Connection) -> None:
            raise UsageError(
                "on_publish runs inside the commit, so it may not commit or roll back by itself."
            )

        self._flush()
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
        with self.explained():
            self.connection.exec_driver_sql("SELECT 1")

    @contextmanager
    def locked(self, names: Iterable[str], wait: float) -> Iterator[None]:
        """Hold the named locks. They are taken in one order, within `wait` seconds in all."""
        self._check_connected()
        deadline = time.monotonic() + wait
        with ExitStack() as held:
            for name in sorted(set(names)):
                with self.explained():
                    held.callback(self._take(name, deadline, wait))
            yield

    @contextmanager
    def locked_if_free(self, names: Sequence[str]) -> Iterator[list[bool]]:
        """Hold those of the named locks that nobody else has. It yields which these are."""
        taken, release = self._checked(self._dialect.try_locks, self.connection, names)
        try:
            yield taken
        finally:
            release()

    def _take(self, name: str, deadline: float, wait: float) -> Release:
        pause, looked, holder = 0.002, time.monotonic(), ""
        while (release := self._dialect.try_lock(self.connection, name, self.holder)) is None:
            now = time.monotonic()
            if now >= deadline:
                raise LockBusy(
                    f"Waited {wait:g} s for the lock on {name}, which {self._holder_of(name)} holds. "
                    "Run again when that has ended, or raise lock_timeout."
                )
            if now - looked >= _QUIET_SECONDS:
                looked, before, holder = now, holder, self._holder_of(name)
                if holder != before:
                    self.on_wait(f"Waiting up to {wait:g} s for the lock on {name}, which {holder} holds.")
            time.sleep(pause)
            pause = min(pause * 2, 0.2)
        return release

    def _holder_of(self, name: str) -> str:
        return self._dialect.holder(self.connection, name) or "another process"


@contextmanager
def connect(dialect: Dialect, name: str) -> Iterator[Session]:
    """`name` is the ledger's URL without its password."""
    try:
        connection = dialect.engine.connect()
    except sa.exc.DBAPIError as error:
        problem = f"The ledger at {name} cannot be reached: {_first_line(error)}."
        raise_alone(LedgerUnreachable(problem, _START, original=error, down=True))
    with connection:
        yield Session(dialect, connection, name)


def _first_line(error: sa.exc.DBAPIError) -> str:
    """The later lines may quote a row."""
    return " ".join(str(error.orig).strip().partition("\n")[0].split()).rstrip(".")


def _unfit(parameters: Any) -> bool:
    if isinstance(parameters, dict | list):
        return any(map(_unfit, parameters.values() if isinstance(parameters, dict) else parameters))
    return isinstance(parameters, str) and not is_text(parameters)
