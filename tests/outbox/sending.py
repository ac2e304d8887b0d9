"""Publishing without Dagster, and receivers to publish to."""

import threading
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import kfm_dagster as kfm
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.admin import rollback
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.ledger import outbox
from kfm_dagster.model.delivery import OutboxEntry
from kfm_dagster.model.records import Slot

ENTRY = OutboxEntry(
    outbox_id="id-1",
    event_name="artifact_published",
    pipeline_id="default",
    dataset_id="storms",
    idempotency_key=None,
    event_key=None,
    payload={"note": "two\nlines, é"},
    timestamp=datetime(2024, 1, 1, tzinfo=UTC),
)


class Undelivering(Engine):
    """Leaves the outbox as a step does that dies right after its commit."""

    def deliver(self, *_, **__):
        pass


def holding_back(engine):
    return Undelivering(home=engine.home, ledger_url=engine.ledger_url, sinks=engine.sinks)


def definition(label=None, dataset="storms", **more):
    governance = label and kfm.Governance(care_label=label, license="CC0-1.0", steward="Tests", **more)
    return Definition(dataset=dataset, description="Synthetic.", governance=governance, volatile=True)


def publish(engine, value, *partitions, label=None, dataset="storms", **more):
    declared = definition(label, dataset, **more)
    works = [
        Work(definition=declared, partition=each, body=lambda *_: Produced(value=value))
        for each in partitions or [""]
    ]
    results = lifecycle.run(engine, works)
    assert all(each.attempt.outcome.ok for each in results), [each.attempt.reason for each in results]
    return results[0].head


def roll_back(engine, label="public"):
    rollback.rollback(
        engine, lambda _: definition(label), Asked("tests", "It was wrong."), slot=Slot("storms")
    )


def rows(engine, sink, statuses=("pending", "failed", "dispatched")):
    with engine.session() as session:
        return list(outbox.rows(session, statuses, sink))


def states(engine, sink):
    return [(row.status, row.attempt) for row in rows(engine, sink)]


def numbered(count):
    return [replace(ENTRY, outbox_id=f"id-{number}") for number in range(count)]


class Recorder:
    """A user's sink. `before` may raise, or take its time."""

    def __init__(self, name="mine", before=lambda entry: None):
        self.name, self.before, self.calls, self.taken = name, before, 0, []

    def send(self, entry):
        self.calls += 1
        self.before(entry)
        self.taken.append((entry.partition, entry.payload.get("sequence")))


def raising(error, only=None):
    def before(entry):
        if only is None or only == (entry.partition, entry.payload.get("sequence")):
            raise error

    return before


@contextmanager
def serving(answer):
    """Yield the URL of a loopback server. `answer(request, body)` gives a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (answered := answer(self, body)) is None:
                return  # It has written its own answer.
            status, headers, content = answered
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(content)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_POST = do_DELETE = handle_any

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
