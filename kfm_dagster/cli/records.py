"""`kfm audit` and `kfm export`: who decided what, and the records that KFM's other tools read."""

import json
from datetime import datetime
from pathlib import Path

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, print_table, short
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.queries import records
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.records import Slot
from kfm_dagster.provenance.records import Record


@click.command("audit")
@options.optional_dataset
@options.as_json
@options.workspace
def audit_command(workspace: Workspace, dataset: str | None, as_json: bool) -> None:
    """List the governance events: decisions, relabels, holds and rejections."""
    dataset = None if dataset is None else workspace.dataset(dataset)
    found = records.audit(workspace.engine, dataset)
    if as_json:
        print_json(found)
    else:
        headers = ["when", "event", "slot", "subject", "label", "who", "why"]
        print_table(headers, map(_row, found), empty="There is no governance event.")


def _row(record: Record) -> list[object]:
    subject = record["subject"] or ""
    return [
        datetime.fromisoformat(record["timestamp"]),
        record["action"],
        Slot(record["dataset_id"] or "(all)", record["partition"] or ""),
        short(subject) if subject.startswith("blake3:") else subject,
        record["care_label"],
        record["who"],
        record["reason"] if record["action"] in ("held", "rejected") else verbatim(record["reason"]),
    ]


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
