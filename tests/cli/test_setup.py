"""`kfm init` and `kfm doctor`."""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from importlib import metadata
from pathlib import Path

import dagster as dg
import pytest
import sqlalchemy as sa
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.remote_origin import (
    RegisteredCodeLocationOrigin,
    RemoteInstigatorOrigin,
    RemoteRepositoryOrigin,
)
from dagster._core.scheduler.instigation import InstigatorState, InstigatorStatus
from dagster._daemon.types import DaemonHeartbeat

from kfm_dagster.engine import preflight
from kfm_dagster.store.s3 import S3Blobs
from tests import servers
from tests.cli.shell import run
from tests.conftest import needs

pytestmark = pytest.mark.usefixtures("lab")

DEFINITIONS = """
import dagster as dg
import kfm_dagster as kfm

class Refusing:
    name = "refusing"
    def send(self, entry):
        raise ValueError

@kfm.asset
def one():
    return 1

resources = {{"io_manager": kfm.IdempotentIOManager({manager})}}
defs = dg.Definitions([one], sensors=kfm.sensors([one]), resources=resources, {more})
"""


def define(manager="", more=""):
    Path("definitions.py").write_text(DEFINITIONS.format(manager=manager, more=more))


def faults():
    found = [each for each in run("doctor --json", code=1) if each["status"] == "fault"]
    assert all(each["fix"] for each in found)
    return " ".join(f"{each['message']} {each['fix']}" for each in found)


def files():
    return {path for path in Path().rglob("*") if "__pycache__" not in path.parts}


def test_init_writes_nothing_if_any_of_its_files_is_there():
    Path("new").mkdir()
    Path("new/dagster.yaml").write_text("mine")
    before = files()
    assert "dagster.yaml" in run("init new", code=2)
    assert (files(), Path("new/dagster.yaml").read_text()) == (before, "mine")
    written = run("init --json")
    assert {".gitignore", "definitions.py", "test_definitions.py"} < set(written)
    assert all(Path(each).stat().st_size for each in written)


def test_a_sound_project_passes_and_nothing_is_made(ledger_url, monkeypatch):
    monkeypatch.setenv("KFM_LEDGER_URL", ledger_url)
    define()
    before = files()
    assert "Faults: 0" in run("doctor")
    assert files() == before
    if ledger_url.startswith("postgresql"):
        engine = sa.create_engine(ledger_url.replace(":", "+psycopg2:", 1), poolclass=sa.NullPool)
        assert sa.inspect(engine).get_table_names() == []
    run("materialize")
    announced = Path(".kfm/events.jsonl").read_text()
    assert "has format" in run("doctor")
    assert Path(".kfm/events.jsonl").read_text() == announced


def test_definitions_that_do_not_load_are_a_fault():
    Path("definitions.py").write_text("import missing_module")
    assert "missing_module" in faults()


def test_faults_of_an_embedded_home_are_named(monkeypatch, tmp_path):
    define()
    run("materialize")
    Path("mounts").write_text(f"/dev/a / ext4 rw 0 0\nserver:/share {tmp_path.resolve()} nfs4 rw 0 0\n")
    monkeypatch.setattr(preflight, "MOUNTS", tmp_path / "mounts")
    Path(".kfm/store/private").chmod(0o755)
    with closing(sqlite3.connect(".kfm/ledger.db")) as connection, connection:
        connection.execute("UPDATE kfm_version SET version_num = '9999'")
    found = faults()
    for words in ("network file system (nfs4)", "chmod o-rwx", "format 9999"):
        assert words in found

    Path(".kfm/store/private").chmod(0o750)
    monkeypatch.setenv("KFM_LEDGER_URL", "sqlite:///other.db")
    assert "the store has history" in faults()
    Path("other.db").write_text("This is no database, but it is long enough to be read as one." * 9)
    assert "cannot be opened" in faults()
    monkeypatch.setenv("KFM_PUBLIC_URL", ".kfm/store")
    assert "overlaps" in faults()


def test_an_unreachable_ledger_is_named_without_its_password(monkeypatch):
    define()
    monkeypatch.setenv("KFM_LEDGER_URL", f"postgresql://kfm:hunter2@127.0.0.1:{servers.free_port()}/kfm")
    assert "cannot be reached" in faults()
    assert "hunter2" not in run("doctor", code=1)


def test_pgbouncer_in_transaction_mode_is_a_fault(postgres, monkeypatch):
    needs("pgbouncer")
    define()
    with servers.pgbouncer(postgres, "transaction") as port:
        monkeypatch.setenv("KFM_LEDGER_URL", postgres.database().replace(str(postgres.port), str(port), 1))
        assert "pool_mode = session" in faults()


