from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import kfm_dagster as kfm


@pytest.mark.parametrize("start", [datetime(2024, 3, 9, tzinfo=UTC), datetime(2024, 11, 2, tzinfo=UTC)])
def test_a_schedule_keeps_its_local_hour_when_the_clocks_change(start):
    objectives = kfm.Objectives(schedule="0 6 * * *", timezone="America/Chicago")
    ticks = [each - objectives.allowance for each in objectives.deadlines(start, start + timedelta(days=3))]
    assert [each.astimezone(ZoneInfo("America/Chicago")).hour for each in ticks] == [6, 6, 6]
