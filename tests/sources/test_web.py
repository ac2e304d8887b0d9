"""HTTP sources, against servers that behave as real ones do."""

import gzip
import hashlib
import itertools
import json
import random
import threading
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import pandas as pd
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine.admin import intake
from kfm_dagster.engine.definition import Definition
from kfm_dagster.ledger import dead_letters
from kfm_dagster.model import clock
from kfm_dagster.model.envelopes import parse_envelope
from kfm_dagster.model.errors import BadEnvelope, SourceError, TransientError, UsageError
from kfm_dagster.model.keys import of_envelope, operation_key, revision_id
from kfm_dagster.model.records import Slot
from kfm_dagster.model.urls import redacted
from kfm_dagster.sources import encodings
from kfm_dagster.sources import source as source_module
from tests.outbox.sending import serving
from tests.plugin.ticks import Watch

CSV = b"n\n1\n2\n"
GZIP = {"Content-Encoding": "gzip"}


def reader(source):
    @kfm.asset(source=source)
    def raw(step: kfm.Step):
        return [step.source_uri, step.source.read_text()]

    return raw


def fetch(url, stage, **limits):
    source = kfm.Source(url, **limits)
    return source.read(source.scan("d", [""], None)[0], stage, None)[1].data


def stored(lab):
    return b"".join(each.read_bytes() for each in lab.engine.home.rglob("*") if each.is_file())


def head(lab):
    return next(each.operation for each in reversed(lab.journal("raw")) if getattr(each, "operation", None))


def send(lab, source, uri, version="v1"):
    envelope = parse_envelope({"dataset_id": "raw", "version": version, "source_uri": uri})
    (receipt,) = intake.submit(lab.engine, [intake.admit(Definition(dataset="raw", source=source), envelope)])
    assert receipt.id == revision_id(of_envelope(Slot("raw"), envelope))
    return receipt.status


@pytest.mark.parametrize(
    "name", ["api_key", "apiKey", "API-KEY", "key", "token", "%24%24app_token", "appid", "client_secret"]
)
def test_a_credential_is_known_by_its_name(name):
    assert redacted(f"https://h/a?site_key=1&{name}=x=y&n=2") == f"https://h/a?site_key=1&{name}=REDACTED&n=2"
    assert redacted(f"s3://b/a?{name}=x") == f"s3://b/a?{name}=x"


def test_an_api_key_is_sent_but_not_stored_and_still_counts_in_the_keys(lab, site):
    site.pages["/a"] = 200, {"ETag": '"1"'}, b"one"
    url = f"{site.url}/a?year=1950&api_key=hunter2"
    assert lab.run(reader(kfm.Source(url))).outcomes == {"raw": "published"}
    assert set(site.asked) == {"/a?year=1950&api_key=hunter2"}
    assert lab.io.load("raw") == [f"{site.url}/a?year=1950&api_key=REDACTED", "one"]
    operation = head(lab)
    assert operation.event_key == "sha256:" + hashlib.sha256(f"raw|v1.0.0|{url}".encode()).hexdigest()
    whole = replace(operation.recipe.source, uri=url, withheld=None)
    assert operation.key == operation_key(replace(operation.recipe, source=whole))

    # The name may select data after all, so another value trusts neither the ETag nor the snapshot.
    site.pages["/a"] = 200, {"ETag": '"1"'}, b"two"
    other = reader(kfm.Source(url + "2"))
    assert "A credential in the source's URL changed" in lab.run(other).attempts[0].reason
    assert lab.io.load("raw")[1] == "two"
    assert kfm.Source(url + "2").keyed(operation.recipe.source, "v1.0.0") == operation.recipe.source
    site.pages["/a"] = 403, {}, b""
    assert "hunter2" not in lab.run(other, ok=False).error + repr(kfm.Source(url))
    assert b"hunter2" not in stored(lab)


