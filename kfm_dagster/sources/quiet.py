"""Waiting until local files have stopped changing."""

import math
import os
import time
from collections.abc import Callable
from typing import TypeVar

from kfm_dagster.model.errors import SourceError, UsageError

T = TypeVar("T")

VARIABLE = "KFM_QUIET_SECONDS"
QUIET_SECONDS = 2.0
# How much longer than that a step waits.
PATIENCE_SECONDS = 60.0


def checked(seconds: object, name: str = "A source's quiet_seconds") -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise UsageError(f"{name} must be a number of seconds, 0 or more, not {seconds!r}.")
    return seconds


def default() -> float:
    text = os.environ.get(VARIABLE, "").strip()
    try:
        return checked(float(text), VARIABLE) if text else QUIET_SECONDS
    except ValueError:
        return checked(text, VARIABLE)


class Patience:
    """One step's waiting. Once it has waited in vain, its other slots do not each wait as long again."""

    def __init__(self) -> None:
        self._spent = False

    def wait(self, look: Callable[[], tuple[T, float]], seconds: float, what: str) -> T:
        """What `look` sees, once that has stayed the same for `seconds`. It also says when that last changed.

        Files that were written long ago need no wait, so all the files of a range share one.
        """
        seen, changed = look()
        started = time.monotonic()
        since = started - max(0.0, time.time() - changed)
        while (left := since + seconds - time.monotonic()) > 0:
            if self._spent or since > started + PATIENCE_SECONDS:
                self._spent = True
                raise SourceError(
                    f"The source {what} is still being written, and the step has waited "
                    f"{PATIENCE_SECONDS:g} seconds. Run again once it is complete. "
                    "If it is whole at every moment, give it quiet_seconds=0."
                )
            looked = time.monotonic()
            time.sleep(left)
            before, (seen, changed) = seen, look()
            if seen != before:
                since = max(looked, time.monotonic() - max(0.0, time.time() - changed))
        return seen
