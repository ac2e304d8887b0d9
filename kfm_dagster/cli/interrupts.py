"""Notice SIGINT and SIGTERM, also while Dagster has its own handlers in place and swallows them."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_STOPS = (signal.SIGINT, signal.SIGTERM)


def _forget_in_child() -> None:
    """A body's pool ends its workers with SIGTERM, which must end them and must not count as ours."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget_in_child)


class Interrupts:
    def __init__(self) -> None:
        self._arrivals: socket.socket | None = None
        self._received: signal.Signals | None = None

    @property
    def received(self) -> signal.Signals | None:
        with suppress(BlockingIOError):
            while self._arrivals and not self._received:
                numbers = self._arrivals.recv(4096)
                self._received = next((each for each in _STOPS if each in numbers), None)
        return self._received

    def check(self) -> None:
        if self.received:
            raise KeyboardInterrupt

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Either signal ends this block, without an exception. `received` then says which it was."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                # Python writes each signal's number here, whichever handler is installed.
                self._arrivals, writer = (stack.enter_context(each) for each in socket.socketpair())
                self._arrivals.setblocking(False)
                writer.setblocking(False)
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
                stack.callback(
                    signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
                )
            try:
                yield
            except BaseException:
                if not self.received:
                    raise
            finally:
                self._received, self._arrivals = self.received, None
