"""What a range costs the ledger and the disk, and what its batched commits must not change."""

import json
import math
import os
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from kfm_dagster.engine import ahead, core, lifecycle
from kfm_dagster.engine.admin import decisions
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.ledger import slots
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Slot
from tests.engine.pipelines import ASKED


@pytest.fixture
def engine(tmp_path, ledger_url, monkeypatch):
    monkeypatch.setattr(ahead, "QUICK", math.inf)
    monkeypatch.setattr(core, "_TRUSTED_SECONDS", math.inf)
    return Engine(home=tmp_path, ledger_url=ledger_url)


def run(engine, partitions, body=None, upstreams=lambda _: (), code="1"):
    definition = Definition(dataset="days", volatile=False, find_code_version=lambda: code)
    body = body or (lambda day, _: day)
    works = [
        Work(
            definition=definition,
            partition=day,
            body=lambda step, inputs, _: Produced(value=body(step.partition, inputs)),
            upstreams=lambda day=day: upstreams(day),
        )
        for day in partitions
    ]
    return [each.attempt.outcome for each in lifecycle.run(engine, works)]


def values(engine):
    return [engine.load(each.artifact) for each in engine.heads("days")]


@contextmanager
def sent():
    """Each is one round trip."""
    found = []

    def note(_, __, statement, *___):
        found.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        yield found
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)


def test_each_slot_of_a_range_costs_one_commit_and_no_flush_of_the_events_file(engine, monkeypatch):
    run(engine, "0")
    flushed, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append(os.fstat(file).st_ino) or fsync(file))
    events, trips = engine.home / "events.jsonl", {}
    for size in (2, 20):
        flushed.clear()
        with sent() as statements:
            assert run(engine, [f"{size}-{each:02}" for each in range(size)]) == ["published"] * size
        assert sum(each.endswith("COMMIT") for each in statements) == size + 1
        assert flushed.count(events.stat().st_ino) == 1
        trips[size] = len(statements)
    assert engine.embedded or trips[20] - trips[2] <= 18 * 11
    assert len({json.loads(line)["outbox_id"] for line in events.read_text().splitlines()}) == 23
    assert verify(engine, deep=True) == []


def test_one_operation_takes_few_round_trips_on_postgres(tmp_path, postgres, monkeypatch):
    monkeypatch.setattr(core, "_TRUSTED_SECONDS", math.inf)
    engine = Engine(home=tmp_path, ledger_url=postgres.database())
    run(engine, "a")
    for outcome, most in (("published", 24), ("duplicate", 10)):
        with sent() as statements:
            assert run(engine, "b") == [outcome]
        assert len(statements) <= most


def test_every_body_finds_all_earlier_slots_published_and_no_later_one_begun(engine):
    seen = []

    def look(point):
        if point == "began":
            with engine.session() as session:
                seen.append((len(engine.heads("days")), [each.partition for each in slots.running(session)]))

    failpoints.observers.append(look)
    try:
        run(engine, "abc")
    finally:
        failpoints.observers.remove(look)
    assert seen == [(0, ["a"]), (1, ["b"]), (2, ["c"])]


def test_a_running_total_is_planned_after_the_day_before_is_published(engine):
    def before(day):
        return [Upstream(argument="before", slot=Slot("days", str(int(day) - 1)))] if day != "1" else []

    for start in (1, 10):

        def total(_, inputs, start=start):
            return start + sum(engine.load(each.artifact) for each in inputs)

        assert run(engine, "123", total, before, code=str(start)) == ["published"] * 3
        assert values(engine) == [start, 2 * start, 3 * start]


@pytest.mark.parametrize(
    ("point", "outcomes", "bodies"),
    [("artifact_stored", ["frozen"] * 3, "a"), ("batch.committed", ["published", "frozen", "frozen"], "ab")],
)
def test_a_freeze_gets_its_turn_within_a_range(engine, monkeypatch, point, outcomes, bodies):
    ran = []

    def freeze(reached):
        if reached == point:
            failpoints.observers.clear()
            decisions.freeze(engine, None, ASKED)

    monkeypatch.setattr(failpoints, "observers", [freeze])
    assert run(engine, "abc", lambda day, _: ran.append(day) or day) == outcomes
    assert "".join(ran) == bodies
    with engine.session() as session:
        assert slots.running(session) == []


def test_a_slot_that_another_holds_is_not_waited_for_until_the_one_before_is_published(engine, monkeypatch):
    with engine.session() as other:
        held = other.locked([str(Slot("days", "b"))], 0)
        held.__enter__()
        free = [lambda: held.__exit__(None, None, None)]
        monkeypatch.setattr(failpoints, "observers", [lambda at: at == "committed" and free and free.pop()()])
        assert run(engine, "abc") == ["published"] * 3


def test_a_body_that_fails_after_it_was_begun_early_stops_no_other(engine):
    assert run(engine, "abc", lambda day, _: {"a": 1, "c": 3}[day]) == ["published", "failed", "published"]
    assert values(engine) == [1, 3]
    assert verify(engine, deep=True) == []


def test_text_stays_text_in_writes_that_are_sent_together(engine):
    names = ["%(d)s", "%s %%", "'); COMMIT; --", "\\'é💧"]
    assert run(engine, names) == ["published"] * 4
    assert values(engine) == names
    assert verify(engine, deep=True) == []


def test_a_queued_write_is_read_back_and_is_undone_with_its_transaction(engine):
    add = sa.text("INSERT INTO kfm_breakers (sink, failures, open_until) VALUES (:sink, 0, 0)")
    count = sa.text("SELECT count(*) FROM kfm_breakers")
    with engine.session() as session:
        with pytest.raises(sa.exc.IntegrityError), session.transaction(lazy=True):  # noqa: PT012
            session.write(add, {"sink": "a"})
            assert session.value(count, {}) == 1
            session.write(add, {"sink": "b"}, {"sink": "a"})
        with pytest.raises(UsageError), session.transaction(lazy=True):
            session.write(add, {"sink": "c"}, {"sink": "\udc80"})
        assert session.value(count, {}) == 0
