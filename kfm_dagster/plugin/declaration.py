"""What `@kfm.asset` leaves on a Dagster asset, and how any asset is read as a dataset."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import dagster as dg
from pydantic_core import to_jsonable_python

from kfm_dagster.engine.definition import CHECK_SPECS, COLUMNS, OUTPUT, TIME_WINDOWS, Definition
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.labels import Label, Protection, union
from kfm_dagster.plugin.dimensions import source_for
from kfm_dagster.plugin.internals import function_of

# Keys of an asset's metadata. They stay readable where only the asset's spec is at hand.
DATASET_ID = "kfm/dataset_id"
DATASET_VERSION = "kfm/dataset_version"
CARE_LABEL = "kfm/care_label"
SOVEREIGNTY = "kfm/sovereignty"
COPY_TO = "kfm/copy_to"
# On an input: hand the step a promise of the value, not the value.
LAZY = "kfm/lazy"

ATTRIBUTE = "kfm_declaration"


@dataclass(frozen=True, kw_only=True)
class Output:
    """`definition` lacks what only the final asset can say: its key, group and description."""

    definition: Definition
    kind: dg.DagsterType
    required: bool
    # The checks that the body makes itself, and whether each blocks.
    own_checks: Mapping[str, bool]


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """`outputs` are by the op's names for them, in the order in which a body returns them."""

    # The code version leaves out another asset's code. If the body calls that asset, its code is a read.
    __kfm_opaque__ = True

    function: Callable[..., Any]
    # Dagster's own decorator, with the arguments that were given for it.
    stock: Callable[[Callable[..., Any]], dg.AssetsDefinition]
    outputs: Mapping[str, Output]
    io_manager_key: str
    context_argument: str | None
    wants_op_context: bool
    step_argument: str | None
    config_type: type[dg.Config] | None
    input_types: Mapping[str, dg.DagsterType]
    resource_keys: Collection[str]

    @property
    def definition(self) -> Definition:
        """For what all the outputs share, such as their source."""
        return next(iter(self.outputs.values())).definition


def declaration_of(assets: dg.AssetsDefinition) -> Declaration | None:
    return getattr(function_of(assets), ATTRIBUTE, None)


def output_name(assets: dg.AssetsDefinition, key: dg.AssetKey) -> str:
    return next(name for name, each in assets.node_keys_by_output_name.items() if each == key)


def output_of(assets: dg.AssetsDefinition, key: dg.AssetKey) -> Output | None:
    declared = declaration_of(assets)
    return declared.outputs[output_name(assets, key)] if declared else None


def own_function(value: Any) -> Any:
    """The function that runs when an asset or an op is called directly. None for any other value."""
    if not issubclass(type(value), dg.AssetsDefinition | dg.OpDefinition):
        return None
    function = function_of(value)
    declared = getattr(function, ATTRIBUTE, None)
    return declared.function if declared else function


def definition_of(assets: dg.AssetsDefinition, spec: dg.AssetSpec) -> Definition:
    declared, output = declaration_of(assets), output_of(assets, spec.key)
    plain = Definition(dataset="", plain=True, find_code_version=lambda: spec.code_version or "")
    return replace(
        output.definition if output else plain,
        dataset=dataset_id(spec.key, spec.metadata),
        source=source_for(output.definition.source, spec.partitions_def) if output else None,
        pipeline=spec.group_name or "default",
        description=spec.description or "",
        settings=_settings(assets, output, spec) if output else {},
        shown=shown(spec) if declared and declared.context_argument else {},
    )


def shown(spec: dg.AssetSpec) -> dict[str, Any]:
    """What a body can see of its own asset, through the context."""
    ours = ("kfm/", "dagster/")
    given = {name: value for name, value in spec.metadata.items() if not name.startswith(ours)}
    plain = to_jsonable_python(given, fallback=_as_text)
    return {
        "metadata": plain,
        "tags": {name: each for name, each in spec.tags.items() if not name.startswith(ours)},
    }


def _as_text(value: Any) -> str:
    return dg.serialize_value(value) if isinstance(value, dg.MetadataValue) else type(value).__name__  # type: ignore[arg-type]


def _settings(assets: dg.AssetsDefinition, output: Output, spec: dg.AssetSpec) -> dict[str, Any]:
    """The parts of the decorator that change what a body does or must report, and so enter the key."""
    dimensions = [each.partitions_def for each in getattr(spec.partitions_def, "partitions_defs", ())]
    windows = [
        [each.cron_schedule, each.timezone]
        for each in dimensions or [spec.partitions_def]
        if isinstance(each, dg.TimeWindowPartitionsDefinition)
    ]
    name, names = output.definition.output, [each.name for each in assets.op.output_defs]
    found = {
        TIME_WINDOWS: windows,
        CHECK_SPECS: dict(output.own_checks),
        # A body gives its outputs by name or by position.
        OUTPUT: [name, names.index(name)] if name else None,
        COLUMNS: {
            each.name: chosen for each in assets.op.input_defs if (chosen := columns_in(each.metadata))
        },
    }
    return {name: value for name, value in found.items() if value}


def columns_in(metadata: Mapping[str, Any] | None) -> list[str] | None:
    """The columns that an input asks for, as it would ask a warehouse's IO manager."""
    value = (metadata or {}).get("columns")
    value = value.value if isinstance(value, dg.MetadataValue) else value
    return [str(each) for each in value] if isinstance(value, list | tuple) else None


def dataset_id(key: dg.AssetKey, metadata: Mapping[str, Any] | None) -> str:
    return text(metadata, DATASET_ID) or key.to_user_string()


def protection_metadata(protection: Protection) -> dict[str, str]:
    found = {CARE_LABEL: str(protection.label or ""), SOVEREIGNTY: "\n".join(protection.sovereignty)}
    return {name: value for name, value in found.items() if value}


def protection_in(metadata: Mapping[str, Any] | None) -> Protection:
    label = text(metadata, CARE_LABEL)
    if label and label not in list(Label):
        raise UsageError(f"{CARE_LABEL} {label!r} is unknown. Use one of: {', '.join(Label)}.")
    return Protection(Label(label) if label else None, union([text(metadata, SOVEREIGNTY).splitlines()]))


def text(metadata: Mapping[str, Any] | None, name: str) -> str:
    value = (metadata or {}).get(name)
    return str((value.value if isinstance(value, dg.MetadataValue) else value) or "")
