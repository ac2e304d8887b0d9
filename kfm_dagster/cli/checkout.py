"""`kfm checkout`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, say
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.checkout import CheckedOut, check_out
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.names import counted, listed
from kfm_dagster.model.records import Slot

_CAUSES = {
    "effect": "it returns nothing",
    "rejected": "it fails today's gates",
    "damaged": "its bytes are missing or damaged. Materialize it again",
}


@click.command("checkout")
@click.argument("datasets", metavar="DATASET...", nargs=-1, required=True)
@click.option("--output", required=True, type=click.Path(path_type=Path), metavar="DIR", help="The folder.")
@options.as_json
@options.workspace
def checkout_command(workspace: Workspace, datasets: Sequence[str], output: Path, as_json: bool) -> None:
    """Write the published versions to a folder, under readable names.

    A table goes to DIR/DATASET/partition=KEY/data.parquet. Repeat it to catch up: only what moved changes.
    """
    names = list(dict.fromkeys(map(workspace.dataset, datasets)))
    workspace.engine.require_ledger()
    defined = {
        name: set(workspace.partitions(name)) if name in workspace.project.keys else None for name in names
    }
    try:
        done = check_out(workspace.engine, defined, workspace.project.definitions(), output)
    except OSError as error:
        raise UsageError(
            f"The checkout stopped at {error.filename or output}: {error.strerror}. Mend that, and repeat it."
        ) from None
    if as_json:
        written = set(done.written)
        files = [
            {
                "slot": each.slot,
                "path": output / each.path,
                "checksum": each.artifact.checksum,
                "public": each.public,
                "written": each.path in written,
            }
            for each in done.files
        ]
        print_json(
            {"files": files, "removed": [output / each for each in done.removed], "left_out": done.left_out}
        )
    else:
        say("\n".join(_lines(workspace, names, output, done)))
    if any(each.cause != "effect" for each in done.left_out):
        raise click.exceptions.Exit(1)


def _lines(workspace: Workspace, names: Sequence[str], output: Path, done: CheckedOut) -> Iterator[str]:
    written, same = counted(len(done.written), "file"), len(done.files) - len(done.written)
    yield f"In {output}: {written} written, {len(done.removed):,} removed, {same:,} unchanged."
    for cause, words in _CAUSES.items():
        if left_out := [each.slot for each in done.left_out if each.cause == cause]:
            yield f"Left out {listed(left_out)}: {words}."
    for name in names:
        files = [each for each in done.files if each.slot.dataset == name]
        if not files and all(each.slot.dataset != name for each in done.left_out):
            yield f"{name} has no published version. See: {Slot(name).command('status')}"
        if private := [each for each in files if not each.public]:
            yield (
                f"{name} is not public, so only you can read its {counted(len(private), 'file')} there. "
                "Do not share or commit them."
            )
        if files and files[0].slot.partition and _has_partition_column(workspace, files[0].slot):
            yield f"{name} has a column named partition. To see it, read with hive_partitioning = false."
    if done.files and not done.on_record:
        yield "The store could not be written, so a takedown or a purge will not know of this folder."


def _has_partition_column(workspace: Workspace, slot: Slot) -> bool:
    head = versions.operation(workspace.engine, versions.state(workspace.engine, slot).head)
    return bool(
        head and head.profile and any(name.lower() == "partition" for name, _ in head.profile.columns)
    )
