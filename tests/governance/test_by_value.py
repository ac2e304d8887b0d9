"""Positions are found by their values, and honest columns are let through."""

import re
import traceback
import warnings

import geopandas as gpd
import h3
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import shapely

import kfm_dagster as kfm
from benchmarks import places
from kfm_dagster.governance.mask import H3Mask
from kfm_dagster.model.errors import MaskRefused
from tests.engine.test_labels import governed
from tests.gates.candidates import judge
from tests.governance.sites import as_points, sites
from tests.governance.test_mask import verified
from tests.governance.test_verifier import AREA, COUNCIL, locations, row


def sovereign(value):
    return judge(locations(), value, public=True, sovereignty=COUNCIL)


def on_grid(frame, crs):
    points = as_points(frame, crs).geometry
    return points.x.to_numpy(), points.y.to_numpy()


@pytest.mark.parametrize("crs", [26914, 3420, 3857])
@pytest.mark.parametrize("rows", [1, 3, 5, 40])
def test_projected_coordinates_are_found_in_each_form_and_named(crs, rows):
    frame = sites(rows)
    for form, write in places.FORMS.items():
        columns = write(*on_grid(frame, crs))
        table = frame[["name"]].assign(**columns)
        for verdict in (sovereign(table), judge(locations(protected_areas=AREA), table, public=True)):
            assert not verdict.passed, form
            assert f"(columns: {' and '.join(columns)})" in verdict.message
            assert not re.search(r"\d", verdict.message)
        for name in columns:
            with pytest.raises(MaskRefused, match=f"kept column {name} .* Take it out"):
                H3Mask(keep=[name]).apply(frame.assign(**columns))


def test_projected_coordinates_are_found_in_plain_data_and_under_misleading_names():
    x, y = (axis.round().tolist() for axis in on_grid(sites(), 26914))
    for value in (
        {"a": x, "b": y},
        [{"site": {"a": a, "b": b}} for a, b in zip(x, y, strict=True)],
        [["a site", a, b] for a, b in zip(x, y, strict=True)],
        {"at": [x[0], y[0]]},
        {"POINT_X": x[0], "POINT_Y": y[0]},
        pd.DataFrame({"at": list(map(list, zip(x, y, strict=True)))}),
        row(a="676.038,5", b="4.266.900,5"),
        row(x_km=676.038, y_km=4266.9),
        pd.DataFrame({"a": x, "b": y[0]}),
        pd.DataFrame({"cost": x, "name": "a site", "total": y}),
        pd.DataFrame({"a": x, "b": y}).set_index(["a", "b"]),
        pd.DataFrame({"a": pd.cut(x, 2000), "b": pd.cut(y, 2000)}),
    ):
        assert "projected coordinates" in sovereign(value).message


@pytest.mark.parametrize("odd", [-9999, 1e12, 3.5, 123456, None, "unknown"])
def test_a_few_odd_rows_hide_nothing(odd):
    frame = sites(30)
    private_grid = "+proj=tmerc +lat_0=31.3 +lon_0=-97.7 +x_0=777000"
    for axes in (on_grid(frame, 26914), on_grid(frame, private_grid), (frame.longitude, frame.latitude)):
        columns = {name: [odd, odd, *axis[2:]] for name, axis in zip("ab", axes, strict=True)}
        assert not sovereign(pd.DataFrame(columns)).passed
        for name in columns:
            with pytest.raises(MaskRefused, match=f"kept column {name}"):
                H3Mask(keep=[name]).apply(frame.assign(**columns))


def test_a_mask_finds_kilometres_and_a_mix_of_zones():
    frame = sites()
    mixed = np.choose(np.arange(60) % 3, [on_grid(frame, 26913 + zone)[0] for zone in range(3)])
    for values in (on_grid(frame, 26914)[0] / 1000, mixed):
        with pytest.raises(MaskRefused, match="projected units"):
            H3Mask(keep=["a"]).apply(frame.assign(a=values))


def test_degrees_in_x_and_y_are_found_anywhere():
    assert not sovereign(row(POINT_X=151.21, POINT_Y=-33.86)).passed
    assert not sovereign(row(a=-95.9, b=39.5)).passed


