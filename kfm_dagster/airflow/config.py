"""A task's arguments that are not inputs. All of them enter the key, and all but secrets are recorded."""

from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from datetime import date
from typing import Any

from airflow.sdk import ObjectStoragePath
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from kfm_dagster.airflow.declaration import CONFIG, Declaration
from kfm_dagster.airflow.internals import is_masked
from kfm_dagster.model.config_records import hide, restored
from kfm_dagster.model.errors import UsageError


def completed(declared: Declaration, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with `config` made into the model that the function asks for."""
    kind, given = declared.config_type, arguments.get(CONFIG)
    if kind is None or isinstance(given, kind):
        return dict(arguments)
    if given is None and isinstance(default := declared.parameters[CONFIG].default, kind):
        return {**arguments, CONFIG: default}
    try:
        return {**arguments, CONFIG: kind.model_validate(given or {})}
    except ValidationError as error:
        # Its own message quotes the values.
        fields = ", ".join(".".join(map(str, each["loc"])) or CONFIG for each in error.errors())
    raise UsageError(f"The config of {declared.stand_in.__name__} is not valid. Check: {fields}.")


def keyed(declared: Declaration, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Each argument is a field. So is each field of one that is named `config`, as under Dagster."""
    found = {name: _plain(value) for name, value in arguments.items()}
    if not _spreads(declared, found):
        return found
    given = found.pop(CONFIG)
    return found | (dict(given) if isinstance(given, Mapping) else {"": given})


def _spreads(declared: Declaration, found: Mapping[str, Any]) -> bool:
    """Not if two different calls would then have one key."""
    if (given := found.get(CONFIG)) is None or CONFIG not in declared.parameters:
        return False
    if not isinstance(given, Mapping):
        return True
    own = declared.parameters[CONFIG]
    clashes = any(not isinstance(each, str) or each in (*found, "") for each in given)
    optional = {name for name, each in declared.parameters.items() if each.default is not each.empty}
    return not (clashes or optional & given.keys()) and bool(given or own.default is own.empty)


def _plain(value: Any) -> Any:
    if isinstance(value, ObjectStoragePath):
        return str(value)
    if isinstance(value, BaseModel):
        return value.model_dump()
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value


def recorded(config: Mapping[str, Any]) -> dict[str, Any]:
    return dict(
        hide("", to_jsonable_python(config, serialize_unknown=True, bytes_mode="hex"), also=is_masked)
    )


def replayed(
    declared: Declaration, arguments: Mapping[str, Any], record: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments as they were recorded. Today's give the types, and the secrets."""
    plain = {name: _plain(value) for name, value in arguments.items()}
    today = to_jsonable_python(keyed(declared, arguments), serialize_unknown=True, bytes_mode="hex")
    then = restored(record, today)
    if then == today:
        return dict(arguments)
    if _spreads(declared, plain):
        fields = {name: then.pop(name) for name in list(then) if name not in arguments}
        then[CONFIG] = fields.get("", fields)
    return {
        name: arguments[name] if name in today and today[name] == value else _like(arguments.get(name), value)
        for name, value in then.items()
    }


def _like(today: Any, value: Any) -> Any:
    if isinstance(today, date) and isinstance(value, str):
        return type(today).fromisoformat(value)
    if isinstance(today, ObjectStoragePath) and isinstance(value, str):
        return ObjectStoragePath(value)
    if value is None or isinstance(today, str | int | float | list | dict | None):
        return value
    return TypeAdapter(type(today)).validate_python(value)
