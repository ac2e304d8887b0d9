from datetime import UTC, date, datetime

import geopandas as gpd
import pandas as pd
import pytest
import shapely

from kfm_dagster.provenance.extent import extent_of
from kfm_dagster.provenance.listing import Extent, union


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


@pytest.mark.parametrize(
    ("longitudes", "west", "east"),
    [
        ([173, -177], 173, -177),
        ([144, -158, -66], 144, -66),
        ([262, 263, 999], -98, -97),
        ([173, 183], 173, -177),
        ([350, 10], -10, 10),
        ([180, -177], -180, -177),
        (range(-179, 180, 2), -179, 179),
        ([-170, -100, -20, 60, 120, 175], -170, 175),
    ],
)
def test_a_box_goes_the_short_way_round(longitudes, west, east):
    frame = pd.DataFrame({"lon": longitudes, "lat": 52})
    assert extent_of(frame, None).box == (west, 52, east, 52)
    assert union(extent_of(frame.iloc[[at]], None) for at in range(len(frame))).box == (west, 52, east, 52)


def test_a_shape_may_cross_the_180th_meridian():
    cut = shapely.MultiPolygon([shapely.box(173, 51, 180, 53), shapely.box(-180, 51, -177, 53)])
    for shape, crs in [
        (cut, 4326),
        (shapely.box(173, 51, 183, 53), 4326),
        (shapely.box(173, 51, 183, 53), 3338),
    ]:
        frame = gpd.GeoDataFrame(geometry=[shape, None], crs=4326).to_crs(crs)
        assert extent_of(frame, None).box == pytest.approx((173, 51, -177, 53))
    for crs in (4326, 3857):
        wide = gpd.GeoDataFrame(geometry=[shapely.box(-170, 51, 170, 53)], crs=4326).to_crs(crs)
        assert extent_of(wide, None).box == pytest.approx((-170, 51, 170, 53))
