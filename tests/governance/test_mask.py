import math
import re
from decimal import Decimal

import h3
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import shapely

from kfm_dagster.governance.mask import H3Mask
from kfm_dagster.governance.policy import Governance
from kfm_dagster.model.errors import MaskRefused, UsageError
from kfm_dagster.store.tables import as_pandas
from tests.gates.candidates import judge
from tests.governance.sites import as_points, dms, sites


def verified(mask, value):
    result, _ = mask.apply(value)
    verdict = judge(Governance(mask=mask).gates("a", "b")[1], result, public=True)
    assert verdict.passed, verdict.message
    return result


@pytest.mark.parametrize(
    "kind", [pd.DataFrame, pl.from_pandas, pa.table, as_points, lambda frame: as_points(frame, 26914)]
)
@pytest.mark.parametrize("rows", [0, 20])
def test_each_kind_of_table_comes_back_with_cells_and_kept_columns_only(kind, rows):
    frame = sites(rows).assign(secret=1).astype({"name": str})
    result = verified(H3Mask(keep=["name"]), kind(frame))
    assert type(result) is type(kind(frame))
    table = as_pandas(result)
    assert set(table.columns) - {"latitude", "longitude", "geometry"} == {"name", "h3_cell"}
    wanted = {row.name: h3.latlng_to_cell(row.latitude, row.longitude, 7) for row in frame.itertuples()}
    assert dict(zip(table.name, table.h3_cell, strict=True)) == wanted


def test_rows_without_coordinates_and_in_small_cells_are_left_out_and_counted():
    frame = pd.DataFrame(
        {
            "latitude": [38.5, 38.5001, 39.5, None, 0],
            "longitude": [-98.5, -98.5, -97, -98, 0],
            "kind": list("aabcd"),
        }
    )
    result, note = H3Mask(keep=["kind"], min_count=2).apply(frame.astype({"kind": "category"}))
    assert list(result.kind.cat.categories) == ["a"]
    assert "2 of 5 rows" in note
    assert "2 dropped for no coordinates, 1 suppressed" in note


def test_order_index_and_metadata_carry_nothing_over():
    frame, mask = sites(), H3Mask(2, keep=["name"])
    marked = frame.sort_values("latitude").set_index("latitude", drop=False)
    marked.attrs["first"] = "38.12345"
    result = verified(mask, marked)
    pd.testing.assert_frame_equal(result, verified(mask, frame))
    assert result.attrs == {}
    assert verified(mask, pa.table(frame).replace_schema_metadata({"a": "b"})).schema.metadata is None


def test_a_masked_table_is_coarsened_to_parents_and_never_refined():
    fine = verified(H3Mask(9, keep=["name"]), sites(300))
    coarse = verified(H3Mask(5, keep=["name"]), fine)
    parents = fine.set_index("name").h3_cell.map(lambda cell: h3.cell_to_parent(cell, 5))
    assert coarse.set_index("name").h3_cell.to_dict() == parents.to_dict()
    pd.testing.assert_frame_equal(verified(H3Mask(5, keep=["name"]), coarse), coarse)
    with pytest.raises(MaskRefused, match="only goes coarser"):
        H3Mask(7).apply(coarse)


