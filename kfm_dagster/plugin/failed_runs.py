"""The slots whose latest run failed, as Dagster's instance knows them."""

from collections.abc import Iterator
from functools import cache

import dagster as dg

from kfm_dagster.engine.queries.conditions import FailedRun
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.internals import partitions_of


def failed_runs(graph: Graph, instance: dg.DagsterInstance, keys: list[dg.AssetKey]) -> dict[Slot, FailedRun]:
    """An asset that was only skipped, because another step of its run failed, is left out."""

    @cache
    def failure(run_id: str) -> tuple[FailedRun, set[str]] | None:
        """The run, and the outermost node of each step that failed."""
        record = instance.get_run_record_by_id(run_id)
        if record is None or record.dagster_run.status is not dg.DagsterRunStatus.FAILURE:
            return None
        events = instance.all_logs(run_id, of_type=dg.DagsterEventType.STEP_FAILURE)
        nodes = {(each.step_key or "").partition(".")[0] for each in events}
        return FailedRun(run_id, record.update_timestamp), nodes

    found = {}
    for key in keys:
        for partition in _not_materialized(graph, instance, key):
            planned = instance.get_latest_planned_materialization_info(key, partition or None)
            if planned and (failed := failure(planned.run_id)):
                run, nodes = failed
                if not nodes or graph.assets(key).node_def.name in nodes:
                    found[Slot(graph.dataset(key), partition)] = run
    return found


def _not_materialized(graph: Graph, instance: dg.DagsterInstance, key: dg.AssetKey) -> Iterator[str]:
    """The partitions that have not been materialized since a run last set out to."""
    partitions = graph.spec(key).partitions_def
    if partitions is None:
        planned = instance.get_latest_planned_materialization_info(key)
        done = instance.fetch_materializations(key, limit=1).records
        if planned and not (
            done and (done[0].storage_id > planned.storage_id or done[0].run_id == planned.run_id)
        ):
            yield ""
        return
    with partitions_of(instance):
        statuses = instance.get_status_by_partition(key, graph.partition_keys(key, instance), partitions)
    yield from (each for each, status in (statuses or {}).items() if status and status.name == "FAILED")
