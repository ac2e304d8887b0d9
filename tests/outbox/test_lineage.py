import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
import requests

import kfm_dagster as kfm
from kfm_dagster.ledger import journal, maintenance
from kfm_dagster.model.errors import UsageError
from kfm_dagster.outbox.lineage import Lineage
from tests.cli.shell import PIPELINE, define, deliver, run
from tests.outbox.sending import holding_back, publish, rows, serving


@kfm.asset
def number():
    return 1


def follow_again(lab):
    with lab.engine.session() as session:
        Lineage(lab.engine.home).follow(list(journal.entries(session)), session, lab.engine.store)


def written(lab):
    return [json.loads(line) for line in (lab.engine.home / "openlineage.jsonl").read_text().splitlines()]


def test_a_failed_run_has_no_output_version_and_quotes_no_value(lab):
    @kfm.asset
    def broken():
        raise ValueError("38.1234")

    lab.run(broken, ok=False)
    start, end = written(lab)
    assert (start["eventType"], end["eventType"]) == ("START", "FAIL")
    assert "version" not in end["outputs"][0]["facets"]
    assert end["run"]["facets"]["errorMessage"]["message"] == "ValueError was raised."


def test_a_torn_line_is_mended_and_no_event_is_written_twice(lab):
    lab.run(number)
    whole, path = written(lab), lab.engine.home / "openlineage.jsonl"
    os.truncate(path, path.stat().st_size - 20)
    follow_again(lab)
    assert written(lab) == whole


@pytest.mark.parametrize("kind", ["url", "async_http", "composite"])
def test_a_server_s_error_is_raised_after_one_try(lab, kind):
    lab.run(number)
    answers, received = [503, 200, 200], []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(answers.pop(0))
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server, mock.patch.dict(os.environ):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        http = {"type": "http", "url": f"http://127.0.0.1:{server.server_port}"}
        if kind == "url":
            os.environ["OPENLINEAGE_URL"] = http["url"]
        else:
            transport = http | {"type": kind, "transports": [{"type": "console"}, http]}
            lab.write("openlineage.yml", json.dumps({"transport": transport}))
        with pytest.raises((requests.HTTPError, RuntimeError)):
            follow_again(lab)
        assert len(received) == 1
        follow_again(lab)
        server.shutdown()
    for sent, filed in zip(received[1:], written(lab), strict=True):
        assert sent["run"]["facets"]["kfm_run"] == filed["run"]["facets"]["kfm_run"]
        assert sent["outputs"][0]["facets"] == filed["outputs"][0]["facets"]


def owed(lab):
    with lab.engine.session() as session:
        return len(list(maintenance.pending(session, Lineage.name)))


def test_when_disabled_no_event_is_written_or_owed(lab, monkeypatch):
    monkeypatch.setenv("OPENLINEAGE_DISABLED", "True")
    lab.run(number)
    assert ((lab.engine.home / "openlineage.jsonl").exists(), owed(lab)) == (False, 0)


def test_the_namespace_names_jobs_and_datasets(lab, monkeypatch):
    monkeypatch.setenv("OPENLINEAGE_NAMESPACE", "prairie")
    lab.run(number)
    named = [(each["job"]["namespace"], each["outputs"][0]["namespace"]) for each in written(lab)]
    assert named == [("prairie", "prairie")] * 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"transport": {"type": "kafka"}}, "kafka transport does not report"),
        ({"transport": {"type": "openlineage.client.transport.MSKIAMTransport"}}, "does not report"),
        ({}, "names no transport"),
    ],
)
def test_a_refused_transport_fails_no_run_and_its_events_wait(lab, settings, cause):
    lab.write("openlineage.yml", json.dumps(settings))
    lab.run(number)
    assert owed(lab) == 2
    with pytest.raises(UsageError, match=cause):
        follow_again(lab)
    assert not (lab.engine.home / "openlineage.jsonl").exists()


def test_the_command_writes_to_a_file_what_it_would_print(lab):
    define(PIPELINE)
    deliver("1_1", 2)
    run("materialize raw")
    assert run("lineage raw --format mermaid --output new/raw.mmd") == ""
    assert (lab.folder / "new/raw.mmd").read_text() == run("lineage raw --format mermaid")
    assert run("lineage raw --format turtle --output raw.ttl --json") == run("lineage raw --json")
    assert "in/1_1.csv" in (lab.folder / "raw.ttl").read_text()
    assert "raw.ttl" in run("lineage raw --output raw.ttl/inside", code=1)


ASYNC = "openlineage.client.transport.async_http.AsyncHttpTransport"


@pytest.mark.parametrize("kind", ["url", "http", ASYNC, "composite", "transform"])
@pytest.mark.parametrize("status", [301, 302, 307, 503])
def test_an_event_counts_as_sent_only_if_it_arrived(lab, kind, status):
    arrived = []

    def answer(request, body):
        if request.path != "/moved":
            return status, {"Location": "/moved"}, b""
        arrived.extend([json.loads(body)["eventType"]] if body else [])
        return 200, {}, b""

    with serving(answer) as url, mock.patch.dict(os.environ):
        inner = {"type": ASYNC, "url": url}
        transport = {
            "composite": {"type": "openlineage.client.transport.CompositeTransport", "transports": [inner]},
            "transform": {
                "type": "transform",
                "transport": inner,
                "transformer_class": "openlineage.client.transport.transform.JobNamespaceReplaceTransformer",
                "transformer_properties": {"new_job_namespace": "prairie"},
            },
        }.get(kind, inner | {"type": kind})
        if kind == "url":
            os.environ["OPENLINEAGE_URL"] = url
        else:
            lab.write("openlineage.yml", json.dumps({"transport": transport}))
        publish(holding_back(lab.engine), 1)
        lab.engine.deliver(seconds=None)
    waiting = rows(lab.engine, Lineage.name, ["pending"])
    assert (arrived, len(waiting)) == ((["START", "COMPLETE"], 0) if status == 307 else ([], 2))
    assert all(f"HTTP {status}" in row.last_error for row in waiting)


@pytest.mark.parametrize("path", ["in/a b.csv", "./in/../in/a b.csv"])
def test_a_file_is_named_by_its_whole_path_wherever_the_event_is_sent_from(lab, monkeypatch, path):
    @kfm.asset(source=kfm.Source(path))
    def raw(step: kfm.Step):
        return step.source.read_text()

    file = lab.write("in/a b.csv", "1")
    lab.run(raw)
    (lab.engine.home / "openlineage.jsonl").unlink()
    monkeypatch.chdir(lab.engine.home)
    follow_again(lab)
    assert {(each["namespace"], each["name"]) for event in written(lab) for each in event["inputs"]} == {
        ("file", str(file))
    }
