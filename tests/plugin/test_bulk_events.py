"""A range's events on a Postgres instance: the records that Dagster would leave, in few statements."""

import json
import os

import dagster as dg
import pytest
import sqlalchemy as sa

import kfm_dagster as kfm
from kfm_dagster.plugin import bulk_events, internals

KEYS = [f"{number:02}" for number in range(22)]
PARTITIONS = dg.StaticPartitionsDefinition(KEYS)


@kfm.asset(partitions_def=PARTITIONS, backfill_policy=dg.BackfillPolicy.single_run(), volatile=False)
def ranged(step: kfm.Step):
    return step.partition


@pytest.fixture
def instance(tmp_path, postgres, monkeypatch):
    monkeypatch.delenv("DAGSTER_EVENT_BATCH_SIZE", raising=False)
    storage = {"postgres": {"postgres_url": postgres.database().replace("://", "+psycopg2://")}}
    (tmp_path / "dagster.yaml").write_text(json.dumps({"storage": storage, "telemetry": {"enabled": False}}))
    with dg.DagsterInstance.from_config(str(tmp_path)) as made:
        yield made


def materialize(instance, home, keys):
    """Gives the run's id, and how many statements added to the event log."""
    inserts = []

    def note(_, __, statement, *___):
        inserts.append(statement.startswith("INSERT INTO event_logs"))

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        result = dg.materialize(
            [ranged],
            instance=instance,
            resources={"io_manager": kfm.IdempotentIOManager(home=home)},
            tags={internals.RANGE_START: keys[0], internals.RANGE_END: keys[-1]},
        )
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)
    return result.run_id, sum(inserts)


def test_a_commands_instance_writes_a_longer_range_in_no_more_statements(instance, tmp_path):
    bulk_events.tuned(instance)
    _, few = materialize(instance, tmp_path / "home", KEYS[:2])
    run_id, many = materialize(instance, tmp_path / "home", KEYS[2:])
    assert many == few
    for key in KEYS[2:]:
        assert instance.get_latest_planned_materialization_info(ranged.key, key).run_id == run_id
    records = instance.fetch_materializations(ranged.key, limit=100, ascending=True).records
    assert [each.partition_key for each in records] == KEYS
    assert len({each.asset_materialization.tags["dagster/data_version"] for each in records}) == len(KEYS)
    [entry] = (each.asset_entry for each in instance.get_asset_records([ranged.key]))
    assert (entry.last_run_id, entry.last_materialization_storage_id) == (run_id, records[-1].storage_id)


def test_any_step_batches_its_materializations_unless_the_user_says_otherwise(
    instance, tmp_path, monkeypatch
):
    _, batched = materialize(instance, tmp_path / "home", KEYS[:3])
    monkeypatch.setenv("DAGSTER_EVENT_BATCH_SIZE", "0")
    _, singly = materialize(instance, tmp_path / "home", KEYS[3:6])
    assert singly - batched == 2
    assert instance.get_materialized_partitions(ranged.key) == set(KEYS[:6])


def test_a_forked_worker_does_not_share_a_kept_connection(instance):
    def backend():
        with instance.event_log_storage.index_connection() as connection:
            return connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()

    bulk_events.tuned(instance)
    ours = backend()
    if (child := os.fork()) == 0:
        try:
            os._exit(backend() == ours)
        finally:
            os._exit(2)
    assert (os.waitpid(child, 0)[1], backend()) == (0, ours)
