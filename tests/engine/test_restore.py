import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest

import kfm_dagster as kfm
from kfm_dagster.engine.admin import decisions
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.engine.maintenance.gc import collect
from kfm_dagster.engine.maintenance.restore import Gap, restore
from kfm_dagster.engine.maintenance.verify import repair, verify
from kfm_dagster.engine.snapshots import put_on_record
from kfm_dagster.ledger import journal, slots
from kfm_dagster.model.errors import LedgerError, Refused, WrongPair
from kfm_dagster.model.keys import revision_id
from kfm_dagster.outbox.mirror import write_wal
from tests.maintenance import ASKED, RAW, TOTAL, Killed, at, kill, pipeline


@pytest.fixture
def three(tmp_path):
    lab = pipeline(tmp_path)
    for revision, text in enumerate(["a", "bb", "ccc"], 1):
        lab.run(text, revision)
    return lab


def roll_back(lab):
    rollback(lab.engine, lab.definitions.get, ASKED, slot=RAW, downstream=True)


def test_a_restored_ledger_is_the_same_and_runs_no_body(tmp_path, ledger_url, store_url):
    lab, hooked = pipeline(tmp_path, store_url=store_url), []
    lab.definitions["raw"] = replace(lab.definitions["raw"], on_publish=lambda *_: hooked.append(1))
    lab.run("good")
    lab.run("bad", 2)
    roll_back(lab)
    decisions.freeze(lab.engine, "total", ASKED)
    events = lab.engine.home / "events.jsonl"
    before = (lab.states(), lab.public(), events.read_text(), dict(lab.ran), len(hooked))
    lab.lose_sources()
    for blob in list(lab.engine.store.public.list("data/")):
        lab.engine.store.public.delete(blob.key)

    lab.new_ledger(ledger_url)
    with pytest.raises(LedgerError, match="kfm restore"):
        lab.states()
    assert (restore(lab.engine).slots, restore(lab.engine).entries) == (2, 0)
    assert lab.faults() == []
    assert lab.run() == ["revoked", "duplicate"]
    assert (lab.states(), lab.public(), events.read_text(), dict(lab.ran), len(hooked)) == before
    with lab.engine.session() as session:
        assert slots.controls(session).decisions("freeze", "total")


def test_a_restore_that_is_killed_leaves_a_ledger_that_no_run_accepts(three):
    before = three.states()
    three.new_ledger()
    with pytest.raises(Killed), at("restore.before_commit", kill):
        restore(three.engine)
    with pytest.raises(LedgerError, match="kfm restore"):
        three.states()
    three.engine.store.public.put(f"data/lost/_/{'0' * 64}", b"x")
    with pytest.raises(Killed), at("restore.committed", kill):
        restore(three.engine)
    assert restore(three.engine).entries == 0
    assert (three.states(), three.faults()) == (before, [])


def test_other_history_and_a_store_without_a_wal_are_refused(three, tmp_path):
    (tmp_path / "other").mkdir()
    other = pipeline(tmp_path / "other")
    with pytest.raises(Refused, match="There is no WAL"):
        restore(other.engine)
    other.run("else")
    before = other.states()
    with pytest.raises(WrongPair, match="belongs to another store"):
        restore(replace(three.engine, ledger_url=other.engine.ledger))
    assert other.states() == before


def test_an_old_backup_of_the_ledger_is_brought_up_to_date(three, tmp_path):
    with closing(sqlite3.connect(three.engine.home / "ledger.db")) as live:
        live.execute(f"VACUUM INTO '{tmp_path}/backup.db'")
    three.run("dddd", 4)
    before = three.states()
    three.new_ledger(f"sqlite:///{tmp_path}/backup.db")
    assert {(each.kind, each.repair) for each in verify(three.engine)} == {("chain", "kfm restore")}
    assert restore(three.engine).entries == 4
    assert (three.states(), three.faults()) == (before, [])


def test_overlapping_files_in_any_order_give_the_same_ledger(three):
    before = three.states()
    with three.engine.session() as session:
        entries = list(journal.entries(session))
    for path in three.wal_files():
        path.unlink()
    for batch in (entries[::-1][:8], entries[:7][::-1], entries[2:5]):
        write_wal(batch, three.engine.store)
    three.new_ledger()
    assert restore(three.engine).entries == len(entries)
    assert three.states() == before


