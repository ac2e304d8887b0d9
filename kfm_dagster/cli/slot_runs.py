"""Launching one Dagster run in this process, and reading how each of its slots ended."""

import logging
import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from typing import Any

import click
import dagster as dg

from kfm_dagster.cli.interrupts import Interrupts
from kfm_dagster.cli.output import printable
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine import configs
from kfm_dagster.engine.outcome import duplicate
from kfm_dagster.engine.plan import Plan
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.config_records import restored
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.plugin import tags
from kfm_dagster.plugin.carrying import Given, with_carried
from kfm_dagster.plugin.checks.ordering import check_selection
from kfm_dagster.plugin.internals import RANGE_END, RANGE_START, on_event
from kfm_dagster.plugin.steps import config

SKIPPED = "skipped"
# The outcome of an asset on another IO manager.
MATERIALIZED = "materialized"


@dataclass(frozen=True, slots=True, kw_only=True)
class Ending:
    """How a slot ended. `error` is what Dagster caught, where `reason` only names its type."""

    dataset: str
    partition: str = ""
    outcome: str
    reason: str
    ok: bool
    body_ran: bool = False
    checksum: str | None = None
    run_id: str | None = None
    warnings: tuple[str, ...] = ()
    error: str | None = None

    @property
    def slot(self) -> Slot:
        return Slot(self.dataset, self.partition)


def failed(slot: Slot, reason: str, outcome: str = Outcome.FAILED) -> Ending:
    return Ending(dataset=slot.dataset, partition=slot.partition, outcome=outcome, reason=reason, ok=False)


def current(plan: Plan) -> Ending:
    """The ending that a step would have given a current slot."""
    assert plan.state.artifact
    ending = failed(plan.slot, duplicate(plan), Outcome.DUPLICATE)
    return replace(ending, ok=True, checksum=plan.state.artifact.checksum, warnings=_warnings(plan.state))


def _recorded(attempt: Attempt, state: SlotState) -> Ending:
    ok, ending = attempt.outcome.ok, failed(attempt.slot, attempt.reason, attempt.outcome)
    copied = state.copied
    if ok and not attempt.body_ran and copied and copied.ended and copied.run.id == attempt.run_id:
        ending = replace(ending, reason=f"{ending.reason} Its copy in {copied.to} was brought up to date.")
    return replace(
        ending,
        ok=ok,
        body_ran=attempt.body_ran,
        checksum=attempt.checksum,
        warnings=_warnings(state) if ok else (),
    )


def _warnings(state: SlotState) -> tuple[str, ...]:
    return tuple(
        f"{each.gate}: {verbatim(each.verdict.message)}" for each in state.checks if each.fails("warn")
    )


