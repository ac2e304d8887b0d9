"""Telling Dagster what its checks said as gates, where their own steps will not."""

from collections.abc import Iterator, Sequence

import dagster as dg

from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.queries.pages import Judged
from kfm_dagster.engine.work import Result
from kfm_dagster.plugin.checks.adopted import check_gates
from kfm_dagster.plugin.steps import checks


def evaluations(
    instance: dg.DagsterInstance, definition: Definition, results: Sequence[Result]
) -> Iterator[dg.AssetCheckEvaluation]:
    """A check has no step if the asset's has failed, or if only `gates=` knows it."""
    gates, failing = check_gates(definition), not all(each.attempt.outcome.ok for each in results)
    judged = (
        Judged(
            each.attempt.slot,
            each.head.artifact.checksum if each.head and each.head.artifact else None,
            check,
        )
        for each in results
        for check in each.checks
        if check.gate in gates
    )
    for name, found in checks.by_gate(judged).items():
        gate = gates[name]
        if failing or all(each.spec.name != name for each in gate.graph.checks(gate.key)):
            result = checks.result_of(found, gate.graph, gate.key)
            if len(found) == 1 and (own := gate.evaluations.get(found[0].slot.partition)):
                result = result.with_metadata({**own.metadata, **result.metadata})
            yield checks.evaluation(gate.key, name, result, checks.latest_materialization(instance, gate.key))
