"""Each slot's head as a materialization of its own, from a step or from outside any run."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.queries import pages, versions
from kfm_dagster.engine.work import Result
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.records import Outcome, Publication, Slot
from kfm_dagster.plugin import event_log
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.steps import metadata
from kfm_dagster.plugin.steps.provenance import Provenance

UNREPORTED = "Version {} is the published one, and no run here had reported it."


def materialization(
    spec: dg.AssetSpec, slot: Slot, shown: Mapping[str, Any], tags: Mapping[str, str]
) -> dg.AssetMaterialization:
    partitions = spec.partitions_def
    # The ledger may also have keys from before the asset had two dimensions.
    if isinstance(partitions, dg.MultiPartitionsDefinition) and slot.partition.count("|") == 1:
        dimensions = partitions.get_partition_key_from_str(slot.partition).keys_by_dimension
        tags = {**tags, **{f"dagster/partition/{name}": key for name, key in dimensions.items()}}
    return dg.AssetMaterialization(spec.key, partition=slot.partition or None, metadata=shown, tags=tags)


def version_tags(result: Result, code_version: str) -> dict[str, str]:
    return {
        event_log.CODE_VERSION: code_version,
        event_log.VERSION: metadata.data_version(result),
        event_log.OWN_VERSION: "true",
    }


def report(
    engine: Engine,
    graph: Graph,
    instance: dg.DagsterInstance,
    key: dg.AssetKey,
    heads: Sequence[Publication],
    reason: str = UNREPORTED,
) -> list[Slot]:
    """Report heads outside any run, but for those that have moved since. `reason` takes the sequence."""
    spec, operations = graph.spec(key), pages.head_operations(engine, (each.slot for each in heads))
    heads = [each for each in heads if each.slot in operations and operations[each.slot].key == each.key]
    results = [
        Result(attempt=_attempt(each, reason), head=each, operation=operations[each.slot]) for each in heads
    ]
    logged = event_log.materializations(instance, key, [each.slot.partition for each in heads])
    inputs = Provenance(graph, instance, key).of([operations[each.slot] for each in heads])
    for result, shown, read in zip(results, metadata.of_slots(engine, results), inputs, strict=True):
        slot = result.attempt.slot
        tags = version_tags(result, operations[slot].recipe.code_version) | read
        if not graph.is_decorated(key):
            tags[event_log.CODE_VERSION] = spec.code_version or operations[slot].key
            if (last := logged.get(slot.partition)) and last.checksum == result.attempt.checksum:
                # The data version of a plain asset is Dagster's, and its readers have recorded that one.
                tags = dict(last.tags)
        instance.report_runless_asset_event(materialization(spec, slot, shown, tags))
    return [each.slot for each in heads]


def report_read(
    engine: Engine, graph: Graph, instance: dg.DagsterInstance, key: dg.AssetKey, slots: Collection[Slot]
) -> None:
    """Report the heads that a step has read before their own steps could report them."""
    report(engine, graph, instance, key, list(versions.latest(engine, graph.dataset(key), slots).values()))


def _attempt(head: Publication, reason: str) -> Attempt:
    assert head.artifact
    return Attempt(
        id="",
        slot=head.slot,
        pipeline="",
        at=head.at,
        outcome=head.outcome if reason == UNREPORTED else Outcome.DUPLICATE,
        reason=reason.format(head.sequence),
        key=head.key,
        checksum=head.artifact.checksum,
    )
