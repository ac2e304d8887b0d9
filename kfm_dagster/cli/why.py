"""`kfm why`."""

from collections.abc import Iterator
from dataclasses import dataclass

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, say
from kfm_dagster.cli.status import next_step
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine import errors
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.plan import Block, Plan
from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.queries.plans import PlannedSlot
from kfm_dagster.engine.queries.versions import LastEvent, last_event
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.journal import CONTROLS
from kfm_dagster.model.records import Outcome, Slot


@dataclass(frozen=True, slots=True)
class _Gate:
    gate: str
    result: str
    message: str
    checksum: str


@dataclass(frozen=True, slots=True)
class _Why:
    slot: Slot
    sequence: int | None
    last: LastEvent | None
    gates: list[_Gate]
    plan: PlannedSlot
    next: str | None
    # The text of the last error, where it was kept out of the log.
    error: str | None
    # The takedowns that keep the head out of public view.
    takedowns: list[str]


@click.command("why")
@options.dataset
@options.partition
@options.as_json
@options.workspace
def why_command(workspace: Workspace, dataset: str, partition: str | None, as_json: bool) -> None:
    """Explain the last run, and what to do next.

    It names the part of the key that changed, or says why nothing ran, and gives each gate's result.
    """
    name = workspace.dataset(dataset)
    only = None if partition is None else workspace.slot(name, partition)
    plans = workspace.quick_plans([name])[name]
    shown = [each for each in plans if (each.slot == only if only else each.state.position or each.last)]
    found = [_why(workspace.engine, each) for each in shown or ([] if only else plans[:1])]
    if as_json:
        print_json(found)
    else:
        say("\n\n".join("\n".join(_lines(each)) for each in found) or f"{name} has no partitions yet.")


def _why(engine: Engine, plan: Plan) -> _Why:
    state, last = plan.state, last_event(engine, plan.slot)
    gates = [
        _Gate(c.gate, "passed" if c.verdict.passed else c.verdict.action, c.verdict.message, c.checksum)
        for c in (state.waiting.checks if state.waiting else state.checks)
    ]
    ids = state.head.protection.takedowns if state.head else ()
    taken = versions.state(engine, CONTROLS).decisions("takedown", *ids) if ids else []
    error = errors.last(engine, plan.slot) if last and last.error_withheld else None
    return _Why(
        plan.slot,
        state.sequence if state.head else None,
        last,
        gates,
        PlannedSlot.of(plan),
        _next(plan, last),
        error and verbatim(error),
        [f"{each.target} was taken down by {each.who}: {verbatim(each.reason)}" for each in taken],
    )


def _next(plan: Plan, last: LastEvent | None) -> str | None:
    run, waiting = plan.slot.command("materialize"), plan.state.waiting
    if waiting and plan.blocked_by in (Block.HOLD, Block.REJECTION):
        return next_step(plan.slot, plan.state, waiting)
    if plan.blocked_by:
        return plan.reasons[-1]
    if last and last.outcome is Outcome.FAILED:
        return f"remove the cause, then run {run}"
    if last and last.outcome is Outcome.DIVERGED:
        return f"remove the cause and replay again, or accept a new result with {run} --force"
    return ("kfm materialize" if plan.after else run) if plan.due else None


def _lines(why: _Why) -> Iterator[str]:
    yield f"{why.slot}: " + (
        f"version {why.sequence} is published." if why.sequence else "nothing is published."
    )
    if last := why.last:
        yield f"  Last:    {last.outcome}, at {last.at:%Y-%m-%d %H:%M:%S}Z. {last.reason}"
        yield from (f"  Changed: {change}" for change in last.changes)
    else:
        yield "  Last:    it has never run."
    yield from (f"  Private: It is not public, because {each}" for each in why.takedowns)
    if why.error:
        yield "  Error:   " + why.error.replace("\n", "\n           ")
    for gate in why.gates:
        yield f"  Gate:    {gate.gate} ({gate.result})" + (
            f": {verbatim(gate.message)}" if gate.message else ""
        )
    plan = why.plan
    blocked = f", blocked by {plan.blocked_by}" if plan.blocked_by else ""
    yield f"  Plan:    {plan.action}{blocked}. {' '.join(plan.reasons)}"
    if why.next and why.next not in " ".join(plan.reasons):
        yield f"  Next:    {why.next}"
