import logging
import uuid
from pathlib import Path

import dagster as dg
import psycopg2
import pytest
import sqlalchemy as sa
from dagster._core.instance.ref import InstanceRef
from dagster._serdes import ConfigurableClassData
from dagster_celery import celery_executor

import kfm_dagster as kfm
from kfm_dagster.engine import preflight
from kfm_dagster.engine.core import Engine
from kfm_dagster.plugin.placement import remote_of
from tests import servers
from tests.cli import shell

pytestmark = pytest.mark.usefixtures("lab")


CELERY = {"run_launcher": {"module": "dagster_celery.launcher", "class": "CeleryRunLauncher", "config": {}}}


@kfm.asset
def decorated():
    Path("decorated ran").touch()
    return 1


@dg.asset
def plain():
    return 2


@dg.asset
def reader(plain):
    Path("reader ran").touch()


def complaints(instance, assets=(decorated, plain), selection=None, **settings):
    """The errors and the warnings of a run, by step."""
    resources = {"io_manager": kfm.IdempotentIOManager(**settings)}
    result = dg.materialize(
        assets, resources=resources, instance=instance, selection=selection, raise_on_error=False
    )
    failures = result.get_step_failure_events()
    return (
        {each.step_key: str(each.step_failure_data.error) for each in failures},
        {e.step_key: e.user_message for e in instance.all_logs(result.run_id) if e.level == logging.WARNING},
    )


def test_local_state_under_a_remote_launcher_is_refused_unless_the_workers_share_a_host(monkeypatch):
    with dg.instance_for_test(CELERY) as instance:
        errors, _ = complaints(instance)
        assert set(errors) == {"decorated", "plain"}
        for words in ("CeleryRunLauncher", "KFM_LEDGER_URL", "KFM_STORE_URL", "KFM_WORKERS_SHARE=host"):
            assert all(words in each for each in errors.values())
        assert not Path("decorated ran").exists()
        assert not Path(".kfm").exists()

        assert complaints(instance, workers_share="host") == ({}, {})
        assert "SQLite" in complaints(instance, [plain, reader], [reader], workers_share="disk")[0]["reader"]
        assert not Path("reader ran").exists()
        monkeypatch.setenv("KFM_WORKERS_SHARE", "yes")
        assert '"host" or "disk"' in complaints(instance, [decorated])[0]["decorated"]


def test_a_shared_disk_serves_for_the_store_and_the_default_sink_is_only_a_warning(postgres):
    ledger = {"ledger_url": postgres.database()}
    with dg.instance_for_test(CELERY) as instance:
        assert "KFM_WORKERS_SHARE=disk" in complaints(instance, [decorated], **ledger)[0]["decorated"]
        errors, warnings = complaints(instance, [decorated], workers_share="disk", **ledger)
    assert errors == {}
    assert "sinks=" in warnings["decorated"]


def test_local_state_is_refused_on_dagster_plus(lab, monkeypatch):
    monkeypatch.setenv("DAGSTER_CLOUD_DEPLOYMENT_NAME", "prod")
    assert "Dagster+ may run steps" in lab.run(decorated, ok=False).error
    assert not Path("decorated ran").exists()


def test_only_what_is_remote_and_what_is_local_is_named(tmp_path):
    def problem(executor, instance=None, **settings):
        job = dg.Definitions([plain], executor=executor).resolve_implicit_global_asset_job_def()
        remote = remote_of(job, instance or InstanceRef.from_dir(str(tmp_path)))
        return remote and preflight.not_shared(Engine(home=tmp_path, **settings), remote)

    ledger, store = {"ledger_url": "postgresql://127.0.0.1:9/kfm"}, {"store_url": "s3://bucket"}
    assert "executor celery" in problem(celery_executor)
    assert "SQLite" in problem(celery_executor, **store)
    assert "SQLite" not in problem(celery_executor, **ledger)
    assert "folder" in problem(celery_executor, **ledger, **store, public_url="www")
    assert problem(celery_executor, **ledger, **store) is None
    assert problem(dg.multiprocess_executor.configured({"max_concurrent": 2}, name="two_at_once")) is None
    assert problem(None) is None
    agent = ConfigurableClassData("dagster_cloud.instance", "DagsterCloudAgentInstance", "{}")
    assert "Dagster+" in problem(None, InstanceRef.from_dir(".")._replace(custom_instance_class_data=agent))


