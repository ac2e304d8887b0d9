"""Launching one Dagster run in this process, and reading how each of its slots ended."""

import logging
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from typing import Any

import click
import dagster as dg

from kfm_dagster.cli.output import printable
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.ledger import attempts, history, slots
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.plugin import tags
from kfm_dagster.plugin.steps import config

SKIPPED = "skipped"
# The outcome of an asset on another IO manager.
MATERIALIZED = "materialized"
_RANGE = ("dagster/asset_partition_range_start", "dagster/asset_partition_range_end")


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


@dataclass(frozen=True)
class Launcher:
    """`run_config` is Dagster's, for all the assets. Each run takes the part that concerns it."""

    workspace: Workspace
    tags: Mapping[str, str] = field(default_factory=dict)
    run_config: Mapping[str, Any] = field(default_factory=dict)
    verbose: bool = False

    def __post_init__(self) -> None:
        project = self.workspace.project
        names = {project.graph.assets(key).node_def.name for key in project.graph.materializable()}
        if unknown := sorted(set(self.run_config.get("ops", ())) - names):
            raise UsageError(f"The config names the op {unknown[0]}. There is: {', '.join(sorted(names))}.")
        if project.io_manager_key in self.run_config.get("resources", ()):
            raise UsageError(f"Configure {project.io_manager_key} in the definitions, not in the run config.")

    def launch(self, key: dg.AssetKey, partitions: Sequence[str]) -> list[Ending]:
        """`partitions` are consecutive."""
        graph = self.workspace.project.graph
        wanted = [
            Slot(graph.dataset(each), name)
            for each in self.workspace.project.graph.inseparable(key)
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
            return [failed(slot, _config_problem(error)) for slot in wanted]
        for entry in self.workspace.instance.all_logs(result.run_id):
            if entry.level == logging.WARNING and not entry.is_dagster_event and not self.verbose:
                click.echo(f"Warning: {printable(entry.user_message)}", err=True)
        return self._endings(result, wanted)

    def _execute(self, key: dg.AssetKey, partitions: Sequence[str], op: Any) -> dg.ExecuteInProcessResult:
        job = self.workspace.definitions.resolve_implicit_global_asset_job_def()
        quiet = {"console": {"config": {"log_level": "INFO" if self.verbose else "CRITICAL"}}}
        run_config = {
            **({"loggers": quiet} if "console" in job.loggers else {}),
            **{name: part for name, part in self.run_config.items() if name != "execution"},
            "ops": {self.workspace.project.graph.assets(key).node_def.name: op} if op else {},
        }
        span = dict(zip(_RANGE, (partitions[0], partitions[-1]), strict=True)) if len(partitions) > 1 else {}
        # What a body prints must not land in the JSON.
        with redirect_stdout(sys.stderr):
            return job.execute_in_process(
                run_config=run_config,
                instance=self.workspace.instance,
                partition_key=None if span else partitions[0] or None,
                asset_selection=self.workspace.project.graph.inseparable(key),
                tags={**self.tags, **span},
                raise_on_error=False,
            )

    def _recorded(self, slot: Slot, given: Any) -> dict[str, Any]:
        """Config that Dagster accepts. The step itself replays each slot with that slot's own."""
        with self.workspace.engine.session() as session:
            head = slots.state(session, slot).head
            operation = history.operation(session, head.key if head else None)
        today = (given or {}).get("config")
        record = operation.config if operation else {}
        return {"config": config.restored(record.get("", record), today)}

    def _endings(self, result: dg.ExecuteInProcessResult, wanted: Sequence[Slot]) -> list[Ending]:
        found: dict[Slot, Ending] = {}
        guarded = False
        with self.workspace.engine.session() as session:
            for each in attempts.of_run(session, result.run_id):
                checks = slots.state(session, each.slot).checks if each.outcome.ok else ()
                guarded |= each.protection.guarded
                found[each.slot] = Ending(
                    dataset=each.slot.dataset,
                    partition=each.slot.partition,
                    outcome=each.outcome,
                    reason=each.reason,
                    ok=each.outcome.ok,
                    body_ran=each.body_ran,
                    checksum=each.checksum,
                    warnings=tuple(f"{c.gate}: {c.verdict.message}" for c in checks if c.fails("warn")),
                )
        endings = [replace(found.get(s) or self._unrecorded(result, s), run_id=result.run_id) for s in wanted]
        if result.success:
            return endings
        if all(each.ok for each in endings):
            endings[0] = replace(endings[0], ok=False, reason=f"{endings[0].reason} Then the run failed.")
        # Dagster keeps one error for a step: that of its first slot whose body raised one.
        for index, ending in enumerate(endings):
            if ending.reason.endswith(("was raised.", "run failed.")):
                endings[index] = replace(ending, error=_error(result, guarded=guarded))
                break
        return endings

    def _unrecorded(self, result: dg.ExecuteInProcessResult, slot: Slot) -> Ending:
        graph = self.workspace.project.graph
        events = result.get_asset_materialization_events()
        if slot.dataset in {graph.dataset(each.materialization.asset_key) for each in events}:
            return replace(failed(slot, "Dagster ran it.", MATERIALIZED), ok=True, body_ran=True)
        if result.success:
            return replace(failed(slot, "The body gave no result.", SKIPPED), ok=True, body_ran=True)
        return failed(slot, "The run failed.")


def _error(result: dg.ExecuteInProcessResult, *, guarded: bool) -> str | None:
    failures = [
        event for event in result.all_events if event.is_step_failure or event.is_resource_init_failure
    ]
    error = getattr(failures[0].event_specific_data, "error", None) if failures else None
    while error and error.cause and error.cls_name.startswith(("Dagster", "RetryRequested")):
        error = error.cause
    if error is None:
        return None
    own = [frame for frame in error.stack if "site-packages" not in frame] or error.stack
    withheld = f"{error.cls_name}. Its message may quote protected data; --verbose shows it.\n"
    return "".join([withheld if guarded else error.message, *own[-1:]]).rstrip()


def _config_problem(error: dg.DagsterInvalidConfigError) -> str:
    """Dagster's own message quotes the values, which may be secrets."""
    problems = [
        each.message
        if each.reason.name.startswith("MISSING")
        else f"{'.'.join(each.stack.levels)}: {each.reason.name.lower().replace('_', ' ')}."
        for each in error.errors
    ]
    return f"The config is not valid. {' '.join(problems)} Give it with --config FILE."
