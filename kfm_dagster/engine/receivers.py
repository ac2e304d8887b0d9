"""The receivers that every project has."""

from pathlib import Path

from kfm_dagster.outbox.public import PublicCopies
from kfm_dagster.outbox.receivers import Follower, Sink


def built_in(
    home: Path, default_sink: bool, publisher: str | None, contact: str | None
) -> list[Sink | Follower]:
    """In the order in which they are served."""
    return [PublicCopies()]
