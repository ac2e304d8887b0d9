"""An asset that adds each batch to its own head."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import dagster as dg
import pandas as pd
import pytest

import kfm_dagster as kfm
from kfm_dagster.model.errors import NotPublished
from tests.cli.shell import define, outcomes, run
from tests.proof.pipeline import killed_at
from tests.proof.test_crashes import AFTER_COMMIT, BEFORE_COMMIT
from tests.servers import ROOT

APPENDS = """
@kfm.asset(source=kfm.Source("batch.txt"))
def log(step: kfm.Step):
    return [*(step.previous or []), {batch}]
"""


class Api(ThreadingHTTPServer):
    """Gives the rows that changed after `since`, two to a page."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Pages)
        self.rows, self.clock, self.asked = {}, 0, []

    def put(self, *ids, flow):
        for each in ids:
            self.clock += 1
            self.rows[each] = {"id": each, "flow": flow, "updated": self.clock}

    @property
    def table(self):
        return [self.rows[each] for each in sorted(self.rows)]


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        query = {name: int(value) for name, value in parse_qsl(urlsplit(self.path).query)}
        self.server.asked.append(query)
        rows = sorted(
            (each for each in self.server.table if each["updated"] > query["since"]),
            key=lambda each: each["updated"],
        )
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(rows[2 * query["page"] :][:2]).encode())

    def log_message(self, *_): ...


@pytest.fixture
def api(lab):
    """The manual's recipe, against a server of ours."""
    with Api() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        [recipe, *_] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/over-time.md").read_text(), re.DOTALL)
        recipe = recipe.replace("https://example.org", f"http://127.0.0.1:{server.server_port}")
        lab.write(
            "definitions.py", recipe.replace("IdempotentIOManager()", 'IdempotentIOManager(home="home")')
        )
        yield server
        server.shutdown()


def table(lab):
    return lab.io.load("readings").to_dict("records")


def poll_in(folder):
    import os

    os.chdir(folder)
    run("materialize")


def test_the_table_follows_a_paged_api_and_every_version_replays_without_it(lab, api):
    assert outcomes("materialize") == {"readings": "unchanged"}
    with pytest.raises(NotPublished):
        table(lab)
    for ids, flow in (([1, 2, 3], 1.0), ([2], 5.0), ([4], 2.0)):
        api.put(*ids, flow=flow)
        assert outcomes("materialize") == {"readings": "published"}
        announced = len(lab.events(None))
        assert outcomes("materialize") == {"readings": "duplicate"}
        assert (table(lab), len(lab.events(None))) == (api.table, announced)
    asked = len(api.asked)
    assert [each["action"] for each in run("plan --json")["slots"]] == ["always"]
    assert len(api.asked) == asked

    run("rollback readings --reason bad")
    assert outcomes("materialize") == {"readings": "revoked"}
    assert api.asked[-1]["since"] == 4
    api.put(4, flow=3.0)
    assert outcomes("materialize") == {"readings": "published"}
    assert table(lab) == api.table

    api.shutdown()
    api.server_close()
    for version in (1, 2, 3, 5):
        run(f"rollback readings --to {version} --reason look")
        assert outcomes("replay readings") == {"readings": "replayed"}
    run("verify")


