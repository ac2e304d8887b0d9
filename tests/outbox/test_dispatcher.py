import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import sqlalchemy as sa

import kfm_dagster as kfm
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.drain import drain
from kfm_dagster.ledger import outbox
from kfm_dagster.model import clock, failpoints
from kfm_dagster.model.records import Slot
from kfm_dagster.outbox import dispatcher
from kfm_dagster.plugin.sensing.backoff import Backoff
from tests.outbox.sending import Recorder, holding_back, publish, raising, rows, states
from tests.servers import wait_for


@pytest.fixture
def project(tmp_path, ledger_url):
    return lambda *sinks, **more: Engine(home=tmp_path, ledger_url=ledger_url, sinks=sinks, **more)


@pytest.fixture
def later(monkeypatch):
    """Move the clock past every backoff and pause, then deliver."""

    def deliver(engine):
        now = clock.now() + timedelta(minutes=10)
        monkeypatch.setattr(clock, "now", lambda: now)
        engine.deliver(seconds=None)

    return deliver


def retry(engine):
    with engine.session() as session:
        outbox.retry(session)
    engine.deliver(seconds=None)


def test_a_failed_entry_holds_up_only_its_own_slot_and_sink(project):
    picky, other = Recorder(before=raising(ValueError("token=abc"), ("a", 1))), Recorder("other")
    engine = project(picky, other)
    for value in (1, 2):
        publish(holding_back(engine), value, "a", "b")
    engine.deliver(seconds=None)
    engine.deliver(seconds=None)
    assert picky.taken == [("b", 1), ("b", 2)]
    assert len(other.taken) == 4
    assert states(engine, "mine") == [("failed", 1), ("pending", 0), ("dispatched", 1), ("dispatched", 1)]
    assert rows(engine, "mine")[0].last_error == "ValueError was raised."

    picky.before = lambda _: None
    retry(engine)
    assert picky.taken[2:] == [("a", 1), ("a", 2)]


def test_a_passing_fault_backs_off_and_fails_after_five_attempts(project, later):
    sink = Recorder(before=raising(kfm.TransientError(retry_after=100)))
    engine = project(sink)
    publish(engine, 1)
    publish(engine, 2)
    assert sink.calls == 1
    for _ in range(7):
        later(engine)
    assert sink.calls == 5
    assert states(engine, "mine") == [("failed", 5), ("pending", 0)]


def test_the_projects_classifier_decides_what_passes(project):
    policy = kfm.Retry(classify=lambda error: isinstance(error, KeyError) or None)
    engine = project(Recorder(before=raising(KeyError())), retry=policy)
    publish(engine, 1)
    assert states(engine, "mine") == [("pending", 1)]


def test_a_dead_sink_opens_its_breaker_and_spends_no_attempts(project, later):
    sink = Recorder(before=raising(ConnectionRefusedError()))
    engine = project(sink)
    publish(engine, 1, "a", "b")
    publish(engine, 2, "a")
    assert sink.calls == 1
    for _ in range(8):
        later(engine)
    assert sink.calls == 9
    assert states(engine, "mine") == [("pending", 0)] * 3

    sink.before = lambda _: None
    later(engine)
    publish(engine, 3, "a")
    assert [each for each in sink.taken if each[0] == "a"] == [("a", 1), ("a", 2), ("a", 3)]


def test_a_sink_that_fails_everything_loses_nothing(project, later):
    sink = Recorder(before=raising(kfm.TransientError()))
    engine = project(sink)
    publish(engine, 1, *"abcdefgh")
    for _ in range(8):
        later(engine)
    assert sorted(states(engine, "mine")) == [("pending", 0)] * 4 + [("pending", 1)] * 4


def test_a_hanging_sink_is_left_behind_and_holds_up_no_other(project):
    release = threading.Event()
    hanging, other = Recorder(before=lambda _: release.wait(120)), Recorder("other")
    engine = project(hanging, other)
    try:
        publish(holding_back(engine), 1, "a")
        engine.deliver(seconds=1)
        publish(engine, 1, "b")
        assert (hanging.calls, hanging.taken) == (1, [])
        assert ("b", 1) in other.taken
        with engine.session() as session:
            breaker = outbox.queues_of(session, ["mine"], [Slot("storms", "a")])[0].breaker
        assert breaker.last_error == "The sink did not answer in time."
    finally:
        release.set()
    wait_for(lambda: states(engine, "mine") == [("dispatched", 1), ("pending", 0)], "the late answer")


def test_concurrent_steps_and_dispatchers_deliver_each_entry_once_and_in_order(project):
    sink = Recorder()
    engine = project(sink)

    def work(partition):
        for value in range(4):
            publish(holding_back(engine), value, partition)
            engine.deliver(seconds=None)
            assert (partition, value + 1) in sink.taken

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, "abcd"))
    assert sorted(sink.taken, key=lambda each: each[0]) == [(p, n) for p in "abcd" for n in (1, 2, 3, 4)]


