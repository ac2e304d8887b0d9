"""`kfm status`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, print_table, say, short
from kfm_dagster.cli.survey import Survey
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.plan import Action, Block, Plan
from kfm_dagster.engine.queries import attention, records, versions
from kfm_dagster.engine.queries.conditions import Condition, Finding
from kfm_dagster.engine.queries.exposure import notices
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.journal import CONTROLS, Waiting
from kfm_dagster.model.labels import Label, strictest
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.state import SlotState


@dataclass(frozen=True, slots=True)
class _Head:
    partition: str
    sequence: int | None
    checksum: str | None
    label: Label | None
    sovereignty: tuple[str, ...]
    public: bool
    at: datetime | None
    notes: tuple[str, ...]
    action: Action
    blocked_by: Block | None
    condition: Condition | None


@dataclass(frozen=True, slots=True)
class _Summary:
    dataset: str
    published: int
    label: Label | None
    public: int
    at: datetime | None
    held: int
    rejected: int
    failed: int
    due: int
    blocked: int


@dataclass(frozen=True, slots=True)
class _Refused:
    slot: Slot
    outcome: Outcome
    checksum: str
    why: str
    next: str


@click.command("status")
@options.optional_dataset
@options.partition
@options.as_json
@options.workspace
def status_command(workspace: Workspace, dataset: str | None, partition: str | None, as_json: bool) -> None:
    """Show what is published, due, failed, held, rejected, frozen or undelivered.

    With no dataset, each one gets a line.
    """
    if partition is not None and dataset is None:
        raise click.UsageError("--partition needs a dataset.")
    name = None if dataset is None else workspace.dataset(dataset)
    only = workspace.slot(name, partition) if name and partition is not None else None
    survey = Survey(workspace, name)
    plans = [each for each in survey.plans if only in (None, each.slot)]
    found = {slot: each for slot, each in survey.findings.items() if only in (None, slot)}
    states = {each.slot: each.state for each in plans if each.state.position}
    standing = versions.state(workspace.engine, CONTROLS).standing
    queues = [each for each in records.outbox_queues(workspace.engine) if not name or each.slot in states]
    freezes = [e for e in standing if e.action == "freeze" and (name is None or e.subject in (None, name))]
    waiting = [_refused(slot, state, state.waiting) for slot, state in states.items() if state.waiting]
    undelivered: Counter[str] = Counter()
    for queue in queues:
        undelivered[queue.sink] += queue.pending + queue.failed + queue.waiting
    told = notices(workspace.engine, workspace.project.keys, name)
    tried = (each for each in plans if name and (each.state.position or each.last))
    heads = [_head(each, found.get(each.slot)) for each in tried]
    summaries = [] if name else [_summary(*each, found) for each in survey.planned.items()]
    items, notes = list(attention.of_slots(found)) if name else survey.attention, list(survey.notes())

    if as_json:
        shown = {"dataset": name, "slots": heads} if name else {"datasets": summaries}
        frozen = [{"dataset": e.subject, "who": e.who, "reason": e.reason, "at": e.at} for e in freezes]
        print_json(
            {
                **shown,
                "waiting": waiting,
                "freezes": frozen,
                "notices": told,
                "undelivered": dict(undelivered),
                "attention": items,
                "notes": notes,
            }
        )
        return
    if name:
        _print_heads(name, heads)
    else:
        _print_summaries(summaries)
    for each in waiting:
        say(f"\n{each.slot} is {each.outcome}: {each.why}\n  Next: {each.next}")
    for freeze in freezes:
        say(f"\n{freeze.subject or 'Everything'} is frozen by {freeze.who}: {verbatim(freeze.reason)}")
    for notice in told:
        step = "Next" if notice.kind in ("place", "pair", "store") else "To end that"
        say(f"\n{notice.message}\n  {step}: {notice.next}")
    refused = {Condition(each.outcome) for each in waiting}
    for item in items:
        if item.kind not in ("freeze", "notice") and not (item.kind == "slot" and item.condition in refused):
            say(f"\n{item.title}. {item.detail}\n  Next: {item.command}")
    if undelivered:
        owed = ", ".join(f"{count} for {sink}" for sink, count in sorted(undelivered.items()))
        say(f"\nNot delivered yet: {owed}. See: kfm outbox list")
    for note in notes:
        say(f"\n{note}")


def _print_summaries(summaries: Sequence[_Summary]) -> None:
    counts = ("Held", "Rejected", "Failed", "Due", "Blocked")
    rows = (
        (s.dataset, s.published, s.label, s.public, s.at, s.held, s.rejected, s.failed, s.due, s.blocked)
        for s in summaries
    )
    headers = ("Dataset", "Published", "Label", "Public", "Last published", *counts)
    print_table(headers, rows, empty="There is no dataset.")


def _print_heads(name: str, heads: Sequence[_Head]) -> None:
    rows = (
        (
            *(Slot(name, h.partition), h.sequence, short(h.checksum), h.label),
            *(
                "yes" if h.public else "no",
                h.at,
                h.action + f" ({h.blocked_by})" * bool(h.blocked_by),
                "; ".join(h.notes),
            ),
        )
        for h in heads
    )
    headers = ("Slot", "Version", "Checksum", "Label", "Public", "Published", "Plan", "Notes")
    print_table(
        headers, rows, empty=f"{name} has not run yet. Start with: {Slot(name).command('materialize')}"
    )


def _head(plan: Plan, finding: Finding | None) -> _Head:
    slot, state, head, condition = (
        plan.slot,
        plan.state,
        plan.state.head,
        finding.condition if finding else None,
    )
    notes = [
        f"{c.gate}: {verbatim(c.verdict.message)}" for c in state.checks if head and not c.verdict.passed
    ]
    if condition in (Condition.FAILED, Condition.ROLLED_BACK, Condition.RUNNING):
        notes.append(str(condition).replace("_", " "))
    return _Head(
        partition=slot.partition,
        sequence=head.sequence if head else None,
        checksum=state.artifact.checksum if state.artifact else None,
        label=head.protection.label if head else None,
        sovereignty=head.protection.sovereignty if head else (),
        public=head is not None and state.exposes(head),
        at=head.at if head else None,
        notes=tuple(notes if head else ["no published version", *notes]),
        action=plan.action,
        blocked_by=plan.blocked_by,
        condition=condition,
    )


def _summary(dataset: str, plans: Sequence[Plan], found: Mapping[Slot, Finding]) -> _Summary:
    states = [each.state for each in plans]
    heads = [each.head for each in states if each.head]
    waiting = Counter(each.waiting.outcome for each in states if each.waiting)
    return _Summary(
        dataset=dataset,
        published=len(heads),
        label=strictest(*(each.protection.label for each in heads)),
        public=sum(each.exposes(each.head) for each in states if each.head),
        at=max((each.at for each in heads), default=None),
        held=waiting[Outcome.HELD],
        rejected=waiting[Outcome.REJECTED],
        failed=sum(each.slot in found and found[each.slot].condition is Condition.FAILED for each in plans),
        due=sum(each.due for each in plans),
        blocked=sum(each.blocked_by is not None for each in plans),
    )


def _refused(slot: Slot, state: SlotState, waiting: Waiting) -> _Refused:
    checksum = waiting.operation.artifact.checksum
    why = [f"{c.gate}: {c.verdict.message}" for c in waiting.checks if c.fails("reject") or c.fails("hold")]
    why += [
        f"{each.who} rejected it: {each.reason}"
        for each in state.decisions("reject", waiting.operation.identity)
    ]
    return _Refused(
        slot, waiting.outcome, checksum, verbatim("; ".join(why)), next_step(slot, state, waiting)
    )


def next_step(slot: Slot, state: SlotState, waiting: Waiting) -> str:
    if waiting.outcome is Outcome.HELD:
        return f"{slot.command('approve')} --reason REASON, or the same with reject"
    if waiting.operation.artifact.same_content(state.artifact):
        return f"correct the data or the gate, or {slot.command('rollback')} --reason REASON"
    return f"{slot.command('get')} --rejected, then correct the data, the code or the gate"
