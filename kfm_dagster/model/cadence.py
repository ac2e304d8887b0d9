"""What a pipeline's schedule expects of each of its datasets."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, slots=True)
class Due:
    """The time partitions that are `new` since the last tick or, if there are none, the newest."""

    partitions: Sequence[str]
    new: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Cadence:
    """`due` takes the last tick and this one. Without it, all the dataset's slots are due at every tick."""

    due: Callable[[datetime, datetime], Due] | None = None
    # The datasets of which each partition reads the one with its own key.
    follows: Collection[str] = ()
    # The datasets that it reads whole, as it has no partitions.
    gathers: Collection[str] = ()
