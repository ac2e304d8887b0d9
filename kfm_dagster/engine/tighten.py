"""Apply a stricter label, mask or protected area to what is already published."""

from dataclasses import replace

from kfm_dagster.engine.commit import Change, commit, decision
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.evaluate import approved
from kfm_dagster.engine.work import Definition
from kfm_dagster.engine.writer import Writer, head_operation
from kfm_dagster.governance.flow import rule
from kfm_dagster.ledger import slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import KfmError
from kfm_dagster.model.journal import Run
from kfm_dagster.model.labels import Label, Protection, combined
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.public import reconcile


def tighten(writer: Writer, state: SlotState, inherited: Protection, envelope: Label | None) -> SlotState:
    """Tighten the locked slot's head if it needs that, and give its state."""
    engine, session, definition, slot = writer.engine, writer.session, writer.definition, writer.slot
    if stricter := tightening(definition, state, inherited, envelope):
        change = relabel(session, slot, state, stricter, writer.run)
        state = commit(engine, session, [replace(change, definition=definition, fence=writer.fence)])[slot]
        _withdraw(engine, session, [slot])
    # A declaration holds for the whole dataset, so its other public slots do not wait for their own runs.
    if stricter or definition.protection.label in (Label.SENSITIVE, Label.RESTRICTED):
        _tighten_public(engine, session, definition, writer.run)
    return state


def tighten_dataset(engine: Engine, definition: Definition) -> None:
    """Apply what is declared to every public slot, even one whose partition can no longer be run."""
    with engine.session() as session:
        _tighten_public(engine, session, definition, Run())


def _tighten_public(engine: Engine, session: Session, definition: Definition, run: Run) -> None:
    def changes() -> list[Change]:
        return [
            relabel(session, slot, state, stricter, run)
            for slot, state in slots.states_of(session, slots.public(session, definition.dataset)).items()
            if (stricter := tightening(definition, state, definition.declared_upstream, None))
        ]

    if changes():
        with session.transaction(exclusive=True):
            changed = commit(engine, session, changes())
        _withdraw(engine, session, list(changed))


def _withdraw(engine: Engine, session: Session, changed: list[Slot]) -> None:
    failpoints.reached("tightened")
    # The catalogues and the WAL must not wait for a body that may take hours.
    engine.dispatch(session, changed)
    for slot in changed:
        # The dispatcher only records a failure, and a copy that cannot be removed must fail the step.
        reconcile(session, engine.store, slot)


def tightening(
    definition: Definition, state: SlotState, inherited: Protection, envelope: Label | None
) -> Protection | None:
    """The protection that the head must move to, out of public view, or None if it complies."""
    head, mask = state.head, definition.mask_settings
    if head is None or head.artifact is None:
        return None
    masked = head.mask is not None and (mask is None or head.mask.satisfies(mask))
    ruling = rule(definition.protection, inherited, envelope, masked=masked)
    complies = (
        approved(state, head.artifact.checksum, ruling.protection.label, ruling.grounds)
        and (masked or mask is None)
        and (not head.public or _same_areas(definition, head.areas))
    )
    wanted = combined([head.protection, ruling.protection if complies else ruling.fallback])
    if (wanted != head.protection and wanted.guarded) or (head.public and not ruling.public):
        return wanted
    return None


def _same_areas(definition: Definition, checked: str | None) -> bool:
    try:
        return definition.areas in (None, checked)
    except KfmError:
        return False


def relabel(session: Session, slot: Slot, state: SlotState, protection: Protection, run: Run) -> Change:
    """The change that keeps the head's bytes, under this protection and out of public view."""
    reason = f"The published version is now {protection.label}, and has no public copy."
    event = decision(run, Outcome.RELABELLED, reason, head_operation(session, state), protection)
    return Change(slot=slot, event=event, before=state)
