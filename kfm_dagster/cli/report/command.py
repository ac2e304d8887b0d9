"""`kfm report`."""

from pathlib import Path

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, say
from kfm_dagster.cli.survey import Survey, pipelines
from kfm_dagster.cli.workspace import Workspace


@click.command("report")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="kfm-report.html",
    show_default=True,
    help="The file to write.",
)
@options.as_json
@options.workspace
def report_command(workspace: Workspace, output: Path, as_json: bool) -> None:
    """Write the state of every pipeline as one HTML page."""
    from kfm_dagster.cli.report.overview import overview
    from kfm_dagster.cli.report.page import render

    # Objectives under a misspelt name would be left out of the page.
    pipelines(workspace)
    found = overview(Survey(workspace))
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(render(found), encoding="utf-8")
    if as_json:
        print_json({"output": output, "attention": [each.title for each in found.attention]})
    else:
        say(f"Wrote {output}")
