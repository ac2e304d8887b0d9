import os
import threading
from dataclasses import replace

import pytest

from kfm_dagster.engine.admin.decisions import invalidate
from kfm_dagster.engine.admin.purge import purge
from kfm_dagster.engine.maintenance.restore import restore
from kfm_dagster.engine.maintenance.verify import repair, verify
from kfm_dagster.model.errors import Refused
from kfm_dagster.model.keys import sha256
from kfm_dagster.outbox.mirror import key_file, read_wal
from tests.maintenance import ASKED, RAW, TOTAL, at, flip, pipeline


@pytest.fixture
def two(tmp_path):
    lab = pipeline(tmp_path)
    lab.run("one")
    lab.run("three", 2)
    return lab


RAWS = "WHERE dataset = 'raw'"
DAMAGE = [
    ("chain", f"UPDATE kfm_journal SET record = replace(record, 'the first', 'the last') {RAWS}"),
    ("chain", f"UPDATE kfm_journal SET record = 'not json' {RAWS} AND position = 3"),
    ("chain", f"DELETE FROM kfm_journal {RAWS} AND position = 2"),
    ("chain", f"DELETE FROM kfm_journal {RAWS} AND position = 4"),
    (
        "state",
        f"UPDATE kfm_slots SET record = replace(record, '\"hash', '\"invalidations\":7,\"hash') {RAWS}",
    ),
    ("state", f"UPDATE kfm_slots SET record = '[' {RAWS}"),
    ("state", f"UPDATE kfm_slots SET sequence = 1 {RAWS}"),
    ("state", f"DELETE FROM kfm_publications {RAWS} AND sequence = 1"),
    ("state", f"UPDATE kfm_operations SET checksum = 'x' {RAWS}"),
]


def test_each_damage_to_the_ledger_is_named_and_a_restore_repairs_it(tmp_path, ledger_url, request):
    lab = pipeline(tmp_path, ledger_url=ledger_url)
    lab.run("one")
    lab.run("three", 2)
    before = lab.states()
    shared = request.getfixturevalue("postgres") if ledger_url.startswith("postgres") else None
    for kind, statement in DAMAGE[:4:3] if shared else DAMAGE:
        assert lab.faults() == []
        lab.tamper(statement)
        assert lab.faults() == [(kind, "raw")], statement
        assert "kfm restore" in verify(lab.engine)[0].repair
        assert lab.faults(dataset="total") == []
        lab.new_ledger(shared and shared.database())
        restore(lab.engine)
        assert lab.states() == before


def test_an_edit_with_every_hash_made_to_fit_is_caught_by_the_wal_and_is_never_mirrored(two):
    sealed = read_wal(
        str(two.wal_files("Storm*")[-1].relative_to(two.engine.store.private.root)), two.engine.store
    )
    last = sealed[0][-1]
    forged = sha256(last.text.replace("is new", "is odd"))
    two.tamper(
        f"UPDATE kfm_journal SET record = replace(record, 'is new', 'is odd'), hash = '{forged}' "
        f"{RAWS} AND position = 4"
    )
    two.tamper(f"UPDATE kfm_slots SET record = replace(record, '{last.hash}', '{forged}') {RAWS}")
    repair(two.engine, deep=True)
    (fault,) = verify(two.engine)
    assert (fault.kind, fault.problem) == (
        "chain",
        "Journal entry 4 is not the one that the WAL has in its place.",
    )
    with pytest.raises(Refused, match="holds history of raw"):
        restore(two.engine)


