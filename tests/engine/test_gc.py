import os
import threading
import time
from dataclasses import replace
from datetime import timedelta

import pytest

from kfm_dagster.engine import op_outputs
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.engine.maintenance.gc import collect
from kfm_dagster.engine.maintenance.restore import restore
from kfm_dagster.gates.function import as_gate
from kfm_dagster.model.errors import NotPublished, WrongPair
from kfm_dagster.model.records import Verdict
from tests.maintenance import ASKED, RAW, at, pipeline


def gc(lab, days=0, **options):
    found = collect(lab.engine, older_than=timedelta(days=days), **{"remove": True, **options})
    return sorted(each.kind for each in found.garbage)


def stored(lab):
    store = lab.engine.store
    return {store.private.read(blob.key) for _, blob in store.artifacts()}


def orphan(lab, value):
    with lab.engine.store.stage(value) as staged:
        lab.engine.store.keep(staged)
    return staged.artifact


def age(paths, days):
    for path in paths:
        os.utime(path, (time.time() - days * 86400,) * 2)


def gated(lab, action):
    def short(value):
        return Verdict(len(value) < 5, "too long", action)

    lab.definitions["raw"] = replace(lab.definitions["raw"], gates=[as_gate(short)])


def test_only_old_leftovers_go_and_only_when_asked(tmp_path, ledger_url):
    lab = pipeline(tmp_path, ledger_url=ledger_url)
    gated(lab, "reject")
    lab.run("a")
    lab.run("bb", 2)
    lab.deliver("too long", 3)
    assert lab.step("raw").attempt.outcome == "rejected"
    orphan(lab, b"orphan")
    private = lab.engine.store.private
    old, young = private.temporary(), private.temporary()
    for path in (old, young):
        path.write_bytes(b"half")
    for run in ("ended", "active", "today"):
        op_outputs.save(lab.engine, [run, "op", "result"], run.encode())
    age([old, *private.root.glob("outputs/[ea]*/*/*")], 2)
    before = stored(lab)

    assert gc(lab, days=7) == []
    expected = ["op output", "orphan", "orphan", "rejected", "temporary"]
    assert gc(lab, remove=False, active_runs=["active"]) == expected
    assert collect(lab.engine, older_than=timedelta(0)).records.outbox_rows == 4
    assert stored(lab) == before
    assert gc(lab, active_runs=["active"]) == expected
    assert before - stored(lab) == {b"orphan", b"TOO LONG", b"ended"}
    assert (old.exists(), young.exists()) == (False, True)
    assert op_outputs.load(lab.engine, ["active", "op", "result"]) == b"active"
    with pytest.raises(NotPublished):
        op_outputs.load(lab.engine, ["ended", "op", "result"])
    assert collect(lab.engine, older_than=timedelta(0)).records.outbox_rows == 0
    assert lab.faults() == []


def test_retention_keeps_what_a_rollback_a_replay_and_an_approval_need(tmp_path, store_url):
    lab = pipeline(tmp_path, store_url=store_url)
    gated(lab, "hold")
    for text in ("a", "bb", "ccc", "dddd"):
        lab.run(text)
    lab.deliver("held up")
    assert lab.step("raw").attempt.outcome == "held"
    assert gc(lab) == gc(lab, days=1, keep_versions=1) == []
    listed = gc(lab, keep_versions=1, remove=False)
    assert gc(lab, keep_versions=1) == listed == ["public copy"] * 2 + ["version"] * 6
    assert {b"ccc", b"CCC", b"dddd", b"DDDD", b"held up", b"HELD UP"} < stored(lab)
    assert lab.public() == [b"CCC", b"DDDD"]
    orphan(lab, b"BB")
    lab.new_ledger()
    restore(lab.engine)
    assert lab.public() == [b"CCC", b"DDDD"]
    assert lab.faults() == []
    rollback(lab.engine, lab.definitions.get, ASKED, slot=RAW, downstream=True)
    assert [lab.step(name, replay=True).attempt.outcome for name in lab.definitions] == ["replayed"] * 2
    assert lab.run("a") == ["rebuilt", "rebuilt"]
    assert lab.faults() == []


