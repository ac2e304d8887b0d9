"""`kfm freeze`, `kfm unfreeze` and `kfm override`."""

from datetime import timedelta

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, say
from kfm_dagster.cli.survey import pipelines
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine import admission
from kfm_dagster.engine.admin import decisions
from kfm_dagster.engine.queries import versions
from kfm_dagster.model import clock
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.journal import CONTROLS
from kfm_dagster.model.records import Slot

_MOST_HOURS = 24 * 90


@click.command("freeze")
@options.optional_dataset
@options.reason
@options.as_json
@options.workspace
def freeze_command(workspace: Workspace, dataset: str | None, reason: str, as_json: bool) -> None:
    """Stop new publications of one dataset, or of all.

    Runs that are under way cannot commit. Reading, duplicates, replay and rollback still work.
    """
    asked, dataset = workspace.asked(reason), None if dataset is None else workspace.dataset(dataset)
    decisions.freeze(workspace.engine, dataset, asked)
    if as_json:
        print_json({"dataset": dataset, "frozen": True})
    else:
        command = Slot(dataset).command("unfreeze") if dataset else "kfm unfreeze"
        say(f"{dataset or 'Everything'} is frozen. To go on: {command} --reason REASON")


@click.command("unfreeze")
@options.optional_dataset
@options.reason
@options.as_json
@options.workspace
def unfreeze_command(workspace: Workspace, dataset: str | None, reason: str, as_json: bool) -> None:
    """Lift the freeze on one dataset, or the one on all."""
    asked = workspace.asked(reason)
    # A dataset that was frozen may have been removed since.
    if dataset is not None and dataset not in _frozen(workspace):
        dataset = workspace.dataset(dataset)
    decisions.unfreeze(workspace.engine, dataset, asked)
    left = [each or "everything" for each in _frozen(workspace)]
    left += [f"everything, by {admission.KILL_SWITCH}"] if admission.kill_switch_is_set() else []
    if as_json:
        print_json({"dataset": dataset, "still_frozen": left})
    else:
        still = f" Still frozen: {'; '.join(left)}." if left else ""
        say(f"The freeze on {dataset or 'everything'} is lifted.{still}")


@click.command("override")
@click.argument("pipeline")
@click.option("--hours", type=float, required=True, help="How long it lasts. It replaces an earlier one.")
@options.reason
@options.as_json
@options.workspace
def override_command(workspace: Workspace, pipeline: str, hours: float, reason: str, as_json: bool) -> None:
    """Let a pipeline publish for a while with a red budget."""
    if pipeline not in (known := pipelines(workspace)):
        raise UsageError(f"There is no pipeline {pipeline!r}. There is: {', '.join(known) or 'none at all'}.")
    if not 0 < hours <= _MOST_HOURS:
        raise UsageError(f"--hours must be more than 0 and at most {_MOST_HOURS}.")
    until = clock.now() + timedelta(hours=hours)
    decisions.override(workspace.engine, pipeline, until, workspace.asked(reason))
    if as_json:
        print_json({"pipeline": pipeline, "until": until})
    else:
        say(f"{pipeline} may publish with a red budget until {until:%Y-%m-%d %H:%M} UTC.")


def _frozen(workspace: Workspace) -> list[str | None]:
    return [
        each.subject
        for each in versions.state(workspace.engine, CONTROLS).standing
        if each.action == "freeze"
    ]
