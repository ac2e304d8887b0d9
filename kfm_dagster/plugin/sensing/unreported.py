"""Telling Dagster of the heads and verdicts that it missed: after a crash, an outage or a decision."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import dagster as dg

from kfm_dagster.engine.queries import pages, versions
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.records import Publication, Slot
from kfm_dagster.plugin import event_log, outlived
from kfm_dagster.plugin.declaration import protection_in, text
from kfm_dagster.plugin.event_log import PUBLIC_COPY, SEQUENCE
from kfm_dagster.plugin.hints import with_jobs
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.sensing.active_runs import active_runs
from kfm_dagster.plugin.steps import checks, materializations

_AT_ONCE = 50
_COPIED = "The public copy of version {} is in place now."


@dataclass(frozen=True, slots=True)
class Sweep:
    """How many heads were reported. `cursor` is None if the time ran out first."""

    count: int
    cursor: str | None


def report_heads(
    project: Project, instance: dg.DagsterInstance, slots: Collection[Slot] | None = None
) -> list[Slot]:
    """Report those of the slots, or of all, whose head Dagster has not heard of. Gives the ones reported.

    The checks of their assets are corrected too, so call it after any decision.
    """
    running = {run.run_id for run in active_runs(instance)} if slots is None else set()
    if slots is not None:
        slots = {other for each in slots for other in _made_together(project, each)}
    named = project.keys if slots is None else {each.dataset for each in slots}
    reported: list[Slot] = []
    for dataset in (each for each in project.keys if each in named):
        latest = versions.latest(project.engine, dataset, slots)
        settled = [each for each in latest.values() if each.run_id not in running]
        reported += report(project, instance, dataset, settled)
        checks.correct(project.engine, project.graph, instance, project.keys[dataset])
    return reported


def _made_together(project: Project, slot: Slot) -> list[Slot]:
    """A decision on one output of a body acts on all of them."""
    keys = project.graph.inseparable(project.keys[slot.dataset]) if slot.dataset in project.keys else ()
    return [Slot(project.graph.dataset(key), slot.partition) for key in keys]


def sweep(
    project: Project, instance: dg.DagsterInstance, datasets: Sequence[str], cursor: str, deadline: float
) -> Sweep:
    """Bring the datasets' pages up to date, until `time.monotonic()` passes the deadline.

    The cursor has a mark for each dataset on whose heads both sides agreed, to spare reading the event log.
    """
    engine, running = project.engine, {run.run_id for run in active_runs(instance)}
    agreed, marks, count = cursor.split(), [], 0
    for dataset in datasets:
        key, latest = project.keys[dataset], versions.latest(engine, dataset)
        settled = [each for _, each in sorted(latest.items()) if each.run_id not in running]
        newest = instance.fetch_materializations(key, limit=1).cursor
        mark = sha256(repr((dataset, newest, [each.at for each in settled])))[-16:]
        uncopied: list[Publication] = []
        news = () if mark in agreed else report(project, instance, dataset, settled, uncopied)
        for _ in chain(news, _report_outlived(project, instance, key, settled)):
            count += 1
            if time.monotonic() > deadline:
                return Sweep(count, None)
        checks.correct(engine, project.graph, instance, key)
        marks += [] if uncopied else [mark]
    return Sweep(count, " ".join(marks))


def report(
    project: Project,
    instance: dg.DagsterInstance,
    dataset: str,
    latest: Sequence[Publication],
    uncopied: list[Publication] | None = None,
) -> Iterator[Slot]:
    """Report each of one dataset's publications that is news, as they are asked for.

    `uncopied` gets those whose public copy is still to be reported.
    """
    key = project.keys[dataset]
    partitioned = project.graph.spec(key).partitions_def is not None
    latest = [each for each in latest if bool(each.slot.partition) == partitioned]
    logged = event_log.materializations(instance, key, [each.slot.partition for each in latest])
    news, waiting = [], []
    for each in latest:
        if not _heard(instance, key, each, last := logged.get(each.slot.partition)):
            news.append(each)
        elif each.artifact and last and PUBLIC_COPY in last.metadata:
            waiting.append(each)
    project.add_partitions(instance, dataset, (each.slot.partition for each in news))
    for each in (each for each in news if not each.artifact):
        instance.report_runless_asset_event(_taken_back(project, key, each))
        yield each.slot
    heads = [each for each in news if each.artifact]
    yield from _in_batches(project, instance, key, heads, materializations.UNREPORTED)
    absent = pages.absent_copies(project.engine, waiting)
    yield from _in_batches(
        project, instance, key, [each for each in waiting if each.slot not in absent], _COPIED
    )
    if uncopied is not None:
        uncopied += (each for each in waiting if each.slot in absent)


def _report_outlived(
    project: Project, instance: dg.DagsterInstance, key: dg.AssetKey, latest: list[Publication]
) -> Iterator[Slot]:
    yield from _in_batches(project, instance, key, outlived.heads(project, instance, latest), outlived.REASON)


def _in_batches(
    project: Project,
    instance: dg.DagsterInstance,
    key: dg.AssetKey,
    heads: Sequence[Publication],
    reason: str,
) -> Iterator[Slot]:
    for start in range(0, len(heads), _AT_ONCE):
        batch = heads[start : start + _AT_ONCE]
        yield from materializations.report(project.engine, project.graph, instance, key, batch, reason)


def _heard(
    instance: dg.DagsterInstance, key: dg.AssetKey, latest: Publication, logged: event_log.Logged | None
) -> bool:
    if latest.artifact is None:
        partitions = [latest.slot.partition] if latest.slot.partition else None
        seen = instance.fetch_observations(dg.AssetRecordsFilter(key, asset_partitions=partitions), limit=20)
        observations = (record.asset_observation for record in seen.records)
        return logged is None or any(
            each and text(each.metadata, SEQUENCE) == str(latest.sequence) for each in observations
        )
    if logged is None:
        return False
    if SEQUENCE in logged.metadata:
        shown = (logged.checksum, protection_in(logged.metadata))
        return shown == (latest.artifact.checksum, latest.protection)
    # In an earlier release, a step over a range named no slot's checksum.
    return logged.run_id == latest.run_id or logged.at >= latest.at.timestamp()


def _taken_back(project: Project, key: dg.AssetKey, latest: Publication) -> dg.AssetObservation:
    """Dagster cannot undo a materialization, and a new one would start whatever waits for this asset."""
    reason = f"There is no published version now. See: {latest.slot.command('why')}"
    reason = with_jobs(reason, io_manager_key=project.io_manager_key)
    return dg.AssetObservation(
        key,
        partition=latest.slot.partition or None,
        metadata={"kfm/outcome": latest.outcome.value, "kfm/reason": reason, SEQUENCE: latest.sequence},
    )
