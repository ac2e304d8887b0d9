"""`kfm branch stage`."""

from pathlib import Path

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, say
from kfm_dagster.cli.runs import read_run_config
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.branches.outlook import outlook
from kfm_dagster.engine.branches.staging import stage


@click.command("stage")
@click.argument("name")
@options.config
@options.reason
@options.as_json
@options.workspace
def stage_command(workspace: Workspace, name: str, config: Path | None, reason: str, as_json: bool) -> None:
    """Copy a branch's results to production, whose runs then reuse them.

    It moves no head, and it is safe to repeat. It says which results production will not reuse, and why.
    """
    engine, definitions, run_config = (
        workspace.engine,
        workspace.project.definitions(),
        read_run_config(config),
    )
    handed = stage(engine, name, definitions, workspace.asked(reason))
    found = outlook(
        engine, name, handed, lambda names: workspace.plan(names, run_config=run_config), definitions
    )
    if as_json:
        print_json(found)
    else:
        say("\n".join(found.lines()))
