import os
import traceback
from dataclasses import replace
from pathlib import Path

import pytest

from kfm_dagster.model.errors import SourceError, SourceGone, TransientError, UsageError
from kfm_dagster.model.records import Artifact, Revision, Slot
from kfm_dagster.model.retries import Retry
from kfm_dagster.sources import local
from kfm_dagster.sources.order import natural, shape
from kfm_dagster.sources.source import Source
from tests.servers import wait_for


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(*names):
    for name in names:
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Path(name).write_bytes(b"old")


def scan(pattern, partitions, **options):
    found = Source(pattern).scan("d", partitions, None, **options)
    return {(each.slot.partition, each.revision) for each in found}


def chosen(source, partition="", client=None):
    listed = source.scan("d", [partition], client)
    return source.choose(Slot("d", partition), listed, [each.uri for each in listed])


def kept(revision, stamp):
    return replace(revision, stamp=stamp, snapshot=Artifact("blake3:0", 3, "file"))


def test_revisions_sort_naturally():
    order = ["1.0.0-beta", "1.0.0-rc2", "1.0.0-rc.10", "1.0.0", "v1.9", "v1.10", "v02", "v2", "2024", "2024a"]
    assert sorted(order[5:] + order[:5], key=natural) == order


def test_a_scan_finds_every_revision_and_no_partial_download():
    put("in/a_9.csv", "in/a_10.csv", "in/a_11.csv.part", "in/._a_1.csv", "in/a_b_1.csv")
    pattern = "in/{partition}_{revision}.csv"
    everything = {("a", "9"), ("a", "10"), ("a_b", "1")}
    assert scan(pattern, None) == scan(pattern, ["a", "a_b"]) == everything
    assert scan(pattern, ["a"], known=["a_b"]) == {("a", "9"), ("a", "10")}
    assert chosen(Source(pattern), "a_b").uri == "in/a_b_1.csv"


def test_partition_keys_are_only_text():
    put("in/a|b/x", "in/2024-01-01-00:00/x", "in/{revision}/x", "a b/x", "x")
    for key in ("a|b", "2024-01-01-00:00", "{revision}"):
        assert chosen(Source("in/{partition}/x"), key).uri == f"in/{key}/x"
    for key in ("*", "../a b", "..", ""):
        with pytest.raises(SourceError, match=r"No file fits in/\{partition\}/x for d"):
            chosen(Source("in/{partition}/x"), key)


def test_the_choice_ignores_what_an_earlier_pattern_recorded():
    record = [Revision(slot=Slot("d"), uri=uri) for uri in ("v10.csv", "v9.csv", "old/v11.csv")]
    assert Source("v{revision}.csv").choose(Slot("d"), record, ()).uri == "v10.csv"


@pytest.mark.parametrize(
    "pattern", ["", "{a b.csv", "{partition:Y}", "file://h/a", "http://h/{revision}", "s3://{partition}/a"]
)
def test_a_bad_pattern_is_refused(pattern):
    with pytest.raises(UsageError, match="source pattern"):
        Source(pattern)


