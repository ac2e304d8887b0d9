from datetime import UTC, date, datetime

import geopandas as gpd
import pandas as pd
import pytest

from kfm_dagster.provenance.extent import extent_of
from kfm_dagster.provenance.listing import Extent


def test_projected_geometry_gives_degrees():
    frame = gpd.GeoDataFrame(geometry=gpd.points_from_xy([-98, -97], [38, 39]), crs=4326).to_crs(3857)
    assert extent_of(frame, None).box == pytest.approx((-98, 38, -97, 39))


@pytest.mark.parametrize("value", ["1950-04-28", date(1950, 4, 28), pd.Timestamp("1950-04-28")])
def test_evident_dates_give_a_period(value):
    day = datetime(1950, 4, 28, tzinfo=UTC)
    assert extent_of(pd.DataFrame({"date": [value, None]}), None).period == (day, day)


def test_nothing_is_guessed():
    frame = pd.DataFrame({"date": ["28-APR-50"], "time": ["1445"], "lat": [0], "lon": [0]})
    assert extent_of(frame, None) == Extent()
