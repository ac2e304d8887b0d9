"""Waiting for files that are still being written. These tests really wait."""

import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine import source_check
from kfm_dagster.model.errors import UsageError
from kfm_dagster.sources import quiet
from tests.plugin.ticks import Watch
from tests.sources.test_files import RANGE, plan, reader


@pytest.fixture
def waits(monkeypatch):
    """Each wait is noted in `slept`, and the next of `meanwhile` happens during it."""
    seen = SimpleNamespace(slept=[], meanwhile=[])

    def sleep(seconds):
        seen.slept.append(seconds)
        if seen.meanwhile:
            seen.meanwhile.pop(0)()
        time.sleep(seconds)

    # To the wait, no file that the test writes grows old, however slow the machine is.
    seen.now = time.time()
    clock = SimpleNamespace(sleep=sleep, time=lambda: seen.now, monotonic=time.monotonic)
    monkeypatch.setattr(quiet, "time", clock)
    return seen


def append(name, text):
    with Path(name).open("a") as file:
        file.write(text)


def test_by_default_a_file_that_is_still_being_written_is_published_whole(lab, monkeypatch):
    monkeypatch.delenv(quiet.VARIABLE)
    raw, looked, look = reader(kfm.Source("a.csv")), threading.Event(), quiet.Patience.wait

    def writer():
        while not looked.wait(0.02):
            os.utime("a.csv")
        for line in "234":
            time.sleep(0.1)
            append("a.csv", line)

    monkeypatch.setattr(quiet.Patience, "wait", lambda *arguments: looked.set() or look(*arguments))
    lab.write("a.csv", "1")
    thread = threading.Thread(target=writer)
    thread.start()
    try:
        lab.run(raw)
    finally:
        looked.set()
        thread.join()
    assert lab.io.load("raw") == "1234"


def test_a_glob_waits_for_the_files_that_follow_and_for_one_that_is_being_replaced(lab, waits):
    raw = reader(kfm.Files("in/*", quiet_seconds=0.2))
    lab.write("in/a.shp", "1")
    waits.meanwhile += [lambda: lab.write("in/a.dbf", "2"), lambda: append("in/a.dbf", "3")]
    lab.run(raw)
    assert lab.io.load("raw") == {"a.dbf": "23", "a.shp": "1"}


def test_a_removal_is_waited_for_though_the_other_files_are_old(lab, waits):
    lab.write("in/a", "1")
    lab.write("in/b", "2")
    lab.run(reader(kfm.Files("in/*")))
    time.sleep(0.3)
    waits.now = time.time()
    Path("in/b").unlink()
    waits.meanwhile.append(lambda: lab.write("in/b", "3"))
    lab.run(reader(kfm.Files("in/*", quiet_seconds=0.2)))
    assert lab.io.load("raw") == {"a": "1", "b": "3"}


def test_a_range_waits_once(lab, monkeypatch):
    slept, keys = [], list("abcdefgh")
    clock = SimpleNamespace(time=time.time, monotonic=time.monotonic)
    clock.sleep = lambda seconds: slept.append(seconds) or time.sleep(seconds)
    monkeypatch.setattr(quiet, "time", clock)
    source = {
        "one": kfm.Source("in/{partition}.csv", quiet_seconds=1),
        "all": kfm.Files("in/{partition}.*", quiet_seconds=1),
    }
    raw = reader(source, partitions_def=dg.StaticPartitionsDefinition(keys), **RANGE)
    for key in reversed(keys):
        lab.write(f"in/{key}.csv", key)
    lab.run(raw, span=("a", "h"))
    assert sum(slept) <= 1
    assert time.time() - Path("in/a.csv").stat().st_ctime >= 1


def test_a_plan_never_waits(lab, waits):
    lab.write("a.csv", "old")
    lab.run(reader(kfm.Source("a.csv")))
    lab.write("a.csv", "new")
    assert (plan(lab, reader(kfm.Source("a.csv", quiet_seconds=5)))[0], waits.slept) == ("run", [])


@pytest.mark.parametrize("kind", [kfm.Source, kfm.Files])
def test_a_file_that_never_rests_fails_the_step_and_the_head_stays(lab, waits, monkeypatch, kind):
    monkeypatch.setattr(quiet, "PATIENCE_SECONDS", 0.2)
    lab.write("a.csv", "1")
    lab.run(reader(kind("a.csv")))
    head = lab.state("raw").head
    waits.meanwhile += [lambda: append("a.csv", "2")] * 100
    ran = lab.run(reader(kind("a.csv", quiet_seconds=0.1)), ok=False)
    assert "is still being written, and the step has waited 0.2 seconds" in ran.error
    assert (lab.state("raw").head, ran.attempts[0].retries) == (head, 0)


def test_a_range_does_not_wait_in_vain_for_each_partition(lab, waits, monkeypatch):
    monkeypatch.setattr(quiet, "PATIENCE_SECONDS", 0.1)
    keys = dg.StaticPartitionsDefinition(list("abcdefgh"))
    append("a.csv", "1")
    waits.meanwhile += [lambda: append("a.csv", "2")] * 100
    raw = reader(kfm.Source("a.csv", quiet_seconds=0.1), partitions_def=keys, **RANGE)
    assert set(lab.run(raw, span=("a", "h"), ok=False).outcomes.values()) == {"failed"}
    assert len(waits.slept) <= 3


@pytest.mark.parametrize("kind", [kfm.Source, kfm.Files])
def test_a_file_that_grows_while_a_plan_reads_it_blocks_nothing(lab, monkeypatch, kind):
    class Growing(source_check._Hashed):
        def __init__(self, *arguments):
            append("a.csv", "3")
            super().__init__(*arguments)

    append("a.csv", "1")
    lab.run(raw := reader(kind("a.csv")))
    append("a.csv", "2")
    monkeypatch.setattr(source_check, "_Hashed", Growing)
    assert plan(lab, raw)[:2] == ("maybe", None)


def test_a_modification_time_in_the_future_is_not_waited_for(lab):
    os.utime(lab.write("a.csv", "1"), (0, time.time() + 86_400))
    assert lab.run(reader(kfm.Source("a.csv", quiet_seconds=0.05))).outcomes == {"raw": "published"}


@pytest.mark.parametrize("kind", [kfm.Source, kfm.Files])
def test_a_sensor_waits_for_the_same_stamp_at_two_ticks(lab, kind):
    watch = Watch(lab, [reader({"a": kind("a.csv", quiet_seconds=0.05)})])
    for _ in range(2):
        append("a.csv", "1")
        assert watch.step() == []
        append("a.csv", "2")
        assert [watch.step() for _ in range(3)] == [[], ["raw"], []]


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "2", True])
def test_a_bad_wait_is_refused(seconds, monkeypatch):
    with pytest.raises(UsageError, match="quiet_seconds must be a number"):
        kfm.Files("*", quiet_seconds=seconds)
    monkeypatch.setenv(quiet.VARIABLE, f"{seconds!r}")
    with pytest.raises(UsageError, match="KFM_QUIET_SECONDS must be a number"):
        quiet.default()
