"""`kfm status`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, print_table, say, short
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.plan import Action, Block, Plan
from kfm_dagster.engine.queries import records, versions
from kfm_dagster.engine.queries.exposure import notices
from kfm_dagster.model.journal import CONTROLS, Waiting
from kfm_dagster.model.labels import Label, strictest
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.plugin.planning import quick_plans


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


@dataclass(frozen=True, slots=True)
class _Summary:
    dataset: str
    published: int
    label: Label | None
    public: int
    at: datetime | None
    held: int
    rejected: int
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
    """Show what is published, due, held, rejected, frozen or undelivered.

    With no dataset, each one gets a line.
    """
    if partition is not None and dataset is None:
        raise click.UsageError("--partition needs a dataset.")
    name = None if dataset is None else workspace.dataset(dataset)
    only = workspace.slot(name, partition) if name and partition is not None else None
    planned = quick_plans(workspace.project, workspace.instance, [name] if name else ())
    plans = [each for found in planned.values() for each in found if only in (None, each.slot)]
    states = {each.slot: each.state for each in plans if each.state.position}
    standing = versions.state(workspace.engine, CONTROLS).standing
    queues = [each for each in records.outbox_queues(workspace.engine) if not name or each.slot in states]
    freezes = [e for e in standing if e.action == "freeze" and (name is None or e.subject in (None, name))]
    waiting = [_refused(slot, state, state.waiting) for slot, state in states.items() if state.waiting]
    undelivered: Counter[str] = Counter()
    for queue in queues:
        undelivered[queue.sink] += queue.pending + queue.failed
    told = notices(workspace.engine, workspace.project.keys, name)
    heads = [_head(each) for each in plans if each.state.position] if name else []
    summaries = [] if name else [_summary(*each) for each in planned.items()]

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
            }
        )
        return
    if name:
        _print_heads(name, heads)
    else:
        headers = (
            "Dataset",
            "Published",
            "Label",
            "Public",
            "Last published",
            "Held",
            "Rejected",
            "Due",
            "Blocked",
        )
        rows = (
            (s.dataset, s.published, s.label, s.public, s.at, s.held, s.rejected, s.due, s.blocked)
            for s in summaries
        )
        print_table(headers, rows, empty="There is no dataset.")
    for each in waiting:
        say(f"\n{each.slot} is {each.outcome}: {each.why}\n  Next: {each.next}")
    for freeze in freezes:
        say(f"\n{freeze.subject or 'Everything'} is frozen by {freeze.who}: {freeze.reason}")
    for notice in told:
        step = "Next" if notice.kind in ("place", "pair") else "To end that"
        say(f"\n{notice.message}\n  {step}: {notice.next}")
    if undelivered:
        owed = ", ".join(f"{count} for {sink}" for sink, count in sorted(undelivered.items()))
        say(f"\nNot delivered yet: {owed}. See: kfm outbox list")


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


def _head(plan: Plan) -> _Head:
    slot, state, head, needs = plan.slot, plan.state, plan.state.head, (plan.action, plan.blocked_by)
    notes = [f"{c.gate}: {c.verdict.message}" for c in state.checks if head and not c.verdict.passed]
    notes += ["rolled back"] if state.latest and state.latest.outcome is Outcome.ROLLED_BACK else []
    notes += ["a body has begun and not ended"] if state.running else []
    if head is None or head.artifact is None:
        return _Head(
            slot.partition, None, None, None, (), False, None, ("no published version", *notes), *needs
        )
    protection = head.protection
    return _Head(
        *(slot.partition, head.sequence, head.artifact.checksum, protection.label, protection.sovereignty),
        *(state.exposes(head), head.at, tuple(notes), *needs),
    )


def _summary(dataset: str, plans: Sequence[Plan]) -> _Summary:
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
        due=sum(each.due for each in plans),
        blocked=sum(each.blocked_by is not None for each in plans),
    )


def _refused(slot: Slot, state: SlotState, waiting: Waiting) -> _Refused:
    checksum = waiting.operation.artifact.checksum
    why = [f"{c.gate}: {c.verdict.message}" for c in waiting.checks if c.fails("reject") or c.fails("hold")]
    why += [f"{each.who} rejected it: {each.reason}" for each in state.decisions("reject", checksum)]
    return _Refused(slot, waiting.outcome, checksum, "; ".join(why), next_step(slot, state, waiting))


def next_step(slot: Slot, state: SlotState, waiting: Waiting) -> str:
    if waiting.outcome is Outcome.HELD:
        return f"{slot.command('approve')} --reason REASON, or the same with reject"
    if waiting.operation.artifact.same_content(state.artifact):
        return f"correct the data or the gate, or {slot.command('rollback')} --reason REASON"
    return f"{slot.command('get')} --rejected, then correct the data, the code or the gate"