def test_nothing_is_announced_before_the_public_copy_exists(project, later, monkeypatch):
    def refuse(point):
        if point == "public.before_copy":
            raise PermissionError

    sink = Recorder()
    engine = project(sink)
    monkeypatch.setattr(failpoints, "observers", [refuse])
    publish(engine, {"n": 1}, "a", label="public")
    publish(engine, {"n": 1}, "b", dataset="other")
    for _ in range(6):
        later(engine)
    assert sink.taken == [("b", 1)]
    assert states(engine, "public") == [("pending", 7)]
    assert rows(engine, "mirror") == []

    failpoints.observers.clear()
    engine.deliver(seconds=None)
    assert sink.taken == [("b", 1), ("a", 1)]
    assert rows(engine, "public") == []


class Watcher:
    name = "watcher"

    def __init__(self):
        self.batches = []

    def wants(self, entry):
        return bool(entry.slot.dataset)

    def follow(self, entries, session, store):
        if any(each.entry.slot.partition == "poison" for each in entries):
            raise ValueError
        self.batches.append([(each.entry.slot.partition, each.entry.position) for each in entries])


@pytest.mark.parametrize("local", [True, False])
def test_a_follower_gets_bounded_batches_in_order_despite_a_poison_slot(project, monkeypatch, local):
    monkeypatch.setattr(outbox, "PAGE", 5)
    monkeypatch.setattr(outbox, "_ROWS_OF_SLOTS", outbox._ROWS_OF_SLOTS.limit(5))
    watcher = Watcher()
    watcher._local = local
    engine = project(watcher)
    for value in range(3):
        publish(holding_back(engine), value, "a", "poison", "z")
    engine.deliver(seconds=None)
    assert max(map(len, watcher.batches)) <= 5
    shown = [each for batch in watcher.batches for each in batch]
    assert shown == [(partition, position) for partition in "az" for position in range(1, 7)]
    assert {row.slot.partition for row in rows(engine, "watcher")} == {"poison"}


def test_local_work_of_a_step_is_finished_even_with_no_time_left(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "_SLOTS_AT_ONCE", 2)
    engine = Engine(home=tmp_path)
    publish(holding_back(engine), {"n": 1}, *"abcde", label="public")
    engine.deliver([Slot("storms", each) for each in "abcde"], seconds=0)
    assert rows(engine, None, ["pending", "failed"]) == []
    assert len((tmp_path / "events.jsonl").read_text().splitlines()) == 5


def test_with_nothing_owed_a_dispatch_is_one_query_on_an_index(tmp_path):
    engine, seen = Engine(home=tmp_path), []
    publish(engine, 1, "a")
    with engine.session() as session:
        sa.event.listen(session.connection, "before_cursor_execute", lambda *call: seen.append(call[2:4]))
        dispatcher.dispatch(session, engine.store, engine.receivers, slots=[Slot("storms", "a")], seconds=2)
        ((statement, parameters),) = seen
        plan = str(session.connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", parameters).all())
    assert "kfm_outbox_status (status=? AND sink=? AND dataset=? AND partition=?)" in plan


def test_a_drain_waits_out_a_short_backoff(tmp_path):
    def once(_):
        if sink.calls == 1:
            raise kfm.TransientError

    sink = Recorder(before=once)
    engine = Engine(home=tmp_path, sinks=[sink])
    publish(holding_back(engine), 1)
    drained = drain(engine)
    assert (drained.pending, drained.failed) == (0, 0)
    assert states(engine, "mine") == [("dispatched", 2)]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="the system has no device that is always full")
def test_a_full_disk_is_named_and_costs_no_attempt(tmp_path, later):
    (tmp_path / "events.jsonl").symlink_to("/dev/full")
    engine = Engine(home=tmp_path)
    publish(engine, 1)
    for _ in range(7):
        later(engine)
    [row] = rows(engine, "json_lines")
    assert (row.status, row.attempt) == ("pending", 0)
    assert row.last_error == "The sink cannot write: No space left on device."

    (tmp_path / "events.jsonl").unlink()
    later(engine)
    assert states(engine, "json_lines") == [("dispatched", 1)]


def test_another_error_of_the_system_is_named_without_its_path(tmp_path):
    engine = Engine(home=tmp_path, sinks=[kfm.JsonLinesSink(tmp_path)])
    publish(engine, 1)
    assert rows(engine, "json_lines")[0].last_error == "IsADirectoryError was raised: Is a directory."


@pytest.mark.parametrize(
    "error", [kfm.TransientError(retry_after=300), ConnectionRefusedError()], ids=["backoff", "breaker"]
)
def test_a_wait_is_over_when_the_clock_jumps_back(project, monkeypatch, error):
    sink, now = Recorder(before=raising(error)), clock.now()
    engine = project(sink)
    monkeypatch.setattr(clock, "now", lambda: now + timedelta(days=1))
    publish(engine, 1)
    sink.before = lambda _: None
    engine.deliver(seconds=None)
    assert sink.taken == []
    monkeypatch.setattr(clock, "now", lambda: now)
    engine.deliver(seconds=None)
    assert sink.taken == [(None, 1)]


def test_the_sensors_wait_is_over_when_the_clock_jumps_back(monkeypatch):
    backoff, now = Backoff(None), clock.now()
    monkeypatch.setattr(clock, "now", lambda: now + timedelta(days=1))
    backoff.note(Slot("d"), "work", None)
    assert not backoff.allows(Slot("d"), "work")
    monkeypatch.setattr(clock, "now", lambda: now)
    assert backoff.allows(Slot("d"), "work")
