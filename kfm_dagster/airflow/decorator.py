"""`@task`: a function becomes an Airflow task that goes through the lifecycle."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from airflow.sdk import Asset, XComArg
from airflow.sdk.bases.decorator import DecoratedOperator

from kfm_dagster.airflow import internals
from kfm_dagster.airflow.declaration import PARTITION, Declaration
from kfm_dagster.airflow.execution import execute
from kfm_dagster.airflow.inputs import replacing
from kfm_dagster.airflow.manager import checked
from kfm_dagster.airflow.nodes import DIMENSIONS, Node
from kfm_dagster.engine.arguments import DependsOn, Gates, of_body, of_output
from kfm_dagster.engine.definition import DEFAULT_VERSION, Definition
from kfm_dagster.governance.policy import Governance
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.retries import Retry
from kfm_dagster.sources import named
from kfm_dagster.sources.fetch import Fetch
from kfm_dagster.versioning import code_version, home_of
from kfm_dagster.versioning.reads import syntax

_NOT_OPTIONS = ("python_callable", "partition", "dataset_id", "task_arguments")
# Other operators take these, so default_args may have them for those.
_OF_OTHERS_TOO = {"source", "retry", "read_only"}
_PULLED = re.compile(r"""xcom_pull\(task_ids=['"](.+?)['"]""")
_ONLY_NAMES = "XCom only names its result."


def task(
    python_callable: Callable[..., Any] | None = None,
    *,
    source: named.Given | Fetch | None = None,
    partition: Any = None,
    dataset_id: str | None = None,
    dataset_version: str = DEFAULT_VERSION,
    code_version: str | None = None,
    gates: Gates = (),
    governance: Governance | None = None,
    volatile: bool | None = None,
    depends_on: DependsOn = (),
    ignore_reads: Sequence[str] = (),
    read_only: bool = False,
    ignore_fields: Sequence[str] = (),
    locks: Sequence[str] = (),
    on_publish: Callable[[Any, Any], object] | None = None,
    retry: Retry | None = None,
    manager: object = None,
    **task_arguments: Any,
) -> Any:
    """Declare a task that runs once for each real change, and is published only if it passes its gates.

    An argument from another such task is an input, and any other is config. What is not listed here is as
    for `kfm.asset`.

    Args:
        partition: The partition that a run makes. It is a template, such as "{{ ds }}".
        dataset_id: The dataset's name in the ledger. By default, the task id.
        code_version: Stands for the digest of the function's code in the key.
        manager: A `Manager`. By default, the `KFM_` variables say where the ledger and the store are.
        task_arguments: Those of Airflow's `task`.
    """
    options = {name: each for name, each in locals().items() if name not in _NOT_OPTIONS}
    body = of_body(
        source=source,
        dataset_version=dataset_version,
        volatile=volatile,
        depends_on=depends_on,
        ignore_reads=ignore_reads,
        read_only=read_only,
        ignore_fields=ignore_fields,
        locks=locks,
        on_publish=on_publish,
        retry=retry,
    )
    definition, manager = (
        of_output(body, dataset_id=dataset_id, gates=gates, governance=governance),
        checked(manager),
    )

    def decorate(function: Callable[..., Any]) -> Any:
        if not callable(function):
            raise UsageError("task takes a function, and all else by name.")
        _check(function.__name__, definition, task_arguments)
        declared = Declaration(function, definition, manager, options)
        declared.definition = _with_code(declared, code_version)
        stated = {**task_arguments, **({} if partition is None else {"partition": partition})}
        # XCom and the log never get the value, so these two change nothing.
        stated.pop("multiple_outputs", None)
        stated.pop("show_return_value_in_logs", None)
        return Task(
            function=function,
            multiple_outputs=False,
            operator_class=KfmOperator,
            # Even as None, dataset_id keeps out what default_args has for BigQuery's operators.
            kwargs={**stated, "dataset_id": dataset_id, "declared": declared},
        )

    return decorate if python_callable is None else decorate(python_callable)


def _check(name: str, definition: Definition, arguments: dict[str, Any]) -> None:
    if arguments.get("multiple_outputs"):
        raise UsageError(f"{name} cannot have multiple_outputs, since {_ONLY_NAMES} Write a task for each.")
    for each in arguments.keys() & {"templates_dict", "templates_exts"}:
        raise UsageError(f"{name} cannot have {each}. Give it each template as an argument of its own.")
    if "copy_to" in arguments:
        raise UsageError(f"{name}: copy_to needs Dagster. Give the result to a task that loads it.")
    for pattern in named.patterns(named.partitioned(definition.source, DIMENSIONS)):
        if pattern.problem:
            raise UsageError(f"{name}: {pattern.problem}")
    for probe in filter(None, [*definition.probes.values(), definition.fetch]):
        if probe.resources:
            raise UsageError(
                f"A probe or Fetch of {name} takes {probe.resources[0]}, but Airflow gives it only `step`. "
                "Make the hook or client inside it."
            )


def _with_code(declared: Declaration, stated: str | None) -> Definition:
    function = declared.function
    syntax.remember(home_of(function))
    return replace(
        declared.definition,
        find_code_version=lambda: stated or code_version(function),
        states_version=bool(stated),
        function=function,
        unwrap=lambda value: value.function if issubclass(type(value), Task) else None,
        returns_nothing=declared.hints.get("return") is type(None),
    )


class KfmOperator(DecoratedOperator):
    template_fields: Sequence[str] = ("op_args", "op_kwargs", "partition")
    custom_operator_name = "@task.kfm"

    def __init__(
        self,
        *,
        declared: Declaration,
        python_callable: Callable[..., Any],
        partition: Any = None,
        dataset_id: str | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(python_callable=declared.stand_in, **{**arguments, "do_xcom_push": True})
        self.declared, self.partition, self.dataset_id = declared, partition, dataset_id
        self.outlets = _with_asset(self.outlets, dataset_id or self.task_id)

    def execute(self, context: Any) -> Any:
        return execute(self, context)


class Task(internals.TaskDecorator):  # type: ignore[misc]
    """What `@task` gives: call it, or `expand` it, in a DAG. `function` is the function itself."""

    __kfm_opaque__ = True

    @cached_property
    def function_signature(self) -> inspect.Signature:
        declared: Declaration = self.kwargs["declared"]
        return declared.shown

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _added(super().__call__(*args, **kwargs))

    def override(self, **kwargs: Any) -> Any:
        options = self.kwargs["declared"].options
        if ours := {name: kwargs.pop(name) for name in options.keys() & kwargs.keys()}:
            kwargs["declared"] = task(self.function, **{**options, **ours}).kwargs["declared"]
        return super().override(**kwargs)

    def expand(self, **kwargs: Any) -> Any:
        own = self.override()
        if PARTITION in kwargs:
            own.kwargs.pop(PARTITION, None)
        return _added(super(Task, own).expand(**kwargs))

    def expand_kwargs(self, kwargs: Any, *, strict: bool = True) -> Any:
        return _added(super().expand_kwargs(kwargs, strict=strict))


def _added(result: Any) -> Any:
    """Check a task that has just joined a DAG."""
    operator, node = result.operator, Node.of(result.operator)
    assert node
    of_output(node.declared.definition, dataset_id=node.dataset, gates=(), governance=None)
    _refuse_defaults(node)
    _refuse_in_text(node)
    for upstream, key in XComArg.iter_xcom_references([node.written, node.expanded]):
        if Node.of(upstream) and key != "return_value":
            raise UsageError(
                f"{node.task_id} takes {upstream.task_id}[{key!r}], but {_ONLY_NAMES} Take the whole of it."
            )
    if operator.is_mapped:
        operator.outlets = _with_asset(operator.outlets, node.dataset)
    return result


def _refuse_in_text(node: Node) -> None:
    """An f-string makes a template of a result, and no dependency, so the task could be given "None"."""

    def look(_: str, part: Any) -> Any:
        for task_id in _PULLED.findall(part) if isinstance(part, str) else ():
            if (pulled := node.operator.dag.task_dict.get(task_id)) and Node.of(pulled):
                raise UsageError(
                    f"{node.task_id} has the result of {task_id} inside a text. Pass the result itself."
                )
        return part

    replacing("", dict(node.written), look)


def _refuse_defaults(node: Node) -> None:
    """Airflow drops a default that an operator does not take, and a lost label or gate would go unseen."""
    operator = node.operator
    given, group = set(operator.dag.default_args), operator.task_group
    while group:
        given, group = given.union(group.default_args), group.parent_group
    for name in sorted(given & node.declared.options.keys() - _OF_OTHERS_TOO):
        raise UsageError(f"{name} in default_args does not reach {node.task_id}. Give it to each task.")


def _with_asset(outlets: Sequence[Any], dataset: str) -> list[Any]:
    """A task may describe the dataset's asset itself."""
    stated = any(isinstance(each, Asset) and each.name == dataset for each in outlets)
    return [*outlets, *([] if stated else [Asset(dataset)])]