def test_a_gap_is_reported_and_a_second_restore_follows_what_took_its_place(three):
    lost = three.second_step_of_raw()
    content = lost.read_bytes()
    lost.unlink()
    three.new_ledger()
    assert restore(three.engine).gaps == [Gap(RAW, 3, 2)]
    assert three.public() == [b"A"]
    three.run("new", 9)
    before = three.states()
    for superseded in (2, 4):
        three.new_ledger()
        restored = restore(three.engine)
        assert (restored.gaps, restored.superseded) == ([], superseded)
        assert (three.states(), three.faults()) == (before, [])
        lost.write_bytes(content)


def test_a_gap_that_may_hide_a_stricter_label_puts_nothing_back_in_public(three):
    restrict(three)
    lost = three.second_step_of_raw()
    content = lost.read_bytes()
    lost.unlink()
    three.new_ledger()
    assert restore(three.engine).gaps
    repair(three.engine)
    assert (three.public(), three.state().head.public, three.faults(dataset="raw")) == ([], False, [])
    lost.write_bytes(content)
    three.new_ledger()
    assert restore(three.engine).gaps == []
    assert (three.public(), three.state().head.protection.label) == ([], "restricted")


def test_the_latest_snapshot_stands_in_and_a_file_that_was_withdrawn_unread_stays_so(tmp_path):
    lab = pipeline(tmp_path)
    lab.run("first")
    lab.run("written over")
    roll_back(lab)
    lab.deliver("never wanted", 2)
    put_on_record(lab.engine, listed := lab.definitions["raw"].source.scan("raw", [""], None))
    unread = max(listed, key=lambda each: each.revision)
    with lab.engine.session() as session, session.transaction():
        decision = ASKED.to("withdraw", revision_id(unread))
        lab.engine.append(session, RAW, slots.for_update(session, RAW), decision)
    lab.engine.deliver()
    (tmp_path / "in" / "raw_1.txt").unlink()
    assert lab.run() == ["revoked", "duplicate"]
    lab.new_ledger()
    restore(lab.engine)
    assert lab.run() == ["revoked", "duplicate"]


def test_the_catalogues_are_written_again(three):
    root = three.engine.store.public.root

    def catalogues():
        return {path: path.read_bytes() for path in [root / "dcat.ttl", *root.glob("stac/**/*.json")]}

    before = catalogues()
    shutil.rmtree(root)
    three.new_ledger()
    restore(three.engine)
    assert catalogues() == before


def restrict(lab):
    raw = lab.definitions["raw"]
    lab.definitions["raw"] = replace(raw, governance=replace(raw.governance, care_label="restricted"))
    lab.run()


def test_a_withdrawal_lost_from_the_end_of_the_wal_puts_nothing_back_in_public(three):
    mirrored = three.wal_files()
    restrict(three)
    for path in {*three.wal_files()} - {*mirrored}:
        path.unlink()
    three.new_ledger()
    assert restore(three.engine, three.definitions.values()).gaps == []
    repair(three.engine)
    assert (three.public(), three.faults()) == ([], [])


def test_an_export_loses_what_the_old_ledger_had_yet_to_take_from_it(tmp_path):
    lab = pipeline(tmp_path, sinks=[kfm.ExportSink(tmp_path / "out")])
    lab.run("secret")
    with mock.patch.object(kfm.ExportSink, "hold", side_effect=PermissionError):
        restrict(lab)
    [exported] = tmp_path.glob("out/raw/*/*")
    lab.new_ledger()
    restore(lab.engine)
    assert not exported.exists()


def test_gc_keeps_the_versions_beyond_a_gap_for_when_the_file_is_found(three):
    before, lost = three.states(), three.second_step_of_raw()
    content = lost.read_bytes()
    lost.unlink()
    three.new_ledger()
    assert restore(three.engine).gaps
    assert collect(three.engine, older_than=timedelta(0), remove=True).garbage == []
    lost.write_bytes(content)
    three.new_ledger()
    restore(three.engine)
    assert (three.states(), three.faults()) == (before, [])


def test_heads_that_were_rolled_back_as_one_are_restored_as_one(tmp_path):
    lab = pipeline(tmp_path)
    lab.run("good")
    lab.run("wrong!", 2)
    with pytest.raises(Killed), at("rollback.committed", kill):
        roll_back(lab)
    # Only one of the two slots has its turn before the ledger is lost.
    lab.engine.deliver([RAW])
    lab.new_ledger()
    restore(lab.engine)
    assert [lab.engine.load(lab.state(each).artifact) for each in (RAW, TOTAL)] == [b"GOOD", {"length": 4}]
