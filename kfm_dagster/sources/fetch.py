"""A source whose bytes a function gives."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kfm_dagster.model.errors import UsageError


@dataclass(frozen=True)
class Fetch:
    """Every step calls the function once, under the slot's lock, and snapshots what it gives like a file.

    It takes `step` and resources by name, and gives bytes or a Path, or None if nothing is new.
    """

    function: Callable[..., bytes | Path | None]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UsageError(f"kfm.Fetch takes a function, not a {type(self.function).__name__}.")
