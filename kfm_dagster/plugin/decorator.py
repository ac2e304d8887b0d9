"""`@kfm.asset`: a function becomes a Dagster asset whose step goes through the lifecycle."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, overload

import dagster as dg

from kfm_dagster.engine.replay import REPLAY
from kfm_dagster.engine.work import DEFAULT_VERSION, Definition
from kfm_dagster.gates.function import as_gate, named_apart
from kfm_dagster.governance.policy import Governance
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.gate import Gate
from kfm_dagster.model.keys import event_key
from kfm_dagster.model.retries import Retry
from kfm_dagster.model.state import APPROVAL
from kfm_dagster.plugin import declaration as marks
from kfm_dagster.plugin.execution import execute
from kfm_dagster.plugin.signature import Signature, dependencies
from kfm_dagster.plugin.steps.loading import lazy_input
from kfm_dagster.sources.base import SourceKind
from kfm_dagster.versioning import code_version, home_of
from kfm_dagster.versioning.reads import syntax

# The arguments of `dg.asset` that describe the asset, and those that describe the op behind it.
_OF_THE_ASSET = {
    *("group_name", "code_version", "automation_condition", "freshness_policy", "owners", "tags", "kinds"),
    *("auto_materialize_policy", "legacy_freshness_policy", "is_virtual"),
}
_OF_THE_OP = {
    *("deps", "config_schema", "required_resource_keys", "hooks", "partitions_def", "op_tags", "pool"),
    *("backfill_policy", "retry_policy", "compute_kind", "non_argument_deps"),
}


class _Asset(dg.AssetsDefinition):
    __kfm_opaque__ = True

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Run the bare body, as in a unit test. No ledger or gate takes part."""
        declared = marks.declaration_of(self)
        assert declared
        return declared.function(*args, **kwargs)


@overload
def asset(function: Callable[..., Any], /) -> dg.AssetsDefinition: ...


@overload
def asset(
    *,
    source: SourceKind | None = ...,
    dataset_id: str | None = ...,
    dataset_version: str = ...,
    gates: Sequence[Gate | Callable[[Any], Any]] = ...,
    governance: Governance | None = ...,
    volatile: bool | None = ...,
    depends_on: Sequence[str | PathLike[str] | Callable[..., Any]] = ...,
    ignore_reads: Sequence[str] = ...,
    read_only: bool = ...,
    auto: bool = ...,
    ignore_fields: Sequence[str] = ...,
    locks: Sequence[str] = ...,
    on_publish: Callable[[Any, Any], object] | None = ...,
    retry: Retry | None = ...,
    **asset_arguments: Any,
) -> Callable[[Callable[..., Any]], dg.AssetsDefinition]: ...


def asset(
    function: Callable[..., Any] | None = None,
    /,
    *,
    source: SourceKind | None = None,
    dataset_id: str | None = None,
    dataset_version: str = DEFAULT_VERSION,
    gates: Sequence[Gate | Callable[[Any], Any]] = (),
    governance: Governance | None = None,
    volatile: bool | None = None,
    depends_on: Sequence[str | PathLike[str] | Callable[..., Any]] = (),
    ignore_reads: Sequence[str] = (),
    read_only: bool = False,
    auto: bool = True,
    ignore_fields: Sequence[str] = (),
    locks: Sequence[str] = (),
    on_publish: Callable[[Any, Any], object] | None = None,
    retry: Retry | None = None,
    **asset_arguments: Any,
) -> Any:
    """Declare an asset that runs once for each real change, and is published only if it passes its gates.

    Args:
        source: The file that each partition is made from. The body finds it at `step.source`.
        dataset_id: The dataset's name in the ledger. By default, the asset key joined with "/".
        dataset_version: Part of both keys, so raising it runs every partition again.
        gates: Checks that a result must pass before anyone can read it. A function of the value is one.
        governance: The label, licence, steward and mask.
        volatile: Whether the body must always run. A body that takes a resource has to say, or have a probe.
        depends_on: Paths or globs that count as reads, and probes: functions whose answers stand for what
            cannot be watched. A probe takes `step` and the asset's resources by name.
        ignore_reads: Reads that do not count, such as "cache/*", "env:RUN_ID", "library:*" or "code".
        read_only: The body writes nothing elsewhere, so it may be run again on a doubt.
        locks: Names that no two steps may hold at once, such as that of a table which they both write.
        on_publish: Called with a connection and the publication, inside the commit, when the bytes change.
        retry: How transient errors are retried. Sensitive data is retried only if this is given.
        asset_arguments: Those of `dagster.asset`.
    """
    expected = (
        ("source", source, SourceKind),
        ("governance", governance, Governance),
        ("retry", retry, Retry),
    )
    for name, value, kind in expected:
        if value is not None and not isinstance(value, kind):
            raise UsageError(f"{name}= takes a kfm.{name.title()}(...), not a {type(value).__name__}.")
    if dataset_id is not None and (not dataset_id or dataset_id != dataset_id.strip()):
        raise UsageError(f"dataset_id {dataset_id!r} must not be empty, or begin or end with a space.")
    for name, listed in (("gates", gates), ("depends_on", depends_on), ("ignore_reads", ignore_reads)):
        if not isinstance(listed, Sequence) or isinstance(listed, str):
            raise UsageError(f"{name}= takes a list. Write {name}=[...].")
    paths, probes = dependencies(depends_on)
    event_key(dataset_id or "", dataset_version, "")
    definition = Definition(
        dataset=dataset_id or "",
        dataset_version=dataset_version,
        source=source,
        gates=named_apart(map(as_gate, gates)),
        governance=governance,
        volatile=volatile,
        paths=paths,
        probes=probes,
        ignore_reads=tuple(map(str, ignore_reads)),
        read_only=read_only,
        auto=auto,
        ignore_fields=tuple(ignore_fields),
        locks=(locks,) if isinstance(locks, str) else tuple(locks),
        on_publish=on_publish,
        retry=retry,
    )
    decorate = partial(_build, definition=definition, arguments=asset_arguments)
    return decorate(function) if function else decorate


