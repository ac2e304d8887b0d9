"""The ticks of a cron schedule, as Dagster's scheduler counts them when the clocks change."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import groupby
from zoneinfo import ZoneInfo

from croniter import croniter

_MINUTE = timedelta(minutes=1)
# No clock changes by more.
_LONGEST_CHANGE = timedelta(hours=3)


def ticks(schedule: str, zone: ZoneInfo, after: datetime) -> Iterator[datetime]:
    """In order, in UTC. croniter is asked only for times on the wall clock."""
    start = after.astimezone(zone).replace(tzinfo=None) - _LONGEST_CHANGE
    times = croniter(schedule, start)
    every_hour = times.expanded[1] == ["*"]
    # The two passes through a repeated hour come mixed, so each day is sorted.
    for _, day in groupby(times.all_next(datetime), key=datetime.date):
        for tick in sorted({each for wall in day for each in _instants(wall, zone, every_hour)}):
            if tick > after:
                yield (after := tick)


def _instants(wall: datetime, zone: ZoneInfo, every_hour: bool) -> list[datetime]:
    """A schedule for every hour follows the clock. Any other ticks once: after the change."""
    first, second = (wall.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
    if first <= second:
        return [first, second] if every_hour else [second]
    # The clocks skip this time.
    return [] if every_hour else _instants(wall + _MINUTE, zone, every_hour)
