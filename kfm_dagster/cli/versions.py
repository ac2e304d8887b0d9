"""`kfm history`, `kfm get` and `kfm diff`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import click

from kfm_dagster.cli import branch_diff, options
from kfm_dagster.cli.output import print_json, print_table, say, short
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.queries import versions as queries
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.errors import NotPublished, UsageError
from kfm_dagster.model.names import counted
from kfm_dagster.model.records import Artifact, Publication, Slot
from kfm_dagster.store.compare import TableDiff, diff, differences
from kfm_dagster.store.tables import collected

_KEYS_SHOWN = 10


@click.command("get")
@options.dataset
@options.partition
@click.option("--sequence", type=options.SEQUENCE, metavar="N", help="An earlier version.")
@click.option("--rejected", is_flag=True, help="The result that was rejected or is held.")
@click.option("--output", type=click.Path(path_type=Path), metavar="FILE", help="Default: named after it.")
@options.as_json
@options.workspace
def get_command(
    workspace: Workspace,
    dataset: str,
    partition: str | None,
    sequence: int | None,
    rejected: bool,
    output: Path | None,
    as_json: bool,
) -> None:
    """Write a version to a new file.

    The bytes are as stored, so a table is Parquet.
    """
    if rejected and sequence:
        raise UsageError("A rejected result has no sequence number. Give --rejected or --sequence.")
    slot, store = workspace.slot(dataset, partition), workspace.engine.store
    artifact = _refused(workspace, slot) if rejected else workspace.engine.artifact(slot, sequence)
    suffix = "" if artifact.codec == "directory" else store.suffix(artifact)
    parts = [slot.dataset, slot.partition, "rejected" if rejected else f"v{sequence}" if sequence else ""]
    path = output or Path(re.sub(r"[^\w-]", "_", "-".join(filter(None, parts)))[:60] + suffix)
    if path.exists() or path.is_symlink():
        raise UsageError(f"{path} exists already. Remove it, or name another with --output.")
    if suffix == ".parquet" and path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".json"):
        raise UsageError(f"{slot} is stored as Parquet, and is not converted. Name a .parquet file.")
    state = queries.state(workspace.engine, slot)
    versions = (each for each in queries.publications(workspace.engine, slot) if each.artifact == artifact)
    store.export(artifact, path, public=not rejected and any(map(state.exposes, versions)))
    if as_json:
        print_json({"slot": slot, "path": path, "checksum": artifact.checksum, "size": artifact.size})
    else:
        say(f"Wrote {path}: {counted(artifact.size, 'byte')}, {artifact.checksum}")


def _refused(workspace: Workspace, slot: Slot) -> Artifact:
    waiting = queries.state(workspace.engine, slot).waiting
    if waiting is None:
        raise NotPublished(f"{slot} has no rejected or held result. See: {slot.command('why')}")
    return waiting.operation.artifact


@click.command("diff")
@options.optional_dataset
@options.partition
@click.option("--from", "old", type=options.SEQUENCE, metavar="N", help="Default: the last with other bytes.")
@click.option("--to", "new", type=options.SEQUENCE, metavar="N", help="Default: the published version.")
@click.option("--key", multiple=True, metavar="COLUMN", help="Match rows by this column. It may be repeated.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "markdown"]),
    default="text",
    help="On a branch: markdown suits a pull request.",
)
@options.as_json
@options.workspace
def diff_command(
    workspace: Workspace,
    dataset: str | None,
    partition: str | None,
    old: int | None,
    new: int | None,
    key: Sequence[str],
    form: str,
    as_json: bool,
) -> None:
    """Compare two versions: columns, row counts and changed rows.

    On a branch, it compares the branch's results with production's, in one dataset or in all.
    The keys of changed rows are shown only for public data.
    """
    if as_json and form != "text":
        raise UsageError(f"--json and --format {form} would both be printed. Drop one.")
    if workspace.engine.branch:
        if old or new:
            raise UsageError("A branch is compared with production's heads. Leave out --from and --to.")
        branch_diff.show(workspace, dataset, partition, key, "json" if as_json else form)
        return
    if dataset is None or form != "text":
        problem = "Name a DATASET. It can be left out" if dataset is None else f"--format {form} works"
        raise UsageError(f"{problem} only on a branch, as in: kfm --branch NAME diff")
    slot, engine = workspace.slot(dataset, partition), workspace.engine
    state, versions = (
        queries.state(engine, slot),
        {each.sequence: each for each in queries.publications(engine, slot)},
    )
    new = new or state.sequence
    after = engine.artifact(slot, new or None)
    old = old or _last_other(slot, versions, new, after)
    values = collected(engine.load(engine.artifact(slot, old))), collected(engine.load(after))
    found = differences(*values)
    table = diff(*values, key) if key else None
    counts = {name: len(getattr(table, name)) for name in ("added", "removed", "changed")} if table else None
    project = workspace.project
    guarded = slot.dataset in project.keys and project.definition(slot.dataset).protection.guarded
    public = state.exposes(versions[old]) and state.exposes(versions[new]) and not guarded
    if table and not public:
        table = replace(table, added=(), removed=(), changed=())
    keys = {name: [list(map(str, row)) for row in getattr(table, name)] for name in counts or ()}
    if as_json:
        rows = {"rows": counts, "changed_columns": dict(table.changed_columns)} if table else {}
        shown = {"keys": keys if public else None} if table else {}
        print_json({"slot": slot, "from": old, "to": new, "differences": found, **rows, **shown})
        return
    say(f"{slot}, from version {old} to {new}:")
    lines = [*(found or ["They are the same."]), *(_by_key(table, counts, keys) if table and counts else ())]
    say(verbatim("\n".join(f"  {line}" for line in lines)))
    if table and not public:
        say("  The rows' keys are not shown, since the two versions are not both public.")


def _last_other(slot: Slot, versions: dict[int, Publication], new: int, artifact: Artifact) -> int:
    for number, each in reversed(versions.items()):
        if number < new and each.artifact and not artifact.same_content(each.artifact):
            return number
    raise NotPublished(f"{slot} has no earlier version with other bytes. See: {slot.command('history')}")


def _by_key(table: TableDiff, counts: dict[str, int], keys: dict[str, list[list[str]]]) -> Iterator[str]:
    for name, count in counts.items():
        shown = "; ".join(", ".join(row) for row in keys[name][:_KEYS_SHOWN])
        more = "; ... (--json lists all)" if len(keys[name]) > _KEYS_SHOWN else ""
        yield f"By key, {counted(count, 'row')} {name}" + (f": {shown}{more}" if shown else ".")
    for column, count in table.changed_columns:
        yield f"By key, {column} changed in {counted(count, 'row')}."


@click.command("history")
@options.dataset
@options.partition
@options.as_json
@options.workspace
def history_command(workspace: Workspace, dataset: str, partition: str | None, as_json: bool) -> None:
    """List a dataset's versions, oldest first."""
    found = queries.versions(workspace.engine, workspace.slots(dataset, partition))
    if as_json:
        print_json(found)
        return
    rows = (
        (
            v.slot,
            v.sequence,
            v.at,
            v.outcome,
            short(v.checksum) + " (revoked)" * v.revoked,
            v.label,
            v.run_id,
            v.reason,
        )
        for v in found
    )
    headers = ("Slot", "Version", "When", "Outcome", "Checksum", "Label", "Run", "Reason")
    print_table(headers, rows, empty=f"{Slot(dataset, partition or '')} has no version yet.")
