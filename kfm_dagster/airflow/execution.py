"""One task instance: make a `Work` of it, hand that to the engine, and tell Airflow how it ended."""

import asyncio
import copy
import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.configuration import conf
from airflow.sdk.exceptions import AirflowSkipException

from kfm_dagster.airflow import assets, config, handed, lineage, namesakes, ordering, repeats, reporting
from kfm_dagster.airflow import context as contexts
from kfm_dagster.airflow.declaration import PARTITION
from kfm_dagster.airflow.hints import for_task
from kfm_dagster.airflow.inputs import Given, joined, split
from kfm_dagster.airflow.nodes import Edge, Node, Nodes
from kfm_dagster.airflow.partitions import partition_of, refuse_if_shared
from kfm_dagster.airflow.references import (
    Claim,
    Reference,
    content_of,
    of_the_run,
    references_in,
    refuse_replaced,
)
from kfm_dagster.engine import backlog, preflight
from kfm_dagster.engine.declare import retire_dropped
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.step import Step
from kfm_dagster.engine.watched import load_input
from kfm_dagster.engine.work import Produced, Result, Work
from kfm_dagster.model import flags
from kfm_dagster.model.errors import KfmError, LockLost, NoResult, NotPublished, Outage, UsageError
from kfm_dagster.model.journal import Run
from kfm_dagster.model.keys import config_digests
from kfm_dagster.model.labels import combined
from kfm_dagster.model.records import Input, Slot
from kfm_dagster.versioning.reads.watch import note_classes

# One time is not taken for another, and a daily task has many.
_DAY = re.compile(r"\d{4}-\d\d-\d\d")


def execute(operator: Any, context: Any) -> dict[str, Any]:
    """`operator` is the rendered one. Gives the task's XCom."""
    log = reporting.Log(operator)
    try:
        instance = _Instance.of(operator, context)
        log = reporting.Log(operator, partial(for_task, nodes=instance.nodes, slot=instance.slot))
        work, engine = instance.work(log), instance.node.engine
        with contexts.watching(context):
            [result] = backlog.run(engine, [work], instance.known_partitions())
        if result.attempt.outcome.ok and not result.attempt.no_result:
            return instance.succeed(work, result, log)
        failure = log.failure(work.definition, result)
    except KfmError as error:
        failure = log.refusal(error)
    # Out here, it is not chained to an error that may quote data.
    raise failure


