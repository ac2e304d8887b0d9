"""The events that tell Dagster how one output of a step ended."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.replay import REPLAY
from kfm_dagster.engine.work import Definition, Result
from kfm_dagster.model.errors import NoResult
from kfm_dagster.model.records import Check, Outcome, Slot
from kfm_dagster.plugin.event_log import CHECKSUM
from kfm_dagster.plugin.steps import metadata, reporting
from kfm_dagster.plugin.steps.plain import AlreadyPublished

_SAID = ("passed", "metadata", "severity", "description")


@dataclass(frozen=True)
class Given:
    """What a body gave for one output beside its value, as it gave it."""

    metadata: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    check_results: dict[str, dg.AssetCheckResult] = field(default_factory=dict)


@dataclass(frozen=True)
class Events:
    """`output` is the op's name for the asset `key`."""

    engine: Engine
    context: dg.AssetExecutionContext
    key: dg.AssetKey
    output: str
    definition: Definition

    def of_results(self, results: Sequence[Result], given: Mapping[str, Given]) -> Iterator[Any]:
        """`given` is by partition, for the bodies that ran. The caller raises any failure."""
        served = [each for each in results if each.attempt.outcome.ok and each.head and each.error is None]
        failed = [each for each in results if not each.attempt.outcome.ok]
        for result in results:
            if result.attempt.outcome is Outcome.REVOKED or isinstance(result.error, NoResult):
                self.context.log.warning(f"{result.attempt.slot}: {result.attempt.reason}")
        only = given.get(results[0].attempt.slot.partition, Given()) if len(results) == 1 else Given()
        if len(served) == len(results):
            shown = metadata.of_step(self.engine, results)
            ours = {name: value for name, value in shown.items() if name.startswith("kfm/")}
            self.context.set_data_version(
                self.key, dg.DataVersion(metadata.data_version(results) or shown[CHECKSUM])
            )
            yield dg.Output(
                AlreadyPublished(self.definition.dataset),
                self.output,
                metadata={**shown, **only.metadata, **ours},
                tags=only.tags or None,
            )
        else:
            yield from (reporting.materialization(self.engine, self.key, each) for each in served)
            if served and not failed:
                # Without an output, Dagster would skip the readers of all the range's slots.
                yield dg.Output(AlreadyPublished(self.definition.dataset, reported=True), self.output)
        judged = [
            (
                each.attempt.slot,
                each.head.artifact.checksum if each.head and each.head.artifact else None,
                check,
            )
            for each in results
            for check in each.checks
        ]
        yield from self.of_checks(judged, only.check_results, failing=bool(failed))

    def of_checks(
        self,
        judged: Iterable[tuple[Slot, str | None, Check]],
        own: Mapping[str, dg.AssetCheckResult],
        *,
        failing: bool,
    ) -> Iterator[Any]:
        chosen = self.context.selected_asset_check_keys
        selected = {check.name for check in chosen if check.asset_key == self.key}
        for name, ours in reporting.check_results(judged):
            result = own.get(name, ours)
            said: dict[str, Any] = {each: getattr(result, each) for each in _SAID}
            # Dagster ties a result to the partition's last good materialization, and hides it if that is not
            # the asset's latest. And a replay has no spec, which would show as skipped after every other run.
            if name == REPLAY or (failing and name in selected):
                yield dg.AssetCheckEvaluation(self.key, name, **said)
            elif name in selected:
                yield dg.AssetCheckResult(asset_key=self.key, check_name=name, **said)
