"""What a pipeline promises."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from kfm_dagster.model.errors import UsageError


@dataclass(frozen=True)
class Objectives:
    """The service level objectives of a pipeline, which is an asset group.

    With a cron `schedule`, each of `datasets` (by default, all the pipeline's) is due within `allowance` of
    each tick. Budgets are only reported, unless `enforce_after` says from how many events on they bind.
    """

    pipeline: str = "default"
    _: KW_ONLY
    success: float = 0.999
    validation: float = 0.9995
    on_time: float = 0.99
    p95_seconds: float | None = None
    schedule: str | None = None
    timezone: str = "UTC"
    allowance: timedelta = timedelta(hours=1)
    datasets: Sequence[str] = ()
    window: timedelta = timedelta(days=30)
    enforce_after: int | None = None

    def __post_init__(self) -> None:
        self._need(
            isinstance(self.pipeline, str) and bool(self.pipeline), "pipeline", "an asset group's name"
        )
        for name in ("success", "validation", "on_time"):
            target = getattr(self, name)
            self._need(isinstance(target, float) and 0 < target < 1, name, "between 0 and 1, such as 0.999")
        for name in ("allowance", "window"):
            span = getattr(self, name)
            fits = isinstance(span, timedelta) and timedelta(0) < span <= timedelta(days=3660)
            self._need(fits, name, "a positive timedelta of at most ten years")
        limit, least = self.p95_seconds, self.enforce_after
        fits = limit is None or (isinstance(limit, int | float) and 0 < limit < math.inf)
        self._need(fits, "p95_seconds", "a positive number")
        self._need(least is None or (type(least) is int and least > 1), "enforce_after", "2 events or more")
        self._need(isinstance(self.datasets, list | tuple), "datasets", "a list of dataset ids")
        object.__setattr__(self, "datasets", tuple(self.datasets))
        if self.schedule is not None:
            self._check_schedule(self.schedule)

    def _check_schedule(self, schedule: str) -> None:
        try:
            ZoneInfo(self.timezone)
        except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
            self._need(False, "timezone", "a name such as America/Chicago")
        try:
            fits = len(schedule.split()) in (1, 5) and bool(next(self._ticks(datetime.now(UTC))))
        except (ValueError, AttributeError, StopIteration):
            fits = False
        self._need(fits, "schedule", 'a cron line of five fields, such as "0 6 * * *"')

    def _need(self, fits: bool, name: str, wanted: str) -> None:
        if not fits:
            raise UsageError(f"Objectives: {name} must be {wanted}, not {getattr(self, name)!r}.")

    def deadlines(self, start: datetime, end: datetime) -> Iterator[datetime]:
        """The deadlines after `start`, up to `end`."""
        due = (tick + self.allowance for tick in self._ticks(start - self.allowance))
        return takewhile(lambda deadline: deadline <= end, due)

    def next_deadline(self, after: datetime) -> datetime:
        return next(self._ticks(after - self.allowance)) + self.allowance

    def _ticks(self, after: datetime) -> Iterator[datetime]:
        from kfm_dagster.telemetry.cron import ticks

        return ticks(self.schedule or "", ZoneInfo(self.timezone), after)


def by_pipeline(declared: Sequence[Objectives]) -> dict[str, Objectives]:
    if not isinstance(declared, list | tuple) or not all(isinstance(each, Objectives) for each in declared):
        raise UsageError("objectives must be a list of kfm.Objectives, one for each pipeline.")
    found: dict[str, Objectives] = {}
    for each in declared:
        if found.setdefault(each.pipeline, each) is not each:
            raise UsageError(f"The pipeline {each.pipeline} has two kfm.Objectives. Keep one.")
    return found