@pytest.mark.parametrize(
    "text",
    [
        "14S 676038 4266900",
        "found at 676,038 m E, 4,266,900 m N in 1950",
        "14SPH7603866900",
        "T12S R5W Sec 14",
        "T12SR5WS14",
        "NW1/4 SE1/4 sec. 14, T. 12 S., R. 5 W.",
        "Section 14, Township 12 South, Range 5 West",
        "Sec 14 Twp 12 Rng 5",
        "SW NE 14-12S-5W",
        "14-12-5W",
        "12S 05W 14ABC",
        "R5W T12S S14",
        "KS060120S0050W0SN140",
    ],
)
def test_grid_references_and_land_descriptions_are_found_in_text(text):
    assert "(columns: note)" in sovereign(pd.DataFrame({"note": ["none"] * 20 + [text]})).message
    assert not sovereign({"note": text}).passed
    with pytest.raises(MaskRefused, match="kept column note"):
        H3Mask(keep=["note"]).apply(sites(21).assign(note=["none"] * 20 + [text]))


@pytest.mark.parametrize(
    "parts",
    [
        {"township": 12, "range": 5, "section": 14},
        {"TWP": "12S", "RNG": "5W", "SEC": "14"},
        {"t": 12, "r": 5, "s": 14},
        {"a": "T12S", "b": "R5W"},
    ],
)
def test_a_land_description_in_columns_is_found(parts):
    assert "township and range" in sovereign(row(**parts)).message
    assert not sovereign([parts]).passed
    for name in parts:
        with pytest.raises(MaskRefused, match=f"kept column {name} holds a township"):
            H3Mask(keep=[name]).apply(sites(3).assign(**parts))


def honest(rows):
    random = np.random.default_rng(rows)
    whole = {kind: random.integers(1, 100, rows).astype(kind) for kind in ("int8", "int16", "int32", "uint8")}
    return pd.DataFrame(
        {
            **whole,
            "nullable": pd.array([None, *range(rows - 1)], dtype="Int16"),
            "age": pd.cut(random.uniform(0, 900, rows), 4),
            "size": pd.cut(random.uniform(0, 90, rows), [0, 10, 50, np.inf]),
            "how_long": random.uniform(1, 60, rows).round(1),
            "furlong": random.uniform(1, 8, rows).round(2),
            "lat_accuracy": random.uniform(0, 5, rows).round(2),
            "lon_accuracy": random.uniform(0, 5, rows).round(2),
            "utm_source": "newsletter 2024",
            "utm_zone": 14,
            "township": "Grant",
            "section": random.integers(1, 9, rows),
            "site_id": 470_000 + random.permutation(rows * 9)[:rows],
            "survey_id": 2_100_001 + np.arange(rows),
            "population": random.lognormal(12, 1, rows).round(),
            "cost_usd": random.lognormal(13, 1, rows).round(2),
            "listed": 19820614,
            "note": "Damage of $150,000, 2,000,000 bushels lost 3 N of town on 4-12-57",
        }
    )


@pytest.mark.parametrize("rows", [1, 5, 300])
def test_honest_columns_pass_the_gate_and_the_mask(rows):
    table = honest(rows)
    verdict = judge(locations(protected_areas=AREA), table, public=True, sovereignty=COUNCIL)
    assert verdict.passed, verdict.message
    assert len(verified(H3Mask(keep=list(table)), sites(rows).join(table))) == rows


def test_small_integers_and_bands_are_masked_and_published(lab):
    table = sites(9).join(honest(9))
    mask = H3Mask(keep=["int8", "age", "size"])
    options = {"governance": governed("public", mask=mask), "description": "Sites.", "volatile": False}
    assert lab.run(kfm.asset(name="sites", **options)(lambda: table)).outcomes == {"sites": "published"}


def test_narrow_bands_of_a_coordinate_are_a_position():
    frame = sites()
    with pytest.raises(MaskRefused, match="kept column band repeats"):
        H3Mask(keep=["band"]).apply(frame.assign(band=pd.cut(frame.latitude, 300)))


def test_a_time_of_day_is_not_degrees_and_minutes():
    frame = row(latitude=38.0, longitude=-98.0, seen="28-APR-50 16:38:00")
    assert len(verified(H3Mask(keep=["seen"]), frame.assign(latitude=38.0001))) == 1


