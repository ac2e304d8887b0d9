"""`kfm invalidate`, `kfm approve`, `kfm reject` and `kfm rollback`."""

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, printable, say
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.admin import approvals, decisions
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.errors import NotPublished, Refused, UsageError
from kfm_dagster.model.journal import Waiting
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.sensing.unreported import report_heads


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


@click.command("approve")
@options.dataset
@options.partition
@options.reason
@options.yes
@options.as_json
@options.workspace
def approve_command(
    workspace: Workspace, dataset: str, partition: str | None, reason: str, yes: bool, as_json: bool
) -> None:
    """Show a held result, then publish it."""
    decision, slot = workspace.asked(reason), workspace.slot(dataset, partition)
    waiting = _held(workspace, slot)
    click.echo(printable(_describe(slot, waiting)), err=as_json)
    if not (yes or click.confirm("Publish it?", err=as_json)):
        raise Refused("Nothing was approved.")
    checksum, definition = waiting.operation.artifact.checksum, workspace.project.definition(slot.dataset)
    head = approvals.approve(workspace.engine, definition, slot, checksum, decision).head
    assert head
    report_heads(workspace.project, workspace.instance, [slot])
    if as_json:
        print_json({"slot": slot, "checksum": checksum, "sequence": head.sequence, "public": head.public})
    else:
        say(f"Approved. {slot} is now at version {head.sequence}{', and public' if head.public else ''}.")


@click.command("reject")
@options.dataset
@options.partition
@options.reason
@options.as_json
@options.workspace
def reject_command(
    workspace: Workspace, dataset: str, partition: str | None, reason: str, as_json: bool
) -> None:
    """Turn a held result down."""
    decision, slot = workspace.asked(reason), workspace.slot(dataset, partition)
    checksum = _held(workspace, slot).operation.artifact.checksum
    approvals.reject(workspace.engine, workspace.project.definition(slot.dataset), slot, checksum, decision)
    if as_json:
        print_json({"slot": slot, "checksum": checksum})
    else:
        say(f"Rejected {checksum} for {slot}. The same bytes will not be held again.")


def _held(workspace: Workspace, slot: Slot) -> Waiting:
    return approvals.held_result(slot, versions.state(workspace.engine, slot))


def _describe(slot: Slot, waiting: Waiting) -> str:
    operation, protection = waiting.operation, waiting.protection
    lines = [f"{slot} is {waiting.outcome}: {operation.artifact.checksum}"]
    lines += [f"  Why:      {c.gate}: {c.verdict.message}" for c in waiting.checks if not c.verdict.passed]
    lines.append(f"  Label:    {protection.label or 'none'}")
    lines += [f"  Under:    {authority}" for authority in protection.sovereignty]
    if profile := operation.profile:
        lines.append(f"  Rows:     {profile.rows:,}")
        lines.append(f"  Columns:  {', '.join(name for name, _ in profile.columns)}")
    return "\n".join([*lines, f"  Inspect:  {slot.command('get')} --rejected"])


@click.command("rollback")
@options.optional_dataset
@options.partition
@click.option("--to", type=options.SEQUENCE, metavar="SEQUENCE", help="Default: the last good version.")
@click.option("--run", "run_id", metavar="ID", help="Take back all that this Dagster run published.")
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
    done = rollback(
        workspace.engine,
        workspace.project.declared_or_bare,
        workspace.asked(reason),
        slot=None if dataset is None else workspace.slot(dataset, partition),
        to=to,
        run_id=run_id,
        downstream=downstream,
        dry_run=dry_run,
        beyond=workspace.project.beyond,
    )
    if not dry_run:
        report_heads(workspace.project, workspace.instance, [each.slot for each in done.moved])
    if as_json:
        print_json(done)
    else:
        say("\n".join(done.lines()))