SPELLINGS = {
    "copy": lambda lat, lon: lat,
    "rounded": lambda lat, lon: round(lat, 2),
    "unsigned": lambda lat, lon: -lon,
    "eastward": lambda lat, lon: lon + 360,
    "scaled": lambda lat, lon: round(lat * 1e6),
    "radians": lambda lat, lon: math.radians(lon),
    "Decimal": lambda lat, lon: Decimal(str(lat)),
    "sentence": lambda lat, lon: f"found at {lat:.4f} in 1950",
    "comma": lambda lat, lon: f"at {lat:.4f}".replace(".", ","),
    "link": lambda lat, lon: f"map?q={lat:.2f}%2C{lon:.2f}",
    "packed": lambda lat, lon: dms(lat, "{}{:02}{:02}N"),
    "packed number": lambda lat, lon: int(dms(lon, "{}{:02}{:02}")),
    "symbols": lambda lat, lon: dms(lat, "{}°{}'{}\""),
    "spaces": lambda lat, lon: dms(lat, "{} {} {}"),
    "words": lambda lat, lon: dms(lon, "{} deg {} min {} sec"),
    "wkt": lambda lat, lon: shapely.Point(lon, lat).wkt,
    "wkb": lambda lat, lon: shapely.Point(lon, lat).wkb,
    "hex wkb": lambda lat, lon: shapely.Point(lon, lat).wkb_hex,
    "list": lambda lat, lon: [lon, lat],
    "cell": lambda lat, lon: h3.latlng_to_cell(lat, lon, 12),
    "cell number": lambda lat, lon: h3.str_to_int(h3.latlng_to_cell(lat, lon, 12)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_kept_column_that_repeats_the_position_is_refused_without_quoting_it(spelling, rows):
    frame = sites(rows)
    frame["note"] = list(map(SPELLINGS[spelling], frame.latitude, frame.longitude))
    with pytest.raises(MaskRefused, match="kept column note") as caught:
        H3Mask(keep=["note"]).apply(frame)
    assert not re.search(r"\d\d", str(caught.value))


def test_one_repeat_among_many_rows_is_refused():
    frame = sites(500).assign(depth=1.5)
    frame.loc[7, ["name", "depth"]] = f"near {frame.latitude[7]:.3f}", round(frame.latitude[7], 4)
    for column in ("name", "depth"):
        with pytest.raises(MaskRefused, match=column):
            H3Mask(keep=[column]).apply(frame)


def test_geohashes_projected_units_and_other_positions_are_refused():
    frame, other = sites(), sites(seed=1)
    frame = frame.assign(
        metres=as_points(frame, 26914).geometry.x,
        springLat=other.latitude,
        text=[f"{row.latitude}, {row.longitude}" for row in other.itertuples()],
        a=frame.latitude + 0.2,
        b=frame.longitude - 0.3,
    )
    for keep in (["metres"], ["springLat"], ["text"], ["a", "b"]):
        with pytest.raises(MaskRefused, match=keep[0]):
            H3Mask(keep=keep).apply(frame)
    known = pd.DataFrame({"latitude": [57.64911], "longitude": [10.40744], "code": ["u4pruydqqvj"]})
    with pytest.raises(MaskRefused, match="geohash"):
        H3Mask(keep=["code"]).apply(known)


@pytest.mark.parametrize("rows", [3, 100, 3000])
def test_ordinary_columns_are_kept(rows):
    random = np.random.default_rng(rows)
    ordinary = {
        "year": random.integers(1800, 2020, rows),
        "count": random.integers(0, 120, rows),
        "id": 380_000 + np.arange(rows),
        "feet": random.integers(3700, 4000, rows),
        "celsius": random.uniform(36, 41, rows),
        "depth": random.uniform(0, 2, rows).round(2),
        "listed": pd.date_range("1990-01-01", periods=rows),
        "day": pd.date_range("1990-01-01", periods=rows).strftime("%m/%d/%Y %H:%M"),
        "open": random.random(rows) > 0.5,
        "note": "Route 38, 2.5 miles on; 98 steps at the Point (north side)",
    }
    mask = H3Mask(keep=["name", *ordinary])
    assert len(verified(mask, sites(rows).assign(**ordinary))) == rows


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (b"bytes", "cannot inspect a bytes"),
        (sites().drop(columns="latitude"), "exactly one column"),
        (sites().assign(latitude=91), "60 of 60 positions lie outside"),
        (sites().assign(latitude=np.inf), "outside"),
        (sites().assign(latitude="383012N"), "not decimal degrees"),
        (sites().assign(h3_cell=h3.latlng_to_cell(10, 10, 9)), "does not match"),
        (as_points(sites()).set_crs(None, allow_override=True), "no CRS"),
    ],
)
def test_what_cannot_be_masked_is_refused(value, said):
    with pytest.raises(MaskRefused, match=said):
        H3Mask().apply(value)


@pytest.mark.parametrize(
    "options", [{"resolution": 10}, {"min_count": 0}, {"keep": "name"}, {"latitude": "y"}]
)
def test_a_wrong_setting_is_refused_at_once(options):
    with pytest.raises(UsageError):
        H3Mask(**options)


def test_the_place_names_file_is_masked_and_its_repeats_are_refused(shared):
    path = next((shared / "data/heritage").glob("gnis*/*.txt"))
    places = pd.read_csv(path, sep="|", encoding="utf-8-sig")
    columns = {"latitude": "prim_lat_dec", "longitude": "prim_long_dec"}
    repeats = [name for name in places if re.search("_dms|source_", name)]
    result = verified(H3Mask(**columns, keep=[name for name in places if name not in repeats]), places)
    assert len(result) == (places.prim_lat_dec != 0).sum()
    exact = set(zip(places.prim_lat_dec.round(6), places.prim_long_dec.round(6), strict=True))
    assert exact.isdisjoint(zip(result.prim_lat_dec, result.prim_long_dec, strict=True))
    for name in repeats:
        with pytest.raises(MaskRefused, match=name):
            H3Mask(**columns, keep=[name]).apply(places)


def test_swapped_headers_and_coordinates_in_html_are_refused(shared):
    places = pd.read_csv(shared / "data/heritage/places_small.csv")
    connecticut = (-73.8, 40.9, -71.7, 42.1)
    with pytest.raises(MaskRefused, match="look swapped"):
        H3Mask(latitude="lat", longitude="long", bounds=connecticut).apply(places)
    right = {"latitude": "long", "longitude": "lat", "bounds": connecticut}
    with pytest.raises(MaskRefused, match="kept column html"):
        H3Mask(**right, keep=["name", "html"]).apply(places)
    assert len(verified(H3Mask(**right, keep=["name"]), places)) == len(places)