def test_a_missing_value_code_in_named_degrees_is_no_position():
    outside = pd.DataFrame({"lat": [37.5, -9999], "lon": [-96.5, -9999]})
    assert judge(locations(protected_areas=AREA), outside, public=True).passed


def test_a_refusal_quotes_no_key_and_no_column_name_that_is_a_position():
    for value in ({"Secret Mound": {"easting": 676038}}, row(**{"38.51234, -98.51234": b"x"})):
        assert not re.search("Secret|512", sovereign(value).message)


def test_min_count_counts_distinct_positions():
    lat, lon = h3.cell_to_latlng(h3.latlng_to_cell(38.5, -98.5, 7))
    for steps, left in (([0, 0, 0], 0), ([0, 1e-6, 1e-3], 0), ([0, 0, 1e-3, 2e-3], 4)):
        frame = pd.DataFrame({"latitude": lat + np.array(steps), "longitude": lon})
        assert len(verified(H3Mask(min_count=3), frame)) == left


@pytest.mark.parametrize("crs", [4326, 26914])
def test_lines_and_polygons_become_the_centre_of_a_cell_that_they_touch(crs):
    bent = shapely.LineString([(-98.5, 38.5), (-98.5, 38.9), (-98.1, 38.9)])
    ring = shapely.Point(-97, 39).buffer(0.3) - shapely.Point(-97, 39).buffer(0.25)
    crossed = shapely.Polygon([(-99, 38), (-98.99, 38.01), (-98.99, 38), (-99, 38.01)])
    shapes = [bent, ring, crossed, shapely.MultiPoint([(-96, 38), (-95, 39)]), shapely.Point(-100, 38)]
    frame = gpd.GeoDataFrame({"n": range(7)}, geometry=[*shapes, None, shapely.Polygon()], crs=4326)
    result = verified(H3Mask(keep=["n"]), frame.to_crs(crs))
    assert sorted(result.n) == [0, 1, 2, 3, 4]
    for each in result.itertuples():
        assert each.geometry.geom_type == "Point"
        assert shapes[each.n].distance(each.geometry) < 0.02


def test_one_outline_in_three_rows_is_one_site():
    outline = shapely.Polygon([(-98.5, 38.5), (-98.499, 38.5), (-98.4995, 38.501)])
    frame = gpd.GeoDataFrame(geometry=[outline, outline.reverse(), outline], crs=4326)
    assert len(verified(H3Mask(min_count=2), frame)) == 0


def test_a_kept_column_may_not_repeat_the_end_or_the_middle_of_a_line():
    starts = as_points(sites(8)).geometry
    lines = [
        shapely.LineString([(at.x, at.y), (at.x + 0.4, at.y + 0.1), (at.x, at.y + 0.7)]) for at in starts
    ]
    frame = gpd.GeoDataFrame(geometry=lines, crs=4326)
    for values in (starts.y, starts.y + 0.7, shapely.get_x(shapely.centroid(lines))):
        with pytest.raises(MaskRefused, match="repeats the position"):
            H3Mask(keep=["a"]).apply(frame.assign(a=values))


def test_a_librarys_error_is_replaced_by_one_that_quotes_nothing():
    value = 123456789012345
    table = pa.table({"latitude": [38.5], "longitude": [-98.5], "seen": pa.array([value], pa.time64("ns"))})
    with pytest.raises(pa.ArrowInvalid, match=str(value)):
        table.to_pandas()
    with warnings.catch_warnings(action="error"), pytest.raises(MaskRefused, match="column seen") as caught:
        H3Mask(keep=["seen"]).apply(table)
    assert caught.value.__context__ is None
    assert str(value) not in "".join(traceback.format_exception(caught.value))


def test_nothing_is_missed_or_refused_on_samples_of_the_real_tables(shared):
    missed = places.missed(shared / "data", sizes=(20,), draws=1)
    assert len(missed) > 200
    assert not missed["gate"].any()
    assert not missed["mask"].any()
    refused = places.refused(shared / "data", sizes=(20,), draws=1).query("check != 'gate, names hidden'")
    assert len(refused) > 100
    assert not refused.refused.any()
