"""What a pattern knows of a dataset's partitions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime

# A key of several dimensions has their values in the order of their names, with this between them.
BETWEEN = "|"


@dataclass(frozen=True, slots=True, kw_only=True)
class Dimension:
    """`keys` is None if files may add to them. `start` gives the beginning of a time window."""

    name: str
    keys: Callable[[], Sequence[str]] | None = None
    start: Callable[[str], datetime] | None = None
