"""`@kfm.multi_asset`: one body makes several assets, which are published together or not at all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import dagster as dg

from kfm_dagster.engine.arguments import DependsOn, Gates, of_body, of_output
from kfm_dagster.engine.definition import DEFAULT_VERSION
from kfm_dagster.governance.policy import Governance
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.retries import Retry
from kfm_dagster.plugin import building
from kfm_dagster.plugin.checks.given import is_check
from kfm_dagster.plugin.signature import Signature


def multi_asset(
    *,
    source: Any = None,
    dataset_id: Mapping[str, str] | None = None,
    dataset_version: str = DEFAULT_VERSION,
    gates: Mapping[str, Gates] | None = None,
    governance: Mapping[str, Governance] | None = None,
    copy_to: Mapping[str, str] | None = None,
    volatile: bool | None = None,
    depends_on: DependsOn = (),
    ignore_reads: Sequence[str] = (),
    read_only: bool = False,
    auto: bool = True,
    ignore_fields: Sequence[str] = (),
    locks: Sequence[str] = (),
    on_publish: Callable[[Any, Any], object] | None = None,
    retry: Retry | None = None,
    **asset_arguments: Any,
) -> Callable[[Callable[..., Any]], dg.AssetsDefinition]:
    """Declare assets that one body makes. They are published, held, approved and rolled back together.

    It takes the arguments of `dagster.multi_asset` and of `kfm.asset`. `dataset_id`, `gates`, `governance`
    and `copy_to` are mappings by output name. A run makes all the outputs, whatever `can_subset` says.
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
    each_own = {"dataset_id": dataset_id, "gates": gates, "governance": governance, "copy_to": copy_to}

    def decorate(function: Callable[..., Any]) -> dg.AssetsDefinition:
        signature, arguments = Signature(function), asset_arguments
        stock = dg.multi_asset(**arguments)(signature.stand_in())
        keys = stock.node_keys_by_output_name
        if len({stock.get_asset_spec(key).partitions_def for key in stock.keys}) != 1:
            raise UsageError(f"{function.__name__} needs outputs, and they must have the same partitions.")
        given = {name: _by_output(name, value, keys, function) for name, value in each_own.items()}
        definitions = {
            name: of_output(
                replace(body, output=name),
                dataset_id=given["dataset_id"].get(name),
                gates=given["gates"].get(name, ()),
                governance=given["governance"].get(name),
                copy_to=given["copy_to"].get(name),
                is_check=is_check,
            )
            for name in (each.name for each in stock.op.output_defs if each.name in keys)
        }
        parts = building.parts(function, signature, stock, definitions, arguments)
        return building.Asset.of(dg.multi_asset(**_marked(arguments, stock, parts))(parts.step))

    return decorate


def _by_output(
    argument: str, given: object, keys: Mapping[str, dg.AssetKey], function: Callable[..., Any]
) -> dict[str, Any]:
    """An output may also be named by its asset key."""
    names = {key.to_user_string(): name for name, key in keys.items()} | {name: name for name in keys}
    if not isinstance(given, Mapping | None):
        raise UsageError(
            f'{argument}= of {function.__name__} takes a mapping by output name: {{"{min(keys)}": ...}}'
        )
    if unknown := [name for name in given or () if name not in names]:
        raise UsageError(
            f"{argument}= names {unknown[0]!r}, which is no output of {function.__name__}. "
            f"There is: {', '.join(keys)}."
        )
    return {names[name]: value for name, value in (given or {}).items()}


def _marked(
    arguments: Mapping[str, Any], stock: dg.AssetsDefinition, parts: building.Parts
) -> dict[str, Any]:
    """Dagster's arguments, with every output optional, untyped and stored by our IO manager."""
    found, manager = {**arguments, **parts.arguments}, parts.declared.io_manager_key
    keys = stock.node_keys_by_output_name
    if specs := found.pop("specs", None):
        # Beside specs, Dagster lets an input say nothing of how it is loaded.
        deps = {each.asset_key: each for spec in specs for each in spec.deps}
        given = {stock.keys_by_input_name[name]: name for name in parts.declared.input_types}
        found["ins"] = {
            name: found["ins"][name]._replace(partition_mapping=deps[key].partition_mapping)
            for key, name in given.items()
        }
        # An output is an input only if its earlier partitions are read.
        upstream = {key for key, each in deps.items() if key not in stock.keys or each.partition_mapping}
        found["deps"] = [each for key, each in deps.items() if key in upstream and key not in given]
        by_key = {spec.key: spec for spec in specs}
        found["internal_asset_deps"] = {
            name: {each.asset_key for each in by_key[key].deps} for name, key in keys.items()
        }
    found["partitions_def"] = stock.partitions_def
    found["outs"] = {
        name: dg.AssetOut.from_spec(
            stock.get_asset_spec(keys[name])
            .replace_attributes(deps=[])
            .merge_attributes(metadata=parts.marks(name)),
            is_required=False,
            io_manager_key=manager,
        )
        for name in parts.declared.outputs
    }
    return {name: value for name, value in found.items() if name not in ("group_name", "code_version")}
