"""Promotion to lakeFS waits on what `kfm gate` checks, and nothing that takes data back does."""

import json
from dataclasses import replace
from pathlib import Path

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.admin import decisions
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.drain import drain
from kfm_dagster.engine.work import Work
from kfm_dagster.ledger import outbox
from tests.cli import shell
from tests.maintenance import ASKED
from tests.outbox.sending import definition, holding_back, publish, roll_back, rows, serving
from tests.outbox.test_lakefs import DATA, KEYS, api, lake  # noqa: F401

# ruff: noqa: F811


def on_main(lake):
    return json.loads(lake.files()[DATA])["n"] if DATA in lake.files() else None


def owed(engine):
    return [(row.status, row.attempt) for row in rows(engine, "lakefs", outbox.UNDELIVERED)]


def test_a_red_budget_and_a_freeze_hold_a_head_back_and_a_rollback_goes_through(lake, tmp_path, ledger_url):
    sinks, objectives = [kfm.LakeFSSink(lake.url, "atlas", **KEYS)], [kfm.Objectives(enforce_after=2)]
    engine = Engine(home=tmp_path, ledger_url=ledger_url, sinks=sinks, objectives=objectives)
    quiet = holding_back(engine)
    for n in (1, 2):
        publish(quiet, {"n": n}, label="public")
        drain(engine)
    for n in (3, 4):
        publish(quiet, {"n": n}, label="public")
    lifecycle.run(quiet, [Work(definition=definition(dataset="broken"), body=lambda *_: 1 / 0)])
    engine.deliver(seconds=None)
    assert (on_main(lake), owed(engine)) == (2, [("waiting", 0)])
    assert "budget of pipeline default is red" in rows(engine, "lakefs", ["waiting"])[0].last_error

    lake.calls.clear()
    decisions.freeze(engine, None, ASKED)
    drained = drain(engine)
    assert (drained.waiting, drained.pending, drained.failed, lake.calls) == (1, 0, 0, [])
    assert "Everything is frozen" in rows(engine, "lakefs", ["waiting"])[0].last_error

    # Version 3 was never promoted, so it waits. Version 2 is there already, and version 1 takes its place.
    for held, left in ((2, 1), (2, 0), (1, 0)):
        roll_back(quiet)
        assert (drain(engine).waiting, on_main(lake)) == (left, held)

    decisions.unfreeze(engine, None, ASKED)
    publish(holding_back(engine), {"n": 5}, label="public")
    assert (drain(engine).waiting, on_main(lake)) == (1, 1)
    assert (drain(replace(engine, objectives=())).waiting, on_main(lake), owed(engine)) == (0, 5, [])
    assert list(lake.branches) == ["main"]


PROJECT = """
@kfm.asset(
    source=kfm.Source("in/{partition}_{revision}.csv"),
    partitions_def=dg.StaticPartitionsDefinition(["a", "b", "c"]),
    gates=[small],
    governance=kfm.Governance(care_label=LABEL, license="CC0-1.0", steward="Data office"),
)
def counts(step: kfm.Step):
    "Synthetic counts."
    return pd.read_csv(step.source)
"""


@pytest.fixture
def define(lake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # These commands are to end with their deliveries done, however busy the machine is.
    monkeypatch.setattr("kfm_dagster.outbox.dispatcher._GRACE", 60)

    def write(limit=100, label="public", **settings):
        gate = f"def small(table):\n    return kfm.Verdict(bool(table.n.max() < {limit}), 'n is large')\n"
        shell.define(gate + PROJECT.replace("LABEL", repr(label)))
        sink = f"kfm.LakeFSSink({lake.url!r}, 'atlas', **{KEYS | settings})"
        file = Path("definitions.py")
        file.write_text(file.read_text().replace('home="home"', f'home="home", sinks=[{sink}]'))

    return write


def promoted(lake):
    marks = (each for each in lake.files() if each.endswith("_checksum"))
    return {each.split("/")[2]: lake.files()[each] for each in marks}


def waits():
    listed = shell.run("outbox list --sink lakefs --json")
    assert {each["status"] for each in listed} <= {"waiting"}
    return {each["partition"]: each["last_error"] for each in listed}


def tick():
    scope = {}
    exec(compile(Path("definitions.py").read_text(), "definitions.py", "exec"), scope)
    sensors = kfm.sensors(scope["assets"])
    defs = dg.Definitions(assets=scope["assets"], sensors=sensors, resources=scope["resources"])
    with dg.build_sensor_context(definitions=defs, resources=scope["resources"]) as context:
        return defs.resolve_sensor_def("kfm_outbox").evaluate_tick(context).skip_message


@pytest.mark.parametrize("label", ["public", "sensitive"])
def test_waiting_shows_ends_by_itself_and_holds_up_no_takedown(define, lake, monkeypatch, label):
    define(label=label, allow=["sensitive"])
    for name in ("a_v1", "b_v1", "c_v1"):
        shell.deliver(name, 5)
    shell.run("materialize")
    shell.run("outbox drain")
    before = promoted(lake)
    assert set(before) == {"a", "b", "c"}

    define(label=label, allow=["sensitive"], require_telemetry=True)
    for name, n in (("a_v2", 6), ("b_v2", 7), ("c_v2", 50)):
        shell.deliver(name, n)
    shell.run("materialize")
    assert "3 promotions to lakefs wait" in shell.run("outbox drain")
    (cause,) = shell.run("gate --require-telemetry --json", code=1)["causes"]
    assert (waits(), promoted(lake)) == (dict.fromkeys("abc", cause["message"]), before)
    assert cause["message"] in tick()
    assert [each["detail"] for each in shell.run("status --json")["attention"]] == [cause["message"]]
    shell.run("outbox skip lakefs counts --partition a --reason Tired", code=1)

    shell.run("takedown counts --partition a --reason Consent --yes")
    assert set(promoted(lake)) == {"b", "c"}
    shell.run("takedown counts --partition b --earlier --reason Consent --yes")
    assert (set(promoted(lake)), set(waits())) == ({"c"}, {"b", "c"})

    # The collector comes back, and meanwhile the gate has become stricter than the head of c.
    define(limit=10, label=label, allow=["sensitive"], require_telemetry=True)
    with serving(lambda *_: (200, {}, b"")) as collector, monkeypatch.context() as patch:
        patch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector)
        patch.setattr("kfm_dagster.telemetry.tracing._writer", lambda _: None)
        tick()
    shell.run("outbox drain")
    assert (set(promoted(lake)), waits()) == ({"b"}, {})
    assert promoted(lake)["b"] != before["b"]


def test_a_rejected_result_holds_back_its_own_slot_until_a_run_replaces_it(define, lake):
    define(require_telemetry=True)
    for name in ("a_v1", "b_v1", "c_v1"):
        shell.deliver(name, 5)
    shell.run("materialize")
    shell.deliver("a_v2", 500)
    shell.run("materialize", code=1)
    define()
    shell.run("outbox drain")
    (cause,) = shell.run("gate --json", code=1)["causes"]
    assert (set(promoted(lake)), waits()) == ({"b", "c"}, {"a": cause["message"]})
    shell.deliver("a_v3", 5)
    shell.run("materialize")
    assert (set(promoted(lake)), waits()) == ({"a", "b", "c"}, {})
