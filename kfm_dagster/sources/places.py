"""The kinds of place where files can be listed: a disk, S3, and whatever fsspec reaches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from kfm_dagster.sources.base import Stage, Staged
from kfm_dagster.sources.pattern import Pattern


@dataclass(frozen=True, slots=True)
class Seen:
    """What a listing says of a file. `changed` is when a local one was last written."""

    stamp: str
    size: int
    changed: float = 0.0
    kind: Literal["file", "other", "broken link"] = "file"


class Place(Protocol):
    def list(self, pattern: Pattern, wanted: Callable[[str], object]) -> dict[str, Seen]:
        """What may fit the pattern and is wanted, by URI."""

    def probe(self, uri: str) -> str:
        """The file's stamp. Raises SourceGone."""

    def read(self, uri: str, trusted: str | None, stage: Stage[Staged]) -> tuple[str | None, Staged | None]:
        """As a source's `read`."""
