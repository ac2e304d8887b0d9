"""Applying a stricter label, mask or protected area to what is already published."""

import uuid

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.stages.judge import approved
from kfm_dagster.engine.stages.publication import publication_event
from kfm_dagster.engine.stages.turn import Turn
from kfm_dagster.engine.work import Definition
from kfm_dagster.governance.flow import rule
from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import faults
from kfm_dagster.model.errors import KfmError
from kfm_dagster.model.journal import Run, Settled
from kfm_dagster.model.labels import Label, Protection, combined
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.public import reconcile


def tighten(turn: Turn, inherited: Protection, envelope: Label | None) -> None:
    definition, session = turn.definition, turn.session
    if stricter := tightening(definition, turn.state, inherited, envelope):
        with turn.transaction():
            turn.append(_relabel(session, turn.slot, turn.state, stricter, turn.run))
        turn.tightened = True
        _withdraw(turn.engine, session, [turn.slot])
    # A declaration holds for the whole dataset, so its other public slots do not wait for their own runs.
    if stricter or definition.protection.label in (Label.SENSITIVE, Label.RESTRICTED):
        tighten_dataset(turn.engine, session, definition, turn.run)


def tighten_dataset(engine: Engine, session: Session, definition: Definition, run: Run) -> None:
    """Apply what is declared to every public slot, even one whose partition can no longer be run."""
    if not slots.public(session, definition.dataset):
        return
    declared, changed = definition.declared_upstream, []
    for slot, seen in slots.states(session, definition.dataset).items():
        if seen.head and seen.head.public and tightening(definition, seen, declared, None):
            with session.transaction():
                _, state = slots.raise_fence(session, slot)
                if stricter := tightening(definition, state, declared, None):
                    engine.append(session, slot, state, _relabel(session, slot, state, stricter, run))
            changed.append(slot)
    if changed:
        _withdraw(engine, session, changed)


def _withdraw(engine: Engine, session: Session, changed: list[Slot]) -> None:
    faults.reached("tightened")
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


def _relabel(session: Session, slot: Slot, state: SlotState, protection: Protection, run: Run) -> Settled:
    assert state.head
    event = Settled(
        attempt=str(uuid.uuid4()),
        run=run,
        outcome=Outcome.RELABELLED,
        reason=f"The published version is now {protection.label}, and has no public copy.",
    )
    operation = history.operation(session, state.head.key)
    return publication_event(event, slot, state, operation, protection)
