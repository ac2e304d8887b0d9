"""Where protected areas come from, and what happens when one is in the wrong place."""

import os
import time
import zipfile
from dataclasses import replace

import geopandas as gpd
import pandas as pd
import pyogrio
import pytest
import shapely

import kfm_dagster as kfm
from kfm_dagster.gates.area import outlines, shape
from kfm_dagster.governance.mask import H3Mask
from kfm_dagster.governance.verifier import areas_digest
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.keys import digest, mask_form
from kfm_dagster.model.stamps import is_settled
from tests.engine import test_labels
from tests.gates.candidates import judge
from tests.governance.sites import as_points, sites
from tests.governance.test_verifier import AREA, locations, row

SQUARE = shapely.box(-99, 38, -98, 39)
INSIDE, OUTSIDE = row(lat=38.51234, lon=-98.51234), row(lat=37.51234, lon=-96.51234)


def layer(*shapes, crs=4326):
    return gpd.GeoDataFrame(geometry=list(shapes), crs=4326).to_crs(crs)


def saved(frame, path):
    if path.suffix != ".zip":
        frame.to_file(path)
        return path
    frame.to_file(path.with_suffix(".shp"))
    with zipfile.ZipFile(path, "w") as archive:
        for suffix in (".shp", ".shx", ".dbf", ".prj"):
            archive.write(path.with_suffix(suffix), f"a folder/areas{suffix}")
    return path


def settle(folder):
    while not all(is_settled(each.stat(), time.time_ns()) for each in folder.iterdir()):
        time.sleep(0.01)


@pytest.mark.parametrize("name", ["areas.shp", "areas.zip", "areas.gpkg"])
@pytest.mark.parametrize("crs", [4326, 26914, 3420])
def test_an_area_is_read_from_a_file_in_any_crs(tmp_path, name, crs):
    path = saved(layer(SQUARE, crs=crs), tmp_path / name)
    assert shapely.hausdorff_distance(shape(path), SQUARE) < 0.002
    gate = locations(protected_areas=str(path))
    assert "lie in a protected area" in judge(gate, INSIDE, public=True).message
    assert judge(gate, OUTSIDE, public=True).passed
    assert judge(kfm.Within(path, latitude="lat", longitude="lon"), INSIDE).passed
    (tmp_path / "again").mkdir()
    again = saved(layer(SQUARE, crs=crs), tmp_path / "again" / name)
    assert areas_digest(None, again) == areas_digest(None, path)


def test_every_layer_of_a_geopackage_counts(tmp_path):
    path = tmp_path / "areas.gpkg"
    layer(shapely.box(-101, 37, -100, 38)).to_file(path, layer="first")
    layer(SQUARE, crs=5070).to_file(path, layer="second")
    pyogrio.write_dataframe(pd.DataFrame({"style": ["red"]}), path, layer="styles")
    assert len(outlines(path)) == 2
    assert not judge(locations(protected_areas=path), INSIDE, public=True).passed


def test_an_area_across_the_180th_meridian_stays_where_it_is(tmp_path):
    across = shapely.Polygon([(179, 51), (-179, 51), (-179, 52), (179, 52)])
    area = shape(saved(layer(across, crs=3338), tmp_path / "areas.gpkg"))
    assert shapely.intersects_xy(area, [179.5, -179.5, 0], 51.5).tolist() == [True, True, False]


def test_a_file_is_read_again_only_when_it_or_its_crs_changes(tmp_path):
    path = saved(layer(SQUARE, crs=26914), tmp_path / "areas.shp")
    settle(tmp_path)
    before = outlines(path)
    assert outlines(path)[0]["coordinates"] is before[0]["coordinates"]
    crs = path.with_suffix(".prj")
    times = crs.stat()
    crs.write_text(crs.read_text().replace("14N", "15N").replace("-99.0", "-93.0"))
    os.utime(crs, ns=(times.st_atime_ns, times.st_mtime_ns))
    settle(tmp_path)
    assert shape(path).bounds[0] == pytest.approx(-93)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["areas.shp", "areas.gpkg"])
def test_a_file_that_would_protect_nothing_is_refused(tmp_path, name):
    path = tmp_path / name
    with pytest.raises(UsageError, match="cannot be read"):
        outlines(path)
    for frame, said in (
        (gpd.GeoDataFrame(geometry=[SQUARE]), "declares no CRS"),
        (layer(SQUARE, crs=26914).set_crs(4326, allow_override=True), "do not fit its CRS"),
        (layer(SQUARE.centroid), "not a polygon"),
        (layer(), "holds no polygon"),
    ):
        path.unlink(missing_ok=True)
        with pytest.raises(UsageError, match=said):
            outlines(saved(frame, path))
    path.write_bytes(b"not a map")
    with pytest.raises(UsageError, match="cannot be read as a shapefile or a GeoPackage"):
        outlines(path)


