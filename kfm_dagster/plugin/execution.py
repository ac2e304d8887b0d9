"""The step of a `@kfm.asset`. It yields nothing to Dagster until every lock is released."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import dagster as dg

from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.admin.approvals import check_head
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.evaluate import explain
from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.work import Definition, Resource, Work
from kfm_dagster.model.errors import NotPublished, UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin import internals, tags
from kfm_dagster.plugin.declaration import Declaration
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.internals import partitions_of
from kfm_dagster.plugin.io_manager import engine_in
from kfm_dagster.plugin.placement import refuse_if_misplaced
from kfm_dagster.plugin.steps import config, reporting
from kfm_dagster.plugin.steps.body import Body
from kfm_dagster.plugin.steps.events import Events, Given
from kfm_dagster.plugin.steps.loading import PromisedInput
from kfm_dagster.plugin.upstreams import Upstreams


def execute(
    declared: Declaration, context: dg.AssetExecutionContext, values: Mapping[str, Any]
) -> Iterator[Any]:
    key = context.assets_def.node_keys_by_output_name["result"]
    engine = engine_in(context.resources, declared.io_manager_key, f"The @kfm.asset {key.to_user_string()}")
    graph = Graph.of_job(context.job_def)
    graph.refuse_shared_dataset(key)
    configured: Any = context.run.run_config.get("resources")
    declared_today = graph.definition(key, configured)
    definition = replace(declared_today, find_resources=partial(_as_in_step, declared_today, context))
    step = _Step(engine, graph, context, key, definition)
    refuse_if_misplaced(step.engine, context.job_def, context.instance, context.log)
    if key in context.selected_asset_keys:
        yield from step.materialize(declared, values)
    else:
        yield from step.check_heads()


def _as_in_step(definition: Definition, context: dg.AssetExecutionContext) -> dict[str, Resource]:
    """A probe gets the resources that the step has opened."""
    return {
        name: replace(each, open=partial(nullcontext, getattr(context.resources, name, None)))
        for name, each in definition.resources.items()
    }


@dataclass(frozen=True)
class _Step:
    engine: Engine
    graph: Graph
    context: dg.AssetExecutionContext
    key: dg.AssetKey
    definition: Definition

    def partitions(self) -> Sequence[str]:
        context = self.context
        if self.graph.spec(self.key).partitions_def is None:
            return [""]
        if context.has_partition_key:
            return [context.partition_key]
        if context.has_partition_key_range:
            return list(context.partition_keys)
        raise UsageError(
            f"{self.definition.dataset} is partitioned, and the run names no partition. Choose one."
        )

    def materialize(self, declared: Declaration, values: Mapping[str, Any]) -> Iterator[Any]:
        context, partitions = self.context, self.partitions()
        values = {name: self._own_or_loaded(value) for name, value in values.items()}
        loaded = cache(context.asset_partition_keys_for_input)
        upstreams = Upstreams(
            engine=self.engine,
            graph=self.graph,
            instance=context.instance,
            key=self.key,
            promised={name: isinstance(values[name], PromisedInput) for name in declared.input_types},
            run_id=context.run.run_id,
            loaded=loaded if len(partitions) > 1 else None,
        )
        edges = {edge.argument: edge for edge in upstreams.edges}
        body = partial(
            Body,
            declared=declared,
            context=context,
            values=values,
            edges=edges,
            loaded=loaded,
            empty=cache(self._empty),
        )
        bodies = [body(partition=key if len(partitions) > 1 else None) for key in partitions]
        given = config.keyed(context.op_execution_context.op_config, values.get("config"))
        work = partial(
            Work,
            definition=self.definition,
            config=given,
            default_config=bool(given) and config.is_default(context.assets_def, declared.config_type, given),
            recorded_config=config.recorded(context, values.get("config")),
            run=tags.run_of(context.run),
            owner=self.engine.owner(declared.io_manager_key, tags.location_of(context.run)),
            tags=context.run.tags,
            force=tags.forced_by(context.run),
            replay=tags.is_set(context.run, tags.REPLAY),
            retried_outside=bool((step := internals.step_of(context)) and step.retried),
            warn=cache(context.log.warning),
        )
        works = [
            work(partition=str(key), body=each, upstreams=partial(upstreams.of, str(key)))
            for key, each in zip(partitions, bodies, strict=True)
        ]
        results = lifecycle.run(self.engine, works, self._known_partitions())
        said = {
            str(key): Given(each.metadata, each.tags, each.check_results)
            for key, each in zip(partitions, bodies, strict=True)
        }
        yield from self.events.of_results(results, said)
        if failed := [each for each in results if not each.attempt.outcome.ok]:
            raise reporting.failure(self.definition, failed)

    def _own_or_loaded(self, value: Any) -> Any:
        """Only this ledger's inputs can be read under the lock, and only those that it has a head for."""
        if not isinstance(value, PromisedInput):
            return value
        if value.engine.ledger == self.engine.ledger and value.fallback is None:
            return value
        heads = value.heads()
        if value.engine.ledger == self.engine.ledger and all(each.sequence for each in heads):
            return value
        return value.load(heads, fans_in=False)

    def _empty(self) -> set[Slot]:
        ended = versions.attempts_of_run(self.engine, self.context.run.run_id)
        return {slot for slot, (attempt, state) in ended.items() if attempt.outcome.ok and not state.head}

    def _known_partitions(self) -> Sequence[str]:
        partitions = self.graph.spec(self.key).partitions_def
        if self.definition.source is None or not isinstance(
            partitions, dg.StaticPartitionsDefinition | dg.DynamicPartitionsDefinition
        ):
            return ()
        with partitions_of(self.context.instance):
            return partitions.get_partition_keys()

    @property
    def events(self) -> Events:
        return Events(self.engine, self.context, self.key, "result", self.definition)

    def check_heads(self) -> Iterator[Any]:
        """A run that selects only the checks evaluates the heads."""
        context, dataset = self.context, self.definition.dataset
        if context.has_partition_key or context.has_partition_key_range:
            slots = [Slot(dataset, str(key)) for key in self.partitions()]
        else:
            slots = [each.slot for each in self.engine.heads(dataset)]
        if not slots:
            raise NotPublished(f"{dataset} has no published version to check. Materialize it first.")
        evaluations = {
            slot: check_head(self.engine, self.definition, slot, tags.run_of(context.run)) for slot in slots
        }
        judged = [
            (slot, check.checksum, check) for slot, each in evaluations.items() for check in each.checks
        ]
        yield from self.events.of_checks(
            judged, {}, failing=any(each.refusal for each in evaluations.values())
        )
        for slot, evaluation in evaluations.items():
            if evaluation.refusal:
                raise dg.Failure(explain(slot, evaluation, of_head=True), allow_retries=False)
