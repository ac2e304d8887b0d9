"""The checks that stand before promotion. `kfm gate` and the sinks that promote both ask them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from kfm_dagster.engine.admission import spent_budget, why_frozen
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.evaluate import Evaluation, evaluate, explain
from kfm_dagster.engine.inputs import origin_today
from kfm_dagster.engine.terms import Terms
from kfm_dagster.engine.tighten import tightening
from kfm_dagster.engine.writer import head_operation
from kfm_dagster.ledger import slots
from kfm_dagster.ledger.reader import Reader
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import describe
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.sinks.promoting import PromotingSink
from kfm_dagster.telemetry import tracing

Kind = Literal["freeze", "budget", "gate", "approval", "lineage", "unpublished", "telemetry"]
# A dataset's definition, if the caller's project has one.
Lookup = Callable[[str], Definition | None]


@dataclass(frozen=True, slots=True)
class Cause:
    kind: Kind
    message: str
    dataset: str | None = None
    partition: str | None = None

    @classmethod
    def at(cls, slot: Slot, kind: Kind, message: str) -> "Cause":
        return cls(kind, message, slot.dataset or None, slot.partition or None)


def stopped(engine: Engine, session: Session, definitions: Collection[Definition]) -> Iterator[Cause]:
    """The freezes and spent budgets of these datasets."""
    controls = slots.controls(session)
    if everything := why_frozen(controls, "", isolated=engine.isolated):
        yield Cause("freeze", f"Everything is frozen: {everything}")
    for dataset in () if everything else (each.dataset for each in definitions):
        if why := why_frozen(controls, dataset, isolated=engine.isolated):
            yield Cause("freeze", f"{dataset} is frozen: {why}", dataset)
    pipelines = {each.pipeline: each for each in definitions}
    for name in sorted(pipelines):
        if why := spent_budget(engine, session, controls, pipelines[name]):
            yield Cause("budget", why[0].upper() + why[1:])


def refused_result(slot: Slot, state: SlotState) -> Iterator[Cause]:
    """A result after the head that is held or was rejected."""
    waiting = state.undecided
    if waiting and waiting.outcome is Outcome.HELD:
        message = f"{slot} waits for approval: {slot.command('approve')} --reason REASON"
        yield Cause.at(slot, "approval", message)
    elif waiting and not waiting.operation.artifact.same_content(state.artifact):
        gates = ", ".join(check.gate for check in waiting.checks if check.fails("reject"))
        yield Cause.at(slot, "gate", f"The latest result of {slot} fails {gates}. See: {slot.command('why')}")


def refused_head(slot: Slot, state: SlotState, evaluation: Evaluation) -> Iterator[Cause]:
    """What today's gates and governance hold against the head itself."""
    if evaluation.refusal is Outcome.REJECTED:
        yield Cause.at(slot, "gate", explain(slot, evaluation, of_head=True))
    elif evaluation.refusal and not (state.undecided and state.undecided.outcome is Outcome.HELD):
        message = f"{slot} is held by {evaluation.failures}. Run it to ask for an approval."
        yield Cause.at(slot, "approval", message)


def unchecked(slot: Slot, error: BaseException) -> Cause:
    return Cause.at(slot, "gate", f"{slot} could not be checked: {describe(error)}")


def telemetry() -> list[Cause]:
    """This really exports a span and a metric, which takes seconds if the collector is down."""
    return [Cause("telemetry", problem)] if (problem := tracing.export_problem()) else []


_UNTRIED = (Cause("telemetry", "Telemetry has not been tried yet. The sensor or kfm outbox drain tries it."),)


@dataclass(frozen=True)
class Checks:
    """The checks of one slot at run time. They only read: no gate runs, and nothing is exported.

    Without a definition, a head is judged by the verdicts on record. `exported` is what `telemetry` said.
    """

    engine: Engine
    lookup: Lookup = lambda _: None
    exported: Iterable[Cause] = _UNTRIED

    def why_not(self, sink: PromotingSink, session: Session, slot: Slot, state: SlotState) -> str | None:
        return self.ask(sink, session, slot, state)[0]

    def ask(
        self, sink: PromotingSink, session: Session, slot: Slot, state: SlotState
    ) -> tuple[str | None, bool]:
        """The first cause, and whether running today's gates on the head may change it."""
        try:
            definition = self.lookup(slot.dataset)
            known = definition or Definition(dataset=slot.dataset, pipeline=state.pipeline)
            found = [
                *stopped(self.engine, session, [known]),
                *refused_result(slot, state),
                *(self.exported if sink.require_telemetry else ()),
            ]
            if found:
                return found[0].message, False
            return self._of_head(definition, session, slot, state) if definition else _on_record(slot, state)
        except Exception as error:
            # A check that breaks must hold a promotion back, and no removal.
            return unchecked(slot, error).message, False

    def _of_head(
        self, definition: Definition, session: Session, slot: Slot, state: SlotState
    ) -> tuple[str | None, bool]:
        if (operation := head_operation(session, state)) is None:
            return None, False
        terms = Terms.read(self.engine, session, definition)
        origin = origin_today(Reader(session, [slot]), definition, operation.recipe)
        today = evaluate(terms, state, operation, origin, run_gates=False)
        if today.unknown or tightening(terms, state, origin.inherited, origin.envelope):
            return f"Today's gates and governance have yet to judge {slot}. See: kfm gate", True
        cause = next(refused_head(slot, state, today), None)
        unsure = bool(today.doubtful) or any(check.error for check in today.checks)
        return (cause.message, unsure) if cause else (None, False)


def _on_record(slot: Slot, state: SlotState) -> tuple[str | None, bool]:
    if gates := ", ".join(each.gate for each in state.checks if each.fails("reject") or each.fails("hold")):
        return f"The published version of {slot} fails {gates}. See: {slot.command('why')}", False
    return None, False