def test_a_result_that_was_stored_with_its_api_key_is_still_a_duplicate(lab, site, monkeypatch):
    site.pages["/a"] = 200, {}, b"one"
    raw = reader(kfm.Source(f"{site.url}/a?api_key=hunter2"))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(source_module, "redacted", lambda uri: uri)
        lab.run(raw)
    assert "hunter2" in head(lab).recipe.source.uri
    assert lab.run(raw).outcomes == {"raw": "duplicate"}
    assert Watch(lab, [raw]).settle() == []
    site.pages["/a"] = 200, {}, b"two"
    lab.run(raw)
    assert "hunter2" not in repr(head(lab))


def test_an_envelopes_api_key_comes_from_the_allowed_prefix(lab, site):
    site.pages["/in/a"] = 200, {}, b"one"
    uri = f"{site.url}/in/a?api_key=hunter2&key=1950"
    with pytest.raises(BadEnvelope, match=r"api_key=REDACTED.*Add \?api_key=\.\.\. to"):
        send(lab, kfm.EventSource([f"{site.url}/in/"]), uri)
    source = kfm.EventSource([f"{site.url}/in/?api_key=hunter3", f"{site.url}/other/?token=hunter4"])
    assert [send(lab, source, uri) for _ in range(2)] == ["received", "duplicate"]
    lab.run(reader(source))
    assert set(site.asked) == {"/in/a?api_key=hunter3&key=1950"}
    assert head(lab).event_key == kfm.event_key("raw", "v1", uri)
    assert "is not stored" in lab.run(reader(kfm.EventSource([f"{site.url}/in/"])), ok=False).error
    send(lab, source, f"{site.url}/in/a", "v2")
    lab.run(reader(source))
    assert site.asked[-1] == "/in/a?api_key=hunter3"
    with lab.engine.session() as session:
        dead_letters.add(session, json.dumps({"source_uri": "https://h/a?key=hunter5"}), "Refused.")
    assert b"hunter" not in stored(lab) + f"{source!r} {source.describe()}".encode()
    with pytest.raises(UsageError, match="only credentials"):
        kfm.EventSource([f"{site.url}/in/?year=1950"])


@pytest.mark.parametrize("layers", [1, 2], ids=["labelled", "compressed again"])
def test_a_gzip_file_keeps_its_own_compression(lab, site, layers):
    file = gzip.compress(CSV)
    site.pages["/a.csv.gz"] = 200, GZIP, file if layers == 1 else gzip.compress(file)

    @kfm.asset(source=kfm.Source(f"{site.url}/a.csv.gz"))
    def raw(step: kfm.Step):
        return [step.source.read_bytes(), pd.read_csv(step.source).n.tolist()]

    lab.run(raw)
    assert lab.io.load("raw") == [file, [1, 2]]


def test_a_server_that_would_unpack_a_gzip_file_is_asked_not_to(stage):
    file = gzip.compress(CSV)

    def answer(request, _):
        return (200, GZIP, file) if "gzip" in request.headers["Accept-Encoding"] else (200, {}, CSV)

    with serving(answer) as url:
        assert (fetch(f"{url}/a.csv.gz", stage), fetch(f"{url}/a.csv", stage)) == (file, CSV)


def test_an_encoding_for_the_transfer_is_undone_whole_or_refused(site, stage):
    site.pages["/a.csv"] = 200, GZIP, gzip.compress(CSV)
    assert fetch(f"{site.url}/a.csv", stage) == CSV
    site.pages["/a.csv"] = 200, {"Content-Encoding": "UTF-8"}, CSV
    assert fetch(f"{site.url}/a.csv", stage) == CSV
    site.pages["/a.csv"] = 200, GZIP, gzip.compress(CSV * 999)[:-12]
    with pytest.raises(TransientError, match="cut short"):
        fetch(f"{site.url}/a.csv", stage)
    for headers, cause in [(GZIP, "not the gzip"), ({"Content-Encoding": "compress"}, "cannot be decoded")]:
        site.pages["/a.csv"] = 200, headers, CSV
        with pytest.raises(SourceError, match=cause):
            fetch(f"{site.url}/a.csv", stage)


