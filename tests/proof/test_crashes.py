"""A real kill at each named point, and failures of the disk, the database and the store."""

import errno
import os
import re
import resource
import signal
from dataclasses import replace

import pytest

from kfm_dagster.engine.admin import decisions
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.ledger import slots
from kfm_dagster.model import failpoints
from kfm_dagster.model.records import Slot
from kfm_dagster.model.retries import machine_fault
from tests import servers
from tests.conftest import needs
from tests.proof import days
from tests.proof.days import DAYS, IN_A_BATCH
from tests.proof.pipeline import Pipeline, content, killed_at, processes

BEFORE_COMMIT = ["locked", "snapshot_stored", "began", "body_ran", "artifact_stored", "before_commit"]
AFTER_COMMIT = [
    *("committed", "unlocked", "public.before_copy", "mirror.wal_written"),
    *("outbox.before_send", "outbox.after_send", "delivered"),
]
ELSEWHERE = (
    "tightened",
    "rollback.",
    "restore.",
    "purge.",
    "takedown.",
    "gc.",
    "lakefs.",
    "outputs.",
    "copy.",
    "fetched",
    "checkout.",
    "stage.",
    "branch.",
)


@pytest.fixture
def pipeline(tmp_path, ledger_url):
    """Version 1 is published, and version 2 has arrived."""
    made = Pipeline(tmp_path, ledger_url).create()
    made.deliver(1)
    made.run()
    made.deliver(2)
    return made


def public(pipeline):
    return list(pipeline.engine.store.public.list("data/"))


def test_every_named_point_is_in_the_matrix():
    source = "".join(path.read_text() for path in (servers.ROOT / "kfm_dagster").rglob("*.py"))
    points = set(re.findall(r'failpoints\.reached\("(.+?)"\)', source))
    assert {each for each in points if not each.startswith(ELSEWHERE)} == {
        *BEFORE_COMMIT,
        *AFTER_COMMIT,
        *IN_A_BATCH,
    }


@pytest.mark.parametrize("point", BEFORE_COMMIT + AFTER_COMMIT)
def test_after_a_kill_the_last_version_loads_and_the_next_run_finishes(pipeline, point):
    killed_at(point, pipeline.run)
    assert pipeline.load() == (1 if point in BEFORE_COMMIT else 2)
    pipeline.check_table()
    raw, _ = pipeline.run()
    assert raw.attempt.outcome == ("published" if point in BEFORE_COMMIT else "duplicate")
    assert (pipeline.load(), pipeline.load("size"), len(public(pipeline))) == (2, 2, 2)
    pipeline.check_settled()


@pytest.mark.parametrize(("point", "done"), list(zip(IN_A_BATCH, [0, 1], strict=True)))
def test_a_kill_in_a_batched_commit_leaves_both_of_its_halves_or_neither(pipeline, point, done):
    killed_at(point, days.run, pipeline, 1)
    with pipeline.engine.session() as session:
        assert slots.running(session) == [Slot("days", DAYS[done])]
    assert [each.slot.partition for each in pipeline.engine.heads("days")] == list(DAYS[:done])
    outcomes = [each.attempt.outcome for each in days.run(pipeline)]
    assert outcomes == ["duplicate"] * done + ["published"] * (len(DAYS) - done)
    assert [pipeline.load("days", day) for day in DAYS] == [content(1)] * len(DAYS)
    pipeline.check_settled()


def test_a_kill_between_a_stricter_label_and_the_withdrawal_is_made_good_by_a_drain(pipeline):
    killed_at("tightened", replace(pipeline, label="restricted").run)
    assert public(pipeline)
    pipeline.check_settled()
    assert public(pipeline) == []


def roll_back(pipeline):
    rollback(
        pipeline.engine,
        pipeline.definition,
        decisions.Asked("a test", "bad data"),
        slot=Slot("raw", "a"),
        downstream=True,
    )


