"""Spans and metrics for the lifecycle."""

from collections.abc import Iterator
from contextlib import contextmanager

from kfm_dagster.model.records import Attempt


@contextmanager
def span(name: str, **attributes: str) -> Iterator[None]:
    yield


def report(attempt: Attempt, error: BaseException | None = None) -> None:
    """Called inside the attempt's span, once it has ended."""


def flush() -> None:
    """Called when a step or command has done all its work."""
