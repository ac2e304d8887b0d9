"""A ledger belongs to one store."""

import json
import shutil
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest

from kfm_dagster.engine import pairing
from kfm_dagster.engine.admin import decisions, purge
from kfm_dagster.engine.maintenance import gc
from kfm_dagster.engine.maintenance.drain import drain
from kfm_dagster.engine.maintenance.restore import adopt_new_store, restore
from kfm_dagster.engine.maintenance.verify import repair, verify
from kfm_dagster.model.errors import Refused, TransientError, WrongPair
from tests.backups import back_up, put_back
from tests.cli.shell import outcomes, run
from tests.maintenance import ASKED, RAW, pipeline
from tests.protection.chain import chain, deliver, public
from tests.protection.test_copies import A, B, two_versions
from tests.released.test_released import HERE


def erase(lab):
    purge.purge(lab.engine, RAW, purge.named(lab.engine, RAW, None), lab.definitions, ASKED, downstream=True)


def contents(store):
    return {
        half.url(each.key): half.read(each.key)
        for half in (store.private, store.public)
        for each in half.list("")
    }


def is_only_read(lab, problem):
    engine, before = lab.engine, contents(lab.engine.store)
    assert problem in str(engine.wrong_pair())
    for action in (
        lambda: erase(lab),
        lambda: gc.collect(engine, older_than=timedelta(0), remove=True),
        lambda: decisions.freeze(engine, None, ASKED),
        lambda: drain(engine),
        lambda: repair(engine),
    ):
        with pytest.raises(WrongPair, match=problem):
            action()
    assert isinstance(lab.step("raw", deliver=False).error, WrongPair)
    assert verify(engine)
    assert (bool(engine.heads("raw")), contents(engine.store)) == (True, before)


@pytest.mark.parametrize("since", ["a purge", "a version"])
def test_a_ledger_from_a_backup_is_only_read_until_it_is_restored(tmp_path, ledger_url, store_url, since):
    lab = pipeline(tmp_path, ledger_url=ledger_url, store_url=store_url)
    lab.run("one")
    back_up(ledger_url, tmp_path / "backup")
    erase(lab) if since == "a purge" else lab.run("two", 2)
    states, public = lab.states(), lab.public()
    put_back(ledger_url, tmp_path / "backup")
    is_only_read(lab, "behind its store")
    assert restore(lab.engine).resent == 0
    assert (lab.states(), lab.public(), lab.faults()) == (states, public, [])
    assert isinstance(lab.step("raw").error, Refused if since == "a purge" else type(None))


@pytest.mark.parametrize("other", ["empty", "another's"])
def test_the_wrong_store_is_refused_and_a_moved_one_opens(tmp_path, other):
    lab = pipeline(tmp_path)
    lab.run("one")
    if other != "empty":
        (tmp_path / "other").mkdir()
        pipeline(tmp_path / "other").run("else")
    right, lab.engine = lab.engine, replace(lab.engine, store_url=str(tmp_path / "other/home/store"))
    is_only_read(lab, "belongs to another store")
    with pytest.raises((Refused, WrongPair)):
        restore(lab.engine)
    shutil.move(right.home / "store", tmp_path / "moved")
    lab.engine = replace(right, store_url=str(tmp_path / "moved"))
    assert (lab.run(), lab.faults()) == (["duplicate"] * 2, [])


def test_a_restore_retires_the_other_ledgers_and_records_its_gaps(tmp_path):
    lab = pipeline(tmp_path)
    for revision, text in enumerate(("a", "bb", "ccc"), 1):
        lab.run(text, revision)
    old = lab.engine
    lab.second_step_of_raw().unlink()
    lab.new_ledger()
    [gap] = restore(lab.engine).gaps
    [recorded] = json.loads(old.store.private.read("pair.json"))["restores"][-1]["gaps"]
    assert (recorded["position"], lab.step("raw").error) == (gap.position, None)
    lab.engine = old
    is_only_read(lab, "retired by a restore")


def test_a_store_from_a_backup_that_missed_a_restore_is_still_the_ledgers(tmp_path):
    lab = pipeline(tmp_path)
    lab.run("one")
    shutil.copytree(tmp_path / "home/store", tmp_path / "backup")
    restore(lab.engine)
    lab.engine = replace(lab.engine, store_url=str(tmp_path / "backup"))
    assert lab.run() == ["duplicate"] * 2


def test_a_lost_store_is_replaced_only_when_asked(tmp_path):
    lab = pipeline(tmp_path, public_url=str(tmp_path / "www"))
    lab.run("one")
    with pytest.raises(Refused, match="is not new"):
        adopt_new_store(lab.engine)
    shutil.rmtree(tmp_path / "home/store")
    shutil.rmtree(tmp_path / "www/data")
    is_only_read(lab, "restore --new-store")
    adopt_new_store(lab.engine)
    assert (lab.run(), lab.public(), lab.faults()) == (["rebuilt"] * 2, [b"ONE"], [])


def test_two_homes_cannot_share_a_public_place(tmp_path):
    first, second = (
        pipeline(tmp_path / each, public_url=str(tmp_path / "www")) for each in ("first", "second")
    )
    for each in (first, second):
        each.folder.mkdir()
        each.deliver(each.folder.name)
    first.run()
    assert "belongs to another store" in str(second.step("raw", deliver=False).error)
    with pytest.raises(WrongPair):
        repair(second.engine)
    assert (first.public(), first.faults()) == ([b"FIRST"], [])