CONNECTICUT = row(lat=41.55929, lon=-73.03717, note="41.55929, -73.03717")
UNSIGNED = shapely.box(98, 38, 99, 39)


@pytest.mark.parametrize("public", [True, False])
@pytest.mark.parametrize(
    ("area", "value", "said"),
    [
        (UNSIGNED, sites(), "minus signs"),
        (UNSIGNED, as_points(sites(), 26914), "minus signs"),
        (
            UNSIGNED,
            pd.concat([sites(), row(latitude=37.2, longitude=97.1)], ignore_index=True),
            "minus signs",
        ),
        (UNSIGNED | shapely.box(-104, 36, -103, 37), sites(), "a polygon of"),
        (SQUARE, sites().eval("longitude = -longitude"), "minus signs"),
        (shapely.box(41, -73, 42, -72), CONNECTICUT, "axes were swapped"),
        (shapely.box(2, 48, 3, 49), sites(), "protects nothing"),
    ],
)
def test_an_area_far_from_the_data_holds_the_result(area, value, said, public):
    verdict = judge(locations(protected_areas=area.__geo_interface__), value, public=public)
    assert (verdict.passed, verdict.action) == (False, "hold")
    assert said in verdict.message


def test_positions_that_would_be_inside_with_the_axes_swapped_are_rejected():
    verdict = judge(locations(protected_areas=shapely.box(41, -74, 42, -73)), CONNECTICUT, public=True)
    assert (verdict.passed, verdict.action) == (False, "reject")
    assert "axes were swapped" in verdict.message


def test_geometries_in_the_wrong_crs_or_east_of_180_degrees_do_not_slip_past():
    gate = locations(protected_areas=AREA)
    metres = as_points(sites(), 26914).set_crs(4326, allow_override=True)
    assert "do not fit their CRS" in judge(gate, metres, public=True).message
    assert "protected area" in judge(gate, layer(shapely.Point(261.48766, 38.51234)), public=True).message
    gaps = as_points(pd.DataFrame({"latitude": [37.5, None, None], "longitude": [-96.5, None, None]}), 26914)
    assert judge(gate, gaps, public=True).passed


def test_a_masked_result_is_held_too():
    mask = H3Mask()
    gate = locations(mask=mask, protected_areas=UNSIGNED.__geo_interface__)
    assert judge(gate, mask.apply(sites())[0], public=True).action == "hold"


def test_an_area_is_not_held_for_being_empty_of_data_or_one_of_many():
    many = (SQUARE | shapely.box(-150, 60, -149, 61)).__geo_interface__
    for value in (OUTSIDE, row(n=1), sites(0), row(lat=0, lon=0)):
        assert judge(locations(protected_areas=many), value, public=True).passed
    assert judge(locations(protected_areas=many), INSIDE).passed
    dateline = shapely.box(179, 51, 180, 52).__geo_interface__
    assert judge(locations(protected_areas=dateline), row(lat=51.5, lon=-178.5), public=True).passed


def test_a_run_is_held_until_the_area_is_corrected(lab):
    wrong = test_labels.sites("sensitive", protected_areas=UNSIGNED.__geo_interface__)
    assert lab.run(wrong, ok=False).outcomes == {"sites": "held"}
    # The correction takes an area away, which is a loosening like any other.
    corrected = test_labels.sites("sensitive", protected_areas=AREA)
    assert lab.run(corrected, ok=False).outcomes == {"sites": "held"}
    assert [each.gate for each in lab.state("sites", "").waiting.checks if not each.verdict.passed] == [
        "approval"
    ]


def test_the_areas_of_inputs_are_protected_and_never_hold():
    far = UNSIGNED.__geo_interface__
    for gate in (locations(), locations(protected_areas=far)):
        verdict = judge(gate, INSIDE, public=True, areas=[far, AREA])
        assert (verdict.passed, verdict.action) == (False, "reject")
        assert "protected area (columns: lat and lon). Drop those rows" in verdict.message
    assert judge(locations(), INSIDE, areas=[AREA]).passed
    assert judge(locations(), INSIDE, public=True, areas=[far]).passed
    assert not judge(locations(), b"\xff", public=True, areas=[AREA]).passed
    assert judge(locations(mask=H3Mask()), H3Mask().apply(sites())[0], public=True, areas=[AREA]).passed


def test_counting_positions_changes_the_key_only_above_one_and_never_the_stored_digest():
    for count in (1, 3):
        today = H3Mask(min_count=count).settings
        released = replace(today, distinct=False)
        assert (mask_form(today) == mask_form(released)) == (today == released) == (count == 1)
        assert released.satisfies(today)
        stored = digest(["locations", mask_form(released), outlines(AREA)])
        assert areas_digest(today, AREA) == stored
        assert locations(mask=H3Mask(min_count=count), protected_areas=AREA).fingerprint() != stored