def test_one_flipped_byte_in_a_large_head_takes_deep_and_the_next_run_repairs_it(tmp_path):
    lab = pipeline(tmp_path)
    lab.run("x" * (2 << 20))
    path = lab.file(lab.state().artifact)
    status = path.stat()
    flip(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert verify(lab.engine) == []
    (fault,) = verify(lab.engine, deep=True)
    assert (fault.kind, fault.slot, fault.repair) == ("artifact", RAW, "kfm materialize raw")
    assert lab.run() == ["rebuilt", "duplicate"]
    assert lab.faults() == []


def test_a_lost_old_version_is_a_fault_until_it_is_given_up(two):
    old = two.state().head.previous
    two.file(old).unlink()
    assert verify(two.engine) == []
    (fault,) = verify(two.engine, deep=True)
    assert f"kfm purge raw --checksum {old.checksum}" in fault.repair
    purge(two.engine, RAW, [old.checksum], {}, ASKED, downstream=False)
    assert two.faults() == []
    two.file(old).parent.mkdir(exist_ok=True)
    two.file(old).write_bytes(b"ONE")
    assert two.faults() == [("purge", "raw")]
    repair(two.engine)
    assert not two.file(old).exists()


def test_mirrors_that_are_missing_or_damaged_are_written_again(two):
    before, private = two.states(), two.engine.store.private
    two.wal_files("sums")[0].unlink()
    cut = two.second_step_of_raw()
    cut.write_bytes(cut.read_bytes()[:-40])
    private.delete(key_file(two.state().head.key))
    private.put(key_file(two.state(TOTAL).head.key), b"{}", overwrite=True)
    assert len(verify(two.engine, deep=True)) == 5
    assert two.faults() == [("mirror", ""), ("mirror", "raw"), ("mirror", "total")]
    repair(two.engine, deep=True)
    assert two.faults() == []
    two.new_ledger()
    restore(two.engine)
    assert two.states() == before


def test_public_copies_that_are_missing_wrong_or_not_allowed_are_put_right(two):
    public = two.engine.store.public
    first, second = (blob.key for blob in public.list("data/"))
    public.delete(first)
    flip(public.root / second)
    for key in ("data/total/_/leak.json", "data/nobody/_/x", "data/loose.txt"):
        public.put(key, b"secret")
    assert len(verify(two.engine, deep=True)) == 5
    assert two.faults() == [("public", ""), ("public", "raw"), ("public", "total")]
    repair(two.engine, deep=True)
    assert (two.faults(), two.public()) == ([], [b"ONE", b"THREE"])


def test_a_head_made_from_a_lost_operation_is_a_lineage_fault_until_it_is_built_anew(two):
    two.second_step_of_raw().unlink()
    two.new_ledger()
    restore(two.engine)
    (fault,) = verify(two.engine)
    assert (fault.kind, fault.slot) == ("lineage", TOTAL)
    two.lose_sources()
    invalidate(two.engine, [TOTAL], ASKED)
    two.run()
    assert two.faults() == []


def test_a_key_that_does_not_follow_from_its_recipe_is_a_fault(tmp_path, monkeypatch):
    lab = pipeline(tmp_path)
    with monkeypatch.context() as patch:
        for name in ("model.keys",):
            patch.setattr(f"kfm_dagster.{name}.operation_key", lambda recipe: sha256(recipe.slot.dataset))
        lab.run("one")
    assert lab.faults() == [("key", "raw"), ("key", "total")]
    invalidate(lab.engine, [RAW, TOTAL], ASKED)
    lab.run()
    assert lab.faults() == []


def test_what_is_still_in_the_outbox_is_no_fault(two):
    two.deliver("fifteen", 3)
    found = []
    with at("committed", lambda: found.append((two.faults(), two.public()))):
        two.step("raw")
    assert found == [([], [b"ONE", b"THREE"])]


def test_verify_raises_no_alarm_beside_a_writer(tmp_path, ledger_url):
    lab = pipeline(tmp_path, ledger_url=ledger_url)
    lab.run("start")
    public = lab.definitions["raw"]
    private = replace(public, governance=replace(public.governance, care_label="restricted"))

    def write():
        for number in range(12):
            lab.definitions["raw"] = private if number % 4 == 3 else public
            lab.run("x" * number, number + 2)

    writer = threading.Thread(target=write)
    writer.start()
    alarms = []
    while writer.is_alive():
        alarms += verify(lab.engine, deep=True)
    assert alarms == []
    assert lab.ran["raw"] == 13
