"""A gate that runs Great Expectations."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kfm_dagster.gates.base import GateError, absent, gate_name, muted, table
from kfm_dagster.gates.checkpoints import InContext, has_suites, rules_at
from kfm_dagster.gates.suites import Rule, declared_rules
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Verdict

_ABOUT_NULLS = ("null", "to_exist")


class Expectations:
    """Checks a table against expectations: a list, a suite, a validation definition or a checkpoint.

    The last three may be given as the path to their JSON. `parameters` override the suites' own.
    """

    def __init__(
        self, expectations: Any, *, parameters: Mapping[str, Any] | None = None, name: str = "expectations"
    ) -> None:
        if not isinstance(parameters, Mapping | None):
            raise UsageError("The parameters of Expectations are a mapping from names to values.")
        self.name, self._parameters = gate_name(name), parameters or {}
        self._read: Callable[[], list[Rule]]
        if isinstance(expectations, str | os.PathLike):
            self._read = partial(rules_at, Path(expectations))
        elif has_suites(expectations):
            self._read = InContext(expectations).rules
        else:
            self._read = partial(declared_rules, expectations)
            self._read()

    def fingerprint(self) -> str:
        return sha256(json.dumps(["expectations", self._rules()], sort_keys=True, default=_as_text))

    def check(self, candidate: Candidate) -> Verdict:
        frame = table(candidate.value, self.name)
        rules = self._rules()
        failures = []
        if frame.empty:
            # A suite that allows an empty table speaks only for its own rules.
            allowing = {rule.get("suite") for rule in rules if _allows_no_rows(rule)}
            if unmet := [rule for rule in rules if rule.get("suite") not in allowing]:
                blocks = any(rule["severity"] == "critical" for rule in unmet)
                empty = Verdict(False, "the table has no rows to check", "reject" if blocks else "warn")
                if blocks or not allowing:
                    return empty
                failures, rules = [empty], [rule for rule in rules if rule not in unmet]
        failures += [
            replace(
                verdict,
                message=verdict.message + (f" (suite {rule['suite']})" if "suite" in rule else ""),
                action="reject" if rule["severity"] == "critical" else "warn",
            )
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

    def _rules(self) -> list[Rule]:
        rules = self._read()
        used = {name for each in rules for name in _parameter_names(each["kwargs"])}
        own = {name for each in rules for name in each["parameters"]}
        # A misspelt name would leave the suite's own value in force.
        if (unused := self._parameters.keys() - used) and (left := (used & own) - self._parameters.keys()):
            raise UsageError(
                f"No expectation uses the parameter {listed(sorted(map(str, unused)))}, and the suite's own "
                f"value of {listed(sorted(left))} would apply. Correct the name, or leave it out."
            )
        return [each | {"parameters": {**each["parameters"], **self._parameters}} for each in rules]


def _parameter_names(kwargs: Mapping[str, Any]) -> Iterator[str]:
    """`$PARAMETER` is a name, or a sum that has names in it."""
    for value in kwargs.values():
        if isinstance(value, dict) and "$PARAMETER" in value:
            text = str(value["$PARAMETER"])
            yield from (text, *re.findall(r"\w+", text))


def _as_text(value: Any) -> str:
    """A set's own order differs between processes, and an array's own text leaves items out."""
    if isinstance(value, set | frozenset):
        return repr(sorted(map(repr, value)))
    return repr(value.tolist() if hasattr(value, "tolist") else value)


def _allows_no_rows(rule: Rule) -> bool:
    least = rule["kwargs"].get("min_value", rule["kwargs"].get("value"))
    return bool(rule["type"].startswith("expect_table_row_count") and least == 0)


def _judge(rule: Rule, frame: Any) -> Verdict:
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


def _words(rule: Rule, columns: list[str]) -> str:
    """The rule in short. Sets and patterns are left out, since they tend to quote the data."""
    kind = rule["type"].removeprefix("expect_").removeprefix("column_").removeprefix("values_")
    words = " ".join([", ".join(map(str, columns)), *kind.replace("to_be_", "").split("_")]).strip()
    low, high = (_limit(rule["kwargs"].get(key)) for key in ("min_value", "max_value"))
    if low is not None and high is not None:
        return f"{words} {low} and {high}"
    if low is not None or high is not None:
        return words.removesuffix("between") + (f"at most {high}" if low is None else f"at least {low}")
    return words


def _limit(given: Any) -> Any:
    """A parameter is shown by its name, since its value may have been worked out from data."""
    return f"${given['$PARAMETER']}" if isinstance(given, dict) and "$PARAMETER" in given else given


def _validate(rule: Rule, frame: Any, words: str) -> tuple[bool, dict[str, Any]]:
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
