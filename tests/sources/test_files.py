"""Globs and mappings of sources, in steps, plans and sensors."""

import shutil
from pathlib import Path

import dagster as dg
import fsspec
import pytest
from blake3 import blake3

import kfm_dagster as kfm
from kfm_dagster.engine import folders
from kfm_dagster.engine.admin import intake
from kfm_dagster.engine.admin.reception import Reception
from kfm_dagster.ledger import journal
from kfm_dagster.model.envelopes import parse_envelope
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.location import Location
from kfm_dagster.plugin.planning import plan_project
from kfm_dagster.plugin.project import Project
from kfm_dagster.provenance import openlineage
from kfm_dagster.sources import files
from kfm_dagster.sources.files import Files
from tests.plugin.ticks import Watch
from tests.servers import wait_for
from tests.sources.test_patterns import DAYS, SITES

RANGE = {"backfill_policy": dg.BackfillPolicy.single_run()}


def contents(path):
    if path.is_file():
        return path.read_text()
    return {
        str(each.relative_to(path)): each.read_text() for each in sorted(path.rglob("*")) if each.is_file()
    }


def reader(source, **options):
    @kfm.asset(source=source, **options)
    def raw(step: kfm.Step):
        return {name: contents(each) for name, each in step.sources.items()} or contents(step.source)

    return raw


def project(lab, *assets):
    return Project(lab.engine, Graph(Watch(lab, list(assets)).repository.asset_graph), "io_manager")


def plan(lab, raw):
    (found,) = plan_project(project(lab, raw), lab.instance)
    return found.action.value, found.blocked_by and found.blocked_by.value, " ".join(found.reasons)


class Folder:
    """`url` is a folder in one kind of place."""

    def __init__(self, url, put, remove):
        self.url, self.put, self.remove = url, put, remove


@pytest.fixture(params=["disk", "s3", "fsspec"])
def incoming(request, lab):
    if request.param == "disk":
        yield Folder(
            "in", lambda name, text: lab.write(f"in/{name}", text), lambda name: Path("in", name).unlink()
        )
    elif request.param == "s3":
        s3, bucket = request.getfixturevalue("s3"), request.getfixturevalue("bucket")
        s3.put_object(Bucket=bucket, Key="in/x/", Body=b"")
        yield Folder(
            f"s3://{bucket}/in",
            lambda name, text: s3.put_object(Bucket=bucket, Key=f"in/{name}", Body=text.encode()),
            lambda name: s3.delete_object(Bucket=bucket, Key=f"in/{name}"),
        )
    else:
        memory = fsspec.filesystem("memory")
        yield Folder(
            "memory://kfm/in",
            lambda name, text: memory.pipe(f"/kfm/in/{name}", text.encode()),
            lambda name: memory.rm(f"/kfm/in/{name}"),
        )
        memory.rm("/kfm", recursive=True)


def test_a_file_that_is_added_changed_renamed_or_removed_is_a_change(lab, incoming):
    raw, url = reader(kfm.Files(f"{incoming.url}/**")), incoming.url
    watch = Watch(lab, [raw])
    incoming.put("a.csv", "1")
    assert (watch.settle(), lab.run(raw).outcomes) == (["raw"], {"raw": "duplicate"})
    for change, reason, value in [
        (
            lambda: incoming.put("x/b #?.csv", "2"),
            f"{url}/x/b #?.csv was added",
            {"a.csv": "1", "x/b #?.csv": "2"},
        ),
        (
            lambda: incoming.put("a.csv", "3"),
            f"content of {url}/a.csv changed",
            {"a.csv": "3", "x/b #?.csv": "2"},
        ),
        (lambda: incoming.remove("x/b #?.csv"), f"{url}/x/b #?.csv was removed", {"a.csv": "3"}),
        (
            lambda: [incoming.remove("a.csv"), incoming.put("c.csv", "3")],
            f"{url}/c.csv was added",
            {"c.csv": "3"},
        ),
    ]:
        change()
        action, _, reasons = plan(lab, raw)
        assert (action, reason in reasons) == ("run", True), reasons
        assert (watch.settle(), lab.io.load("raw")) == (["raw"], value)
    incoming.put("c.csv", "3")
    assert (watch.settle(), plan(lab, raw)[0]) == ([], "current")

    incoming.remove("c.csv")
    error = lab.run(raw, ok=False).error
    assert f"No file fits {url}/** for raw. Deliver the files" in error
    assert (plan(lab, raw)[1], lab.io.load("raw")) == ("source", {"c.csv": "3"})
    assert lab.run(raw, tags={"kfm/replay": "true"}).outcomes == {"raw": "replayed"}
    incoming.put("a.csv", "1")
    assert (plan(lab, raw)[0], lab.run(raw).outcomes) == ("reuse", {"raw": "reused"})
    assert not list(lab.engine.home.glob("scratch/copies/**/*.csv"))


