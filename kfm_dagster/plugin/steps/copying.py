"""Handing a head to another IO manager, as Dagster would hand it an output."""

from collections.abc import Mapping
from typing import Any

import dagster as dg

from kfm_dagster.model.errors import UsageError
from kfm_dagster.plugin import internals
from kfm_dagster.plugin.steps import warehouse
from kfm_dagster.plugin.windows import typed_key


def require_io_manager(context: dg.AssetExecutionContext, key: dg.AssetKey, resource: str) -> None:
    if not isinstance(found := getattr(context.resources, resource), dg.IOManager):
        raise UsageError(
            f"copy_to of {key.to_user_string()} names the resource {resource}, which is a "
            f"{type(found).__name__}. Give it the key of an IO manager."
        )


def copy(
    context: dg.AssetExecutionContext,
    spec: dg.AssetSpec,
    output: str,
    resource: str,
    partition: str,
    value: Any,
) -> None:
    definitions = context.assets_def.resource_defs
    configured: Mapping[str, Any] = context.run.run_config.get("resources") or {}  # type: ignore[assignment]
    definition = definitions[resource]
    _, settings, _ = internals.resource_parts(definition, configured.get(resource) or {})
    with (
        internals.partitions_of(context.instance),
        dg.build_output_context(
            step_key=context.op_execution_context.op.name,
            name=output,
            definition_metadata=spec.metadata,
            run_id=context.run.run_id,
            dagster_type=dg.PythonObjectDagsterType(type(value)),
            resource_config=settings if isinstance(settings, Mapping) else None,
            resources={name: getattr(context.resources, name) for name in definition.required_resource_keys},
            op_def=context.op_def,
            asset_key=spec.key,
            partition_key=typed_key(spec.partitions_def, partition) if partition else None,
            asset_partitions_def=spec.partitions_def,
            instance=context.instance,
            asset_spec=spec,
        ) as given,
    ):
        manager = getattr(context.resources, resource)
        with warehouse.guarded(manager, given, spec, value) as fitted:
            # An IO manager may yield events, and then does its work only as they are asked for.
            list(manager.handle_output(given, fitted) or ())