@dataclass(frozen=True)
class Launcher:
    """`run_config` is Dagster's, for all the assets. Each run takes the part that concerns it."""

    workspace: Workspace
    tags: Mapping[str, str] = field(default_factory=dict)
    run_config: Mapping[str, Any] = field(default_factory=dict)
    verbose: bool = False
    interrupts: Interrupts = field(default_factory=Interrupts)

    def launch(
        self, key: dg.AssetKey, partitions: Sequence[str], carried: Given | None = None
    ) -> list[Ending]:
        """`partitions` are consecutive. `carried` is config beside the command's own."""
        self.interrupts.check()
        graph = self.workspace.dagster.project.graph
        if carried:
            run_config = with_carried(self.run_config, graph.assets(key).node_def.name, carried)
            return replace(self, run_config=run_config).launch(key, partitions)
        wanted = [
            Slot(graph.dataset(each), name)
            for each in self.workspace.dagster.project.graph.inseparable(key)
            for name in partitions
        ]
        given = self.run_config.get("ops", {}).get(graph.assets(key).node_def.name)
        try:
            try:
                result = self._execute(key, partitions, given)
            except dg.DagsterInvalidConfigError:
                if tags.REPLAY not in self.tags:
                    raise
                result = self._execute(key, partitions, self._recorded(wanted[0], given))
        except dg.DagsterInvalidConfigError as error:
            return [failed(slot, config.problem(error.errors)) for slot in wanted]
        for entry in self.workspace.instance.all_logs(result.run_id):
            if entry.level == logging.WARNING and not entry.is_dagster_event and not self.verbose:
                click.echo(f"Warning: {printable(entry.user_message)}", err=True)
        return self._endings(result, wanted)

    def _execute(self, key: dg.AssetKey, partitions: Sequence[str], op: Any) -> dg.ExecuteInProcessResult:
        job = self.workspace.definitions.resolve_implicit_global_asset_job_def()
        quiet = {"console": {"config": {"log_level": "INFO" if self.verbose else "CRITICAL"}}}
        graph, given = self.workspace.dagster.project.graph, self.run_config.get("ops", {})
        checks = {
            check.definition.node_def.name for each in graph.inseparable(key) for check in graph.checks(each)
        }
        ops = {name: given[name] for name in checks & given.keys()}
        run_config = {
            **({"loggers": quiet} if "console" in job.loggers else {}),
            **{name: part for name, part in self.run_config.items() if name != "execution"},
            "ops": ops | ({graph.assets(key).node_def.name: op} if op else {}),
        }
        keys = graph.inseparable(key)
        if (chosen := check_selection(graph, keys)) is not None:
            job = job.get_subset(asset_selection=set(keys), asset_check_selection=set(chosen))
        span = {RANGE_START: partitions[0], RANGE_END: partitions[-1]} if len(partitions) > 1 else {}
        run_id = str(uuid.uuid4())
        on_event(self.workspace.instance, run_id, self._retry_nothing_after_a_signal)
        # What a body prints must not land in the JSON.
        with redirect_stdout(sys.stderr):
            return job.execute_in_process(
                run_config=run_config,
                instance=self.workspace.instance,
                partition_key=None if span else partitions[0] or None,
                asset_selection=keys if chosen is None else None,
                tags={**self.tags, **span},
                raise_on_error=False,
                run_id=run_id,
            )

    def _retry_nothing_after_a_signal(self, entry: dg.EventLogEntry) -> None:
        if entry.dagster_event_type is dg.DagsterEventType.STEP_UP_FOR_RETRY:
            self.interrupts.check()

    def _recorded(self, slot: Slot, given: Any) -> dict[str, Any]:
        """Config that Dagster accepts. The step itself replays each slot with that slot's own."""
        engine = self.workspace.engine
        operation = versions.operation(engine, versions.state(engine, slot).head)
        today = (given or {}).get("config")
        record = configs.of(engine, operation) if operation else {}
        return {"config": restored(record.get("", record), today)}

    def _endings(self, result: dg.ExecuteInProcessResult, wanted: Sequence[Slot]) -> list[Ending]:
        found = versions.attempts_of_run(self.workspace.engine, result.run_id)
        endings = [
            _recorded(*found[each]) if each in found else self._unrecorded(result, each) for each in wanted
        ]
        endings = [replace(each, run_id=result.run_id) for each in endings]
        if result.success:
            return endings
        # Dagster keeps one error for a step: that of its first slot whose body raised one.
        raised = (at for at, each in enumerate(wanted) if each not in found or found[each][0].error_withheld)
        index = next((at for at in raised if not endings[at].ok), None)
        if all(each.ok for each in endings):
            index, endings[0] = (
                0,
                replace(endings[0], ok=False, reason=f"{endings[0].reason} Then the run failed."),
            )
        if index is not None:
            endings[index] = replace(endings[index], error=_error(result))
        return endings

    def _unrecorded(self, result: dg.ExecuteInProcessResult, slot: Slot) -> Ending:
        graph = self.workspace.dagster.project.graph
        events = result.get_asset_materialization_events()
        if slot.dataset in {graph.dataset(each.materialization.asset_key) for each in events}:
            return replace(failed(slot, "Dagster ran it.", MATERIALIZED), ok=True, body_ran=True)
        if result.success:
            return replace(failed(slot, "The body gave no result.", SKIPPED), ok=True, body_ran=True)
        return failed(slot, "The run failed.")


def _error(result: dg.ExecuteInProcessResult) -> str | None:
    failures = [
        event for event in result.all_events if event.is_step_failure or event.is_resource_init_failure
    ]
    error = getattr(failures[0].event_specific_data, "error", None) if failures else None
    while error and error.cause and error.cls_name.startswith(("Dagster", "RetryRequested")):
        error = error.cause
    if error is None:
        return None
    own = [frame for frame in error.stack if "site-packages" not in frame] or error.stack
    if error.cls_name == "Failure":
        return str(error.message).partition(": ")[2].rstrip()
    ours = error.message.startswith("kfm_dagster.")
    return (str if ours else verbatim)("".join([error.message, *own[-1:]]).rstrip())