@dataclass(frozen=True, kw_only=True)
class _Instance:
    """`rest` is the arguments that are config, and `taken` the names that the body takes from the context."""

    operator: Any
    context: Any
    nodes: Nodes
    node: Node
    slot: Slot
    inputs: Mapping[str, Given]
    rest: Mapping[str, Any]
    taken: set[str]

    @classmethod
    def of(cls, operator: Any, context: Any) -> "_Instance":
        nodes = Nodes(context["dag"])
        node = nodes.all[operator.task_id]
        declared, edges = node.declared, [each for each in nodes.edges(node) if each.argument]
        _refuse_misuse(node, operator, edges)
        arguments = declared.named(operator.op_args, operator.op_kwargs)
        missing = [each for each in edges if arguments.get(each.argument, ()) is None]
        for edge in missing:
            if (own := declared.parameters.get(edge.argument)) is None or own.default is own.empty:
                raise NotPublished(
                    f"{node.task_id} takes {edge.upstream.task_id}, which gave no result in this run. "
                    f"Run that first or, if it may be skipped, give the argument {edge.argument} a default."
                )
            del arguments[edge.argument]
        inputs, rest = split(arguments, {each.argument for each in edges if each.fans_in})
        slot = Slot(node.dataset, partition_of(node, operator.partition, rest, inputs))
        if node.mapped:
            refuse_if_shared(context["ti"], slot)
        if PARTITION not in declared.parameters:
            rest.pop(PARTITION, None)
        elif slot.partition:
            rest.setdefault(PARTITION, slot.partition)
        taken = contexts.taken(declared, arguments)
        rest |= {name: contexts.value(context, name) for name in sorted(taken & contexts.VALUES)}
        return cls(
            operator=operator,
            context=context,
            nodes=nodes,
            node=node,
            slot=slot,
            inputs=inputs,
            rest=config.completed(declared, rest),
            taken=taken,
        )

    def work(self, log: reporting.Log) -> Work:
        node, dag_run, declared = self.node, self.context["dag_run"], self.node.declared
        given, keyed = dag_run.conf or {}, config.keyed(declared, self.rest)
        config_digests(keyed)
        # Two DAGs' runs have the same id if they have the same schedule.
        run, fetch = Run(f"{dag_run.dag_id}/{dag_run.run_id}", dag_run.dag_id), declared.definition.fetch
        before = [each for edge in self.nodes.edges(node) if not edge.argument for each in self._before(edge)]
        loaded = lineage.loaded_before(self.nodes, node, self.context["ti"])
        before += lineage.indirect(node.engine, self.nodes, node, loaded)
        # Each of these may have reached the task by way of a plain one.
        behind = [each for each in before if each.behind or not each.in_ledger]
        handed.refuse_as_partition(node, behind)
        unrecorded = handed.withheld(node.engine, keyed, handed.fields(node, keyed) if behind else ())
        definition = replace(self.nodes.definition(node), look_up=partial(contexts.look_up, self.context))
        return Work(
            definition=definition,
            partition=self.slot.partition,
            body=partial(self._body, definition, keyed),
            upstreams=partial(self._upstreams, definition, keyed, before),
            config=keyed,
            default_config=bool(keyed) and not node.unknown,
            recorded_config=config.recorded(keyed) | unrecorded,
            run=run,
            owner=self.nodes.owner(node),
            force=run.id if flags.is_forced(given) else None,
            replay=flags.is_set(given, flags.REPLAY),
            retried_outside=bool(self.operator.retries),
            warn=cache(log.warn),
            fetch=partial(fetch.call, {}) if fetch else None,
        )

    def known_partitions(self) -> Sequence[str]:
        """The keys that a file's name might belong to instead of this one."""
        node, own = self.node, self.slot.partition
        if not own or not node.declared.definition.source or _DAY.match(own):
            return ()
        listed = node.expanded.get(PARTITION)
        known = listed.resolve(self.context) if isinstance(listed, XComArg) else None
        keys = node.partitions or [*(known or ()), *versions.partitions(node.engine, node.dataset)]
        return [str(each) for each in keys if own in str(each)]

    @property
    def _references(self) -> list[Reference]:
        return [each for given in self.inputs.values() for each in given.references]

    def _upstreams(
        self, definition: Definition, keyed: Mapping[str, Any], before: Sequence[Upstream]
    ) -> list[Upstream]:
        refuse_replaced(self.node.engine, self._references)
        tasks = {each.upstream.dataset: each.upstream for each in self.nodes.edges(self.node)}
        declared = {dataset: self.nodes.declared([each]) for dataset, each in tasks.items()}
        given = [
            Upstream(argument=name, slot=each.slot, protection=declared.get(each.slot.dataset, combined([])))
            for name in sorted(self.inputs)
            for each in self.inputs[name].references
        ]
        namesakes.refuse_to_overwrite(self.node, definition, self.slot, keyed, [*before, *given])
        return [*before, *given]

    def _before(self, edge: Edge) -> list[Upstream]:
        results = references_in(XComArg(edge.upstream.operator).resolve(self.context))
        return ordering.before(self.nodes, self.node, edge, [each.slot for each in results])

    def _body(
        self,
        definition: Definition,
        keyed: Mapping[str, Any],
        step: Step,
        inputs: Sequence[Input],
        recorded: Mapping[str, Any] | None,
    ) -> Produced:
        declared, engine = self.node.declared, self.node.engine
        # The inputs are fixed by now, so no other run can come between this and their loading.
        if recorded is None:
            refuse_replaced(engine, self._references)
            repeats.skip_if_merged(self.node, definition, self.slot, keyed, inputs)
        else:
            handed.refuse_another(self.node, keyed, recorded)
        values = {name: self._load(name, inputs) for name in self.inputs}
        note_classes(values.values())
        rest = self.rest if recorded is None else config.replayed(declared, self.rest, recorded)
        asked = self.context if declared.rest else self.taken
        arguments = {
            name: self.context.get(name)
            for name in asked
            if name not in declared.parameters or name in self.taken
        } | joined(copy.deepcopy(rest), values)
        contexts.doubt(self.taken)
        sealed = bool(engine.branch) and not declared.definition.read_only
        try:
            with contexts.without_connections(self.slot) if sealed else nullcontext():
                value = declared.call(arguments | ({declared.step: step} if declared.step else {}))
                value = asyncio.run(value) if inspect.iscoroutine(value) else value
        except AirflowSkipException:
            raise NoResult("The body skipped its task, so nothing was published.") from None
        if value is None:
            contexts.doubt_after(self.nodes.acting_before(self.node))
        return Produced(value=value, borrowed=values)

    def _load(self, name: str, inputs: Sequence[Input]) -> Any:
        annotation = self.node.declared.hints.get(name, Any)
        reads = [each for each in inputs if each.argument == name]
        values = {each.slot.partition: load_input(self.node.engine, each, annotation) for each in reads}
        return values if self.inputs[name].fans_in else next(iter(values.values()), None)

    def succeed(self, work: Work, result: Result, log: reporting.Log) -> dict[str, Any]:
        engine = self.node.engine
        log.success(engine, result)
        if not work.replay:
            self._tidy(work)
        if work.replay or engine.branch:
            self.operator.outlets = []
        elif change := assets.announce(engine, self.operator, self.context, result):
            log.info(
                f"The asset {self.slot.dataset} is updated, for version {change.sequence} of {self.slot}."
            )
        made = result.operation.recipe if result.operation else None
        single = [each.references[0] for each in self.inputs.values() if not each.fans_in]
        claims = [claim for each in single for claim in each.claims]
        claims += [Claim.of(engine, made)] if made and (self._varies(single) or of_the_run(made)) else []
        return Reference(
            slot=self.slot,
            mapped=self.node.mapped,
            dag_id=self.nodes.dag.dag_id,
            content=content_of(engine, result.head),
            claims=tuple(dict.fromkeys(claims)),
        ).as_xcom()

    def _tidy(self, work: Work) -> None:
        """Airflow has no sensor of ours, so each task does a little of its work."""
        engine = self.node.engine
        if work.definition.knows_project and work.owner:
            retire_dropped(
                engine, [self.nodes.definition(each) for each in self.nodes.beside(self.node)], work.owner
            )
        # What is not delivered now stays in the outbox.
        with suppress(Outage, LockLost):
            engine.deliver()

    def _varies(self, single: Sequence[Reference]) -> bool:
        """Whether another run may give the same slot other arguments."""
        gathered = (each.upstream for each in self.nodes.edges(self.node) if each.argument and each.fans_in)
        return bool(
            self.node.unknown
            or any(each.slot.partition not in ("", self.slot.partition) for each in single)
            or any(each.partitions is None for each in gathered)
        )


def _refuse_misuse(node: Node, operator: Any, edges: Sequence[Edge]) -> None:
    executor = str(operator.executor or conf.get("core", "executor")).split(",")[0].strip()
    if not executor.endswith("LocalExecutor") and (
        problem := preflight.not_shared(node.engine, f"The executor {executor}")
    ):
        raise UsageError(problem)
    if not node.operator.is_mapped and (mapped := next(node.operator.iter_mapped_dependants(), None)):
        raise UsageError(
            f"{mapped.node_id} is mapped over the result of {node.task_id}, but XCom only names that. Map it "
            "over a plain task that returns kfm_dagster.airflow.load(result)."
        )
    for edge in (each for each in edges if each.upstream.engine.ledger != node.engine.ledger):
        raise UsageError(
            f"{node.task_id} takes {edge.upstream.task_id}, which has another ledger. Give both the same "
            "manager=, or read it in the body with that manager's load."
        )
