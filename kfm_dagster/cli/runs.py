"""`kfm materialize` and `kfm replay`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from textwrap import indent
from typing import Any

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.backfill import Backfill
from kfm_dagster.cli.config_file import read_yaml
from kfm_dagster.cli.output import print_json, print_table, say
from kfm_dagster.cli.slot_runs import Ending, Launcher
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.model.commands import RunCommand
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Outcome
from kfm_dagster.plugin import tags

_MOST_LISTED = 20


def _run_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        options.workspace,
        options.as_json,
        click.option("--verbose", is_flag=True, help="Show Dagster's log."),
        options.config,
        options.partition_range,
        options.partition,
    ):
        command = option(command)
    return command


@click.command("materialize")
@options.datasets
@click.option("--force", is_flag=True, help="Run the bodies even if nothing changed.")
@_run_options
def materialize_command(
    workspace: Workspace,
    datasets: Sequence[str],
    force: bool,
    partition: str | None,
    partition_range: str | None,
    config: Path | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """Bring datasets up to date, upstream first.

    By default: every asset, and every partition that has something to build from.
    """
    span = options.span(partition, partition_range)
    _leave_to_airflow(workspace, datasets, RunCommand(span=span, force=force))
    launcher = Launcher(workspace, {tags.FORCE: "true"} if force else {}, read_run_config(config), verbose)
    _report(Backfill(launcher).materialize(datasets, span), launcher, as_json)


@click.command("replay")
@options.dataset
@_run_options
def replay_command(
    workspace: Workspace,
    dataset: str,
    partition: str | None,
    partition_range: str | None,
    config: Path | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """Derive published versions again, and compare.

    By default: every partition that has one. Nothing is published.
    """
    span = options.span(partition, partition_range)
    _leave_to_airflow(workspace, [dataset], RunCommand(span=span, replay=True))
    launcher = Launcher(workspace, {tags.REPLAY: "true"}, read_run_config(config), verbose)
    _report(Backfill(launcher).replay(dataset, span), launcher, as_json)


def _leave_to_airflow(workspace: Workspace, datasets: Sequence[str], asked: RunCommand) -> None:
    if dags := workspace.dags:
        names = [dags.dataset(each) for each in datasets] or list(dags.keys)
        raise UsageError(f"Only Airflow runs a DAG's tasks. Run: {dags.hints.command(asked, names)}")


def read_run_config(file: Path | None) -> dict[str, Any]:
    found = read_yaml(file) or {} if file else {}
    if not isinstance(found, dict) or not all(isinstance(part, dict) for part in found.values()):
        raise UsageError(f"{file} must be Dagster run config, as in: ops: {{NAME: {{config: {{...}}}}}}")
    return found


def outcome_counts(endings: Sequence[Ending]) -> str:
    return ", ".join(f"{n} {outcome}" for outcome, n in Counter(e.outcome for e in endings).most_common())


def print_notes(endings: Sequence[Ending]) -> None:
    for each in endings:
        for warning in each.warnings:
            say(f"Warning for {each.slot}: {warning}")
        if each.error:
            say(f"Error in {each.slot}:\n{indent(each.error, '  ')}")


def _rows(endings: Sequence[Ending]) -> Iterator[tuple[object, str, str]]:
    """A long stretch of slots that had nothing to do gets one row."""
    for (dataset, outcome, reason), group in groupby(
        endings, lambda each: (each.dataset, each.outcome, each.reason)
    ):
        some = list(group)
        if outcome == Outcome.DUPLICATE and len(some) > _MOST_LISTED:
            yield f"{dataset}[{some[0].partition}...{some[-1].partition}] ({len(some):,})", outcome, reason
        else:
            yield from ((each.slot, outcome, reason) for each in some)


def _report(endings: Sequence[Ending], launcher: Launcher, as_json: bool) -> None:
    if as_json:
        print_json(endings)
    else:
        print_table(("Slot", "Outcome", "Reason"), _rows(endings), empty="There is no asset to run.")
        print_notes(endings)
        if endings:
            say(f"\n{outcome_counts(endings)}. Bodies run: {sum(each.body_ran for each in endings)}.")
    if stopped := launcher.interrupts.received:
        click.echo(f"Stopped by {stopped.name}. Nothing more was started.", err=True)
        raise SystemExit(128 + stopped)
    if not all(each.ok for each in endings):
        raise SystemExit(1)
