import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
import requests

import kfm_dagster as kfm
from kfm_dagster.ledger import journal
from kfm_dagster.outbox.lineage import Lineage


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
