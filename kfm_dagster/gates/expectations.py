"""A gate that runs Great Expectations."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kfm_dagster.gates.base import GateError, absent, gate_name, muted, read_json, table
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.records import Verdict

_COSMETIC = ("id", "meta", "notes", "description", "rendered_content", "result_format", "catch_exceptions")
# GX turns a set into a list, in an order that differs between processes.
_UNORDERED = ("value_set", "value_pairs_set", "column_set")
_ABOUT_NULLS = ("null", "to_exist")


class Expectations:
    """Checks a table against a list of expectations, a suite, or the path to a suite's JSON."""

    def __init__(self, expectations: Any, *, name: str = "expectations") -> None:
        self.name = gate_name(name)
        self._path = Path(expectations) if isinstance(expectations, str | os.PathLike) else None
        self._source = expectations
        if self._path is None:
            _declared(expectations)

    def fingerprint(self) -> str:
        return sha256(json.dumps(["expectations", self._rules()], sort_keys=True, default=repr))

    def check(self, candidate: Candidate) -> Verdict:
        frame = table(candidate.value, self.name)
        rules = self._rules()
        if frame.empty and not any(map(_allows_no_rows, rules)):
            blocks = any(rule["severity"] == "critical" for rule in rules)
            return Verdict(False, "the table has no rows to check", "reject" if blocks else "warn")
        failures = [
            replace(verdict, action="reject" if rule["severity"] == "critical" else "warn")
            for rule in rules
            if not (verdict := _judge(rule, frame)).passed
        ]
        if not failures:
            return Verdict(True, f"{len(frame)} rows meet {len(rules)} expectations")
        blocking = [each for each in failures if each.action == "reject"]
        warnings = [f"warning: {each.message}" for each in failures if each.action == "warn"]
        counts = [each.failed_rows for each in blocking or failures if each.failed_rows is not None]
        message = "; ".join([*(each.message for each in blocking), *warnings])
        return Verdict(False, message, "reject" if blocking else "warn", max(counts, default=None))

    def _rules(self) -> list[dict[str, Any]]:
        if self._path is None:
            return _declared(self._source)
        match read_json(self._path):
            case {"expectations": [_, *_] as entries} as suite:
                return [_rule(entry, suite.get("suite_parameters"), str(self._path)) for entry in entries]
        raise UsageError(f"{self._path} holds no expectations. Save a suite that has at least one.")


def _declared(source: Any) -> list[dict[str, Any]]:
    members = getattr(source, "expectations", source)
    if not isinstance(members, list | tuple) or not all(hasattr(each, "configuration") for each in members):
        raise UsageError("Expectations takes a list of expectations, a suite, or the path to a suite's JSON.")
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


def _rule(entry: Any, parameters: Any, where: str) -> dict[str, Any]:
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


def _allows_no_rows(rule: dict[str, Any]) -> bool:
    least = rule["kwargs"].get("min_value", rule["kwargs"].get("value"))
    return bool(rule["type"].startswith("expect_table_row_count") and least == 0)


def _judge(rule: dict[str, Any], frame: Any) -> Verdict:
    kwargs = rule["kwargs"]
    columns = [kwargs[key] for key in ("column", "column_A", "column_B") if kwargs.get(key) is not None]
    columns += kwargs.get("column_list", []) if not rule["type"].startswith("expect_table") else []
    words = _words(rule, columns)
    named = [*columns, *_condition_columns(kwargs.get("row_condition"))]
    if lacking := absent(frame, *named):
        return Verdict(False, f"{words} fails: {lacking}")
    if columns and not any(part in rule["type"] for part in _ABOUT_NULLS):
        if frame.empty:
            return Verdict(True)
        if blank := [name for name in columns if frame[name].isna().to_numpy().all()]:
            return Verdict(False, f"{words} fails: all {len(frame)} rows of {blank[0]} are null")
    if named and "column_index" not in kwargs:
        # GX matches names without regard to case, and would check YEAR when asked for year.
        folded = {str(name).casefold() for name in named}
        frame = frame.loc[:, [name in named or str(name).casefold() not in folded for name in frame.columns]]
        if sum(str(name).casefold() in folded for name in frame.columns) > len(folded):
            raise GateError(f"{words} cannot be checked: its columns' names differ only by case. Rename one.")
    passed, result = _validate(rule, frame, words)
    if passed:
        return Verdict(True)
    if not (count := result.get("unexpected_count")):
        return Verdict(False, f"the table of {len(frame)} rows fails {words}")
    return Verdict(False, f"{count} of {len(frame)} rows fail {words}", failed_rows=int(count))


def _condition_columns(node: Any) -> Iterator[str]:
    match node:
        case {"column": {"name": name}}:
            yield name
        case {"conditions": conditions}:
            for condition in conditions:
                yield from _condition_columns(condition)


def _words(rule: dict[str, Any], columns: list[str]) -> str:
    """The rule in short. Sets and patterns are left out, since they tend to quote the data."""
    kind = rule["type"].removeprefix("expect_").removeprefix("column_").removeprefix("values_")
    words = " ".join([", ".join(map(str, columns)), *kind.replace("to_be_", "").split("_")]).strip()
    low, high = rule["kwargs"].get("min_value"), rule["kwargs"].get("max_value")
    if low is not None and high is not None:
        return f"{words} {low} and {high}"
    if low is not None or high is not None:
        return words.removesuffix("between") + (f"at most {high}" if low is None else f"at least {low}")
    return words


def _validate(rule: dict[str, Any], frame: Any, words: str) -> tuple[bool, dict[str, Any]]:
    from great_expectations.core.batch import Batch
    from great_expectations.execution_engine import PandasExecutionEngine
    from great_expectations.expectations.expectation_configuration import ExpectationConfiguration
    from great_expectations.validator.validator import Validator

    try:
        with muted("great_expectations"):
            # Making a real context would replace the user's own, which GX keeps in a global.
            validator = Validator(
                PandasExecutionEngine(),
                batches=[Batch(data=frame.reset_index(drop=True))],
                data_context=SimpleNamespace(progress_bars={"globally": False}),
            )
            configuration = ExpectationConfiguration(type=rule["type"], kwargs=dict(rule["kwargs"]))
            configuration.process_suite_parameters(rule["parameters"])
            [outcome] = validator.graph_validate(
                [configuration.to_domain_obj().configuration],
                {"result_format": "BASIC", "catch_exceptions": False},
            )
    except Exception as error:
        # The error's own text may quote the data.
        raise _broken(words, type(error).__name__) from None
    if outcome.exception_info.get("raised_exception", bool(outcome.exception_info)):
        raise _broken(words, "a metric could not be computed")
    return bool(outcome.success), outcome.result


def _broken(words: str, cause: str) -> GateError:
    return GateError(
        f"Great Expectations could not check {words} ({cause}). "
        "Check the expectation's name and arguments, and that they suit the column's type."
    )
