"""Sorting what a body gave by output."""

from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg

from kfm_dagster.model.errors import NoResult, UsageError
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Verdict
from kfm_dagster.plugin.declaration import Declaration
from kfm_dagster.plugin.steps.events import Given


def by_position(returned: Any, outputs: Sequence[str]) -> list[Any]:
    """The events that a body of several outputs amounts to, if it returned and did not yield."""
    items = (
        list(returned)
        if isinstance(returned, tuple)
        else [returned] * (len(outputs) if returned is None else 1)
    )
    events: list[Any] = [each for each in items if isinstance(each, dg.AssetCheckResult)]
    values = [each for each in items if not isinstance(each, dg.AssetCheckResult)]
    names = [*outputs, *(f"value {at + 1}" for at in range(len(outputs), len(values)))]
    for name, value in zip(names, values, strict=False):
        if isinstance(value, dg.Output) and value.output_name == "result":
            value = dg.Output(value.value, name, value.metadata, value.data_version, tags=value.tags)
        events.append(
            value if isinstance(value, dg.Output | dg.MaterializeResult) else dg.Output(value, name)
        )
    return events


class Gathered:
    """What a body has given so far. `others` are the events that are Dagster's to log."""

    def __init__(self, declared: Declaration, keys: Mapping[str, dg.AssetKey]) -> None:
        self._declared, self._names = declared, {key: name for name, key in keys.items()}
        self._body = declared.function.__name__
        self.results: set[str] = set()
        self.given = {name: Given() for name in declared.outputs}
        self.others: list[Any] = []

    def add(self, event: Any) -> str | None:
        """Gives the output's name, if the event is its result."""
        if isinstance(event, dg.Output | dg.MaterializeResult):
            return self._add_result(event)
        if isinstance(event, dg.AssetCheckResult):
            self._add_check(event, None)
        else:
            self.others.append(event)
        return None

    def finish(self, added: Mapping[Any, Mapping[str, Any]]) -> None:
        """`added` is the metadata that the body added through its context."""
        for output, metadata in added.items():
            given = self.given[self._name(output)].metadata
            given.update({**metadata, **given})
        outputs = self._declared.outputs
        if missing := [name for name, each in outputs.items() if each.required and name not in self.results]:
            raise self._not_once(f"gave none for {listed(missing)}" if len(outputs) > 1 else "gave 0")
        if not self.results:
            raise NoResult("The body gave no result, so nothing was published.")

    def verdicts(self, output: str) -> dict[str, Verdict]:
        found = {}
        for name, blocking in self._declared.outputs[output].own_checks.items():
            if result := self.given[output].check_results.get(name):
                blocks = blocking and result.severity is dg.AssetCheckSeverity.ERROR
                message = result.description or ("" if result.passed else "the body's own check failed")
                found[name] = Verdict(bool(result.passed), message, "reject" if blocks else "warn")
            elif blocking:
                found[name] = Verdict(False, "the body gave no result for this blocking check")
        return found

    def _name(self, output: str | dg.AssetKey | None) -> str:
        outputs = self._declared.outputs
        name = self._names.get(output, output.to_user_string()) if isinstance(output, dg.AssetKey) else output
        if len(outputs) == 1 and (name in (None, "result") or not self._declared.definition.output):
            return next(iter(outputs))
        if name is None or name not in outputs:
            what = (
                "something for no output in particular"
                if name in (None, "result")
                else f"the extra output {name}"
            )
            raise UsageError(
                f"{self._body} gave {what}, so nothing was published. "
                f"Give a result for each of {listed(list(outputs))}."
            )
        return name

    def _add_result(self, event: dg.Output[Any] | dg.MaterializeResult[Any]) -> str:
        name = self._name(event.output_name if isinstance(event, dg.Output) else event.asset_key)
        if name in self.results:
            raise self._not_once(f"gave 2 for {name}" if len(self.given) > 1 else "gave 2")
        self.results.add(name)
        self.given[name].metadata.update(event.metadata or {})
        self.given[name].tags.update(event.tags or {})
        for check in getattr(event, "check_results", ()):
            self._add_check(check, name)
        return name

    def _add_check(self, result: dg.AssetCheckResult, within: str | None) -> None:
        output = self._name(result.asset_key) if result.asset_key else within
        fitting = [
            (name, check)
            for name, each in self._declared.outputs.items()
            for check in each.own_checks
            if output in (None, name) and result.check_name in (None, check)
        ]
        if len(fitting) != 1:
            raise UsageError(
                f"The body gave a result for the check {result.check_name}, which is not in its check_specs, "
                "or needs an asset_key."
            )
        self.given[fitting[0][0]].check_results[fitting[0][1]] = result

    def _not_once(self, gave: str) -> UsageError:
        each = " for each output" if len(self.given) > 1 else ""
        return UsageError(
            f"A body must give one result{each}, and {self._body} {gave}. Nothing was published."
        )
