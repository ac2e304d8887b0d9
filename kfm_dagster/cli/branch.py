"""`kfm branch list` and `kfm branch delete`."""

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.branch_stage import stage_command
from kfm_dagster.cli.output import print_json, print_table, say
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.branches import registry
from kfm_dagster.model.names import listed


@click.group("branch")
def branch_command() -> None:
    """List, stage and delete branches."""


branch_command.add_command(stage_command)


@branch_command.command("list")
@options.as_json
@options.workspace
def list_command(workspace: Workspace, as_json: bool) -> None:
    """List the branches that were used from this home, with what each has computed."""
    found = registry.every(workspace.engine)
    if as_json:
        print_json(found)
        return
    rows = [
        (each.name, each.results, f"{each.bytes:,}", listed(each.datasets), each.place)
        for each in found
        if not each.problem
    ]
    empty = "" if found else "There is no branch. One begins with: kfm --branch NAME materialize"
    print_table(("Branch", "Results", "Bytes", "Datasets", "Kept in"), rows, empty=empty)
    for each in (each for each in found if each.problem):
        say(f"{each.name} cannot be used. {each.problem}")


@branch_command.command("delete")
@click.argument("name")
@options.as_json
@options.workspace
def delete_command(workspace: Workspace, name: str, as_json: bool) -> None:
    """Remove a branch's ledger and store. Production keeps whatever was staged from it."""
    registry.delete(workspace.engine, name)
    print_json({"deleted": name}) if as_json else say(f"The branch {name} is deleted.")
