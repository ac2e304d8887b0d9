"""Gates as Dagster's asset checks. Dagster shows one result for all partitions, so that is the worst one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.queries import pages
from kfm_dagster.engine.queries.pages import Judged
from kfm_dagster.plugin import internals
from kfm_dagster.plugin.checks.adopted import check_gates
from kfm_dagster.plugin.declaration import text
from kfm_dagster.plugin.event_log import CHECKSUM
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.hints import with_jobs

_PARTITION = "kfm/partition"


def by_gate(judged: Iterable[Judged]) -> dict[str, list[Judged]]:
    found = defaultdict(list)
    for each in judged:
        found[each.check.gate].append(each)
    return found


def result_of(judged: Sequence[Judged], graph: Graph, key: dg.AssetKey) -> dg.AssetCheckResult:
    """One gate's result for some slots."""
    worst = min(judged, key=lambda each: (each.check.verdict.passed, each.check.verdict.action == "warn"))
    check, verdict = worst.check, worst.check.verdict
    description = f"{worst.slot}: {verdict.message or 'passed'}"
    if check.checksum and check.checksum != worst.head:
        description += " (This is about a candidate that was not published.)"
    if check.fails("hold") and check.checksum != worst.head:
        description += f" To publish it: {worst.slot.command('approve')} --reason REASON."
        held = {worst.slot: check.checksum} if len(graph.outputs(key)) < 2 else {}
        description = with_jobs(description, io_manager_key=graph.io_manager_key(key) or "", held=held)
    failed = sum(not each.check.verdict.passed for each in judged)
    shown = {
        CHECKSUM: check.checksum or None,
        _PARTITION: worst.slot.partition or None,
        "kfm/failed_rows": verdict.failed_rows,
        "kfm/gate_error": check.error or None,
        "kfm/partitions_failed": failed if len(judged) > 1 else None,
    }
    return dg.AssetCheckResult(
        passed=verdict.passed,
        description=description,
        severity=dg.AssetCheckSeverity.WARN if verdict.action == "warn" else dg.AssetCheckSeverity.ERROR,
        metadata={name: value for name, value in shown.items() if value is not None},
    )


def evaluation(
    key: dg.AssetKey, name: str, result: dg.AssetCheckResult, target: dg.EventLogRecord | None
) -> dg.AssetCheckEvaluation:
    """Dagster hides a result unless its `target` is the asset's latest materialization."""
    return dg.AssetCheckEvaluation(
        key,
        name,
        result.passed,
        metadata=result.metadata,
        target_materialization_data=target and internals.check_target(target),
        severity=result.severity,
        description=result.description,
    )


def latest_materialization(instance: dg.DagsterInstance, key: dg.AssetKey) -> dg.EventLogRecord | None:
    return next(iter(instance.fetch_materializations(key, limit=1).records), None)


def correct(
    engine: Engine, graph: Graph, instance: dg.DagsterInstance, key: dg.AssetKey, own: Sequence[Judged] = ()
) -> None:
    """Report each check that the asset's page would hide, or show with another verdict than the ledger's.

    A step's `own` verdicts stand for its slots. The reports belong to no run, so that one partition's
    failure never fails the step of another.
    """
    separate = [each.spec for each in graph.checks(key)]
    adopted = check_gates(graph.definition(key)) if separate else {}
    specs = [*graph.assets(key).check_specs, *(each for each in separate if each.name in adopted)]
    names = {each.name for each in specs if each.asset_key == key and each.partitions_def is None}
    if not names:
        return
    partitions, ours = graph.spec(key).partitions_def, {each.slot for each in own}

    @cache
    def exists(partition: str) -> bool:
        if partitions is None or not partition:
            return partitions is None and not partition
        with internals.partitions_of(instance):
            return partitions.has_partition_key(partition)

    on_record = pages.judged(engine, graph.dataset(key)) if partitions or not own else []
    others = [each for each in on_record if each.slot not in ours and exists(each.slot.partition)]
    gates = {name: found for name, found in by_gate([*own, *others]).items() if name in names}
    latest, last = latest_materialization(instance, key), internals.last_checks(instance, key, gates)
    for name, found in gates.items():
        result = result_of(found, graph, key)
        if not (name in last and _may_stay(last[name], latest, result, found, own_step=name in adopted)):
            instance.report_runless_asset_event(evaluation(key, name, result, latest))


def _may_stay(
    last: internals.LastCheck,
    latest: dg.EventLogRecord | None,
    result: dg.AssetCheckResult,
    judged: Sequence[Judged],
    *,
    own_step: bool,
) -> bool:
    """A check with its `own_step` also runs after publication, and may find what the ledger does not know."""
    if last.running:
        # That run corrects the check when it ends.
        return True
    shown = last.evaluation
    if shown is None:
        # A run ended before its gates, which is worth seeing unless it hides a failure.
        return result.passed and (latest is None or last.at > latest.timestamp)
    target = shown.target_materialization_data
    same_run = latest is not None and last.run_id != "" and last.run_id == latest.run_id
    if latest and not same_run and not (target and target.storage_id == latest.storage_id):
        return False
    if own_step and last.run_id and not shown.passed:
        return True
    if result.passed or shown.passed:
        return result.passed == shown.passed
    failing = {each.slot.partition for each in judged if not each.check.verdict.passed}
    # A body's own result names no partition.
    named = CHECKSUM not in shown.metadata or text(shown.metadata, _PARTITION) in failing
    return named and shown.severity is result.severity
