from datetime import timedelta

import geopandas as gpd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import shapely

from kfm_dagster.gates.base import GateError
from kfm_dagster.gates.bias import Bias
from kfm_dagster.gates.bounds import Within
from kfm_dagster.gates.continuity import Continuity
from kfm_dagster.gates.drift import Drift
from kfm_dagster.gates.function import as_gate
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Verdict
from tests.gates.candidates import judge

KANSAS = (-102.1, 36.9, -94.4, 40.1)


def test_gaps_repeats_and_nulls_are_counted_within_each_group():
    days = ["2020-01-02", "2020-01-01", "2020-01-01", "2020-01-04", "2020-01-04", None]
    frame = pd.DataFrame({"day": days, "site": list("aabbbb")}, index=[0] * 6)
    gate = Continuity("day", every="D", by="site")
    assert judge(gate, frame).message == (
        "3 of 6 rows fail day every D: 1 follow a gap, 1 are repeats, 1 are null or unreadable"
    )
    assert judge(gate, frame.iloc[:3]).passed
    assert not judge(gate, frame.iloc[:0]).passed


@pytest.mark.parametrize(
    ("series", "every"),
    [
        (pd.date_range("2020-01-01", periods=14, freq="MS"), "MS"),
        (pd.date_range("2020-03-07", periods=50, freq="h", tz="America/Chicago"), timedelta(hours=1)),
        (pd.date_range("2020-01-01", periods=9).date, "D"),
        (range(1950, 1960), 1),
    ],
)
def test_a_whole_series_passes_until_a_row_goes(series, every):
    frame = pd.DataFrame({"at": series})
    assert judge(Continuity("at", every=every), frame).passed
    assert judge(Continuity("at", every=every), frame.drop(3)).failed_rows == 1


@pytest.mark.parametrize("area", [KANSAS, shapely.box(*KANSAS), shapely.box(*KANSAS).__geo_interface__])
def test_rows_outside_fail_and_rows_without_coordinates_pass(area):
    frame = pd.DataFrame({"latitude": [38, 45, None, "?"], "longitude": [-98, -98, None, -98]})
    assert judge(Within(area), frame).failed_rows == 2
    shapes = [shapely.Point(-98, 38), shapely.LineString([(-98, 38), (-98, 45)]), None]
    assert judge(Within(area), gpd.GeoDataFrame(geometry=shapes, crs=4326).to_crs(3857)).failed_rows == 1


def test_a_box_may_cross_the_180th_meridian_but_not_be_out_of_order():
    frame = pd.DataFrame({"latitude": [52, 52, 52], "longitude": [179, -179, 0]})
    assert judge(Within((170, 50, -170, 55)), frame).failed_rows == 1
    with pytest.raises(UsageError, match="west, south, east, north"):
        Within((36.9, -102.1, 40.1, -94.4))


def test_the_three_stray_kansas_storms_of_1964_are_caught(shared):
    storms = pd.read_csv(next((shared / "data/storm_events").glob("*_d1964_*")))
    gate = Within(KANSAS, latitude="BEGIN_LAT", longitude="BEGIN_LON")
    assert judge(gate, storms[storms.STATE == "KANSAS"]).failed_rows == 3


def readings(seed, rows=400):
    random = np.random.default_rng(seed)
    return pd.DataFrame({"flow": random.normal(size=rows), "kind": random.choice(["a", "b"], rows)})


def test_small_drift_and_a_first_version_pass():
    assert judge(Drift(), readings(1)).passed
    assert judge(Drift(), readings(1, 440), baseline=readings(2)).passed
    assert judge(Drift(columns=["kind"]), readings(1).assign(flow=9.0), baseline=readings(2)).passed


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda frame: frame.head(100), "row count went from 400 to 100"),
        (lambda frame: frame.drop(columns="kind"), "kind is gone"),
        (lambda frame: frame.assign(more=1), "more is new"),
        (lambda frame: frame.astype({"flow": str}), "type of flow"),
        (lambda frame: frame.assign(flow=frame.flow.where(frame.index > 99)), "nulls in flow"),
        (lambda frame: frame.assign(flow=frame.flow + 2), "distribution of flow"),
        (lambda frame: frame.assign(kind="Hidden"), "distribution of kind"),
    ],
)
def test_large_drift_is_held(change, said):
    verdict = judge(Drift(), change(readings(1)), baseline=readings(2))
    assert (verdict.passed, verdict.action) == (False, "hold")
    assert said in verdict.message
    assert "Hidden" not in verdict.message


def test_bias_names_groups_only_in_public_data():
    frame = pd.DataFrame({"said": [1, 1, 1, 0], "group": ["north", "north", "south", "south"]})
    gate = Bias("said", by="group")
    assert "by 0.5, from south to north" in judge(gate, frame, public=True).message
    for verdict in (judge(gate, frame), judge(gate, frame, public=True, sovereignty=("A council",))):
        assert not verdict.passed
        assert "south" not in verdict.message
    assert judge(Bias("said", by="group", max_difference=0.5), frame).passed
    assert not judge(gate, frame.head(2)).passed


def test_bias_with_truth_compares_error_rates():
    frame = pd.DataFrame({"said": [1, 0, 0, 1], "real": [1, 0, 1, 0], "group": list("aabb")})
    assert judge(Bias("said", by="group"), frame).passed
    assert not judge(Bias("said", by="group", truth="real"), frame).passed
    assert judge(Bias("said", by="group", truth="real"), frame.assign(real=frame.said)).passed


def test_a_function_answers_with_a_boolean_or_a_verdict():
    gate = as_gate(lambda value: value)
    assert gate.name == "lambda"
    assert judge(gate, np.True_).passed is True
    assert judge(gate, False).passed is False
    assert judge(gate, Verdict(False, "odd", "warn")) == Verdict(False, "odd", "warn")
    for answer in (None, 1, "yes", pd.Series([True]), Verdict(None)):
        with pytest.raises(GateError, match="Return True, False"):
            judge(gate, answer)


def test_a_functions_fingerprint_follows_its_code():
    assert as_gate(len_above(1)).fingerprint() == as_gate(len_above(1)).fingerprint()
    assert as_gate(len_above(1)).fingerprint() != as_gate(len_above(2)).fingerprint()


def len_above(least):
    return lambda value: len(value) > least


@pytest.mark.parametrize("area", [KANSAS, shapely.box(*KANSAS)])
@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
def test_half_a_position_is_judged_and_a_table_needs_a_whole_one(area, kind):
    def within(*rows):
        return judge(
            Within(area), kind({"latitude": [y for y, _ in rows], "longitude": [x for _, x in rows]})
        )

    assert within((38, -98), (38, None), (None, -98), (None, None)).passed
    assert within((38, -98), (80, None), (None, 10)).failed_rows == 2
    assert within((80, None)).failed_rows == 1
    for rows in ([(38, None), (None, -98)], [(None, None)]):
        assert "has a whole position" in within(*rows).message
        assert not within(*rows).passed
    assert within().passed


@pytest.mark.parametrize("kind", [pl.DataFrame, pa.table])
def test_a_null_does_not_make_floats_of_integers(kind):
    ids = list(range(2**53, 2**53 + 20))
    verdict = judge(Continuity("id", every=1), kind({"id": [*ids, None]}))
    assert verdict.message.endswith(": 1 are null or unreadable")
    for old, new in [(ids, [*ids, None]), ([*ids, None], ids)]:
        assert judge(Drift(), kind({"id": new}), baseline=kind({"id": old})).passed
    assert "type of id" in judge(Drift(), kind({"id": [1.5, None]}), baseline=kind({"id": [1, None]})).message