def test_one_file_is_read_through_fsspec_without_its_password(lab):
    memory = fsspec.filesystem("memory")
    raw = reader(kfm.Source("memory://me:hunter2@kfm/a_{revision}.txt"))
    watch = Watch(lab, [raw])
    try:
        for name, text in [("a_9", "old"), ("a_10", "new"), ("a_10", "two")]:
            memory.pipe(f"/me:hunter2@kfm/{name}.txt", text.encode())
            assert (watch.settle(), lab.io.load("raw")) == (["raw"], text)
    finally:
        memory.rm("/me:hunter2@kfm", recursive=True)
    assert not any(b"hunter2" in each.read_bytes() for each in lab.engine.home.rglob("*") if each.is_file())
    assert "no file system for htps://" in lab.run(reader(kfm.Source("htps://host/a")), ok=False).error


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that steps and plans have read."""
    names, read = [], Files.read

    def noting(source, glob, member, *rest):
        names.append(member.name)
        return read(source, glob, member, *rest)

    monkeypatch.setattr(Files, "read", noting)
    return names


def test_one_new_file_costs_one_file_and_a_lost_snapshot_is_taken_again(lab, opened, monkeypatch):
    monkeypatch.setattr(folders, "BATCH_BYTES", 10)
    raw = reader(kfm.Files("in/*"))
    for name in "abcde":
        lab.write(f"in/{name}", name * 4)
    # A stamp counts once the clock has moved on.
    wait_for(lambda: [opened.clear(), lab.run(raw)] and not opened, "trusted stamps")
    before = dict(lab.engine.store.artifacts())
    lab.write("in/f", "new")
    lab.run(raw)
    assert (opened, len(dict(lab.engine.store.artifacts())) - len(before)) == (["f"], 2)

    lost = lab.engine.store.stage(b"cccc").artifact
    lab.engine.store.erase(lost.checksum)
    assert plan(lab, raw)[0::2] == ("check", "The snapshot of in/c is missing or damaged.")
    assert (lab.run(raw).outcomes, lab.engine.store.intact(lost)) == ({"raw": "duplicate"}, True)


def test_files_that_change_while_they_are_read_are_never_published_as_a_mixture(lab, monkeypatch):
    lab.write("in/a", "old")
    lab.write("in/b", "old")
    read, pending = Files.read, ["a", "b"]

    def meddling(*arguments):
        found = read(*arguments)
        while pending:
            lab.write(f"in/{pending.pop()}", "newer")
        return found

    monkeypatch.setattr(Files, "read", meddling)
    ran = lab.run(reader(kfm.Files("in/*"), retry=kfm.Retry(2, initial=0.001)))
    assert (lab.io.load("raw"), ran.attempts[0].retries) == ({"a": "newer", "b": "newer"}, 1)


def test_a_shapefile_is_read_with_its_sidecars(lab):
    import geopandas as gpd

    @kfm.asset(source=kfm.Files("in/places.*"))
    def places(step: kfm.Step):
        assert not any(each.stat().st_mode & 0o222 for each in step.source.iterdir())
        found = gpd.read_file(step.source / "places.shp")
        return [list(found["name"]), found.crs.to_epsg()]

    Path("in").mkdir()
    synthetic = gpd.GeoDataFrame({"name": ["Café"]}, geometry=gpd.points_from_xy([-98.5], [38.5]), crs=4326)
    synthetic.to_file("in/places.shp")
    lab.run(places)
    assert (lab.io.load("places"), lab.run(places).outcomes) == ([["Café"], 4326], {"places": "duplicate"})
    synthetic.set_crs(4269, allow_override=True).to_file("other.shp")
    shutil.copy("other.prj", "in/places.prj")
    assert "in/places.prj changed" in lab.run(places).attempts[0].reason
    assert lab.io.load("places") == [["Café"], 4269]


def test_limits_and_names_that_no_folder_can_hold_are_refused_before_any_reading(
    lab, s3, bucket, opened, monkeypatch
):
    for key in ("in/a", "in/b"):
        s3.put_object(Bucket=bucket, Key=key, Body=b"123")

    def error(pattern, **limits):
        return lab.run(reader(kfm.Files(pattern, **limits)), ok=False).error

    assert "of raw is larger than 5 bytes" in error(f"s3://{bucket}/in/*", max_bytes=5)
    s3.put_object(Bucket=bucket, Key="long/" + "é" * 60, Body=b"")
    monkeypatch.setattr(files, "_LONGEST_NAME", 100)
    assert "cannot be that of a file in a folder" in error(f"s3://{bucket}/long/*")
    monkeypatch.setattr(files, "MAX_FILES", 1)
    assert "and the most is 1. Partition the asset" in error(f"s3://{bucket}/in/*")
    assert "It is a folder: end it with /**" in error("home")
    assert opened == []


def test_a_mapping_joins_a_days_files_with_a_table_from_the_web(lab, site):
    site.pages["/sites.csv"] = 200, {"ETag": '"1"'}, b"sites"
    source = {
        "flow": kfm.Files("in/{partition:%Y/%m/%d}/*.csv"),
        "sites": kfm.Source(f"{site.url}/sites.csv"),
    }
    raw = reader(source, partitions_def=DAYS, **RANGE)
    watch = Watch(lab, [raw])
    lab.write("in/2024/01/30/a.csv", "30")
    lab.write("in/2024/01/31/a.csv", "31")
    assert watch.settle() == ["raw[2024-01-30..2024-01-31]"]
    assert lab.io.load("raw", "2024-01-31") == {"flow": {"a.csv": "31"}, "sites": "sites"}
    lab.write("in/2024/01/31/b.csv", "late")
    assert watch.settle() == ["raw[2024-01-31]"]
    site.pages["/sites.csv"] = 200, {"ETag": '"2"'}, b"moved"
    assert watch.settle() == ["raw[2024-01-30..2024-01-31]"]

    turned = reader(dict(reversed(source.items())), partitions_def=DAYS, **RANGE)
    ran = lab.run(turned, span=("2024-01-31", "2024-02-01"), ok=False)
    assert ran.outcomes == {"raw[2024-01-31]": "duplicate", "raw[2024-02-01]": "failed"}
    assert "That is in/2024/02/01/*.csv" in ran.attempts[1].reason
    shutil.rmtree("in")
    site.pages.clear()
    assert lab.run(raw, partition="2024-01-31", tags={"kfm/replay": "true"}).attempts[0].outcome == "replayed"


def test_one_body_makes_several_outputs_from_a_mapping(lab):
    outs = {"names": dg.AssetOut(), "codes": dg.AssetOut()}

    @kfm.multi_asset(outs=outs, source={"all": kfm.Files("in/*"), "codes": kfm.Source("codes")})
    def both(step: kfm.Step):
        return list(contents(step.sources["all"])), contents(step.sources["codes"])

    lab.write("codes", "fixed")
    lab.write("in/a", "1")
    lab.run(both)
    lab.write("in/b", "2")
    assert lab.run(both).outcomes == {"names": "published", "codes": "unchanged"}
    assert (lab.io.load("names"), Watch(lab, [both]).settle()) == (["a", "b"], [])
    shutil.rmtree("in")
    assert set(lab.run(both, tags={"kfm/replay": "true"}).outcomes.values()) == {"replayed"}


def test_openlineage_names_each_file_or_a_large_glob_as_one(lab, monkeypatch):
    for name in ("in/a", "in/b", "codes"):
        lab.write(name, name)
    lab.run(reader({"all": kfm.Files("in/*"), "codes": kfm.Source("codes")}))

    def inputs():
        with lab.engine.session() as session:
            (began,) = journal.entries(session, Slot("raw"), kind="began")
        (event,) = openlineage.run_events(began.entry, None, "test")
        return {each["name"]: each["facets"]["version"]["datasetVersion"] for each in event["inputs"]}

    assert inputs() == {
        str(lab.folder / name): f"blake3:{blake3(name.encode()).hexdigest()}"
        for name in ("in/a", "in/b", "codes")
    }
    monkeypatch.setattr(openlineage, "_MOST_FILES", 1)
    assert list(inputs()) == [str(lab.folder / "in/*"), str(lab.folder / "codes")]


def test_two_sources_that_trade_places_or_overlap_are_told_apart(lab):
    lab.write("in/1.csv", "one")
    lab.write("in/2.csv", "two")
    one, two = kfm.Source("in/1.csv"), kfm.Source("in/{revision}.csv")
    for source, value in [
        ({"a": one, "b": two}, {"a": "one", "b": "two"}),
        ({"a": two, "b": one}, {"a": "two", "b": "one"}),
        ({"a": kfm.Files("in/1.csv"), "b": one}, {"a": {"1.csv": "one"}, "b": "one"}),
        ({"a": kfm.Files("in/*.csv"), "b": two}, {"a": {"1.csv": "one", "2.csv": "two"}, "b": "two"}),
    ]:
        outcomes = [lab.run(reader(source)).outcomes["raw"] for _ in range(2)]
        assert (outcomes, lab.io.load("raw")) == (["published", "duplicate"], value)


def test_an_envelope_in_a_mapping_gives_its_label_even_late(lab):
    lab.write("in/a", "sent")
    lab.write("codes", "fixed")
    public = kfm.Governance(care_label="public", license="CC0-1.0", steward="Data office")
    source = {"sent": kfm.EventSource(["in"]), "codes": kfm.Source("codes")}
    raw = reader(source, governance=public, description="Text.")
    envelope = {"dataset_id": "raw", "version": "v1", "source_uri": "in/a"}

    def submit(**more):
        admitted = Reception(Location(project(lab, raw), lab.instance)).admit(parse_envelope(envelope | more))
        intake.submit(lab.engine, [admitted])

    submit()
    lab.run(raw)
    assert (lab.io.load("raw"), len(lab.public())) == ({"codes": "fixed", "sent": "sent"}, 1)
    submit(care_label="restricted")
    assert lab.public() == []
    lab.run(raw)
    assert (lab.public(), lab.state("raw").head.protection.label) == ([], "restricted")


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ({}, "empty mapping"),
        ({"a": "a.csv"}, "'a' is a str"),
        ({"a": {"b": kfm.Source("b")}}, "'a' is a dict"),
        ({"a": kfm.Fetch(bytes)}, "'a' is a Fetch.*Make it the only source"),
        ({1: kfm.Source("a")}, "must be text"),
        ({"a": kfm.EventSource(["a"]), "b": kfm.EventSource(["b"])}, "one kfm.EventSource"),
        ([kfm.Source("a")], "mapping from names to sources"),
    ],
)
def test_a_bad_mapping_is_refused(source, problem):
    with pytest.raises(UsageError, match=problem):
        reader(source)


def test_a_file_adds_the_value_of_a_dynamic_dimension(lab):
    lab.write("codes", "fixed")
    source = {"flow": kfm.Files("in/{day:%Y%m%d}/{site}_*.csv"), "codes": kfm.Source("codes")}
    raw = reader(source, partitions_def=SITES)
    watch = Watch(lab, [raw])
    lab.write("in/20240131/mill_1.csv", "1")
    assert (watch.settle(), lab.instance.get_dynamic_partitions("sites")) == (
        ["raw[2024-01-31|mill]"],
        ["mill"],
    )
    lab.instance.add_dynamic_partitions("sites", ["mill_pond"])
    lab.write("in/20240131/mill_pond_1.csv", "2")
    assert watch.settle() == ["raw[2024-01-31|mill_pond]"]
    assert lab.run(raw, partition="2024-01-31|mill").attempts[0].outcome == "duplicate"


def test_a_notification_reaches_each_glob_that_it_fits(lab, s3, bucket):
    source = {"flow": kfm.Files(f"s3://{bucket}/{{partition:%Y-%m}}/*.csv")}
    raw = reader(source, partitions_def=DAYS)
    reception = Reception(Location(project(lab, raw), lab.instance))
    s3.put_object(Bucket=bucket, Key="2024-01/a.csv", Body=b"1")
    seen = reception.revisions(f"s3://{bucket}/2024-01/a.csv")
    assert [each.slot for each in seen] == [Slot("raw", "2024-01-30"), Slot("raw", "2024-01-31")]
    assert reception.revisions(f"s3://{bucket}/2024-01/a.txt") == []
    intake.receive(lab.engine, [], seen, [])
    assert sorted(Watch(lab, [raw]).settle()) == ["raw[2024-01-30]", "raw[2024-01-31]"]
    assert lab.io.load("raw", "2024-01-30") == {"flow": {"a.csv": "1"}}
