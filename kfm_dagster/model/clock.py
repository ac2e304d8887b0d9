"""The one clock, so that tests can set it. Call it as `clock.now()`."""

from datetime import UTC, datetime


def now() -> datetime:
    return datetime.now(UTC)
