"""Telling Dagster of heads that moved where it could not see: after a crash, a decision or a command."""

from collections.abc import Collection, Iterator, Sequence

import dagster as dg

from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.work import Result
from kfm_dagster.model.records import Attempt, Publication, Slot
from kfm_dagster.plugin import event_log
from kfm_dagster.plugin.declaration import protection_in, text
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.sensing.active_runs import active_runs
from kfm_dagster.plugin.steps import reporting

_SEQUENCE = "kfm/sequence"


def report_heads(
    project: Project, instance: dg.DagsterInstance, slots: Collection[Slot] | None = None
) -> list[Slot]:
    """Report those of the slots, or of all, whose head Dagster has not heard of. Gives the ones reported."""
    running = {run.run_id for run in active_runs(instance)} if slots is None else set()
    reported: list[Slot] = []
    for dataset in project.keys:
        latest = versions.latest(project.engine, dataset, slots)
        settled = [each for each in latest.values() if each.run_id not in running]
        reported += report(project, instance, dataset, settled)
    return reported


def report(
    project: Project, instance: dg.DagsterInstance, dataset: str, latest: Sequence[Publication]
) -> Iterator[Slot]:
    """Report each of one dataset's publications that is news, as it is asked for."""
    key = project.keys[dataset]
    partitioned = project.graph.spec(key).partitions_def is not None
    latest = [each for each in latest if bool(each.slot.partition) == partitioned]
    logged = event_log.materializations(instance, key, [each.slot.partition for each in latest])
    news = [each for each in latest if not _heard(instance, key, each, logged.get(each.slot.partition))]
    project.add_partitions(instance, dataset, (each.slot.partition for each in news))
    for each in news:
        instance.report_runless_asset_event(
            _materialization(project, key, each) if each.artifact else _taken_back(key, each)
        )
        yield each.slot


def _heard(
    instance: dg.DagsterInstance, key: dg.AssetKey, latest: Publication, logged: event_log.Logged | None
) -> bool:
    if latest.artifact is None:
        partitions = [latest.slot.partition] if latest.slot.partition else None
        seen = instance.fetch_observations(dg.AssetRecordsFilter(key, asset_partitions=partitions), limit=20)
        observations = (record.asset_observation for record in seen.records)
        return logged is None or any(
            each and text(each.metadata, _SEQUENCE) == str(latest.sequence) for each in observations
        )
    if logged is None:
        return False
    if _SEQUENCE in logged.metadata:
        shown = (logged.checksum, protection_in(logged.metadata))
        return shown == (latest.artifact.checksum, latest.protection)
    # A step over a range names no slot's checksum.
    return logged.run_id == latest.run_id or logged.at >= latest.at.timestamp()


def _materialization(project: Project, key: dg.AssetKey, head: Publication) -> dg.AssetMaterialization:
    assert head.artifact
    attempt = Attempt(
        id="",
        slot=head.slot,
        pipeline="",
        at=head.at,
        outcome=head.outcome,
        reason=f"Version {head.sequence} is the published one, and no run here had reported it.",
        key=head.key,
        checksum=head.artifact.checksum,
    )
    result = Result(attempt=attempt, head=head, operation=versions.operation(project.engine, head))
    return reporting.materialization(project.engine, key, result)


def _taken_back(key: dg.AssetKey, latest: Publication) -> dg.AssetObservation:
    """Dagster cannot undo a materialization, and a new one would start whatever waits for this asset."""
    reason = f"There is no published version now. See: {latest.slot.command('why')}"
    return dg.AssetObservation(
        key,
        partition=latest.slot.partition or None,
        metadata={"kfm/outcome": latest.outcome.value, "kfm/reason": reason, _SEQUENCE: latest.sequence},
    )
