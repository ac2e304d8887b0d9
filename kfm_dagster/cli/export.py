"""`kfm export`: the records that KFM's other tools read."""

import json
from pathlib import Path

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.queries import records


@click.command("export")
@click.argument("what", type=click.Choice(["keys", "telemetry", "audit", "replays"]))
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write here instead of printing.",
)
@options.as_json
@options.workspace
def export_command(workspace: Workspace, what: str, output: Path | None, as_json: bool) -> None:
    """Write the key snapshot, or the telemetry, audit or replay records. They are always JSON."""
    text = json.dumps(records.exported(workspace.engine, what), indent=2)
    if output is None:
        click.echo(text)
        return
    output.parent.mkdir(parents=True, exist_ok=True)
    with click.open_file(output, "w", encoding="utf-8", atomic=True) as file:
        file.write(text + "\n")
    click.echo(json.dumps({"output": str(output)}) if as_json else f"Wrote {output}.")