@pytest.mark.parametrize("size", [1, 7, 1 << 22])
def test_gzip_is_read_the_same_however_it_arrives(size):
    parts = [bytes(3 << 20), random.Random(0).randbytes(999), b""]
    file = b"".join(map(gzip.compress, parts)) + bytes(9)

    def chunks(data):
        return (data[at : at + size] for at in range(0, len(data), size))

    assert b"".join(encodings.gunzip(chunks(file))) == b"".join(parts)
    for sent in (file, gzip.compress(file)):
        assert b"".join(encodings.gzip_file(chunks(sent))) == file


@pytest.mark.parametrize("target", ["/file?ticket={}", "/{}/file"])
def test_a_redirect_with_a_fresh_token_is_no_change(lab, monkeypatch, target):
    tokens, file = itertools.count(), {"etag": '"1"', "body": b"one"}

    def answer(request, _):
        if request.path == "/latest":
            return 302, {"Location": target.format(next(tokens))}, b""
        return 200, {"ETag": file["etag"]}, file["body"]

    with serving(answer) as url:
        watch = Watch(lab, [reader(kfm.Source(f"{url}/latest"))])
        assert [watch.step() for _ in range(3)] == [["raw"], [], []]
        file.update(etag='"2"', body=b"two")
        assert [watch.step() for _ in range(2)] == [["raw"], []]
        # Another address may hold other bytes under the same ETag, which the hourly download finds.
        file.update(body=b"six")
        later = clock.now() + timedelta(minutes=61)
        monkeypatch.setattr(clock, "now", lambda: later)
        assert (watch.settle(), lab.io.load("raw")[1]) == (["raw"], "six")


@pytest.mark.parametrize("status", [400, 404, 500])
def test_a_server_that_refuses_head_is_asked_with_get(lab, status):
    file = {"ETag": '"1"'}
    with serving(
        lambda request, _: (200, file, b"one") if request.command == "GET" else (status, {}, b"")
    ) as url:
        watch = Watch(lab, [reader(kfm.Source(f"{url}/a"))])
        assert watch.settle() == ["raw"]
        file["ETag"] = '"2"'
        assert watch.settle() == ["raw"]


@pytest.mark.parametrize(
    ("limits", "piece", "cause"),
    [
        ({"max_bytes": 99_999}, bytes(999), "larger than 99,999 bytes"),
        ({"max_seconds": 0.1}, b"x", "within 0.1"),
    ],
)
def test_a_download_that_never_ends_is_stopped(lab, limits, piece, cause):
    done = threading.Event()

    def answer(request, _):
        with suppress(OSError):
            request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            while request.command == "GET" and not done.wait(0.002):
                request.wfile.write(piece)

    with serving(answer) as url:
        try:
            assert cause in lab.run(reader(kfm.Source(f"{url}/a", **limits)), ok=False).error
        finally:
            done.set()
    assert lab.state("raw").head is None


def test_the_size_limit_has_a_default_and_counts_unpacked_bytes_and_files(site, stage, tmp_path):
    site.pages["/huge"] = 200, {"Content-Length": 17 << 30}, b""
    site.pages["/packed"] = 200, GZIP, gzip.compress(bytes(99_999))
    (tmp_path / "file").write_bytes(bytes(1000))
    assert len(fetch(tmp_path / "file", stage, max_bytes=1000)) == 1000
    for url, most in [(f"{site.url}/huge", None), (f"{site.url}/packed", 999), (tmp_path / "file", 999)]:
        with pytest.raises(SourceError, match="raise its max_bytes"):
            fetch(url, stage, max_bytes=most)
    for limits in ({"max_bytes": 0}, {"max_bytes": "1 GB"}, {"max_seconds": None}):
        with pytest.raises(UsageError, match="must be a number above 0"):
            kfm.Source("a", **limits)


@pytest.mark.parametrize(
    "rest", [b"Content-Length: 9\r\n\r\nabc", b"Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n"]
)
def test_a_download_that_is_cut_short_is_not_published(stage, rest):
    def answer(request, _):
        request.wfile.write(b"HTTP/1.1 200 OK\r\n" + rest)

    with serving(answer) as url, pytest.raises(TransientError):
        fetch(f"{url}/a", stage)
