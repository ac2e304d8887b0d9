"""Whether what is published may be promoted to production."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from kfm_dagster.engine.admin.approvals import check_head
from kfm_dagster.engine.admission import spent_budget, why_frozen
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.evaluate import explain
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.engine.plan import Action, Plan
from kfm_dagster.ledger import slots
from kfm_dagster.model.errors import KfmError
from kfm_dagster.model.journal import Run
from kfm_dagster.model.records import Outcome, Slot


@dataclass(frozen=True, slots=True)
class Cause:
    kind: Literal["freeze", "budget", "gate", "approval", "lineage", "unpublished", "telemetry"]
    message: str
    dataset: str | None = None
    partition: str | None = None


def causes(
    engine: Engine, planned: Sequence[tuple[Definition, Sequence[Plan]]], only: str | None
) -> list[Cause]:
    """All that blocks promotion. `only` is the dataset that was asked for, if one was."""
    definitions = [definition for definition, _ in planned]
    with engine.session() as session:
        controls = slots.controls(session)
        pipelines = {each.pipeline: each for each in definitions}
        spent = [spent_budget(engine, session, controls, pipelines[name]) for name in sorted(pipelines)]
    everything = why_frozen(controls, "")
    found = [Cause("freeze", f"Everything is frozen: {everything}")] if everything else []
    for dataset in (each.dataset for each in definitions):
        if not everything and (why := why_frozen(controls, dataset)):
            found.append(Cause("freeze", f"{dataset} is frozen: {why}", dataset))
    found += [Cause("budget", why[0].upper() + why[1:]) for why in spent if why]
    # A job that looks at the wrong ledger must not pass.
    if not any(plan.state.head for _, plans in planned for plan in plans):
        found.append(Cause("unpublished", f"{only or 'The ledger'} has no published version.", only))
    for fault in verify(engine, dataset=only):
        message = f"{fault.problem} To repair it: {fault.repair}"
        found.append(_at(fault.slot, "lineage", message) if fault.slot else Cause("lineage", message))
    for definition, plans in planned:
        found += (cause for plan in plans for cause in _of_slot(engine, definition, plan))
    return found


def _of_slot(engine: Engine, definition: Definition, plan: Plan) -> Iterator[Cause]:
    slot, state, waiting = plan.slot, plan.state, plan.state.undecided
    if waiting and waiting.outcome is Outcome.HELD:
        yield _at(slot, "approval", f"{slot} waits for approval: {slot.command('approve')} --reason REASON")
    elif waiting and not waiting.operation.artifact.same_content(state.artifact):
        gates = ", ".join(check.gate for check in waiting.checks if check.fails("reject"))
        yield _at(slot, "gate", f"The latest result of {slot} fails {gates}. See: {slot.command('why')}")
    if state.head is None or (plan.action is Action.CURRENT and not plan.after):
        return
    try:
        evaluation = check_head(engine, definition, slot, Run())
    except KfmError as error:
        yield _at(slot, "gate", f"{slot} could not be checked: {error}")
        return
    if evaluation.refusal is Outcome.REJECTED:
        yield _at(slot, "gate", explain(slot, evaluation, of_head=True))
    elif evaluation.refusal and not (waiting and waiting.outcome is Outcome.HELD):
        yield _at(
            slot, "approval", f"{slot} is held by {evaluation.failures}. Run it to ask for an approval."
        )


def _at(slot: Slot, kind: Literal["gate", "approval", "lineage"], message: str) -> Cause:
    return Cause(kind, message, slot.dataset or None, slot.partition or None)
