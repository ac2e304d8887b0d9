"""The sensor watches URLs and buckets."""

import http.server
import os
import threading
from functools import partial

import kfm_dagster as kfm
from kfm_dagster.engine import planner
from tests.plugin.test_sensors import LETTERS, drop, files_settle_at_once, reader  # noqa: F401
from tests.plugin.ticks import Watch


def test_a_url_is_watched_by_its_validator_and_fetched_hourly_where_that_is_weak(lab, later):
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=lab.folder)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    watch = Watch(
        lab, [reader(f"http://127.0.0.1:{server.server_port}/{{partition}}", partitions_def=LETTERS)]
    )
    try:
        lab.write("b", "one")
        assert watch.settle() == ["raw[b]"]
        seen = lab.write("b", "longer").stat()
        assert watch.settle() == ["raw[b]"]
        os.utime(lab.write("b", "hidden"), (seen.st_atime, seen.st_mtime))
        assert watch.settle() == []
        later(minutes=61)
        assert (watch.settle(), lab.io.load("raw", "b")) == (["raw[b]"], "hidden")
    finally:
        server.shutdown()
        server.server_close()


def test_objects_in_s3_are_watched_and_a_bad_bucket_stops_no_other(lab, s3, bucket):
    watch = Watch(lab, [reader(f"s3://{bucket}-absent/a", name="lost"), reader(f"s3://{bucket}/a")])
    for text in ("one", "two"):
        s3.put_object(Bucket=bucket, Key="a", Body=text.encode())
        assert (watch.settle(), lab.io.load("raw")) == (["raw"], text)
    assert watch.failed
    assert "lost: The source" in watch.said


def test_a_source_that_hangs_stops_no_other(lab, monkeypatch):
    released = threading.Event()

    class Hanging(kfm.Source):
        def scan(self, *args, **options):
            released.wait()
            return []

    @kfm.asset(source=Hanging("in/a.txt"))
    def stuck():
        return 1

    monkeypatch.setattr(planner, "SOURCE_SECONDS", 3)
    drop(lab, "a")
    try:
        assert Watch(lab, [stuck, reader("in/a.txt")]).step() == ["raw"]
    finally:
        released.set()