def test_a_released_home_binds_to_its_own_store_alone(tmp_path, monkeypatch):
    shutil.copytree(HERE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "project.py").rename(tmp_path / "definitions.py")
    monkeypatch.chdir(tmp_path)
    shutil.copy("home/ledger.db", "backup.db")
    with monkeypatch.context() as wrong:
        wrong.setenv("KFM_STORE_URL", "elsewhere")
        assert "belongs to another store" in run("purge size --only --reason test --yes", code=1)
        assert "belongs to another store" in run("status")
    assert outcomes("materialize sites") == {"sites": "unchanged"}
    monkeypatch.setenv("KFM_LEDGER_URL", "sqlite:///backup.db")
    assert "kfm restore" in run("materialize", code=1)
    run("restore")
    assert outcomes("materialize sites") == {"sites": "duplicate"}


class Sink:
    name, down = "theirs", False

    def __init__(self):
        self.taken = []

    def send(self, entry):
        if self.down:
            raise TransientError
        self.taken.append((entry.outbox_id, entry.dataset_id, entry.event_name))


def test_a_restore_sends_again_what_may_not_have_arrived(tmp_path, store_url):
    lab = pipeline(tmp_path, store_url=store_url, sinks=[sink := Sink()])
    lab.run("one")
    sink.down, before = True, list(sink.taken)
    erase(lab)
    owed = sorted(each.announcement().outbox_id for each in lab.undelivered("theirs"))
    sink.down = False
    lab.new_ledger()
    assert restore(lab.engine).resent == 2
    again = sink.taken[len(before) :]
    assert sorted(each[0] for each in again) == owed
    assert {each[1:] for each in again} == {("raw", "artifact_withdrawn"), ("total", "artifact_withdrawn")}
    shutil.rmtree(tmp_path / "store/private/receipts", ignore_errors=True)
    lab.new_ledger()
    restore(lab.engine)
    assert set(sink.taken) == {*before, *again}


@pytest.mark.parametrize("since", ["purge sites --downstream --yes", "rollback sites --downstream"])
def test_a_store_from_a_backup_is_refused_until_it_is_repaired(tmp_path, monkeypatch, since):
    monkeypatch.chdir(tmp_path)
    two_versions(settings='sinks=[kfm.ExportSink("export")]')
    shutil.copytree("home/store", "backup")
    run(f"{since} --reason test")

    def kept():
        return {each: each.read_bytes() for each in Path("home/store/public").rglob("*") if each.is_file()}

    shown, artifacts = kept(), sorted(Path("home/store/private/artifacts").rglob("*/*"))
    shutil.rmtree("home/store")
    shutil.copytree("backup", "home/store")
    for line in ("materialize", "outbox drain", "doctor", "verify", "restore"):
        assert "kfm verify --deep --repair" in run(line, code=1)
    run("verify --deep --repair")
    assert (kept(), sorted(Path("home/store/private/artifacts").rglob("*/*"))) == (shown, artifacts)
    run("outbox drain")


def test_a_repair_takes_from_an_export_what_a_home_from_a_backup_never_had(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chain(settings='sinks=[kfm.ExportSink("export")]')
    deliver(1, A)
    run("materialize")
    shutil.copytree("home", "backup")
    deliver(2, B)
    run("materialize")
    put_back("sqlite:///home/ledger.db", "backup/ledger.db")
    shutil.rmtree("home/store")
    shutil.copytree("backup/store", "home/store")
    run("verify --deep --repair")
    assert public("export") == {"sites": [[A]], "layer": [[A]]}
    shutil.rmtree("home/store")
    run("restore --new-store")
    assert public("export") == {"sites": [[A]], "layer": [[A]]}


def test_a_copied_home_leaves_the_public_place_alone_and_a_moved_one_keeps_it(tmp_path, monkeypatch):
    (tmp_path / "first").mkdir()
    monkeypatch.chdir(tmp_path / "first")
    two_versions(settings=f"public_url={str(tmp_path / 'www')!r}")
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    run("takedown sites --reason test --yes")
    monkeypatch.chdir(tmp_path / "copy")
    for line in ("materialize", "verify --repair", "restore", "purge sites --only --reason test --yes"):
        assert "another copy of this store" in run(line, code=1)
    assert public(tmp_path / "www") == {}
    shutil.copytree(tmp_path / "first", tmp_path / "moved")
    shutil.rmtree(tmp_path / "first")
    monkeypatch.chdir(tmp_path / "moved")
    run("takedown sites --lift --reason test")
    run("materialize")
    assert set(public(tmp_path / "www")) == {"sites", "layer"}
    monkeypatch.chdir(tmp_path / "copy")
    assert "another copy of this store" in run("materialize", code=1)


def test_a_commit_while_a_restore_reads_the_wal_is_no_other_history(tmp_path, monkeypatch):
    lab, of_store = pipeline(tmp_path), pairing.of_store
    lab.run("one")

    def after_a_commit(store):
        monkeypatch.setattr(pairing, "of_store", of_store)
        lab.run("two", 2)
        return of_store(store)

    monkeypatch.setattr(pairing, "of_store", after_a_commit)
    assert (restore(lab.engine).entries, verify(lab.engine)) == (0, [])
