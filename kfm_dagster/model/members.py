"""The files that a glob found."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Member:
    """One file of a folder. `name` is its path in there, and `checksum` is None until it has been read.

    Beside a checksum, an equal `stamp` proves that the file still has those bytes.
    """

    name: str
    size: int
    checksum: str | None = None
    stamp: str | None = None
