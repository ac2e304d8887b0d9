"""`kfm lineage`."""

from pathlib import Path

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, printable
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.queries.lineage import trace
from kfm_dagster.model.errors import NotPublished, UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.provenance import mermaid, prov
from kfm_dagster.provenance.derivation import Derivation, tree


def _tree(derivation: Derivation) -> str:
    return "".join(f"{printable(line)}\n" for line in tree(derivation))


_FORMATS = {"tree": _tree, "turtle": prov.turtle, "jsonld": prov.json_ld, "mermaid": mermaid.flowchart}


@click.command("lineage")
@options.dataset
@options.partition
@click.option(
    "--format",
    "form",
    type=click.Choice(list(_FORMATS)),
    default="tree",
    show_default=True,
    help="turtle and jsonld are PROV-O.",
)
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file.")
@options.as_json
@options.workspace
def lineage_command(
    workspace: Workspace, dataset: str, partition: str | None, form: str, output: Path | None, as_json: bool
) -> None:
    """Trace a dataset back to its source files."""
    if as_json and form != "tree" and output is None:
        raise UsageError(f"--json and --format {form} would both be printed. Drop one, or add --output FILE.")
    derivation = trace(workspace.engine, workspace.slots(dataset, partition))
    if not derivation.roots:
        slot = Slot(dataset, partition or "")
        raise NotPublished(
            f"{slot} has no published version, and so no lineage. See: {slot.command('status')}"
        )
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(_FORMATS[form](derivation), encoding="utf-8")
    if as_json:
        print_json(derivation)
    elif output is None:
        click.echo(_FORMATS[form](derivation), nl=False)
