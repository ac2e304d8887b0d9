import json
import os
import sys

import pytest
from click.testing import CliRunner

from kfm_dagster.cli.main import main
from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import slots
from kfm_dagster.model import failpoints
from tests.lab import write_definitions
from tests.outbox.sending import Recorder, holding_back, publish


@pytest.fixture
def outbox(tmp_path, monkeypatch):
    """Runs `kfm outbox ...` with the sinks that are given as source text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(*arguments, sinks="Recorder()", code=0):
        write_definitions(
            tmp_path,
            f"""
            import dagster as dg
            import kfm_dagster as kfm
            from tests.outbox.sending import Recorder, raising

            defs = dg.Definitions(resources={{"io_manager": kfm.IdempotentIOManager(sinks=[{sinks}])}})
            """,
        )
        result = CliRunner().invoke(main, ["outbox", *arguments], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


@pytest.fixture
def engine(tmp_path):
    return holding_back(Engine(home=tmp_path / ".kfm", sinks=[Recorder()]))


def test_a_failed_entry_is_listed_retried_and_drained(outbox, engine):
    publish(engine, 1, "1950")
    assert "kfm outbox retry" in outbox("drain", sinks="Recorder(before=raising(ValueError()))", code=1)
    (entry,) = outbox("list", "--json")
    assert (entry["sink"], entry["status"], entry["attempt"]) == ("mine", "failed", 1)
    assert entry["payload"]["partition"] == "1950"
    assert "storms[1950]" in outbox("list", "--sink", "mine")
    assert outbox("drain", "--json", code=1)["failed"] == 1

    assert outbox("retry", "--json") == {"queued": 1}
    left = {"pending": 0, "failed": 0, "waiting": 0}
    assert outbox("drain", "--json") == {"interrupted": 0, "delivered": 1, **left}
    assert "Nothing is waiting" in outbox("list")
    assert [each["status"] for each in outbox("list", "--all", "--json")] == ["dispatched"]


def test_a_drain_names_an_open_breaker_and_the_next_one_tries_at_once(outbox, engine):
    publish(engine, 1)
    dead = "Recorder(before=raising(ConnectionRefusedError()))"
    assert "The breaker of mine is open" in outbox("drain", sinks=dead, code=1)
    assert outbox("drain", "--json")["delivered"] == 1


def test_entries_of_a_removed_sink_stay_until_they_are_forgotten(outbox, engine):
    publish(engine, 1)
    assert "in use" in outbox("forget", "mine", code=2)
    assert "kfm outbox forget mine" in outbox("drain", sinks="", code=1)
    assert outbox("forget", "mine", "--json", sinks="") == {"forgotten": 1}
    outbox("drain", sinks="")
    assert "no sink named mine" in outbox("retry", "--sink", "mine", sinks="", code=2)


def test_a_new_export_can_be_given_the_heads_that_exist(outbox, engine, tmp_path):
    publish(engine, {"n": 1}, "1950", label="public")
    assert "ExportSink" in outbox("retry", "--heads", code=2)
    sinks = "Recorder(), kfm.ExportSink('gis')"
    assert outbox("retry", "--heads", "--json", sinks=sinks) == {"queued": 1}
    outbox("drain", sinks=sinks)
    assert json.loads((tmp_path / "gis/storms/1950/storms_1950.json").read_text()) == {"n": 1}


def test_a_drain_closes_a_dead_attempt_but_not_one_whose_lock_is_held(outbox, engine):
    if not (child := os.fork()):
        failpoints.observers.append(lambda point: point == "began" and os._exit(0))
        try:
            publish(engine, 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with engine.session() as session, session.locked(["storms"], 0):
        assert outbox("drain", "--json")["interrupted"] == 0
    assert outbox("drain", "--json")["interrupted"] == 1
    with engine.session() as session:
        assert slots.running(session) == []
