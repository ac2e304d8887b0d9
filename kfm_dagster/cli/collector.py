"""Keep Python's garbage collector from walking, again and again, over objects that last."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# New objects between two collections. Python's own 700 suits a program that keeps few of them.
_SELDOM = 200_000


@contextmanager
def seldom() -> Iterator[None]:
    """For importing and planning. No body should run in here, since its garbage may be large."""
    before = gc.get_threshold()
    gc.set_threshold(_SELDOM, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def lasting() -> Iterator[None]:
    """What exists after this block is never collected, not even at exit. So no user's code may run in it."""
    with seldom():
        yield
        gc.freeze()
