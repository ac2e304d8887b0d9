"""Whether what is published may be promoted to production."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.operators.rejudge import rejudge
from kfm_dagster.engine.stages.admission import spent_budget, why_frozen
from kfm_dagster.engine.stages.judge import explain
from kfm_dagster.engine.upkeep.verify import verify
from kfm_dagster.engine.work import Definition
from kfm_dagster.ledger import slots
from kfm_dagster.model.errors import KfmError
from kfm_dagster.model.journal import Run, Waiting
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.state import SlotState


@dataclass(frozen=True, slots=True)
class Cause:
    kind: Literal["freeze", "budget", "gate", "approval", "lineage", "unpublished", "telemetry"]
    message: str
    dataset: str | None = None
    partition: str | None = None


def causes(engine: Engine, definitions: Sequence[Definition], only: str | None) -> list[Cause]:
    """All that blocks promotion. `only` is the dataset that was asked for, if one was."""
    with engine.session() as session:
        controls = slots.controls(session)
        states = [(each, slots.states(session, each.dataset)) for each in definitions]
        pipelines = sorted({each.pipeline for each in definitions})
        spent = [spent_budget(engine, session, controls, each) for each in pipelines]
    everything = why_frozen(controls, "")
    found = [Cause("freeze", f"Everything is frozen: {everything}")] if everything else []
    for dataset in (each.dataset for each in definitions):
        if not everything and (why := why_frozen(controls, dataset)):
            found.append(Cause("freeze", f"{dataset} is frozen: {why}", dataset))
    found += [Cause("budget", why[0].upper() + why[1:]) for why in spent if why]
    # A job that looks at the wrong ledger must not pass.
    if not any(state.head for _, of_dataset in states for state in of_dataset.values()):
        found.append(Cause("unpublished", f"{only or 'The ledger'} has no published version.", only))
    for fault in verify(engine, dataset=only):
        message = f"{fault.problem} To repair it: {fault.repair}"
        found.append(_at(fault.slot, "lineage", message) if fault.slot else Cause("lineage", message))
    for definition, of_dataset in states:
        for slot, state in of_dataset.items():
            found += _of_slot(engine, definition, slot, state)
    return found


def undecided(state: SlotState) -> Waiting | None:
    """The slot's held or rejected result, unless an operator has turned it down."""
    waiting = state.waiting
    return None if waiting and state.decisions("reject", waiting.operation.artifact.checksum) else waiting


def _of_slot(engine: Engine, definition: Definition, slot: Slot, state: SlotState) -> Iterator[Cause]:
    waiting = undecided(state)
    if waiting and waiting.outcome is Outcome.HELD:
        yield _at(slot, "approval", f"{slot} waits for approval: {slot.command('approve')} --reason REASON")
    elif waiting and not waiting.operation.artifact.same_content(state.artifact):
        gates = ", ".join(check.gate for check in waiting.checks if check.fails("reject"))
        yield _at(slot, "gate", f"The latest result of {slot} fails {gates}. See: {slot.command('why')}")
    if state.head is None:
        return
    try:
        judgment = rejudge(engine, definition, slot, Run())
    except KfmError as error:
        yield _at(slot, "gate", f"{slot} could not be checked: {error}")
        return
    if judgment.refusal is Outcome.REJECTED:
        yield _at(slot, "gate", explain(slot, judgment, of_head=True))
    elif judgment.refusal and not (waiting and waiting.outcome is Outcome.HELD):
        yield _at(slot, "approval", f"{slot} is held by {judgment.faults}. Run it to ask for an approval.")


def _at(slot: Slot, kind: Literal["gate", "approval", "lineage"], message: str) -> Cause:
    return Cause(kind, message, slot.dataset or None, slot.partition or None)
