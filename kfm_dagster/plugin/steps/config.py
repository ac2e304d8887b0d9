"""A step's config: all of it enters the key, and all but its secrets is recorded for replay."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import dagster as dg
from pydantic_core import to_jsonable_python

from kfm_dagster.model.errors import KfmError, UsageError
from kfm_dagster.model.keys import config_digests
from kfm_dagster.model.secrets import holds_a_secret, names_a_secret
from kfm_dagster.plugin import internals

_ENVIRONMENT, _WITHHELD = "kfm/env", "kfm/withheld"


def resolved(values: Any, config: object) -> Mapping[str, Any]:
    """`values` is Dagster's view, which lacks what default factories made. `config` is the body's object."""
    values = values if isinstance(values, Mapping) else {} if values is None else {"": values}
    return {**(config.model_dump() if isinstance(config, dg.Config) else {}), **values}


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
    hidden: Mapping[str, Any] = _hide(
        "",
        to_jsonable_python(resolved(context.op_execution_context.op_config, config), serialize_unknown=True),
        written,
    )
    return hidden


def _hide(name: str, value: Any, written: Any) -> Any:
    if isinstance(written, Mapping) and set(written) == {"env"} and not isinstance(value, dict):
        return {_ENVIRONMENT: written["env"], "text": isinstance(value, str)}
    if isinstance(value, dict):
        given = written if isinstance(written, Mapping) else {}
        secret = name if names_a_secret(name) else ""
        return {key: _hide(secret or key, item, given.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        items = written if isinstance(written, list) and len(written) == len(value) else [None] * len(value)
        return [_hide(name, *pair) for pair in zip(value, items, strict=True)]
    if isinstance(value, str) and (names_a_secret(name) or holds_a_secret(value)):
        return {_WITHHELD: True}
    return value


def restored(record: Any, today: Any) -> Any:
    """The recorded config, with its secrets taken from the environment and from today's config."""
    if isinstance(record, list):
        items = today if isinstance(today, list) and len(today) == len(record) else [None] * len(record)
        return [restored(*pair) for pair in zip(record, items, strict=True)]
    if not isinstance(record, Mapping):
        return record
    if _ENVIRONMENT in record and (value := os.environ.get(record[_ENVIRONMENT])) is not None:
        return value if record["text"] else int(value) if value.lstrip("-").isdigit() else bool(value)
    if _ENVIRONMENT in record or _WITHHELD in record:
        return today
    given = today if isinstance(today, Mapping) else {}
    return {key: restored(item, given.get(key)) for key, item in record.items()}