@pytest.mark.parametrize(("point", "version"), [("rollback.before_commit", 2), ("rollback.committed", 1)])
def test_a_killed_rollback_moves_every_head_or_none(pipeline, point, version):
    pipeline.run()
    killed_at(point, roll_back, pipeline)
    assert (pipeline.load(), pipeline.load("size")) == (version, version)
    pipeline.check_settled()
    assert len(public(pipeline)) == version


def _race(pipeline, barrier):
    barrier.wait()
    assert all(result.attempt.outcome.ok for result in pipeline.run())


def test_eight_processes_that_start_one_operation_together_run_one_body(pipeline):
    barrier, slow = processes.Barrier(8), replace(pipeline, body_seconds=0.3)
    racers = [processes.Process(target=_race, args=(slow, barrier)) for _ in range(8)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 8
    assert (pipeline.bodies, pipeline.load("size")) == (2, 2)
    pipeline.check_settled()


def _run_until_no_file_can_grow(pipeline, point):
    def fill(reached):
        if reached == point:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    failpoints.observers.append(fill)
    pipeline.run(datasets=["raw"])


@pytest.mark.parametrize("point", ["locked", "began", "body_ran", "artifact_stored", "committed"])
def test_a_disk_that_takes_no_more_bytes_loses_nothing(pipeline, point):
    """The kernel refuses every write to a file from the point on, as it does when the disk is full."""
    process = processes.Process(target=_run_until_no_file_can_grow, args=(pipeline, point))
    process.start()
    process.join()
    assert pipeline.load() in (1, 2)
    pipeline.check_table()
    pipeline.run()
    assert pipeline.load("size") == 2
    pipeline.check_settled()


def test_no_space_at_the_flush_fails_the_step_and_leaves_no_half_file(pipeline, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        [raw] = pipeline.run(datasets=["raw"])
    assert (machine_fault(raw.error), pipeline.load()) == (os.strerror(errno.ENOSPC), 1)
    assert not list(pipeline.engine.home.rglob("*.tmp"))
    pipeline.run()
    pipeline.check_settled()


@pytest.fixture(scope="module")
def own_postgres():
    needs("initdb")
    with servers.Postgres() as server:
        yield server


@pytest.mark.parametrize("point", ["began", "before_commit", "committed"])
def test_a_step_outlives_a_crash_of_postgres(tmp_path, own_postgres, monkeypatch, point):
    pipeline, crashes = Pipeline(tmp_path, own_postgres.database()).create(), []

    def crash(reached):
        if reached == point and not crashes:
            crashes.append(own_postgres.stop())
            own_postgres.start()

    pipeline.deliver(1)
    monkeypatch.setattr(failpoints, "observers", [crash])
    assert [result.attempt.outcome for result in pipeline.run()] == ["published", "published"]
    assert (len(crashes), pipeline.load("size")) == (1, 1)
    pipeline.check_settled()


@pytest.mark.usefixtures("quick_retries")
@pytest.mark.parametrize("point", ["locked", "body_ran", "artifact_stored", "committed"])
def test_an_unreachable_s3_loses_nothing(tmp_path, ledger_url, bucket, monkeypatch, point):
    pipeline = Pipeline(tmp_path, ledger_url, f"s3://{bucket}/kfm").create()
    pipeline.deliver(1)
    pipeline.run()
    pipeline.deliver(2)
    closed = f"http://127.0.0.1:{servers.free_port()}"
    with monkeypatch.context() as patch:
        patch.setattr(
            failpoints, "observers", [lambda at: at == point and patch.setenv("AWS_ENDPOINT_URL", closed)]
        )
        [raw] = pipeline.run(datasets=["raw"])
    assert raw.attempt.outcome == ("published" if point == "committed" else "failed")
    assert pipeline.load() == (2 if point == "committed" else 1)
    pipeline.run()
    pipeline.check_settled()
    assert (pipeline.load("size"), len(public(pipeline))) == (2, 2)
