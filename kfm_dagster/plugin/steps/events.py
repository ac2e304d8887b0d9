"""The events that tell Dagster how one output of a step ended."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.queries.pages import Judged
from kfm_dagster.engine.replay import REPLAY
from kfm_dagster.engine.work import Result
from kfm_dagster.model.errors import NoResult, Outage
from kfm_dagster.model.records import Check, Outcome, Slot
from kfm_dagster.plugin import bulk_events, internals
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.steps import checks, materializations, metadata
from kfm_dagster.plugin.steps.plain import AlreadyPublished
from kfm_dagster.plugin.steps.provenance import Provenance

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
        yield from self._materializations(served, results, given)
        if served and len(results) > 1 and not failed:
            # Without an output, Dagster would skip the readers of all the range's slots.
            value = AlreadyPublished(self.definition.dataset, reported=True)
            yield dg.Output(value, self.output, metadata=metadata.of_range(results))
        judged = [
            (
                each.attempt.slot,
                each.head.artifact.checksum if each.head and each.head.artifact else None,
                check,
            )
            for each in results
            for check in each.checks
        ]
        only = given.get(results[0].attempt.slot.partition, Given()) if len(results) == 1 else Given()
        yield from self.of_checks(judged, only.check_results, failing=bool(failed))

    @cached_property
    def _graph(self) -> Graph:
        return Graph.of_job(self.context.job_def)

    def _materializations(
        self, served: Sequence[Result], results: Sequence[Result], given: Mapping[str, Given]
    ) -> Iterator[Any]:
        """An Output would give all the slots of a range one data version, so each has an event of its own."""
        context, spec, summary = self.context, self._graph.spec(self.key), metadata.of_range(results)
        slots = metadata.of_slots(self.engine, served)
        for line in metadata.warnings(served, slots):
            context.log.warning(line)
        provenance = Provenance(self._graph, context.instance, self.key, self._report_read)
        code = spec.code_version or context.run.run_id
        # A slot that reads an earlier one of its own asset points at that one's event.
        size = 1 if self.key in self._graph.parents(self.key) else len(served) or 1
        for start in range(0, len(served), size):
            batch, events = served[start : start + size], []
            inputs = provenance.of([each.operation for each in batch if each.operation])
            for result, shown, read in zip(batch, slots[start : start + size], inputs, strict=True):
                said = given.get(result.attempt.slot.partition, Given())
                ours = {name: value for name, value in shown.items() if name.startswith("kfm/")}
                whole = {**shown, **said.metadata, **ours, **summary}
                if len(results) == 1:
                    context.set_data_version(self.key, dg.DataVersion(metadata.data_version(result)))
                    value = AlreadyPublished(self.definition.dataset)
                    yield dg.Output(value, self.output, metadata=whole, tags=said.tags | read)
                else:
                    tags = said.tags | materializations.version_tags(result, code) | read
                    events.append(materializations.materialization(spec, result.attempt.slot, whole, tags))
            with bulk_events.batched(context.instance):
                logged = list(internals.in_one_batch(context, events))
            yield from logged

    def _report_read(self, parent: dg.AssetKey, slots: Collection[Slot]) -> None:
        if self._graph.io_manager_key(parent) == self._graph.io_manager_key(self.key):
            # The step's own result is committed, and must be reported whatever has failed since.
            with suppress(Outage):
                materializations.report_read(self.engine, self._graph, self.context.instance, parent, slots)

    def of_checks(
        self,
        judged: Iterable[tuple[Slot, str | None, Check]],
        own: Mapping[str, dg.AssetCheckResult],
        *,
        failing: bool,
    ) -> Iterator[Any]:
        """`judged` has each check with its slot and the checksum of that slot's head."""
        instance, verdicts = self.context.instance, [Judged(*each) for each in judged]
        chosen = self.context.selected_asset_check_keys
        selected = {check.name for check in chosen if check.asset_key == self.key}
        for name, found in checks.by_gate(verdicts).items():
            result = own.get(name, checks.result_of(found, self._graph, self.key))
            # Dagster ties a result to the partition's last good materialization, and hides it if that is not
            # the asset's latest. And a replay has no spec, which would show as skipped after every other run.
            if name == REPLAY or (failing and name in selected):
                yield checks.evaluation(
                    self.key, name, result, checks.latest_materialization(instance, self.key)
                )
            elif name in selected:
                said: dict[str, Any] = {each: getattr(result, each) for each in _SAID}
                yield dg.AssetCheckResult(asset_key=self.key, check_name=name, **said)
        if verdicts:
            # What an outage leaves undone here, the heads sensor does.
            with suppress(Outage):
                checks.correct(self.engine, self._graph, instance, self.key, verdicts)
