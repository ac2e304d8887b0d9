"""A step's config: all of it enters the key, and all but its secrets is recorded for replay."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import dagster as dg
from pydantic_core import to_jsonable_python

from kfm_dagster.model.config_records import ENVIRONMENT, GIVEN, WITHHELD, hide
from kfm_dagster.model.errors import KfmError, UsageError
from kfm_dagster.model.keys import MAX_DEPTH, config_digests
from kfm_dagster.model.nesting import is_deeper
from kfm_dagster.model.secrets import holds_a_secret, names_a_secret
from kfm_dagster.plugin import internals

# Among its parts: no lasting Dagster instance has seen it.
UNSEEN = "kfm/unseen"
# Shorter values, such as "1" or "prod", are in the environment by chance.
_SHORTEST_SECRET = 8


def resolved(values: Any, config: object) -> Mapping[str, Any]:
    """`values` is Dagster's view, which lacks what default factories made. `config` is the body's object."""
    values = values if isinstance(values, Mapping) else {} if values is None else {"": values}
    for name, value in values.items():
        _refuse_deep({name: value}, f"config.{name}".rstrip("."))
    return {**(config.model_dump() if isinstance(config, dg.Config) else {}), **values}


def _refuse_deep(fields: Any, whose: str) -> None:
    if is_deeper(fields, MAX_DEPTH + 1):
        raise UsageError(f"{whose} nests deeper than {MAX_DEPTH} levels. Flatten it.")


def keyed(values: Any, config: object) -> Mapping[str, Any]:
    """Default factories of nested config show only in the object."""
    return {**resolved(values, config), **(config.model_dump() if isinstance(config, dg.Config) else {})}


def planned(
    assets: dg.AssetsDefinition, kind: type[dg.Config] | None, given: Mapping[str, Any]
) -> Mapping[str, Any]:
    """What `keyed` would be in a step, if `given` is the op's part of the run config."""
    values, errors = internals.op_config(assets, given)
    if errors:
        raise UsageError(problem(errors))
    try:
        return keyed(values, kind and internals.config_object(kind, values))
    except Exception as error:
        raise UsageError(f"The config is not valid: making it raised {type(error).__name__}.") from None


def is_default(assets: dg.AssetsDefinition, kind: type[dg.Config] | None, config: Mapping[str, Any]) -> bool:
    """Whether a run with no config of its own would have had this one, in this order."""
    with suppress(KfmError):
        default = planned(assets, kind, {})
        return config_digests(default) == config_digests(config) and repr(default) == repr(config)
    return False


def problem(errors: Sequence[Any]) -> str:
    """Dagster's own message quotes the values, which may be secrets."""
    found = [
        each.message
        if each.reason.name.startswith("MISSING")
        else f"{'.'.join(each.stack.levels)}: {each.reason.name.lower().replace('_', ' ')}."
        for each in errors
    ]
    return f"The config is not valid. {' '.join(found)} Give it with --config FILE."


def recorded(context: dg.AssetExecutionContext, config: object) -> Mapping[str, Any]:
    fields = type(config).model_fields if isinstance(config, dg.Config) else {}
    defaults = {
        name: {
            "env": field.default.env_var_name if isinstance(field.default, dg.EnvVar) else field.default.name
        }
        for name, field in fields.items()
        if type(field.default).__name__ in ("EnvVar", "IntEnvVar")
    }
    written: Any = context.run.run_config.get("ops", {})
    written = written.get(context.op_execution_context.op.name, {}).get("config")
    written = {**defaults, **written} if isinstance(written, Mapping) else {**defaults, "": written}
    hidden: Mapping[str, Any] = hide(
        "",
        to_jsonable_python(resolved(context.op_execution_context.op_config, config), serialize_unknown=True),
        written,
    )
    step = internals.step_of(context)
    assert step
    chosen = given_to(step)
    return {**hidden, GIVEN: chosen} if hidden or chosen else {}


def given_to(step: internals.StepInfo) -> dict[str, Any]:
    """What the step's run was given for it."""
    assert step.assets
    found = given_in(step.config, step.assets, step.job.resource_defs)
    for part, each in found.items():
        _refuse_deep(each, f"The config of the resource {part}" if part else "The config")
    # A job's own config may have been made from variables, whose values Dagster does not show.
    shown = set(_texts(step.run.run_config))
    hidden = {each for each in os.environ.values() if len(each) >= _SHORTEST_SECRET} - shown
    kept = {part: withheld("", each, hidden.__contains__) for part, each in found.items()}
    return {**kept, UNSEEN: True} if kept and step.instance.is_ephemeral else kept


def given_in(
    run_config: Mapping[str, Any], assets: dg.AssetsDefinition, resources: Mapping[str, dg.ResourceDefinition]
) -> dict[str, Any]:
    """The config of the asset's op under "", and that of its resources by key. Defaults are left out."""
    if not isinstance(op := assets.node_def, dg.OpDefinition):
        return {}
    stores = {assets.get_io_manager_key_for_asset_key(key) for key in assets.keys}
    parts = {"": (op.config_field, (run_config.get("ops") or {}).get(op.name))} | {
        key: (resources[key].config_field, (run_config.get("resources") or {}).get(key))
        for key in sorted((op.required_resource_keys - stores) & resources.keys())
    }
    found = {
        part: _beyond_defaults(field, (each or {}).get("config")) for part, (field, each) in parts.items()
    }
    return {part: each for part, each in found.items() if each not in (None, {})}


def _beyond_defaults(field: dg.Field | None, value: Any) -> Any:
    """`dg.RunConfig` and the Launchpad write defaults out, and those must follow the code."""

    def is_default(of: dg.Field | None, item: Any) -> bool:
        return (
            of is not None
            and of.default_provided
            and json.dumps(of.default_value, default=repr) == json.dumps(item, default=repr)
        )

    if field and isinstance(field.config_type, dg.Shape | dg.Permissive) and isinstance(value, Mapping):
        fields = field.config_type.fields
        return {name: item for name, item in value.items() if not is_default(fields.get(name), item)}
    return None if is_default(field, value) else value


def withheld(name: str, value: Any, also: Callable[[str], bool] = lambda _: False) -> Any:
    """Run config with a mark in place of each secret. The name of an EnvVar is none."""
    if isinstance(value, Mapping):
        if set(value) == {"env"} and isinstance(value["env"], str):
            return dict(value)
        secret = name if names_a_secret(name) else ""
        return {key: withheld(secret or str(key), item, also) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [withheld(name, item, also) for item in value]
    if isinstance(value, str) and (names_a_secret(name) or holds_a_secret(value) or also(value)):
        return {WITHHELD: True}
    # What is not JSON cannot be given again.
    return value if isinstance(value, str | int | float | None) else {WITHHELD: True}


def as_given(record: Any) -> Any:
    """A record that does not say what was given, as run config. Its text may have come from a variable."""
    if isinstance(record, Mapping):
        if ENVIRONMENT in record:
            return {"env": record[ENVIRONMENT]}
        return {key: as_given(item) for key, item in record.items()}
    if isinstance(record, list):
        return [as_given(item) for item in record]
    return {WITHHELD: True} if isinstance(record, str) else record


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
