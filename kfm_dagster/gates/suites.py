"""Read the rules of a Great Expectations suite, from its objects or its JSON."""

from pathlib import Path
from typing import Any

from kfm_dagster.model.errors import UsageError

# An expectation's type, kwargs, severity and parameters.
Rule = dict[str, Any]

_COSMETIC = ("id", "meta", "notes", "description", "rendered_content", "result_format", "catch_exceptions")
# GX turns a set into a list, in an order that differs between processes.
_UNORDERED = ("value_set", "value_pairs_set", "column_set")


def saved_rules(suite: Any, path: Path) -> list[Rule]:
    """`suite` is the JSON that was read from `path`."""
    match suite:
        case {"expectations": [_, *_] as entries}:
            return [_rule(entry, suite.get("suite_parameters"), str(path)) for entry in entries]
    raise UsageError(f"{path} holds no expectations. Save a suite that has at least one.")


def declared_rules(source: Any) -> list[Rule]:
    """Of a suite, or of a list of expectations."""
    members = getattr(source, "expectations", source)
    if not isinstance(members, list | tuple) or not all(hasattr(each, "configuration") for each in members):
        raise UsageError(
            "Expectations takes a list of expectations, a suite, a validation definition, a checkpoint, "
            "or the path to the JSON of one of the last three."
        )
    if not members:
        raise UsageError("Expectations was given none, so it would pass anything. Add at least one.")
    parameters = getattr(source, "suite_parameters", None)
    return [_rule(_entry(member), parameters, "The suite") for member in members]


def _entry(expectation: Any) -> dict[str, Any]:
    configuration = expectation.configuration
    kwargs = dict(configuration.kwargs)
    if not type(expectation).__module__.startswith("great_expectations."):
        # A configuration leaves out defaults, which is where a user's subclass states its rule.
        kwargs = expectation.dict(exclude_none=True) | kwargs
    return {"type": configuration.type, "kwargs": kwargs, "severity": configuration.severity}


def _rule(entry: Any, parameters: Any, where: str) -> Rule:
    """The parts of an expectation that decide its answer."""
    match entry:
        case {"type": str(kind), "kwargs": dict(given)}:
            kwargs = {key: value for key, value in given.items() if key not in _COSMETIC}
        case {"expectation_type": _}:
            raise UsageError(
                f"{where} is in the format of Great Expectations 0.x. Save it with 1.x, "
                "in which expectation_type is named type."
            )
        case _:
            raise UsageError(f"{where} has an expectation that lacks its type or its kwargs. Add them.")
    for key in _UNORDERED:
        if isinstance(kwargs.get(key), list | set | tuple):
            kwargs[key] = sorted(kwargs[key], key=repr)
    severity = kwargs.pop("severity", None) or entry.get("severity") or "critical"
    severity = str(getattr(severity, "value", severity)).lower()
    if severity not in ("critical", "warning", "info"):
        raise UsageError(f"{where} has the severity {severity!r}. Use critical, warning or info.")
    return {"type": kind, "kwargs": kwargs, "severity": severity, "parameters": parameters or {}}
