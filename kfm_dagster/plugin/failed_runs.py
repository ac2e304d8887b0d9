"""The slots whose latest run failed, as Dagster's instance knows them."""

from collections.abc import Iterator
from functools import cache

import dagster as dg

from kfm_dagster.engine.queries.conditions import FailedRun
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin import tags
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.internals import partitions_of
from kfm_dagster.plugin.sensing.active_runs import partitions_in

_MOST_RUNS = 200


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

    found: dict[Slot, FailedRun] = {}
    # A later run may have set out to make it, and never reached its step.
    outside = [each for each in keys if not graph.is_decorated(each)]
    failures = (
        instance.get_runs(dg.RunsFilter(statuses=[dg.DagsterRunStatus.FAILURE]), limit=_MOST_RUNS)
        if outside
        else []
    )
    for one in reversed(failures):
        run, nodes = failure(one.run_id) or (None, set())
        for key in (each for each in outside if run and graph.assets(each).node_def.name in nodes):
            if one.asset_selection is None or key in one.asset_selection:
                partitions = partitions_in(one, graph.spec(key), instance)
                found |= {Slot(graph.dataset(key), each): run for each in partitions if run}
    datasets = {graph.dataset(each): each for each in outside}
    found = {
        slot: run
        for slot, run in found.items()
        if not _ran_since(instance, datasets[slot.dataset], slot, run)
    }
    for key in keys:
        for partition in _not_materialized(graph, instance, key):
            planned = instance.get_latest_planned_materialization_info(key, partition or None)
            if planned and (failed := failure(planned.run_id)):
                run, nodes = failed
                if not nodes or graph.assets(key).node_def.name in nodes:
                    found[Slot(graph.dataset(key), partition)] = run
    return found


def _ran_since(instance: dg.DagsterInstance, key: dg.AssetKey, slot: Slot, failed: FailedRun) -> bool:
    """Whether a later step has made it. A replay does not count, nor a head that was only reported."""
    later = dg.AssetRecordsFilter(
        key,
        asset_partitions=[slot.partition] if slot.partition else None,
        after_timestamp=failed.at.timestamp(),
    )
    ids = (each.run_id for each in instance.fetch_materializations(later, limit=_MOST_RUNS).records)
    runs = (instance.get_run_by_id(each) for each in ids if each and each != failed.id)
    return any(each is None or not tags.is_replay(each) for each in runs)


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
