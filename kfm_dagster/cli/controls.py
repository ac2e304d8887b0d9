"""`kfm freeze`, `kfm unfreeze` and `kfm override`."""

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, say
from kfm_dagster.cli.survey import pipelines
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.admin import decisions
from kfm_dagster.model.records import Slot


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
    if dataset is not None and dataset not in decisions.frozen(workspace.engine):
        dataset = workspace.dataset(dataset)
    decisions.unfreeze(workspace.engine, dataset, asked)
    left = decisions.still_frozen(workspace.engine)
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
    asked = workspace.asked(reason)
    until = decisions.override_for(workspace.engine, pipeline, pipelines(workspace), hours, asked)
    if as_json:
        print_json({"pipeline": pipeline, "until": until})
    else:
        say(f"{pipeline} may publish with a red budget until {until:%Y-%m-%d %H:%M} UTC.")
