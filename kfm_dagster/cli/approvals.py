"""`kfm approve` and `kfm reject`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import click

from kfm_dagster.cli import options, signing
from kfm_dagster.cli.output import print_json, printable, say
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine import copies
from kfm_dagster.engine.admin import approvals
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.model.journal import Waiting
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.state import SlotState


def _slot_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--all", "every", is_flag=True, help="Every partition."),
        options.partition_range,
        click.option("--partition", "partitions", metavar="P", multiple=True, help="It may be repeated."),
        options.dataset,
    ):
        command = option(command)
    return command


@click.command("approve")
@_slot_options
@click.option("--revoke", is_flag=True, help="Take back the approvals. What rested on them comes down.")
@signing.options
@options.optional_reason
@options.yes
@options.as_json
@options.workspace
def approve_command(
    workspace: Workspace,
    dataset: str,
    partitions: Sequence[str],
    partition_range: str | None,
    every: bool,
    revoke: bool,
    keys: Sequence[Path],
    signatures: Sequence[Path],
    request: Path | None,
    reason: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Show held results, then publish them."""
    engine, several = workspace.engine, every or partition_range or len(partitions) > 1
    if revoke:
        if keys or signatures or request:
            raise UsageError("--revoke needs no signature.")
        targets = _chosen(workspace, dataset, partitions, partition_range, every, lambda _: True)
        definition = workspace.project.declared_or_bare(workspace.dataset(dataset))
        revoked = approvals.revoke(engine, definition, targets, workspace.asked(options.required(reason)))
        workspace.report(revoked)
        said = "\n".join(f"Revoked the approvals of {each}. Its next run holds it again." for each in revoked)
        return print_json({"revoked": revoked}) if as_json else say(said)
    decision = None if request else workspace.asked(options.required(reason))
    held = _held(workspace, _chosen(workspace, dataset, partitions, partition_range, every, _is_held))
    definition = workspace.project.definition(workspace.dataset(dataset))
    if decision is None:
        return signing.write([approvals.request(engine, definition, each) for each in held], request, as_json)
    given = signing.read(keys, signatures)
    together = {slot: _with_other_outputs(workspace, slot, waiting) for slot, waiting in held.items()}
    every_output = {slot: waiting for each in together.values() for slot, waiting in each.items()}
    click.echo(printable("\n\n".join(_describe(*each) for each in every_output.items())), err=as_json)
    question = "Publish it?" if len(every_output) == 1 else f"Publish all {len(every_output)}?"
    if not (yes or click.confirm(question, err=as_json)):
        raise Refused("Nothing was approved.")
    shown = {slot: each.operation.identity for slot, each in held.items()}
    results = approvals.approve_each(engine, definition, shown, decision, given)
    done = [each for each in results if not isinstance(each, Refused)]
    workspace.report(held)
    if not as_json:
        for each in done:
            say("\n".join(_in_words(workspace, each, together[each.slot])))
    elif done:
        print_json([_as_json(each) for each in done] if several else _as_json(done[0]))
    if refusals := [str(each) for each in results if isinstance(each, Refused)]:
        raise Refused("\n".join(refusals))
    return None


def _with_other_outputs(workspace: Workspace, slot: Slot, waiting: Waiting) -> dict[Slot, Waiting]:
    """All that an approval of this result publishes."""
    outputs = (Slot(dataset, slot.partition) for dataset, _ in waiting.operation.outputs)
    others = {each: versions.state(workspace.engine, each).waiting for each in outputs if each != slot}
    if any(not each or each.operation.identity != waiting.operation.identity for each in others.values()):
        raise Refused(f"The outputs that were held with {slot} have changed since. Run it again first.")
    return {slot: waiting, **{other: each for other, each in others.items() if each}}


