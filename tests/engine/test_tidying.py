"""gc folds attempts, removes lock files and rotates files, and nothing that reads or writes them notices."""

import gzip
import json
import random
import threading
import uuid
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

import kfm_dagster as kfm
from kfm_dagster.engine import budgets
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.gc import collect
from kfm_dagster.ledger import attempts, folding, slots, space, statistics
from kfm_dagster.model import clock
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.cadence import Cadence
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.outbox import rotation
from kfm_dagster.outbox.sinks.json_lines import append_lines

START = datetime(2030, 1, 1, tzinfo=UTC)
SLOTS = [*(Slot(name, str(n)) for name in ("raw", "clean") for n in range(4)), Slot("clean"), Slot("total")]
MEMBERS = {"raw": Cadence(), "clean": Cadence(follows=("raw",)), "total": Cadence(gathers=("clean",))}


def history(session, chance, hours):
    """Mostly duplicates, in hourly runs that start near the tick or near the deadline."""
    with session.transaction():
        for slot in SLOTS:
            slots.raise_fence(session, slot)
        for hour in range(hours):
            at = START + timedelta(hours=hour, seconds=chance.choice([-3, 20, 20, 590]))
            for slot in (each for each in SLOTS * 2 if chance.random() < 0.6):
                at += timedelta(seconds=1)
                outcome = chance.choice(list(Outcome)) if chance.random() < 0.06 else Outcome.DUPLICATE
                ran = outcome is not Outcome.DUPLICATE
                attempt = Attempt(
                    id=str(uuid.uuid4()),
                    slot=slot,
                    pipeline="default",
                    at=at,
                    outcome=outcome,
                    reason="",
                    run_id=str(hour),
                    key=chance.choice(["a", "b", None]),
                    body_ran=ran,
                    validated=ran or None,
                    seconds=chance.random(),
                    saved_seconds=0 if ran else 2,
                    replay=ran and chance.random() < 0.2,
                    terminated=outcome is Outcome.FAILED and chance.random() < 0.3,
                )
                attempts.add(session, attempt)


def all_that_is_read(session):
    found = []
    for days in (1, 30):
        objectives = kfm.Objectives(
            schedule="0 * * * *", allowance=timedelta(minutes=10), p95_seconds=0.5, window=timedelta(days)
        )
        window = budgets.window_of(objectives)
        found += [budgets.measure(session, objectives, MEMBERS), statistics.savings(session, window)]
        found += budgets.deadlines(session, objectives, window, MEMBERS, budgets.Planned())
    for dataset in MEMBERS:
        for replays in (False, True):
            found += [
                each(session, dataset, replays=replays) for each in (attempts.latest, attempts.unresolved)
            ]
    return [*found, attempts.of_run(session, "3"), *(attempts.recent(session, each, 1) for each in SLOTS)]


@pytest.mark.parametrize("seed", range(3))
def test_folding_changes_no_objective_and_no_last_attempt(tmp_path, ledger_url, monkeypatch, seed):
    monkeypatch.setattr(clock, "now", lambda: START + timedelta(hours=59, minutes=30))
    monkeypatch.setattr(folding, "_PAGE", 150)
    with Engine(home=tmp_path, ledger_url=ledger_url).session() as session:
        history(session, random.Random(seed), 60)
        before, (rows, _) = all_that_is_read(session), space.held(session)["attempts"]
        for hours in (30, 60):
            ages = START + timedelta(hours=hours), START - timedelta(days=1)
            listed = folding.fold(session, *ages, {"3"}, remove=False)
            assert folding.fold(session, *ages, {"3"}, remove=True) == listed > 0
            assert folding.fold(session, *ages, {"3"}, remove=True) == 0
            assert all_that_is_read(session) == before
        assert space.held(session)["attempts"][0] < rows / 2


def test_attempts_that_no_objective_can_reach_become_a_row_for_each_outcome(tmp_path, monkeypatch):
    engine = Engine(home=tmp_path)
    with engine.session() as session:
        history(session, random.Random(0), 60)
        firsts = statistics.first_attempts(session, "default")
    monkeypatch.setattr(clock, "now", lambda: START + timedelta(days=500))

    def kept(engine):
        found = collect(engine, older_than=timedelta(days=7), remove=True)
        return {each.kind: each.count for each in found.kept}["attempts"]

    assert kept(replace(engine, objectives=[kfm.Objectives(window=timedelta(days=600))])) > 150
    assert kept(engine) < 60
    with engine.session() as session:
        assert statistics.first_attempts(session, "default") == firsts


def beside(work, upkeep):
    """Run `work` in three threads, and `upkeep` again and again until they have ended."""
    threads = [threading.Thread(target=work, args=[number]) for number in range(3)]
    for each in threads:
        each.start()
    while any(each.is_alive() for each in threads):
        upkeep()
    upkeep()


def test_a_lock_has_one_holder_while_idle_lock_files_are_removed(tmp_path):
    engine, inside, seen = Engine(home=tmp_path), [], []
    with engine.session() as session, session.locked(["held"], 0):
        with session.locked(["idle"], 0):
            pass
        assert space.idle_locks(engine.ledger, remove=True) > 0
        assert len(list(tmp_path.glob("ledger.db.locks/" + "?" * 32))) == 1

    def work(number):
        with engine.session() as session:
            for _ in range(150):
                with session.locked(["one"], 60):
                    inside.append(number)
                    threading.Event().wait(0.0002)
                    seen.append(len(inside))
                    inside.remove(number)

    beside(work, lambda: space.idle_locks(engine.ledger, remove=True))
    assert seen == [1] * 450
    assert not list(tmp_path.glob("ledger.db.locks/" + "?" * 32))


def test_no_line_is_lost_while_a_file_is_rotated(tmp_path, monkeypatch):
    monkeypatch.setattr(rotation, "ROTATES_AT", 100)
    path, start = tmp_path / "events.jsonl", b'{"outbox_id":'
    path.write_bytes(b'{"outbox_id":-1}\n' * 9 + b'{"outbox_id":"torn')
    path.chmod(0o600)
    assert collect(Engine(home=tmp_path), older_than=timedelta(0), remove=True).records.rotated == (
        str(path),
    )
    assert [each.stat().st_mode & 0o777 for each in rotation.archives(path)] == [0o600]

    def work(number):
        for each in range(number, 120, 3):
            append_lines(path, b"%b%d}\n" % (start, each), start)

    beside(work, lambda: rotation.rotate(path))
    path.touch()
    text = (
        b"".join(gzip.decompress(each.read_bytes()) for each in rotation.archives(path)) + path.read_bytes()
    )
    assert sorted(json.loads(each)["outbox_id"] for each in text.splitlines()) == [-1] * 9 + list(range(120))
    assert len(rotation.archives(path)) > 1
    assert not any(each.stat().st_mode & 0o007 for each in rotation.archives(path))
