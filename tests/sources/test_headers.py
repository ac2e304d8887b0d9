"""Headers reach the server that they are for, and nothing else."""

from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.model.errors import UsageError
from kfm_dagster.versioning import code_version
from tests.plugin.ticks import Watch
from tests.sources.test_files import plan, reader
from tests.sources.test_web import stored


@pytest.fixture
def api():
    """Starts servers that give each key its own file, under one ETag. `keys` logs what each was sent."""

    def start():
        site = SimpleNamespace(keys=[], redirects={}, sent=0)

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                site.keys.append(key := self.headers.get("X-Api-Key"))
                body, target = f"for {len(key or '')} letters".encode(), site.redirects.get(self.path)
                status = 302 if target else 304 if self.headers.get("If-None-Match") else 200
                self.send_response(401 if key == "hunter2-expired" else status)
                for name, value in {"ETag": '"1"', "Location": target, "Content-Length": len(body)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                if status == 200 and self.command == "GET":
                    site.sent += 1
                    self.wfile.write(body)

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        server = servers.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.callback(server.shutdown)
        site.url = f"http://127.0.0.1:{server.server_port}"
        return site

    with ExitStack() as servers:
        yield start


def test_a_header_is_sent_and_enters_no_key_record_or_message(lab, api, monkeypatch):
    site = api()
    source = kfm.Source(f"{site.url}/a.csv", headers={"X-Api-Key": dg.EnvVar("KEY")})
    raw = reader(source)
    assert "its header X-Api-Key is not set" in lab.run(raw, ok=False).error
    monkeypatch.setenv("KEY", "hunter2\n")
    assert [lab.run(raw).outcomes["raw"] for _ in range(2)] == ["published", "duplicate"]
    assert (Watch(lab, [raw]).settle(), plan(lab, raw)[0]) == ([], "current")
    assert (set(site.keys), site.sent) == ({"hunter2"}, 1)

    monkeypatch.setenv("KEY", "hunter3")
    assert lab.run(raw).outcomes == {"raw": "duplicate"}
    # The ETag that one key was given says nothing of another key's file.
    monkeypatch.setenv("KEY", "hunter2-other")
    assert (lab.run(raw).outcomes, lab.io.load("raw")) == ({"raw": "published"}, "for 13 letters")

    told = repr(source)
    for value, problem in [("hunter2-expired", "HTTP 401"), ("hunter2\nX-Other: 1", "holds a line break")]:
        monkeypatch.setenv("KEY", value)
        told += (error := lab.run(raw, ok=False).error)
        assert problem in error
    assert b"hunter" not in stored(lab) + told.encode()


def test_a_header_is_no_part_of_the_code_that_names_its_source():
    def version(key):
        source = kfm.Source("https://example.org/a", headers={"X-Api-Key": key})
        return code_version(lambda: source)

    assert version("one") == version("two")


def test_headers_follow_a_redirect_only_until_it_leaves_the_server(lab, api):
    ours, other = api(), api()
    ours.redirects |= {"/a": "/b", "/b": f"{other.url}/c"}
    other.redirects |= {"/c": "/d"}
    lab.run(reader(kfm.Source(f"{ours.url}/a", headers={"X-Api-Key": "hunter2"})))
    assert (set(ours.keys), set(other.keys), lab.io.load("raw")) == ({"hunter2"}, {None}, "for 0 letters")


@pytest.mark.parametrize(
    ("pattern", "headers", "problem"),
    [
        ("a.csv", {"A": "hunter2"}, "takes no headers"),
        ("https://example.org/a", {"Key: hunter2": ""}, "one word"),
        ("https://example.org/a", {"Range": "bytes=0-9"}, "needs the whole file"),
        ("https://example.org/a", {"Key": None}, "must be text"),
        ("https://example.org/a", "Key: hunter2", "are a mapping"),
    ],
)
def test_bad_headers_are_refused_without_being_quoted(pattern, headers, problem):
    with pytest.raises(UsageError, match=problem) as raised:
        kfm.Source(pattern, headers=headers)
    assert "hunter2" not in str(raised.value)
