import os
import pwd
import random
import string
import tempfile
import traceback
from pathlib import Path

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine import preflight
from kfm_dagster.engine.admin.decisions import Asked, invalidate
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.doctor.ledger import check_ledger
from kfm_dagster.model.errors import LedgerError, UsageError
from kfm_dagster.model.records import Slot
from tests.lab import Lab
from tests.outbox.sending import Recorder, publish


def noise(length):
    """Text that Postgres cannot compress."""
    return "".join(random.Random(length).choices(string.ascii_letters + string.digits, k=length))


@pytest.mark.parametrize(
    ("dataset", "key", "cause"),
    [("d", "é" * 1001, "has 2,002 bytes"), ("d", "a\0b", "holds a NUL"), ("d" * 501, "a", "has 501 bytes")],
    ids=["long key", "NUL", "long dataset"],
)
def test_a_name_beyond_the_limits_is_refused(tmp_path, dataset, key, cause):
    with pytest.raises(UsageError, match=f"{cause}. A partition key may have 2,000 bytes"):
        publish(Engine(home=tmp_path), 1, key, dataset=dataset)
    assert not list(tmp_path.iterdir())


def test_the_longest_names_fit_and_a_longer_key_is_refused_before_the_body(each_lab):
    engine = Engine(
        home=each_lab.engine.home, ledger_url=each_lab.engine.ledger, sinks=[Recorder(noise(100))]
    )
    assert publish(engine, 1, noise(2000), dataset=noise(500)).sequence == 1

    @kfm.asset(partitions_def=dg.StaticPartitionsDefinition([noise(3000)]))
    def long():
        Path("ran").touch()

    assert "has 3,000 bytes" in each_lab.run(long, partition=noise(3000), ok=False).error
    assert not Path("ran").exists()


def test_postgres_gives_no_raw_error_for_such_a_key_outside_a_step(postgres, tmp_path):
    engine = Engine(home=tmp_path, ledger_url=postgres.database())
    with pytest.raises(UsageError, match="2,000 bytes"):
        engine.artifact(Slot("d", "a\0b"))
    with pytest.raises(UsageError, match="2,000 bytes"):
        invalidate(engine, [Slot("d", noise(3000))], Asked("tests", "Why not."))


def test_sqlite_on_a_network_file_system_is_refused_unless_one_host_uses_it(tmp_path, monkeypatch, postgres):
    (tmp_path / "mounts").write_text(f"/dev/a / ext4 rw 0 0\nserver:/s {tmp_path.resolve()} nfs4 rw 0 0\n")
    monkeypatch.setattr(preflight, "MOUNTS", tmp_path / "mounts")

    @kfm.asset
    def one():
        (tmp_path / "ran").touch()

    error = Lab(tmp_path, workers_share="disk").run(one, ok=False).error
    assert all(words in error for words in ("(nfs4)", "KFM_LEDGER_URL", "KFM_WORKERS_SHARE=host"))
    assert not (tmp_path / "ran").exists()
    Lab(tmp_path, workers_share="host").run(one)
    Lab(tmp_path / "other", ledger_url=postgres.database()).run(one)


def as_an_ordinary_user(function):
    """Root may write anywhere, so it drops its rights in a child process."""
    if not (child := os.fork()):
        try:
            if os.geteuid() == 0:
                os.setuid(pwd.getpwnam("nobody").pw_uid)
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("mode", [0o555, 0o000], ids=["read-only", "closed"])
def test_an_unwritable_home_is_named_by_a_step_a_load_and_the_doctor(ledger_url, bucket, tmp_path, mode):
    shared = {"ledger_url": ledger_url, "store_url": f"s3://{bucket}"} if "postgres" in ledger_url else {}
    (tmp_path / "file").write_text("A file.")
    writer = Engine(home=tmp_path, **shared)
    artifact = publish(writer, tmp_path / "file").artifact

    def refused():
        with pytest.raises(UsageError, match=f"cannot write to {folder}.*KFM_HOME"):
            publish(engine, 1)
        faults = [each.message for each in check_ledger(engine, store_works=False) if each.status == "fault"]
        assert [each for each in faults if "KFM_HOME" in each]
        with pytest.raises((UsageError, LedgerError), match="KFM_HOME"):
            engine.load(artifact) if shared else engine.heads("storms")

    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(mode)
        engine = Engine(home=Path(folder, "home"), **shared)
        as_an_ordinary_user(refused)
