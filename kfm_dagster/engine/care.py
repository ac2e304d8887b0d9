"""Apply the CARE rules that a declaration alone decides, before anything is read or stored."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from kfm_dagster.engine import snapshots
from kfm_dagster.engine.declare import refuse_outdated
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.inputs import inherited, read_inputs
from kfm_dagster.engine.plan import Action, Block, Plan
from kfm_dagster.engine.tighten import tighten
from kfm_dagster.engine.work import Result, Work
from kfm_dagster.engine.writer import Writer, head_operation
from kfm_dagster.governance.fair_care import FairCare
from kfm_dagster.governance.verifier import Locations
from kfm_dagster.ledger import revisions
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.errors import KfmError
from kfm_dagster.model.labels import Label
from kfm_dagster.model.records import Check, Outcome, Verdict
from kfm_dagster.model.state import SlotState
from kfm_dagster.sources.named import event_source


@dataclass(frozen=True, slots=True)
class Fault:
    """A gate of governance that would refuse any result of `dataset`. If it `broke`, it cannot judge."""

    dataset: str
    gate: str
    message: str
    broke: bool = False

    @property
    def reason(self) -> str:
        return (
            f"Nothing is read or stored until the declaration of {self.dataset} is corrected. {self.gate}: "
            f"{verbatim(self.message.rstrip('.'))}. Correct that, and run it again."
        )

    def rejects_head(self, definition: Definition, state: SlotState) -> bool:
        """Whether a step has yet to put on record that the published version fails this gate too."""
        if state.head is None or state.fails_gates or self.broke or self.dataset != definition.dataset:
            return False
        # A head is judged only under the mask that it was made with.
        return state.head.mask == definition.mask_settings


def fault_of(definition: Definition) -> Fault | None:
    """The outputs of one body share their source, so a fault of any of them stops all."""
    return fault_among([definition, *(definition.find_outputs() if definition.output else ())])


def fault_among(definitions: Sequence[Definition]) -> Fault | None:
    for definition in (each for each in definitions if each.governance):
        for gate in definition.all_gates:
            if isinstance(gate, FairCare) and not (verdict := gate.verdict()).passed:
                return Fault(definition.dataset, gate.name, verdict.message)
            if isinstance(gate, Locations) and definition.areas_are_unreadable:
                try:
                    gate.fingerprint()
                except KfmError as error:
                    return Fault(definition.dataset, gate.name, str(error), broke=True)
    return None


def blocked(plan: Plan, definition: Definition, fault: Fault) -> Plan:
    """The slot needs a step only if that would protect what is published."""
    tightens = plan.tightens or fault.rejects_head(definition, plan.state)
    return replace(plan, tightens=tightens).blocked(Block.DECLARATION, fault.reason)


def refuse(locked: Sequence[tuple[Writer, SlotState]], works: Sequence[Work]) -> list[Result]:
    """Reject the locked slots if their declarations have a fault. If there is none, this gives nothing."""
    definitions = [each.definition for each in works]
    if fault_among(definitions) is None:
        return []
    # A stricter label comes before anything that can fail.
    states = [_tightened(writer, state, work) for (writer, state), work in zip(locked, works, strict=True)]
    results = []
    for (writer, _), state in zip(locked, states, strict=True):
        fault, slot = fault_among([writer.definition, *definitions]), writer.slot
        assert fault
        plan = Plan(slot=slot, action=Action.CHECK, state=state, head=head_operation(writer.session, state))
        result = writer.end(plan, Outcome.REJECTED, f"{slot} was rejected. {fault.reason}")
        check = Check(
            gate=fault.gate,
            checksum=state.artifact.checksum if state.artifact else "",
            verdict=Verdict(False, fault.message),
            error=fault.broke,
        )
        results.append(replace(result, checks=(check,)) if fault.dataset == slot.dataset else result)
    return results


def _tightened(writer: Writer, state: SlotState, work: Work) -> SlotState:
    refuse_outdated(writer.terms)
    if (head := head_operation(writer.session, state)) is None:
        return state
    loaded = writer.decider(None).reads.loaded(head.recipe.loaded)
    inputs = [*read_inputs(writer.session, work.upstreams()), *loaded]
    return tighten(writer, state, inherited(inputs), _envelope_label(writer))


def _envelope_label(writer: Writer) -> Label | None:
    """Of the envelope on record that a step would read next."""
    if source := event_source(writer.engine.anchored(writer.definition.source)):
        on_record = revisions.of_slot(writer.session, writer.slot)
        with suppress(KfmError):
            return snapshots.choose_file(source, writer.slot, on_record, ()).care_label
    return None
