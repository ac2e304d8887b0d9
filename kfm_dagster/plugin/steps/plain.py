"""Publishing the output of an asset whose body Dagster has already run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dagster as dg

from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.model.config_records import GIVEN
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Input, Outcome, Slot
from kfm_dagster.plugin import internals, tags
from kfm_dagster.plugin.checks.adopted import left_to_dagster
from kfm_dagster.plugin.checks.reporting import evaluations
from kfm_dagster.plugin.declaration import dataset_id
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.placement import refuse_if_misplaced
from kfm_dagster.plugin.steps import config, metadata, reporting
from kfm_dagster.plugin.steps.earlier import stale_before
from kfm_dagster.plugin.upstreams import Upstreams

# What a step has loaded from the ledger, by argument and slot.
Reads = Mapping[str, Mapping[Slot, Input]]


@dataclass(frozen=True)
class AlreadyPublished:
    """The output of a `@kfm.asset`'s step. Its value may never have been computed in this run."""

    dataset: str
    # The step has reported each slot of its range by itself.
    reported: bool = False

    def __repr__(self) -> str:
        return f"<published: read it with IdempotentIOManager.load({self.dataset!r})>"


def publish(engine: Engine, context: dg.OutputContext, value: Any, reads: Reads) -> None:
    values = _by_partition(context, value)
    manager = "io_manager"
    if (step := internals.step_of(context)) is None:
        # A context that a test has built belongs to no run.
        definition = Definition(
            dataset=dataset_id(context.asset_key, context.definition_metadata), plain=True
        )
        works = [
            Work(definition=definition, partition=key, body=partial(_give, item))
            for key, item in values.items()
        ]
    else:
        refuse_if_misplaced(engine, step.job, step.instance, context.log)
        graph, key, run = Graph.of_job(step.job, step), context.asset_key, step.run
        definition, manager = graph.definition(key), graph.io_manager_key(key) or ""
        for warning in left_to_dagster(definition, graph, key):
            context.log.warning(warning)
        upstreams = Upstreams(
            engine=engine,
            graph=graph,
            instance=step.instance,
            key=key,
            promised=dict.fromkeys(reads, True),
            run_id=run.run_id,
        )
        read = {slot: each for loaded in reads.values() for slot, each in loaded.items()}
        given = config.given_to(step)
        stale = stale_before(engine, graph, key, list(values), run, step.instance)
        works = [
            Work(
                definition=definition,
                partition=partition,
                body=partial(_give, item),
                upstreams=partial(_as_read, upstreams, partition, read),
                recorded_config={GIVEN: given} if given else {},
                run=tags.run_of(run),
                owner=engine.owner(manager, tags.location_of(run)),
                replay=tags.is_set(run, tags.REPLAY),
                retried_outside=step.retried,
                warn=context.log.warning,
                stale=partial(stale, partition),
            )
            for partition, item in values.items()
        ]
    results = lifecycle.run(engine, works)
    if failed := [each for each in results if not each.attempt.outcome.ok]:
        if step:
            for each in evaluations(step.instance, definition, results):
                step.instance.report_runless_asset_event(each)
        raise reporting.failure(definition, failed, manager)
    for result in results:
        if result.attempt.outcome is Outcome.REVOKED:
            context.log.warning(f"{result.attempt.slot}: {result.attempt.reason}")
    own, slots = context.output_metadata or {}, metadata.of_slots(engine, results)
    for line in metadata.warnings(results, slots):
        context.log.warning(line)
    shown = {
        result.attempt.slot.partition: {k: v for k, v in each.items() if k.startswith("kfm/") or k not in own}
        for result, each in zip(results, slots, strict=True)
    }
    if len(results) == 1:
        context.add_output_metadata(*shown.values())
    else:
        context.add_output_metadata(metadata.of_range(results))
        if step:
            internals.add_partition_metadata(context, shown)


def _by_partition(context: dg.OutputContext, value: Any) -> dict[str, Any]:
    keys = [str(key) for key in context.asset_partition_keys] if context.has_asset_partitions else [""]
    keyed = isinstance(value, Mapping) and set(value) == set(keys)
    # A body that is written for ranges gives a mapping for a range of one too.
    if keyed and (len(keys) > 1 or _walks_ranges(context)):
        return {key: value[key] for key in keys}
    if len(keys) > 1:
        raise UsageError(
            f"{context.asset_key.to_user_string()} ran for {len(keys)} partitions at once, so it must "
            "return a dict with one value for each partition key. With @kfm.asset, a body is written for "
            "one partition."
        )
    return {keys[0]: value}


def _walks_ranges(context: dg.OutputContext) -> bool:
    step = internals.step_of(context)
    policy = step.assets.backfill_policy if step and step.assets else None
    return policy is not None and policy.max_partitions_per_run != 1


def _give(value: Any, *_: object) -> Produced:
    return Produced(value=value)


def _as_read(upstreams: Upstreams, partition: str, read: Mapping[Slot, Input]) -> Sequence[Upstream]:
    """The upstreams, each with the version that the body had."""
    found = upstreams.of(partition)
    known = {each.slot: read[each.slot] for each in found if each.slot in read}
    if unseen := [each.slot for each in found if each.in_ledger and each.slot not in known]:
        known |= versions.inputs_at(upstreams.engine, unseen, upstreams.run_id, upstreams.started)
    return [
        replace(each, read=replace(known[each.slot], argument=each.argument)) if each.slot in known else each
        for each in found
    ]
