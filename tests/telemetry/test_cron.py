from datetime import UTC, datetime, timedelta
from itertools import takewhile

import pytest
from dagster._utils.schedules import schedule_execution_time_iterator

import kfm_dagster as kfm

SCHEDULES = [
    *("30 1 * * *", "30 2 * * *", "0 2 * * *", "0 0 * * *", "30 2 * * 0", "15 1 * * 0,6", "@daily"),
    *("30 * * * *", "*/20 * * * *", "0,30 1-3 * * *", "0 */2 * * *", "10 * * * 0", "45 2 10 * *"),
]
CHANGES = {
    "America/Chicago": [datetime(2024, 3, 10, 8, tzinfo=UTC), datetime(2024, 11, 3, 7, tzinfo=UTC)],
    "Europe/Berlin": [datetime(2024, 3, 31, 1, tzinfo=UTC), datetime(2024, 10, 27, 1, tzinfo=UTC)],
    "Australia/Adelaide": [
        datetime(2024, 4, 6, 16, 30, tzinfo=UTC),
        datetime(2024, 10, 5, 16, 30, tzinfo=UTC),
    ],
}


def ours(schedule, zone, start, end):
    objectives = kfm.Objectives(schedule=schedule, timezone=zone)
    found = objectives.deadlines(start + objectives.allowance, end + objectives.allowance)
    return [(each - objectives.allowance).timestamp() for each in found]


@pytest.mark.parametrize("zone", CHANGES)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_deadlines_follow_the_ticks_that_dagster_counts_over_both_clock_changes(schedule, zone):
    for change in CHANGES[zone]:
        start, end = change - timedelta(days=2, seconds=1), change + timedelta(days=2)
        ticks = schedule_execution_time_iterator(start.timestamp(), schedule, zone)
        theirs = list(takewhile(end.timestamp().__ge__, map(datetime.timestamp, ticks)))
        assert ours(schedule, zone, start, end) == theirs
        # A window may begin in the middle of the change.
        for inside in (change + timedelta(minutes=each) for each in (-50, -5, 5, 50)):
            assert ours(schedule, zone, inside, end) == [at for at in theirs if at > inside.timestamp()]