class Far:
    def __init__(self, name):
        self.name, self.sent = name, []

    def send(self, entry):
        self.sent.append(entry)


@pytest.mark.parametrize("count", [0, 3])
def test_a_step_holds_two_connections_and_one_for_each_remote_sink_at_most(postgres, count):
    keys = [f"{number:02}" for number in range(20)]
    ranged = {"partitions_def": dg.StaticPartitionsDefinition(keys)}

    @kfm.asset(**ranged)
    def first(step: kfm.Step):
        return step.partition

    @kfm.asset(deps=[plain], locks=["a", "b"], **ranged)
    def second(first):
        return first

    sinks, held, most = [Far(f"far{number}") for number in range(count)], set(), []
    manager = kfm.IdempotentIOManager(ledger_url=postgres.database(), sinks=sinks)

    def opened(driver, _):
        if isinstance(driver, psycopg2.extensions.connection):
            held.add(driver)
            most.append(sum(not each.closed for each in held))

    sa.event.listen(sa.pool.Pool, "connect", opened)
    try:
        span = {"dagster/asset_partition_range_start": keys[0], "dagster/asset_partition_range_end": keys[-1]}
        dg.materialize([plain, first, second], resources={"io_manager": manager}, tags=span)
    finally:
        sa.event.remove(sa.pool.Pool, "connect", opened)
    assert all(each.sent for each in sinks)
    assert 1 <= max(most) <= 2 + count
    assert sum(not each.closed for each in held) <= 2


def test_the_database_rights_of_the_deployment_page_are_enough_and_keep_history_safe(postgres, monkeypatch):
    page = (servers.ROOT / "docs/deployment.md").read_text()
    grants = page[page.index("GRANT ") :].partition("\nSQL\n")[0]
    setup = "CREATE ROLE kfm_owner LOGIN; CREATE ROLE kfm_app LOGIN; GRANT ALL ON SCHEMA public TO kfm_owner"
    url, mark = postgres.database(), uuid.uuid4().hex

    def as_role(role):
        return url.replace("//kfm@", f"//kfm_{role}_{mark}@")

    def execute(address, statements):
        connection = psycopg2.connect(address)
        try:
            with connection, connection.cursor() as cursor:
                cursor.execute(statements.replace("_owner", f"_owner_{mark}").replace("_app", f"_app_{mark}"))
        finally:
            connection.close()

    shell.define(shell.PIPELINE)
    execute(url, setup)
    monkeypatch.setenv("KFM_LEDGER_URL", as_role("app"))
    assert "lacks CREATE" in shell.run("doctor", code=1)
    monkeypatch.setenv("KFM_LEDGER_URL", as_role("owner"))
    shell.run("status")
    monkeypatch.setenv("KFM_LEDGER_URL", as_role("app"))
    assert "INSERT on kfm_journal" in shell.run("doctor", code=1)
    execute(as_role("owner"), grants)
    shell.run("doctor")
    for revision in (1, 2):
        shell.deliver(f"1950_{revision}", revision)
        assert set(shell.outcomes("materialize").values()) == {"published"}
    for line in ("rollback counts --partition 1950", "freeze", "unfreeze", "invalidate total"):
        shell.run(f"{line} --reason test")
    for line in ("outbox retry", "outbox drain", "gc --older-than 0 --yes", "verify --deep"):
        shell.run(line)
    for statement in ("ALTER TABLE kfm_journal DISABLE TRIGGER USER", "DROP TABLE kfm_journal"):
        with pytest.raises(psycopg2.errors.InsufficientPrivilege):
            execute(as_role("app"), statement)