def test_a_bucket_must_exist_keep_its_first_write_and_hide_its_private_part(s3, bucket, monkeypatch):
    def open_to_all(prefix):
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
        rules = [{**rule, "Resource": f"arn:aws:s3:::{bucket}/{prefix}*"}]
        s3.put_bucket_policy(Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": rules}))

    define("store_url='s3://no-such-bucket'")
    assert "NoSuchBucket" in faults()
    define(f"store_url='s3://{bucket}'")
    open_to_all("public/")
    run("doctor")
    open_to_all("")
    assert "Anyone can read" in faults()
    put = S3Blobs.put
    monkeypatch.setattr(S3Blobs, "put", lambda *arguments: put(*arguments, overwrite=True))
    assert "If-None-Match" in faults()
    assert s3.list_objects_v2(Bucket=bucket)["KeyCount"] == 0


def test_sinks_and_their_backlog_are_checked():
    define("sinks=[Refusing()]")
    run("doctor")
    run("materialize")
    assert "kfm outbox retry" in faults()
    hook = "kfm.WebhookSink('http://127.0.0.1:9', secret=dg.EnvVar('UNSET_SECRET'))"
    define(f"sinks=[{hook}, kfm.JsonLinesSink('definitions.py/events')]")
    found = faults()
    for words in ("kfm outbox forget refusing", "Set UNSET_SECRET", "json_lines cannot write"):
        assert words in found


def test_an_old_library_and_an_extra_that_is_needed_are_faults(monkeypatch):
    real = metadata.version

    def version(name):
        if name == "lakefs-sdk":
            raise metadata.PackageNotFoundError(name)
        return "0.11.14" if name == "dagster-postgres" else real(name)

    monkeypatch.setattr(metadata, "version", version)
    define()
    assert "0.11.14 is installed" in faults()
    assert "lakefs" not in faults()
    define("sinks=[kfm.LakeFSSink('http://127.0.0.1:9', 'r', access_key_id='a', secret_access_key='b')]")
    assert 'pip install ".[lakefs]"' in faults()


def test_a_remote_executor_with_local_state_is_a_fault():
    define(more="executor=__import__('dagster_celery').celery_executor")
    assert "executor celery" in faults()


def test_the_daemon_and_the_sensors_of_the_instance_are_checked(tmp_path, monkeypatch):
    define()
    monkeypatch.setenv("DAGSTER_HOME", str(home := tmp_path / "instance"))
    assert "not the absolute path of a folder" in faults()
    home.mkdir()
    shutil.copy(servers.ROOT / "dagster.yaml", home)
    assert "dagster-daemon run" in faults()
    assert [each.name for each in home.iterdir()] == ["dagster.yaml"]
    with dg.DagsterInstance.get() as instance:
        instance.add_daemon_heartbeat(DaemonHeartbeat(time.time(), "SENSOR", "one", []))
        assert "is running" in run("doctor")
        repository = RemoteRepositoryOrigin(RegisteredCodeLocationOrigin("here"), "__repository__")
        origin = RemoteInstigatorOrigin(repository, "kfm_outbox")
        instance.add_instigator_state(
            InstigatorState(origin, InstigatorType.SENSOR, InstigatorStatus.STOPPED)
        )
    assert "kfm_outbox is stopped" in faults()


def test_the_dagster_yaml_of_the_deployment_page_works_and_needs_its_scheme(postgres, tmp_path, monkeypatch):
    define()
    page = (servers.ROOT / "docs/deployment.md").read_text().split("'YAML'\n")[1].partition("YAML\n")[0]
    name = postgres.database().rpartition("/")[2]
    settings = page.replace("db_name: dagster", f"db_name: {name}")
    for variable, value in {
        "HOST": "127.0.0.1",
        "PORT": postgres.port,
        "USER": "kfm",
        "PASSWORD": "x",
    }.items():
        monkeypatch.setenv(f"DAGSTER_PG_{variable}", str(value))
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    Path("dagster.yaml").write_text(settings.replace("scheme: postgresql+psycopg2", ""))
    if sa.make_url("postgresql://").get_driver_name() != "psycopg2":
        assert "scheme: postgresql+psycopg2" in faults()
    Path("dagster.yaml").write_text(settings)
    assert "is not running" in faults()
    with dg.DagsterInstance.get() as instance:
        instance.add_daemon_heartbeat(DaemonHeartbeat(time.time(), "SENSOR", "one", []))
        assert instance.run_retries_enabled
    run("doctor")
