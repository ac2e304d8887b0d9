"""Work that a body leaves in a lazy value. It is done later, and watched as if the body had done it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from kfm_dagster.versioning.reads.watch import current, lent

T = TypeVar("T")

# Nothing tells whose work a library's thread does, so only one body at a time is given those threads.
_one_at_a_time = threading.RLock()


def for_the_body(function: Callable[..., T], *arguments: Any) -> T:
    """Call a library. A watch takes this frame for the body's own."""
    return function(*arguments)


@contextmanager
def native_threads() -> Iterator[None]:
    """Inside this, Python code that Polars or DuckDB calls on its own threads reads for this body."""
    if (watch := current()) is None:
        yield
        return
    with _one_at_a_time:
        lent.append(watch)
        try:
            yield
        finally:
            lent.pop()
