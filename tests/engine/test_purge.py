from dataclasses import replace

import pytest

from kfm_dagster.engine import op_outputs
from kfm_dagster.engine.admin import purge
from kfm_dagster.engine.maintenance.restore import restore
from kfm_dagster.engine.work import Produced
from kfm_dagster.gates.function import as_gate
from kfm_dagster.model.errors import KfmError, Refused, UsageError
from kfm_dagster.model.records import Slot, Verdict
from tests.maintenance import ASKED, RAW, TOTAL, Killed, at, kill, pipeline

SECRET = "the burial ground lies by the spring"


def erase(lab, checksum=None, **options):
    named = purge.named(lab.engine, RAW, checksum, **options)
    return purge.purge(lab.engine, RAW, named, lab.definitions, ASKED, downstream=False).erasures


def copies(lab):
    files = (path for path in lab.engine.home.rglob("*") if path.is_file())
    return [path for path in files if SECRET.encode() in path.read_bytes().lower()]


def test_a_purge_leaves_no_copy_and_later_runs_fail_until_it_is_lifted(tmp_path, ledger_url):
    lab, hooked = pipeline(tmp_path, ledger_url=ledger_url), []
    lab.definitions["raw"] = replace(lab.definitions["raw"], on_publish=lambda _, new: hooked.append(new))
    lab.run(SECRET)
    lab.definitions["twin"] = replace(lab.definitions["raw"], dataset="twin", source=None, on_publish=None)
    same = {"body": lambda *_: Produced(value=SECRET.upper().encode())}
    lab.step("twin", **same)
    lab.engine.store.private.temporary().write_text(SECRET.upper())
    assert {path.relative_to(lab.engine.home).parts[0] for path in copies(lab)} == {"store", "scratch"}

    result, source = erase(lab)
    assert (result.heads, result.derived, source.holders) == ([RAW, Slot("twin")], [TOTAL], [RAW])
    assert (copies(lab), lab.faults()) == ([], [])
    assert (lab.state().head, hooked[-1].checksum) == (None, None)

    lab.new_ledger()
    restore(lab.engine)
    for failed in (lab.step("raw"), lab.step("twin", **same)):
        assert isinstance(failed.error, Refused)
        assert "which steward purged (a test)" in str(failed.error)
    with pytest.raises(Refused, match="was purged"):
        op_outputs.save(lab.engine, ["run", "op", "result"], SECRET.encode())
    assert copies(lab) == []

    assert len(purge.lift(lab.engine, RAW, None, ASKED)) == 2
    assert lab.faults() == []
    assert lab.step("raw").attempt.outcome == "rebuilt"
    assert lab.step("twin", **same).error is None
    assert (lab.public(), lab.faults()) == ([SECRET.upper().encode()] * 2, [])


def test_an_old_version_is_purged_by_the_start_of_its_checksum_and_the_head_stays(tmp_path, store_url):
    lab = pipeline(tmp_path, store_url=store_url)
    lab.run(SECRET)
    lab.run("harmless", 2)
    head = lab.state().head
    with pytest.raises(UsageError, match="too short"):
        erase(lab, "blake3:")
    with pytest.raises(Refused, match="has never had"):
        erase(lab, lab.state(TOTAL).artifact.checksum)
    with pytest.raises(Refused, match="no purge to lift"):
        purge.lift(lab.engine, RAW, None, ASKED)
    erase(lab, head.previous.checksum[7:19])
    assert not lab.engine.store.exists(head.previous)
    assert (lab.state().head, lab.public(), lab.faults()) == (head, [b"HARMLESS"], [])


def test_a_purge_that_is_killed_after_its_commit_is_finished_by_the_outbox(tmp_path):
    lab = pipeline(tmp_path)
    lab.run(SECRET)
    lab.engine.store.private.temporary().write_text(SECRET.upper())
    with pytest.raises(Killed), at("purge.committed", kill):
        erase(lab)
    assert copies(lab)
    lab.engine.deliver(seconds=None)
    assert (copies(lab), lab.faults()) == ([], [])


def test_a_purge_that_the_store_refuses_says_that_it_stands_and_how_to_finish_it(tmp_path):
    lab = pipeline(tmp_path)
    lab.run(SECRET)
    artifacts, aside = lab.engine.home / "store/private/artifacts", tmp_path / "aside"

    def break_store(*_):
        artifacts.rename(aside)
        artifacts.symlink_to(artifacts.name)

    with pytest.raises(KfmError, match=r"on record.*kfm outbox drain"), at("purge.committed", break_store):
        erase(lab)
    artifacts.unlink()
    aside.rename(artifacts)
    assert (lab.state().head, bool(copies(lab))) == (None, True)
    lab.engine.deliver(seconds=None)
    assert (copies(lab), lab.faults()) == ([], [])


def test_a_purged_result_no_longer_waits_for_approval(tmp_path):
    lab = pipeline(tmp_path)
    gate = as_gate(lambda value: Verdict(False, "ask first", "hold"))
    lab.definitions["raw"] = replace(lab.definitions["raw"], gates=[gate])
    lab.deliver(SECRET)
    lab.step("raw")
    erase(lab, lab.state().waiting.operation.artifact.checksum)
    assert (lab.state().waiting.outcome, copies(lab), lab.faults()) == ("rejected", [], [])