def test_a_kill_at_any_failpoint_loses_and_repeats_nothing(lab, api):
    points = [each for each in ("fetched", *BEFORE_COMMIT, *AFTER_COMMIT) if each != "public.before_copy"]
    for number, point in enumerate(points):
        api.put(number, number // 2, flow=float(number))
        killed_at(point, poll_in, lab.folder)
        run("materialize")
        assert table(lab) == api.table, point
    assert len({each["outbox_id"] for each in lab.events()}) == len(points)


def test_a_quiet_poll_that_gives_bytes_does_not_bring_an_old_result_back(lab):
    batches = [{"a": 1}, {}, {"a": 2}, {}, {}]

    @kfm.asset(source=kfm.Fetch(lambda: json.dumps(batches.pop(0)).encode()))
    def merged(step: kfm.Step):
        return {**(step.previous or {}), **json.loads(step.source.read_text())}

    ended = [lab.run(merged).outcomes["merged"] for _ in range(5)]
    assert (ended, lab.io.load("merged")) == (
        ["published", "unchanged", "published", "unchanged", "duplicate"],
        {"a": 2},
    )


def test_a_change_of_code_does_not_merge_the_last_batch_twice(lab, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    define(APPENDS.format(batch="step.source.read_text()"))
    for batch in "aba":
        lab.write("batch.txt", batch)
        run("materialize")
    define(APPENDS.format(batch="step.source.read_text().upper()"))
    run("materialize")
    run("materialize --force")
    assert lab.io.load("log") == ["a", "b", "A"]
    run("gc --keep-versions 1 --older-than 0 --yes")
    assert outcomes("replay log") == {"log": "replayed"}


def test_loading_ones_own_head_is_the_same_thing(lab):
    def adding(suffix):
        @kfm.asset(source=kfm.Source("batch.txt"))
        def log(step: kfm.Step):
            try:
                earlier = io.load("log")
            except NotPublished:
                earlier = []
            return [*earlier, step.source.read_text() + suffix]

        return log

    io = lab.io
    for batch in "aba":
        lab.write("batch.txt", batch)
        lab.run(adding(""))
    lab.run(adding("!"))
    assert lab.io.load("log") == ["a", "b", "a!"]
    assert lab.run(adding("!"), tags={"kfm/replay": "true"}).outcomes == {"log": "replayed"}


def test_with_no_source_each_read_is_a_batch(lab):
    @kfm.asset(depends_on=["batch.txt"])
    def log(step: kfm.Step):
        return [*(step.previous or []), Path("batch.txt").read_text()]

    for batch in ("a", "bb", "bb", "a"):
        lab.write("batch.txt", batch)
        lab.run(log)
    assert lab.io.load("log") == ["a", "bb", "a"]


def test_a_takedown_of_an_inputs_earlier_version_reaches_what_still_holds_it(lab):
    define("""
    @kfm.asset(source=kfm.Source("batch.txt"))
    def batch(step: kfm.Step):
        return step.source.read_text()

    @kfm.asset(governance=kfm.Governance(care_label="public", license="CC0-1.0", steward="Data office"))
    def log(step: kfm.Step, batch):
        "All the batches."
        return [*(step.previous or []), batch]
    """)
    for batch in "ab":
        lab.write("batch.txt", batch)
        run("materialize")
    assert lab.public()
    run("takedown batch --earlier --reason consent --yes")
    for batch in "bc":
        lab.write("batch.txt", batch)
        run("materialize")
        assert lab.public() == []


def test_several_outputs_share_one_fetch_and_see_all_their_heads(lab):
    calls = []

    def poll(step: kfm.Step, unit: int):
        calls.append(step.previous)
        (step.scratch / "n.txt").write_text(str(len(calls) * unit))
        return step.scratch / "n.txt"

    @kfm.multi_asset(outs={"all": dg.AssetOut(), "last": dg.AssetOut()}, source=kfm.Fetch(poll))
    def numbers(step: kfm.Step):
        number = int(step.source.read_text())
        return [*(step.previous["all"] if step.previous else []), number], number

    for _ in range(2):
        lab.run(numbers, resources={"unit": 10})
    assert (lab.io.load("all"), calls) == ([10, 20], [None, {"all": [10], "last": 10}])


def test_the_scratch_folder_goes_after_the_commit(lab):
    folders = []

    @kfm.asset
    def chart(step: kfm.Step):
        folders.append(step.scratch)
        (step.scratch / "chart.svg").write_text("<svg/>")
        return step.scratch / "chart.svg"

    lab.run(chart)
    assert (lab.io.load("chart").read_text(), folders[0].exists()) == ("<svg/>", False)


def test_a_fetch_that_gives_something_else_is_refused(lab):
    table = kfm.asset(name="table", source=kfm.Fetch(lambda: "text"))(lambda: 1)
    assert "The Fetch of table gave a str" in lab.run(table, ok=False).error


def test_a_unit_test_gives_the_previous_value():
    assert kfm.Step(previous=pd.DataFrame({"n": [1]})).previous.n.sum() == 1
    assert kfm.Step().previous is None


def test_a_result_that_gc_removed_is_made_again_even_if_it_differs(lab):
    define("""
    import time

    @kfm.asset(source=kfm.Source("in.txt"), volatile=False)
    def stamped(step: kfm.Step):
        return [step.source.read_text(), time.time_ns()]
    """)
    for text in "ABC":
        lab.write("in.txt", text)
        run("materialize")
    run("gc --keep-versions 1 --older-than 0 --yes")
    lab.write("in.txt", "A")
    assert [outcomes("materialize")["stamped"] for _ in range(2)] == ["published", "duplicate"]
    assert lab.io.load("stamped")[0] == "A"


def test_a_volatile_body_does_not_merge_its_source_again(lab):
    batches = [b"a", None, None]

    @kfm.asset(source=kfm.Fetch(lambda: batches.pop(0)), volatile=True)
    def log(step: kfm.Step):
        return [*(step.previous or []), step.source.read_text()]

    for _ in range(3):
        lab.run(log)
    assert lab.io.load("log") == ["a"]


def test_a_batch_that_the_api_retracts_is_dropped(lab):
    rows = [1]

    def poll(step: kfm.Step):
        new = rows[len(step.previous or []) :]
        return json.dumps(new).encode() if new else None

    def adding(gates):
        @kfm.asset(source=kfm.Fetch(poll), gates=gates)
        def log(step: kfm.Step):
            return [*(step.previous or []), *json.loads(step.source.read_text())]

        return log

    lab.run(gated := adding([lambda log: max(log) < 9]))
    rows.append(9)
    lab.run(gated, ok=False)
    rows.pop()
    lab.run(adding([]))
    assert (lab.io.load("log"), lab.state("log").waiting) == ([1], None)