def test_an_unchanged_file_is_not_read_but_a_disguised_revision_is(stage):
    put("a.csv")
    source, times = Source("a.csv"), Path("a.csv").stat()
    revision = kept(chosen(source), wait_for(lambda: source.read(chosen(source), stage, None)[0], "a stamp"))
    assert source.read(revision, None, None) == (revision.stamp, None)
    Path("a.csv").write_bytes(b"new")
    os.utime("a.csv", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert vars(source.read(revision, stage, None)[1]) == {"data": b"new", "name": "a.csv"}


def test_a_stamp_from_the_tick_of_the_last_write_is_not_trusted(stage, monkeypatch):
    put("a")
    monkeypatch.setattr(local.time, "time_ns", lambda: Path("a").stat().st_ctime_ns + 1000)
    assert local.read("a", None, stage)[0] is None


def test_a_file_that_changes_while_read_is_a_transient_error():
    put("a")

    def meddle(chunks, name):
        for _ in chunks:
            Path("a").write_bytes(b"longer")

    with pytest.raises(SourceError, match="changed while") as raised:
        local.read("a", None, meddle)
    assert isinstance(raised.value, TransientError)


def test_what_is_not_a_file_is_named(stage):
    os.mkfifo("pipe")
    Path("directory").mkdir()
    for name in ("pipe", "directory"):
        with pytest.raises(SourceError, match=f"is a {name}"):
            Source(name).read(chosen(Source(name)), stage, None)
    with pytest.raises(SourceGone, match="lost"):
        local.read("lost", None, stage)


def test_s3_objects_are_listed_matched_and_read_only_when_changed(s3, bucket, stage):
    source = Source(f"s3://{bucket}/in/{{partition}} #{{revision}}.csv")
    for key in ("in/a #9.csv", "in/a #10.csv", "in/b #1.csv", "in/a #11.tmp"):
        s3.put_object(Bucket=bucket, Key=key, Body=b"old")
    assert len(source.scan("d", None, lambda: s3)) == 3
    revision = chosen(source, "a", lambda: s3)
    assert source.matches("d", revision.uri) == [replace(revision, stamp=None)]
    revision = kept(revision, source.read(revision, stage, lambda: s3)[0])
    assert source.read(revision, None, lambda: s3) == (revision.stamp, None)
    s3.put_object(Bucket=bucket, Key="in/a #10.csv", Body=b"new")
    assert vars(source.read(revision, stage, lambda: s3)[1]) == {"data": b"new", "name": "a #10.csv"}
    s3.delete_object(Bucket=bucket, Key="in/a #10.csv")
    with pytest.raises(SourceGone):
        source.read(revision, stage, lambda: s3)


@pytest.mark.parametrize(("etag", "read_again"), [('"1"', False), ('W/"1"', True)])
def test_only_a_strong_etag_saves_a_download(site, stage, etag, read_again):
    site.pages["/a%20b.csv"] = 200, {"ETag": etag}, b"old"
    source = Source(site.url + "/{partition}.csv?sig=secret")
    revision = chosen(source, "a b")
    assert (revision.uri, site.asked) == (f"{site.url}/a%20b.csv", [])
    stamp, staged = source.read(revision, stage, None)
    assert (staged.name, staged.data, site.asked) == ("a b.csv", b"old", ["/a%20b.csv?sig=secret"])
    assert bool(source.read(kept(revision, stamp), stage, None)[1]) is read_again
    token = source.probe(revision, None)
    site.pages["/a%20b.csv"] = 200, {"ETag": '"2"'}, b"new"
    assert source.probe(revision, None) != token
    assert source.read(kept(revision, stamp), stage, None)[1].data == b"new"


@pytest.mark.parametrize(
    ("page", "transient"),
    [
        ((404, {}, b""), False),
        ((403, {}, b""), False),
        ((503, {"Retry-After": 9}, b""), True),
        ((200, {"Content-Length": 99}, b"cut short"), True),
    ],
)
def test_http_errors_are_classified_and_hold_no_credential(site, stage, page, transient):
    site.pages["/a"] = page
    source = Source(site.url.replace("//", "//me:hunter2@") + "/a?sig=hunter2")
    with pytest.raises(SourceError) as raised:
        source.read(chosen(source), stage, None)
    assert Retry().transient(raised.value) is transient
    assert (Retry().delay(1, raised.value) == 9) is (page[0] == 503)
    assert isinstance(raised.value, SourceGone) is (page[0] == 404)
    assert raised.value.__context__ is None
    assert "hunter2" not in f"{traceback.format_exception(raised.value)}{source!r}"


def test_a_file_whose_name_is_not_utf_8_is_named():
    put("in/a.txt", os.fsdecode(b"in/caf\xe9.txt"))
    source = Source("in/{partition}.txt")
    with pytest.raises(SourceError, match=r"in/caf\\xe9.txt' is not UTF-8. Rename it"):
        source.scan("raw", None, None)
    assert [each.uri for each in source.scan("raw", ["a"], None)] == ["in/a.txt"]


def test_revisions_that_the_manual_orders_have_one_shape():
    assert len({shape(each) for each in ["1.0.0-rc.10", "1.0-beta", "V1.9", "v02", "2024", "2024a"]}) == 1
    assert len({shape(each) for each in ["1", "2024-01-05", "old", "new", "1 (copy)", "1.bak", "r1"]}) == 7
