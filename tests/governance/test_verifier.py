import json

import geopandas as gpd
import h3
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import shapely

from kfm_dagster.governance.mask import H3Mask
from kfm_dagster.governance.policy import Governance
from kfm_dagster.model.errors import UsageError
from tests.gates.candidates import judge
from tests.governance.sites import as_points, dms, sites

AREA = shapely.box(-99, 38, -98, 39).__geo_interface__
COUNCIL = ("A council",)


def locations(**declared):
    return Governance(**declared).gates("sites", "Sites.")[1]


def row(**cells):
    return pd.DataFrame([cells])


FORMS = {
    "columns": lambda y, x: row(BEGIN_LAT=y, BEGIN_LON=x),
    "swapped": lambda y, x: row(lat=x, long=y),
    "unnamed": lambda y, x: row(a=y, b=x),
    "polars": lambda y, x: pl.DataFrame({"lat": [str(y)], "lng": [str(x)]}),
    "index": lambda y, x: row(lat=y, lon=x, n=1).set_index(["lat", "lon"]),
    "packed": lambda y, x: row(lat_dms=dms(y, "{}{:02}{:02}N"), long_dms=dms(x, "{:03}{:02}{:02}W")),
    "symbols": lambda y, x: row(note=dms(y, "{}°{}'{}\"N ") + dms(x, "{}°{}'{}\"W")),
    "html": lambda y, x: row(note=f"<b>Latitude: </b>{y}<br><b>Longitude: </b>{x}"),
    "wkt": lambda y, x: row(shape=shapely.Point(x, y).wkt),
    "hex wkb": lambda y, x: row(shape=shapely.Point(x, y).wkb_hex),
    "cell": lambda y, x: row(cell=h3.latlng_to_cell(y, x, 13)),
    "projected": lambda y, x: as_points(row(latitude=y, longitude=x), 3857),
    "line": lambda y, x: gpd.GeoDataFrame(geometry=[shapely.LineString([(x, y), (x, 30)])], crs=4326),
    "metadata": lambda y, x: pa.table({"n": [1]}, metadata={"origin": f"{y}, {x}"}),
    "geojson": lambda y, x: {"features": [{"geometry": {"type": "Point", "coordinates": [x, y]}}]},
    "records": lambda y, x: [{"latitude": y, "longitude": x}],
    "lists": lambda y, x: {"lat": [y], "lon": [x]},
    "pair": lambda y, x: {"at": [x, y]},
    "json bytes": lambda y, x: json.dumps({"lat": y, "lon": x}).encode(),
    "text": lambda y, x: f"It lies at {y} N, {-x} W.",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_position_is_found_in_any_form(form):
    inside, outside = FORMS[form](38.51234, -98.51234), FORMS[form](37.51234, -96.51234)
    gate = locations(protected_areas=AREA)
    verdict = judge(gate, inside, public=True)
    assert not verdict.passed
    assert verdict.message.startswith("1 unmasked positions lie in a protected area")
    assert judge(gate, outside, public=True).passed
    assert "declare a mask" in judge(locations(), outside, public=True, sovereignty=COUNCIL).message


@pytest.mark.parametrize("kind", [pd.DataFrame, as_points])
def test_cell_centres_and_tables_without_positions_pass(kind):
    masked, _ = H3Mask(keep=["name"]).apply(kind(sites(200)))
    for value in (masked, row(year=1950, depth=38.5, share=0.12345, note="1.5 by 2.25 m"), {"n": [1, 2]}):
        assert judge(locations(protected_areas=AREA), value, public=True, sovereignty=COUNCIL).passed


def test_what_cannot_be_inspected_fails_closed_but_only_on_its_way_to_the_public(tmp_path):
    (tmp_path / "map.tif").write_bytes(b"II*\0")
    no_crs = gpd.GeoDataFrame(geometry=[shapely.Point(1, 1)])
    gate = locations(protected_areas=AREA)
    for value in (
        tmp_path / "map.tif",
        tmp_path,
        b"\xff",
        no_crs,
        row(easting=5e5),
        row(lat="38d30m", lon="98d30m"),
        row(lat=38.5),
        object(),
    ):
        assert "cannot be inspected" in judge(gate, value, public=True).message
        assert judge(gate, value).passed
        assert judge(locations(), value, public=True).passed


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda table: sites(), "not a masked table"),
        (lambda table: table.assign(latitude=table.latitude + 1e-4), "not at their cell's centre"),
        (lambda table: table.assign(extra=1), "not in the mask's keep"),
        (lambda table: table.iloc[1:].reset_index(drop=True), "fewer than 2"),
        (lambda table: table.set_index(table.latitude), "index"),
        (lambda table: table.assign(name="38.51234, -98.51234"), "kept column"),
        (lambda table: table.assign(name=table.latitude + 0.003), "kept column"),
        (lambda table: H3Mask(8).apply(sites())[0], "resolution 7 or coarser"),
    ],
)
def test_the_verifier_catches_a_mask_that_did_not_do_its_work(spoil, said):
    mask = H3Mask(keep=["name"], min_count=2)
    table, _ = mask.apply(pd.concat([sites(), sites().eval("latitude = latitude + 0.00002")]))
    assert judge(locations(mask=mask), table, public=True).passed
    verdict = judge(locations(mask=mask), spoil(table), public=True)
    assert not verdict.passed
    assert said in verdict.message


def test_the_fingerprint_follows_the_mask_and_the_areas_file(tmp_path):
    assert locations(mask=H3Mask(7)).fingerprint() != locations(mask=H3Mask(6)).fingerprint()
    path = tmp_path / "areas.geojson"
    path.write_text(json.dumps(AREA))
    gate = locations(protected_areas=path)
    before = gate.fingerprint()
    path.write_text(json.dumps(shapely.box(0, 0, 1, 1).__geo_interface__))
    assert gate.fingerprint() != before


@pytest.mark.parametrize(
    "area",
    [
        {"type": "FeatureCollection", "features": []},
        shapely.Point(1, 1).__geo_interface__,
        shapely.box(38, -99, 39, -98).__geo_interface__,
        {"type": "Polygon", "coordinates": []},
        {"type": "Polygon", "coordinates": [[[0, 0], [1, 0], [1, float("inf")], [0, 0]]]},
    ],
)
def test_an_area_that_would_protect_nothing_is_refused(area):
    with pytest.raises(UsageError):
        judge(locations(protected_areas=area), sites(), public=True)
