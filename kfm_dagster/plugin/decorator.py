"""`@kfm.asset`: a function becomes a Dagster asset whose step goes through the lifecycle."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, overload

import dagster as dg

from kfm_dagster.engine.arguments import of_body, of_output
from kfm_dagster.engine.definition import DEFAULT_VERSION, Definition
from kfm_dagster.governance.policy import Governance
from kfm_dagster.model.gate import Gate
from kfm_dagster.model.retries import Retry
from kfm_dagster.plugin import building
from kfm_dagster.plugin.checks.given import is_check
from kfm_dagster.plugin.signature import Signature
from kfm_dagster.sources.fetch import Fetch
from kfm_dagster.sources.named import Given

# The arguments of `dg.asset` that describe the asset, and those that describe the op behind it.
_OF_THE_ASSET = {
    *("group_name", "code_version", "automation_condition", "freshness_policy", "owners", "tags", "kinds"),
    *("auto_materialize_policy", "legacy_freshness_policy", "is_virtual"),
}
_OF_THE_OP = {
    *("deps", "config_schema", "required_resource_keys", "hooks", "partitions_def", "op_tags", "pool"),
    *("backfill_policy", "retry_policy", "compute_kind", "non_argument_deps"),
}


@overload
def asset(function: Callable[..., Any], /) -> dg.AssetsDefinition: ...


@overload
def asset(
    *,
    source: Given | Fetch | None = ...,
    dataset_id: str | None = ...,
    dataset_version: str = ...,
    gates: Sequence[Gate | Callable[[Any], Any]] = ...,
    governance: Governance | None = ...,
    copy_to: str | None = ...,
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
    source: Given | Fetch | None = None,
    dataset_id: str | None = None,
    dataset_version: str = DEFAULT_VERSION,
    gates: Sequence[Gate | Callable[[Any], Any]] = (),
    governance: Governance | None = None,
    copy_to: str | None = None,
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
        source: The file or files that each partition is made from, which the body finds at `step.source`.
            Those of a mapping of sources are at `step.sources[name]`.
        dataset_id: The dataset's name in the ledger. By default, the asset key joined with "/".
        dataset_version: Part of both keys, so raising it runs every partition again.
        gates: Checks that a result must pass before anyone can read it. A function of the value is one.
        governance: The label, licence, steward and mask.
        copy_to: The resource key of an IO manager, such as a warehouse's, that is handed each new head.
        volatile: Whether the body must always run. A body that takes a resource has to say, or have a probe.
        depends_on: Paths or globs that count as reads, and probes: functions whose answers stand for what
            cannot be watched. A probe takes `step` and the asset's resources by name.
        ignore_reads: Reads that do not count, such as "cache/*", "env:RUN_ID", "library:*" or "code".
        read_only: The body writes nothing elsewhere, so it may be run again on a doubt.
        auto: Whether our sensor may ask for its runs.
        ignore_fields: Paths in the value that a replay does not compare, such as a model's timings.
        locks: Names that no two steps may hold at once, such as that of a table which they both write.
        on_publish: Called with a connection and the publication, inside the commit, when the bytes change.
        retry: How transient errors are retried. Sensitive data is retried only if this is given.
        asset_arguments: Those of `dagster.asset`.
    """
    body = of_body(
        source=source,
        dataset_version=dataset_version,
        volatile=volatile,
        depends_on=depends_on,
        ignore_reads=ignore_reads,
        read_only=read_only,
        auto=auto,
        ignore_fields=ignore_fields,
        locks=locks,
        on_publish=on_publish,
        retry=retry,
    )
    definition = of_output(
        body, dataset_id=dataset_id, gates=gates, governance=governance, copy_to=copy_to, is_check=is_check
    )
    decorate = partial(_build, definition=definition, arguments=asset_arguments)
    return decorate(function) if function else decorate


def _build(
    function: Callable[..., Any], definition: Definition, arguments: Mapping[str, Any]
) -> building.Asset:
    signature = Signature(function)
    stock = dg.asset(**arguments)(signature.stand_in())
    parts = building.parts(function, signature, stock, {"result": definition}, arguments)
    description = arguments.get("description") or inspect.getdoc(function)
    out = dg.AssetOut(
        key=stock.key,
        is_required=False,
        description=description,
        metadata={**(arguments.get("metadata") or {}), **parts.marks("result")},
        io_manager_key=parts.declared.io_manager_key,
        **{name: value for name, value in arguments.items() if name in _OF_THE_ASSET},
    )
    of_the_op = {name: value for name, value in arguments.items() if name in _OF_THE_OP}
    built = dg.multi_asset(
        name=stock.op.name,
        description=description,
        outs={"result": out},
        can_subset=True,
        **({"resource_defs": stock.resource_defs} if stock.resource_defs else {}),
        **{**of_the_op, **parts.arguments},
    )(parts.step)
    return building.Asset.of(built)
