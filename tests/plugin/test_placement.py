import logging
import uuid

import dagster as dg
import psycopg2
import pytest
import sqlalchemy as sa
from dagster._core.instance.ref import InstanceRef
from dagster_celery import celery_executor

import kfm_dagster as kfm
from kfm_dagster.engine.core import Engine
from kfm_dagster.plugin.placement import misplaced
from tests import servers
from tests.cli import shell

pytestmark = pytest.mark.usefixtures("lab")


@kfm.asset
def decorated():
    return 1


@dg.asset
def plain():
    return 2


def warnings_of_a_run(instance):
    resources = {"io_manager": kfm.IdempotentIOManager()}
    result = dg.materialize([decorated, plain], resources=resources, instance=instance)
    entries = instance.all_logs(result.run_id)
    return {each.step_key: each.user_message for each in entries if each.level == logging.WARNING}


def test_steps_warn_of_local_state_under_a_remote_launcher_only():
    launcher = {"module": "dagster_celery.launcher", "class": "CeleryRunLauncher", "config": {}}
    with dg.instance_for_test({"run_launcher": launcher}) as instance:
        warned = warnings_of_a_run(instance)
    assert set(warned) == {"decorated", "plain"}
    for words in ("CeleryRunLauncher", "SQLite", "KFM_LEDGER_URL", "KFM_STORE_URL", "sinks="):
        assert words in warned["plain"]
    with dg.instance_for_test() as instance:
        assert warnings_of_a_run(instance) == {}


def test_a_remote_executor_is_warned_only_of_what_is_local(tmp_path):
    def warning(executor, **settings):
        job = dg.Definitions([plain], executor=executor).resolve_implicit_global_asset_job_def()
        return misplaced(
            Engine(home=tmp_path, sinks=[], **settings), job, InstanceRef.from_dir(str(tmp_path))
        )

    ledger, store = {"ledger_url": "postgresql://127.0.0.1:9/kfm"}, {"store_url": "s3://bucket"}
    assert "executor celery" in warning(celery_executor)
    assert "SQLite" in warning(celery_executor, **store)
    assert "SQLite" not in warning(celery_executor, **ledger)
    assert "folder" in warning(celery_executor, **ledger, **store, public_url="www")
    assert warning(celery_executor, **ledger, **store) is None
    assert warning(dg.multiprocess_executor.configured({"max_concurrent": 2})) is None
    assert warning(None) is None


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
    setup, grants = (block.partition("```")[0] for block in page.split("```sql\n")[1:])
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
