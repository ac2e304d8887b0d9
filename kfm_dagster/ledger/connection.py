"""A Postgres connection that gives up on a silent server, and that a forked process does not keep.

A frozen server's kernel still answers keepalives, and libpq has no limit on the wait for a reply. A fixed
limit would end an honest wait for a lock, so a second connection asks whether the statement is being run.
"""

import os
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any
from weakref import WeakSet

import psycopg2
from psycopg2 import extensions

CONNECT_SECONDS = 10

# Whether the server's process has work, or has only just finished it.
_WORKING = (
    "SELECT FROM pg_stat_activity WHERE pid = %s "
    "AND (starts_with(state, 'idle') AND state_change < now() - %s * interval '1 s') IS NOT TRUE"
)
_connections: WeakSet["Connection"] = WeakSet()


class Connection(extensions.connection):  # type: ignore[misc]
    def __init__(self, dsn: str) -> None:
        super().__init__(dsn)
        _connections.add(self)
        self.cursor_factory = _Cursor
        # The server's process, once it is known. Behind a pooler, libpq is told another number.
        self.backend: int | None = None
        # `self.dsn` has no password, and either may list several hosts.
        self._address = extensions.make_dsn(dsn, host=self.info.host, port=self.info.port)
        self._patience = max(int(extensions.parse_dsn(dsn)["connect_timeout"]), 0) or CONNECT_SECONDS
        self._lock = threading.Lock()
        # When the statement that is under way was sent.
        self._since: float | None = None
        self._guarded = False

    def guarded(self, call: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            self._since = time.monotonic()
            if not self._guarded:
                threading.Thread(target=self._guard, name="kfm ledger guard", daemon=True).start()
                self._guarded = True
        try:
            call(*arguments)
        finally:
            with self._lock:
                self._since = None

    def _guard(self) -> None:
        """Runs until it finds the connection at rest. Ending the socket makes the waiting call fail."""
        while True:
            time.sleep(self._patience / 5)
            since = self._since
            lost = since is not None and time.monotonic() - since > self._patience and not self._working()
            with self._lock:
                if self._since is None:
                    self._guarded = False
                    return
                if lost and self._since == since:
                    with (
                        suppress(OSError, psycopg2.Error),
                        socket.socket(fileno=os.dup(self.fileno())) as ours,
                    ):
                        ours.shutdown(socket.SHUT_RDWR)

    def _working(self) -> bool:
        if self.backend is None:
            return False
        deadline = time.monotonic() + self._patience
        try:
            with closing(extensions.connection(self._address, async_=True)) as other:
                _wait(other, deadline)
                cursor = other.cursor()
                cursor.execute(_WORKING, (self.backend, self._patience / 2))
                _wait(other, deadline)
                return bool(cursor.rowcount)
        except TimeoutError:
            return False
        except psycopg2.Error:
            # A server that refuses, as when it has too many clients, is not frozen.
            return True


class _Cursor(extensions.cursor):  # type: ignore[misc]
    def execute(self, query: Any, vars: Any = None) -> None:
        self.connection.guarded(super().execute, query, vars)

    def executemany(self, query: Any, vars_list: Any) -> None:
        self.connection.guarded(super().executemany, query, vars_list)


def _wait(connection: Any, deadline: float) -> None:
    while (state := connection.poll()) != extensions.POLL_OK:
        poll = select.poll()
        poll.register(connection, select.POLLIN if state == extensions.POLL_READ else select.POLLOUT)
        if not poll.poll(max(deadline - time.monotonic(), 0) * 1000):
            raise TimeoutError


def _leave_to_parent() -> None:
    """A body's forked workers must not keep its locks after its own process has died."""
    for connection in list(_connections):
        # The number stays taken, so that the driver never writes to a file that is opened later.
        with suppress(OSError, psycopg2.Error), open(os.devnull, "rb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
    _connections.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