def _build(function: Callable[..., Any], definition: Definition, arguments: Mapping[str, Any]) -> _Asset:
    signature = Signature(function)
    # Dagster itself tells inputs from resources, works out keys and types, and refuses bad arguments.
    stock = dg.asset(**arguments)(signature.stand_in())
    op, spec = stock.op, stock.get_asset_spec()
    io_manager_key = stock.get_io_manager_key_for_asset_key(spec.key)
    resources = set(op.required_resource_keys) - {io_manager_key}
    for name, probe in definition.probes.items():
        if unknown := sorted(set(probe.resources) - resources):
            raise UsageError(
                f"The probe {name} takes {unknown[0]}, which is neither `step` "
                f"nor a resource of {function.__name__}."
            )
    if definition.volatile is None and resources and not definition.probes:
        raise UsageError(
            f"{function.__name__} takes the resource {', '.join(sorted(resources))}, and we cannot see "
            "what it reads there. Add depends_on=[a probe that changes when that does], volatile=True to "
            "run it every time, or volatile=False if its result depends on nothing that is there."
        )
    stated = spec.code_version
    syntax.remember(home_of(function))
    input_types = {each.name: each.dagster_type for each in op.input_defs if not each.dagster_type.is_nothing}
    declared = marks.Declaration(
        function=function,
        definition=replace(
            definition,
            find_code_version=lambda: stated or code_version(function),
            states_version=bool(stated),
            function=function,
            unwrap=marks.own_function,
            takes_resource=bool(resources),
            returns_nothing=signature.returns_nothing,
        ),
        io_manager_key=io_manager_key,
        context_argument=signature.context,
        wants_op_context=signature.wants_op_context,
        step_argument=signature.step,
        config_type=signature.config,
        input_types=input_types,
        output_type=op.output_def_named("result").dagster_type,
        output_required=arguments.get("output_required", True),
        resource_keys=resources,
        own_checks={each.name: each.blocking for each in arguments.get("check_specs") or ()},
    )

    def step(context: dg.AssetExecutionContext, **values: Any) -> Iterator[Any]:
        yield from execute(declared, context, values)

    signature.dress(step)
    setattr(step, marks.ATTRIBUTE, declared)
    ins = dict(arguments.get("ins") or {})
    for name, kind in input_types.items():
        ins[name] = lazy_input(ins.get(name, dg.AssetIn()), stock.keys_by_input_name[name], kind)
    description = arguments.get("description") or inspect.getdoc(function)
    out = dg.AssetOut(
        key=spec.key,
        is_required=False,
        description=description,
        metadata={**(arguments.get("metadata") or {}), **_marks(definition)},
        io_manager_key=io_manager_key,
        **{name: value for name, value in arguments.items() if name in _OF_THE_ASSET},
    )
    built = dg.multi_asset(
        name=op.name,
        description=description,
        outs={"result": out},
        ins=ins,
        check_specs=_check_specs(definition, spec.key, arguments.get("check_specs") or ()),
        can_subset=True,
        **({"resource_defs": stock.resource_defs} if stock.resource_defs else {}),
        **{name: value for name, value in arguments.items() if name in _OF_THE_OP},
    )(step)
    with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
        return _Asset(**built.get_attributes_dict())


def _marks(definition: Definition) -> dict[str, str]:
    return {
        marks.DATASET_VERSION: definition.dataset_version,
        **({marks.DATASET_ID: definition.dataset} if definition.dataset else {}),
        **marks.protection_metadata(definition.protection),
    }


def _check_specs(
    definition: Definition, key: dg.AssetKey, own: Sequence[dg.AssetCheckSpec]
) -> list[dg.AssetCheckSpec]:
    names = [gate.name for gate in definition.all_gates] + ([APPROVAL] if definition.governance else [])
    taken = [*names, *(spec.name for spec in own), REPLAY]
    if repeated := next((name for name in taken if taken.count(name) > 1), None):
        raise UsageError(f"Two checks of {key.to_user_string()} are named {repeated}. Rename one.")
    about = "A gate: it runs before the commit, and a result that it refuses is not published."
    return [*own, *(dg.AssetCheckSpec(name, asset=key, description=about) for name in names)]
