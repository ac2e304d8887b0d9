"""An area's digests keep their stored form, cost little once known, and follow every change."""

import json
import math
import os

import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

import kfm_dagster as kfm
from kfm_dagster.gates import area_digests, layers
from kfm_dagster.gates.area import outlines
from kfm_dagster.gates.area_digests import Area
from kfm_dagster.ledger import slots
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.keys import digest
from tests.governance.sites import sites
from tests.governance.test_areas import layer, saved, settle
from tests.plugin.ticks import Watch

numbers = st.floats() | st.integers() | st.booleans() | st.none() | st.text(max_size=2)
coordinates = st.recursive(numbers, lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner))
polygons = st.fixed_dictionaries(
    {"type": st.sampled_from(["Polygon", "MultiPolygon"]), "coordinates": coordinates}
)


def circle(x=-101.0, count=3000):
    angles = [2 * math.pi * n / count for n in (*range(count), 0)]
    return {"type": "Polygon", "coordinates": [[[x + math.cos(a) / 9, 35 + math.sin(a) / 9] for a in angles]]}


@pytest.fixture
def readings(monkeypatch, tmp_path):
    """One entry for each time that an area's outlines are made."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    made = []
    monkeypatch.setattr(area_digests, "outlines", lambda area: made.append(area) or outlines(area))
    return made


def as_a_new_process():
    area_digests._remembered.clear()


def rewrite(path, area):
    """The hardest change to see: the same file, size and modification time."""
    before, text = path.stat(), json.dumps(area)
    path.write_text(text.ljust(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.fixture
def path(tmp_path):
    (folder := tmp_path / "areas").mkdir()
    (path := folder / "area.geojson").write_text(json.dumps(circle()).ljust(200_000))
    settle(folder)
    return path


@given(st.lists(polygons, min_size=1, max_size=3))
def test_the_digests_are_those_that_keys_gives(found):
    area = Area({"type": "GeometryCollection", "geometries": found})
    assert area.digest() == digest(found)
    assert area.digest(["a", {"b": 1.0}]) == digest(["a", {"b": 1.0}, found])
    assert area.digest(["within", 2], [("y", "x")]) == digest(["within", 2, found, ("y", "x")])


def test_a_large_file_is_read_once_by_all_processes_until_it_changes(path, readings):
    for _ in range(2):
        assert Area(path).digest() == digest([circle()])
        as_a_new_process()
    assert len(readings) == 1
    for x in (-102.0, -103.0):
        rewrite(path, circle(x))
        assert Area(path).digest() == digest([circle(x)])
        settle(path.parent)
        assert Area(path).digest() == digest([circle(x)])


def test_a_damaged_or_unwritable_cache_only_costs_a_reading(path, readings, tmp_path, monkeypatch):
    right = Area(path).digest()
    [note] = (tmp_path / "cache/kfm_dagster/areas").iterdir()
    note.write_text(note.read_text().replace(right, digest("another")))
    as_a_new_process()
    assert Area(path).digest() == right
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    as_a_new_process()
    assert Area(path).digest() == Area(path).digest() == right
    assert len(readings) == 3


def test_outlines_are_never_those_of_a_later_file_than_the_digest(path, readings):
    Area(path).digest()
    (area := Area(path)).digest()
    rewrite(path, circle(-102.0))
    with pytest.raises(UsageError, match="has changed since this run began"):
        _ = area.outlines


def test_a_file_that_is_replaced_before_its_first_reading_is_read_and_not_remembered(
    path, readings, tmp_path
):
    area = Area(path)
    rewrite(path, circle(-102.0))
    as_a_new_process()
    assert area.digest() == digest(area.outlines) == digest([circle(-102.0)])
    assert not area_digests._remembered
    assert not (tmp_path / "cache").exists()


def test_a_change_to_a_shapefiles_crs_is_seen(tmp_path, readings):
    (folder := tmp_path / "areas").mkdir()
    path = saved(layer(shapely.geometry.shape(circle()), crs=26914), folder / "areas.shp")
    settle(folder)
    before = Area(path).digest()
    assert Area(path).digest() == before == digest(outlines(path))
    assert len(readings) == 1
    crs = path.with_suffix(".prj")
    crs.write_text(crs.read_text().replace("14N", "15N").replace("-99.0", "-93.0"))
    settle(folder)
    assert before != Area(path).digest() == digest(outlines(path))


def test_an_object_that_is_changed_in_place_gets_another_digest():
    mapping, frame = circle(), layer(shapely.geometry.shape(circle()))
    seen = []
    for change in (
        lambda: None,
        lambda: mapping["coordinates"][0][7].__setitem__(0, -101),
        lambda: mapping["coordinates"][0][7].__setitem__(0, -101.0),
        lambda: frame.set_crs(4267, allow_override=True, inplace=True),
        lambda: frame.set_geometry([shapely.geometry.shape(circle(-102.0))], inplace=True, crs=4326),
    ):
        change()
        areas = mapping, frame, frame.geometry[0]
        seen.append(tuple(Area(each).digest() for each in areas))
        assert seen[-1] == tuple(digest(outlines(each)) for each in areas)
    assert len({*seen[:3], seen[4]}) == 4


def test_an_idle_tick_reads_no_large_area_and_sees_a_changed_one(lab, path, readings):
    lab.write("in.txt", "x")
    governance = kfm.Governance(care_label="public", license="CC0-1.0", steward="Us", protected_areas=path)

    @kfm.asset(source=kfm.Source("in.txt"), governance=governance)
    def places(step: kfm.Step):
        """Synthetic places."""
        return sites()

    watch = Watch(lab, [places])
    assert watch.settle() == ["places"]
    assert lab.public()
    readings.clear()
    as_a_new_process()
    assert (watch.tick(), readings) == ([], [])
    rewrite(path, shapely.box(-103, 34, -94, 41).segmentize(0.1).__geo_interface__)
    watch.step()
    assert not lab.public()


def test_an_area_that_grows_past_the_limit_lets_nothing_out(lab, path, readings, monkeypatch):
    governance = kfm.Governance(care_label="public", license="CC0-1.0", steward="Us", protected_areas=path)

    @kfm.asset(source=kfm.Source("in.txt"), governance=governance)
    def places(step: kfm.Step):
        """Synthetic places."""
        return sites(int(step.source.read_text()))

    lab.write("in.txt", "10")
    lab.run(places)
    assert lab.public()
    monkeypatch.setattr(layers, "MAX_VERTICES", 3100)
    rewrite(path, circle(count=3200))
    lab.write("in.txt", "20")
    assert "more than 3,100 vertices" in lab.run(places, ok=False).error
    assert not lab.public()
    with lab.engine.session() as session:
        assert slots.declared(session)["places"].rules.areas == (digest([circle()]),)
