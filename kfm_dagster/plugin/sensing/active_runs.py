"""The slots that Dagster is working on, or is about to."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import dagster as dg

from kfm_dagster.model import clock
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.internals import RANGE_END, RANGE_START, asset_keys_of, partitions_of
from kfm_dagster.plugin.project import Project

# Seconds after which a run that is still in this state counts as lost. Locks make a wrong guess harmless.
_PATIENCE = {
    dg.DagsterRunStatus.QUEUED: float("inf"),
    dg.DagsterRunStatus.NOT_STARTED: 300,
    dg.DagsterRunStatus.STARTING: 1800,
    dg.DagsterRunStatus.STARTED: 6 * 3600,
    dg.DagsterRunStatus.CANCELING: 300,
}


def active_runs(instance: dg.DagsterInstance) -> list[dg.DagsterRun]:
    now = clock.now().timestamp()
    return [
        record.dagster_run
        for record in instance.get_run_records(dg.RunsFilter(statuses=list(_PATIENCE)))
        if now - record.update_timestamp.timestamp() < _PATIENCE[record.dagster_run.status]
    ]


def busy(
    project: Project, instance: dg.DagsterInstance, repository: dg.RepositoryDefinition
) -> dict[str, set[str]]:
    """The partitions of each dataset that an active run covers."""
    found = defaultdict(set)
    for run in active_runs(instance):
        for slot in slots_of(run, project, instance, repository):
            found[slot.dataset].add(slot.partition)
    return found


def slots_of(
    run: dg.DagsterRun, project: Project, instance: dg.DagsterInstance, repository: dg.RepositoryDefinition
) -> Iterator[Slot]:
    keys = run.asset_selection
    if keys is None and repository.has_job(run.job_name):
        keys = asset_keys_of(repository.get_job(run.job_name))
    for key in keys or ():
        if project.keys.get(dataset := project.graph.dataset(key)) == key:
            yield from (Slot(dataset, each) for each in partitions_in(run, project.graph.spec(key), instance))


def partitions_in(run: dg.DagsterRun, spec: dg.AssetSpec, instance: dg.DagsterInstance) -> list[str]:
    if spec.partitions_def is None:
        return [""]
    if RANGE_START in run.tags and RANGE_END in run.tags:
        # A range whose end has been deleted since fails by itself.
        with suppress(dg.DagsterError, ValueError), partitions_of(instance):
            span = dg.PartitionKeyRange(run.tags[RANGE_START], run.tags[RANGE_END])
            return [str(key) for key in spec.partitions_def.get_partition_keys_in_range(span)]
    return [run.tags.get("dagster/partition", "")]
