"""The step of a `@kfm.asset`. It yields nothing to Dagster until every lock is released."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import dagster as dg

from kfm_dagster.engine import backlog, errors
from kfm_dagster.engine.admin.approvals import check_head
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition, Probe, Resource
from kfm_dagster.engine.evaluate import explain
from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.step import Step
from kfm_dagster.engine.work import Result, Work
from kfm_dagster.model.errors import NotPublished, UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin import internals, tags
from kfm_dagster.plugin.checks.adopted import left_to_dagster, without_adopted
from kfm_dagster.plugin.checks.ordering import try_later
from kfm_dagster.plugin.checks.reporting import evaluations
from kfm_dagster.plugin.declaration import Declaration, output_name
from kfm_dagster.plugin.dimensions import rival_keys
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.internals import partitions_of
from kfm_dagster.plugin.io_manager import engine_in
from kfm_dagster.plugin.placement import refuse_if_misplaced
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.sensing.unreported import report_heads
from kfm_dagster.plugin.steps import config, copying, reporting
from kfm_dagster.plugin.steps.body import Body
from kfm_dagster.plugin.steps.earlier import stale_before
from kfm_dagster.plugin.steps.events import Events
from kfm_dagster.plugin.steps.loading import PromisedInput
from kfm_dagster.plugin.steps.trial import Trial
from kfm_dagster.plugin.steps.values import with_values
from kfm_dagster.plugin.upstreams import Upstreams
from kfm_dagster.sources.named import patterns


def execute(
    declared: Declaration, context: dg.AssetExecutionContext, values: Mapping[str, Any]
) -> Iterator[Any]:
    graph, keys = (
        Graph.of_job(context.job_def, internals.step_of(context)),
        context.assets_def.node_keys_by_output_name,
    )
    key = keys[next(iter(declared.outputs))]
    trial, user = Trial.of(context, declared.io_manager_key), f"The @kfm.asset {key.to_user_string()}"
    engine = trial.engine if trial else engine_in(context.resources, declared.io_manager_key, user)
    steps = [
        _Step(engine, graph, context, each, _definition(graph, context, each, trial), trial)
        for each in graph.outputs(key)
    ]
    refuse_if_misplaced(engine, context.job_def, context.instance, context.log)
    if context.selected_asset_keys:
        yield from _materialize(declared, steps, values)
    else:
        checked = {each.asset_key for each in context.selected_asset_check_keys}
        for step in (each for each in steps if each.key in checked):
            yield from step.check_heads()


def _definition(
    graph: Graph, context: dg.AssetExecutionContext, key: dg.AssetKey, trial: Trial | None
) -> Definition:
    graph.refuse_shared_dataset(key)
    configured: Any = context.run.run_config.get("resources")
    definition = graph.definition(key, configured)
    for warning in () if trial else left_to_dagster(definition, graph, key):
        context.log.warning(warning)
    # A test that has none of our publications expects its checks to run afterwards.
    definition = without_adopted(definition) if trial else definition
    if definition.copy_to:
        copying.require_io_manager(context, key, definition.copy_to)
    return replace(definition, find_resources=partial(_as_in_step, definition, context))


def _materialize(declared: Declaration, steps: Sequence["_Step"], values: Mapping[str, Any]) -> Iterator[Any]:
    first, *others = steps
    works, bodies = first.works(declared, values, {each.output: each.definition.dataset for each in steps})
    works = [replace(first.of(work), others=[each.of(work) for each in others]) for work in works]
    works, started = [first.trial.keeping(each) if first.trial else each for each in works], time.time()
    results, failures = backlog.run(first.engine, works, first.known_partitions()), []
    try_later(first.context, [each.definition for each in steps], results, started)
    for step in steps:
        own = [each for each in results if each.attempt.slot.dataset == step.definition.dataset]
        given = {key: each.given[step.output] for key, each in bodies.items() if each.given}
        if step.key in step.context.selected_asset_keys:
            events = step.events.of_results(own, given)
            yield from with_values(events, own, step.value, at_once=bool(step.trial))
            yield from evaluations(step.context.instance, step.definition, own)
        else:
            # The run did not select it, so Dagster hears of it outside the run.
            project = Project(step.engine, step.graph, declared.io_manager_key)
            report_heads(project, step.context.instance, [each.attempt.slot for each in own])
        failures += [(step.definition, each) for each in own if not each.attempt.outcome.ok]
    if failures:
        # One error of the body is every output's. The strictest declaration decides whether it may be shown.
        strictest = max(
            (each for each, _ in failures), key=lambda each: errors.are_private(each, each.protection)
        )
        raise reporting.failure(
            strictest,
            list({id(each.error or each): each for _, each in failures}.values()),
            declared.io_manager_key,
        )


def _fetch(fetch: Probe, context: dg.AssetExecutionContext, step: Step) -> Any:
    resources = {name: getattr(context.resources, name) for name in fetch.resources}
    return fetch.call(resources, step)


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
    trial: Trial | None

    def value(self, result: Result) -> Any:
        if self.trial:
            return self.trial.value(self.definition, result)
        assert result.head
        assert result.head.artifact
        return self.engine.load(result.head.artifact)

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

    @property
    def output(self) -> str:
        return output_name(self.context.assets_def, self.key)

    def of(self, work: Work) -> Work:
        """This output's part in a partition's work."""
        resource, spec = self.definition.copy_to, self.graph.spec(self.key)
        copy = (
            partial(copying.copy, self.context, spec, self.output, resource, work.partition)
            if resource
            else None
        )
        return replace(work, definition=self.definition, copy=copy)

    def works(
        self, declared: Declaration, values: Mapping[str, Any], datasets: Mapping[str, str]
    ) -> tuple[list[Work], dict[str, Body]]:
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
            datasets=datasets,
        )
        bodies = {str(key): body(partition=key if len(partitions) > 1 else None) for key in partitions}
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
            fetch=partial(_fetch, fetch, context) if (fetch := self.definition.fetch) else None,
        )
        stale = stale_before(self.engine, self.graph, self.key, list(bodies), context.run, context.instance)
        works = [
            work(partition=key, body=each, upstreams=partial(upstreams.of, key), stale=partial(stale, key))
            for key, each in bodies.items()
        ]
        return works, bodies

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

    def known_partitions(self) -> Sequence[str]:
        partitions = self.graph.spec(self.key).partitions_def
        if all(each.is_shared for each in patterns(self.definition.source)):
            return ()
        with partitions_of(self.context.instance):
            return rival_keys(partitions, self.partitions()) if partitions else ()

    @property
    def events(self) -> Events:
        return Events(self.engine, self.context, self.key, self.output, self.definition)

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
