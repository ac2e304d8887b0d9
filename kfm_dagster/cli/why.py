"""`kfm why`."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, say
from kfm_dagster.cli.status import next_step
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.ledger import attempts, history, journal, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.state import SlotState


@dataclass(frozen=True, slots=True)
class _Last:
    """The latest thing that happened to a slot. `changes` are the parts of the key that differed."""

    at: datetime
    outcome: Outcome
    reason: str
    key: str | None
    run_id: str | None
    changes: tuple[str, ...] = ()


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
    last: _Last | None
    gates: list[_Gate]
    next: str | None


@click.command("why")
@options.dataset
@options.partition
@options.as_json
@options.workspace
def why_command(workspace: Workspace, dataset: str, partition: str | None, as_json: bool) -> None:
    """Explain the last run, and what to do next.

    It names the part of the key that changed, or says why nothing ran, and gives each gate's result.
    """
    targets = workspace.slots(dataset, partition) or [Slot(workspace.dataset(dataset))]
    with workspace.engine.session() as session:
        found = [_why(session, slot) for slot in targets]
    if as_json:
        print_json(found)
    else:
        say("\n\n".join("\n".join(_lines(each)) for each in found))


def _why(session: Session, slot: Slot) -> _Why:
    state, last = slots.state(session, slot), _last(session, slot)
    gates = [
        _Gate(c.gate, "passed" if c.verdict.passed else c.verdict.action, c.verdict.message, c.checksum)
        for c in (state.waiting.checks if state.waiting else state.checks)
    ]
    return _Why(slot, state.sequence if state.head else None, last, gates, _next(session, slot, state, last))


def _last(session: Session, slot: Slot) -> _Last | None:
    """Only the attempts show a duplicate. Only the journal shows a rollback, or survives a restore."""
    tried = next(iter(attempts.recent(session, slot, 1)), None)
    for at, event in list(journal.endings(session, slot))[-1:]:
        if tried is None or (event.attempt != tried.id and at > tried.at):
            return _Last(at, event.outcome, event.reason, event.key, event.run.id)
    if tried is None:
        return None
    return _Last(tried.at, tried.outcome, tried.reason, tried.key, tried.run_id, tried.changes)


def _next(session: Session, slot: Slot, state: SlotState, last: _Last | None) -> str | None:
    run, outcome = slot.command("materialize"), last.outcome if last else None
    if freezes := slots.controls(session).decisions("freeze", None, slot.dataset):
        return f"nothing new is published until {freezes[0].who}'s freeze is lifted with kfm unfreeze"
    if state.running:
        return f"a body has begun and not ended. If its process is dead, run {run}"
    if outcome in (Outcome.FAILED, Outcome.FROZEN):
        return f"remove the cause, then run {run}, which shows the error"
    if state.waiting:
        return next_step(slot, state, state.waiting)
    if outcome is Outcome.DIVERGED:
        return f"remove the cause and replay again, or accept a new result with {run} --force"
    if outcome is Outcome.REVOKED:
        return f"deliver corrected data, or bring those bytes back with {slot.command('rollback')} --to N"
    operation = history.operation(session, state.head.key) if state.head else None
    if operation is None:
        return run
    if operation.recipe.invalidations != state.invalidations:
        return f"it has been invalidated, so run {run}"
    reads = [each for each in operation.recipe.inputs if each.artifact]
    now = history.latest(session, (each.slot for each in reads))
    for each in reads:
        if each.artifact and each.slot in now and not each.artifact.same_content(now[each.slot].artifact):
            return f"its input {each.slot} has changed since, so run {run}"
    return None


def _lines(why: _Why) -> Iterator[str]:
    yield f"{why.slot}: " + (
        f"version {why.sequence} is published." if why.sequence else "nothing is published."
    )
    if last := why.last:
        yield f"  Last:    {last.outcome}, at {last.at:%Y-%m-%d %H:%M:%S}Z. {last.reason}"
        yield from (f"  Changed: {change}" for change in last.changes)
    else:
        yield "  Last:    it has never run."
    for gate in why.gates:
        yield f"  Gate:    {gate.gate} ({gate.result})" + (f": {gate.message}" if gate.message else "")
    if why.next:
        yield f"  Next:    {why.next}"
