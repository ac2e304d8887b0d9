"""`kfm verify`, `restore` and `gc`."""

from dataclasses import asdict
from datetime import timedelta

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, print_table, say
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.maintenance.faults.catalogues import undeclared_publishers
from kfm_dagster.engine.maintenance.gc import Collected, collect
from kfm_dagster.engine.maintenance.restore import adopt_new_store, restore
from kfm_dagster.engine.maintenance.verify import repair
from kfm_dagster.model.names import counted


@click.command("verify")
@options.optional_dataset
@click.option("--deep", is_flag=True, help="Also read the bytes of every version and public copy.")
@click.option("--repair", "mend", is_flag=True, help="First write mirrors and public copies again.")
@options.as_json
@options.workspace
def verify_command(workspace: Workspace, dataset: str | None, deep: bool, mend: bool, as_json: bool) -> None:
    """Check the journal, heads, lineage, mirrors and all that is public."""
    dataset = None if dataset is None else workspace.dataset(dataset)
    if mend:
        repair(workspace.engine, dataset=dataset, deep=deep)
    faults = workspace.project.verify(dataset, deep=deep)
    notes = list(undeclared_publishers(workspace.engine.store, dataset))
    if as_json:
        print_json({"ok": not faults, "deep": deep, "faults": faults, "notes": notes})
    else:
        for fault in faults:
            say(f"{fault.kind}: {f'{fault.slot}: ' if fault.slot else ''}{fault.problem}")
            say(f"  Repair: {fault.repair}")
        for note in notes:
            say(f"note: {note}")
        say(f"Faults found: {len(faults)}." if faults else "No fault found.")
    workspace.context.exit(1 if faults else 0)


@click.command("restore")
@click.option(
    "--new-store", is_flag=True, help="Keep the ledger, and adopt an empty store for one that was lost."
)
@options.as_json
@options.workspace
def restore_command(workspace: Workspace, new_store: bool, as_json: bool) -> None:
    """Rebuild an empty ledger from the store's WAL, or bring an old one up to date.

    Every other ledger of the store is retired.
    """
    if new_store:
        adopt_new_store(workspace.engine)
        said = "The ledger has adopted the store. To build the lost bytes again, run: kfm materialize"
        print_json({"new_store": True}) if as_json else say(said)
        return
    project = workspace.project
    restored = restore(workspace.engine, project.definitions().values())
    if as_json:
        print_json(restored)
    else:
        say(f"Restored {restored.entries} journal entries, in {restored.slots} slots.")
        if restored.resent:
            say(
                f"Deliveries that may not have arrived are made again, under the same ids: {restored.resent}."
            )
        if restored.superseded:
            say(f"Left out {restored.superseded} entries whose places were taken after an earlier restore.")
        for key in restored.damaged_files:
            say(f"The WAL file {key} is damaged. Only its sound entries were used.")
        for gap in restored.gaps:
            rules = f"The rules of {gap.slot.partition}"
            own = rules if gap.slot.partition else "The controls (freezes, purges, takedowns, overrides)"
            say(
                f"{gap.slot if gap.slot.dataset else own}: the WAL "
                f"lacks entry {gap.position}, so the {gap.left_out} after it were left out."
            )
        if restored.gaps or restored.damaged_files:
            say(
                "If a backup has the files, put them back and restore into an empty ledger "
                "before anything runs. "
                "New entries will take those places, and any decision that was left out must be taken again."
            )
    workspace.context.exit(1 if restored.gaps or restored.damaged_files else 0)


@click.command("gc")
@click.option(
    "--older-than",
    type=click.IntRange(0, 36_500),
    default=7,
    show_default=True,
    metavar="DAYS",
    help="Leave whatever is younger.",
)
@click.option(
    "--keep-versions",
    type=click.IntRange(min=1),
    metavar="N",
    help="Also remove versions, beyond each slot's latest N. Default: keep all.",
)
@click.option("--yes", is_flag=True, help="Remove them. Without this, they are only listed.")
@options.as_json
@options.workspace
def gc_command(
    workspace: Workspace, older_than: int, keep_versions: int | None, yes: bool, as_json: bool
) -> None:
    """List, and with --yes remove, what nothing needs."""
    if yes:
        workspace.engine.require_ledger()
    found = collect(
        workspace.engine,
        older_than=timedelta(days=older_than),
        keep_versions=keep_versions,
        active_runs=workspace.orchestrator.active_runs(),
        remove=yes,
    )
    size = sum(each.size for each in found.garbage)
    if as_json:
        listed = {"removed": yes, "bytes": size, "garbage": found.garbage, "kept": found.kept}
        print_json(listed | asdict(found.records))
    else:
        _show_collected(found, size, removed=yes)


def _show_collected(found: Collected, size: int, *, removed: bool) -> None:
    records = found.records
    if found.garbage:
        print_table(["kind", "bytes", "name"], [(each.kind, each.size, each.name) for each in found.garbage])
    if found.garbage or records.outbox_rows:
        total = f"{len(found.garbage)} files ({size:,} bytes) and {records.outbox_rows} delivered outbox rows"
        say(f"Removed {total}." if removed else f"{total} can go. Add --yes to remove them.")
    elif not (records.attempts or records.rotated):
        say("There is nothing to remove" + (" but lock files." if records.lock_files else "."))
    for count, done, to_do, what in (
        (records.attempts, "Folded", "fold", f"{counted(records.attempts, 'old attempt')} into counts"),
        (records.lock_files, "Removed", "remove", counted(records.lock_files, "idle lock file")),
        (records.rotated, "Rotated", "rotate", " and ".join(records.rotated)),
    ):
        if count:
            say(f"{done} {what}." if removed else f"With --yes, it will {to_do} {what}.")
    if found.kept:
        say()
        rows = [(each.kind, each.count, each.size, each.reason) for each in found.kept]
        print_table(["kept" if removed else "there now", "count", "bytes", "why it is kept"], rows)
