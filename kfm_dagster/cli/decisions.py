"""`kfm invalidate` and `kfm rollback`."""

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, say
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.admin import decisions
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.engine.queries.runs import run_named
from kfm_dagster.model.errors import NotPublished, UsageError


@click.command("invalidate")
@options.dataset
@options.partition
@options.reason
@options.as_json
@options.workspace
def invalidate_command(
    workspace: Workspace, dataset: str, partition: str | None, reason: str, as_json: bool
) -> None:
    """Make the next run execute the body.

    By default: in every partition. The published versions stay until then.
    """
    decision, targets = workspace.asked(reason), workspace.slots(dataset, partition)
    if not targets:
        raise NotPublished(f"{dataset} has never run, so there is nothing to invalidate.")
    decisions.invalidate(workspace.engine, targets, decision)
    if as_json:
        print_json({"invalidated": targets})
    else:
        what = targets[0] if len(targets) == 1 else f"{len(targets)} partitions of {targets[0].dataset}"
        say(f"Invalidated {what}. The next run executes the body.")


@click.command("rollback")
@options.optional_dataset
@options.partition
@click.option("--to", type=options.SEQUENCE, metavar="SEQUENCE", help="Default: the last good version.")
@click.option(
    "--run", "run_id", metavar="ID", help="Take back what this run published. Its id's start will do."
)
@click.option("--downstream", is_flag=True, help="Also take back what was built from it.")
@click.option("--dry-run", is_flag=True, help="Only show the plan.")
@options.reason
@options.as_json
@options.workspace
def rollback_command(
    workspace: Workspace,
    dataset: str | None,
    partition: str | None,
    to: int | None,
    run_id: str | None,
    downstream: bool,
    dry_run: bool,
    reason: str,
    as_json: bool,
) -> None:
    """Go back to an earlier version.

    The bytes that it replaces are revoked, so that the next run does not bring them back.
    """
    if partition is not None and dataset is None:
        raise UsageError("--partition needs a dataset.")
    asked = workspace.asked(reason)
    if run_id and dataset is None:
        run_id = run_named(workspace.engine, run_id, workspace.orchestrator.run_ids())
    done = rollback(
        workspace.engine,
        workspace.project.declared_or_bare,
        asked,
        slot=None if dataset is None else workspace.slot(dataset, partition),
        to=to,
        run_id=run_id,
        downstream=downstream,
        dry_run=dry_run,
        beyond=workspace.project.beyond,
    )
    if not dry_run:
        workspace.report([each.slot for each in done.moved])
    if as_json:
        print_json(done)
    else:
        say("\n".join(done.lines()))