def test_a_removed_version_that_came_back_is_missed_if_it_is_lost(tmp_path):
    lab = pipeline(tmp_path)
    for text in ("a", "bb", "ccc"):
        lab.run(text)
    gc(lab, keep_versions=1)
    assert lab.run("a") == ["rebuilt", "rebuilt"]
    returned = lab.state().artifact
    lab.run("bb")
    lab.run("ccc")
    (copy,) = lab.engine.store.public.root.glob(f"data/raw/*/{lab.file(returned).name}*")
    copy.unlink()
    assert lab.faults() == [("public", "raw")]
    copy.write_bytes(b"A")
    lab.file(returned).unlink()
    assert lab.faults() == [("artifact", "raw")]
    gc(lab, keep_versions=1)
    assert b"A" in lab.public()

    orphan(lab, b"A")
    assert gc(lab, keep_versions=1) == ["public copy", "version"]
    assert lab.faults() == []


def test_a_mark_of_the_first_release_still_accounts_for_its_version(tmp_path):
    lab = pipeline(tmp_path)
    for text in ("a", "bb", "ccc"):
        lab.run(text)
    gc(lab, keep_versions=1)
    for mark in lab.engine.store.private.root.glob("removed/*"):
        mark.write_text("2020-01-01T00:00:00+00:00\n")
    assert lab.faults() == []


def test_bytes_that_become_a_head_after_the_scan_stay(tmp_path, ledger_url):
    lab = pipeline(tmp_path, ledger_url=ledger_url)
    lab.run("a")
    for value in (b"next", b"NEXT", b"passed on", b"unwanted"):
        orphan(lab, value)

    def write():
        lab.run("next", 2)
        op_outputs.save(lab.engine, ["run", "op", "result"], b"passed on")

    with at("gc.scanned", write):
        assert gc(lab) == ["orphan"]
    assert {b"next", b"NEXT", b"passed on"} < stored(lab)
    assert lab.faults() == []


@pytest.mark.parametrize(("stored_before", "removed", "bodies"), [(False, [], 1), (True, ["orphan"], 2)])
def test_a_result_awaiting_its_commit_is_left_alone_or_made_again(tmp_path, stored_before, removed, bodies):
    lab, found = pipeline(tmp_path), []
    if stored_before:
        age([lab.file(orphan(lab, b"NEW"))], 1)
    with at("artifact_stored", lambda: found.extend(gc(lab))):
        assert lab.run("new") == ["published", "published"]
    assert (found, lab.ran["raw"], lab.faults()) == (removed, bodies, [])


def test_a_ledger_that_is_not_the_stores_own_collects_nothing(tmp_path):
    (tmp_path / "other").mkdir()
    ours, other = pipeline(tmp_path), pipeline(tmp_path / "other")
    ours.run("ours")
    other.run("other")
    other.new_ledger(ours.engine.ledger)
    with pytest.raises(WrongPair, match="belongs to another store"):
        gc(other)
    assert b"OTHER" in stored(other)


def test_gc_racing_with_writers_breaks_no_head(tmp_path, ledger_url):
    lab, removed, problems = pipeline(tmp_path, ledger_url=ledger_url), [], []
    lab.run("start")

    def write():
        # The same few results come round again, so gc is always about to erase the next head.
        for number in range(20):
            lab.deliver("x" * (number % 5 + 1))
            result = lab.step("raw")
            if result.error or not lab.engine.store.intact(result.head.artifact):
                problems.append(result)

    def read():
        while writer.is_alive():
            head = lab.step("total").head
            if not lab.engine.store.intact(head.artifact):
                problems.append(head)

    writer, reader = threading.Thread(target=write), threading.Thread(target=read)
    writer.start()
    reader.start()
    while writer.is_alive() or reader.is_alive():
        removed += gc(lab, keep_versions=1)
    removed += gc(lab, keep_versions=1)
    assert (problems, lab.faults()) == ([], [])
    assert lab.state().sequence == 21
    assert "version" in removed
