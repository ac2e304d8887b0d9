"""The resources that a body takes, as reads: their own code and their settings."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING
from functools import partial
from typing import Any

import dagster as dg
from pydantic_core import to_jsonable_python

from kfm_dagster.engine.definition import Resource
from kfm_dagster.model.secrets import names_a_secret
from kfm_dagster.plugin import internals
from kfm_dagster.plugin.declaration import own_function
from kfm_dagster.versioning import home_of
from kfm_dagster.versioning.reads.reach import reach


def resources_of(
    assets: dg.AssetsDefinition,
    names: Collection[str],
    function: Any,
    given: Mapping[str, Any],
    instance: dg.DagsterInstance | None,
) -> dict[str, Resource]:
    """`given` is the run config's part for resources. Those that a resource needs count with it."""
    definitions, found = assets.resource_defs, {}
    waiting = sorted(names)
    for name in waiting:
        if name in definitions and name not in found:
            code, settings = list[Any](), dict[str, Any]()
            _gather(definitions[name], given.get(name) or {}, "", code, settings)
            waiting += sorted(definitions[name].required_resource_keys)
            reached = reach(code, own_function, home_of(function), key=name)
            if any(map(_prepares, code)):
                reached.texts.update(each for each in settings.values() if isinstance(each, str))
            found[name] = Resource(
                code=code,
                reach=reached,
                settings=None if MISSING in settings.values() else settings,
                open=partial(_opened, definitions, name, given, instance),
            )
    return found


def settings_of(definition: dg.ResourceDefinition | None, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """What a resource is, and its settings. None if they cannot be known without a run."""
    code, settings = list[Any](), dict[str, Any]()
    if definition:
        _gather(definition, given, "", code, settings)
    kinds = [getattr(each, "__qualname__", type(each).__qualname__) for each in code]
    return None if definition is None or MISSING in settings.values() else {**settings, "its kind": kinds}


def _prepares(maker: Any) -> bool:
    """Whether it has code that runs before any body is watched, and may read a file that a setting names."""
    own = [each for each in getattr(maker, "__mro__", ()) if not each.__module__.startswith("dagster")]
    hooks = {"setup_for_execution", "create_resource", "yield_for_execution"}
    return inspect.isfunction(maker) or any(hooks & vars(each).keys() for each in own)


def _gather(
    definition: dg.ResourceDefinition, given: Any, prefix: str, code: list[Any], settings: dict[str, Any]
) -> None:
    maker, values, nested = internals.resource_parts(definition, given)
    if getattr(maker, "__kfm_opaque__", False):
        return
    if isinstance(maker, str | int | float | dict | list):
        values = {"value": maker}
    else:
        code.append(maker)
    if values is MISSING:
        settings[prefix], values = MISSING, None
    fields = getattr(maker, "model_fields", {}) if isinstance(maker, type) else {}
    named = values if isinstance(values, Mapping) else {} if values is None else {"config": values}
    for name, value in named.items():
        # A library's new release may bring new settings, which must not repeat an effect.
        if name in fields and type(fields[name].default) is not dg.EnvVar and value == fields[name].default:
            continue
        if isinstance(value, str) and names_a_secret(name):
            continue
        settings[f"{prefix}{name}"] = to_jsonable_python(value, fallback=lambda each: type(each).__name__)
    for name, each in nested.items():
        _gather(each, {}, f"{prefix}{name}.", code, settings)


@contextmanager
def _opened(
    definitions: Mapping[str, dg.ResourceDefinition],
    name: str,
    given: Mapping[str, Any],
    instance: dg.DagsterInstance | None,
) -> Iterator[Any]:
    """A resource outside a step, for a probe."""
    needed = [name]
    for each in needed:
        needed += sorted(internals.needed_by(definitions[each], definitions) - {*needed})
    config = {each: given[each] for each in needed if each in given}
    with dg.build_resources({each: definitions[each] for each in needed}, instance, config) as built:
        yield getattr(built, name)