def _in_words(workspace: Workspace, done: approvals.Approved, outputs: Iterable[Slot]) -> Iterator[str]:
    if done.head is None:
        yield f"Signed. {done.slot} is still held, and needs {done.missing}."
        return
    for slot in outputs:
        state = versions.state(workspace.engine, slot)
        if head := done.head if slot == done.slot else state.head:
            public = ", and public" if head.public else ""
            yield f"Approved. {slot} is now at version {head.sequence}{public}."
        definition = workspace.project.definition(slot.dataset)
        if copies.is_behind(workspace.engine, definition, state):
            yield f"  Its copy in {definition.copy_to} is behind. Next: {slot.command('materialize')}"


def _as_json(done: approvals.Approved) -> dict[str, object]:
    head = done.head
    published = {"sequence": head and head.sequence, "public": bool(head and head.public)}
    return {"slot": done.slot, "checksum": done.checksum, **published, "missing": done.missing}


@click.command("reject")
@_slot_options
@options.reason
@options.as_json
@options.workspace
def reject_command(
    workspace: Workspace,
    dataset: str,
    partitions: Sequence[str],
    partition_range: str | None,
    every: bool,
    reason: str,
    as_json: bool,
) -> None:
    """Turn held results down."""
    decision, done = workspace.asked(reason), []
    held = _held(workspace, _chosen(workspace, dataset, partitions, partition_range, every, _is_held))
    for slot, waiting in held.items():
        checksum, definition = waiting.operation.artifact.checksum, workspace.project.definition(slot.dataset)
        approvals.reject(workspace.engine, definition, slot, waiting.operation.identity, decision)
        done.append({"slot": slot, "checksum": checksum})
        if not as_json:
            say(f"Rejected {checksum} for {slot}. The same bytes will not be held again.")
    workspace.report(held)
    if as_json:
        print_json(done if every or partition_range or len(partitions) > 1 else done[0])


def _is_held(state: SlotState) -> bool:
    return state.waiting is not None and state.waiting.outcome is Outcome.HELD


def _chosen(
    workspace: Workspace,
    dataset: str,
    partitions: Sequence[str],
    partition_range: str | None,
    every: bool,
    fits: Callable[[SlotState], bool],
) -> list[Slot]:
    """The slots that were named, or those in the range or the dataset that fit."""
    if bool(partitions) + bool(partition_range) + every > 1:
        raise UsageError("Give only one of --partition, --partition-range and --all.")
    if not (every or partition_range):
        return list(dict.fromkeys(workspace.slot(dataset, each) for each in partitions or [""]))
    name = workspace.dataset(dataset)
    found = [slot for slot, state in versions.states(workspace.engine, name).items() if fits(state)]
    if span := options.span(None, partition_range):
        inside = set(options.between(name, workspace.partitions(name), span))
        found = [each for each in found if each.partition in inside]
    if not found:
        raise Refused(
            f"{name} has no result there that waits for approval. See: {Slot(name).command('status')}"
        )
    return found


def _held(workspace: Workspace, targets: Sequence[Slot]) -> dict[Slot, Waiting]:
    return {each: approvals.held_result(each, versions.state(workspace.engine, each)) for each in targets}


def _describe(slot: Slot, waiting: Waiting) -> str:
    operation, protection = waiting.operation, waiting.protection
    lines = [f"{slot} is {waiting.outcome}: {operation.artifact.checksum}"]
    lines += [
        f"  Why:      {c.gate}: {verbatim(c.verdict.message)}" for c in waiting.checks if not c.verdict.passed
    ]
    lines.append(f"  Label:    {protection.label or 'none'}")
    lines += [f"  Under:    {authority}" for authority in protection.sovereignty]
    lines += [f"  Needs:    signatures from the approvers of {each}" for each in protection.approvers]
    if profile := operation.profile:
        lines.append(f"  Rows:     {profile.rows:,}")
        lines.append(f"  Columns:  {', '.join(name for name, _ in profile.columns)}")
    return "\n".join([*lines, f"  Inspect:  {slot.command('get')} --rejected"])
