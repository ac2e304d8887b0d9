"""Move heads. Steps, approvals, relabels, rollbacks, purges and restores all do so through `commit`."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kfm_dagster.engine.admission import frozen, refuse_purged, why_stopped
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.inputs import is_current
from kfm_dagster.engine.terms import Terms
from kfm_dagster.ledger import attempts, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock, failpoints
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.errors import InputsMoved
from kfm_dagster.model.journal import Event, Run, Settled
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.records import Artifact, Input, Operation, Outcome, Publication, Slot
from kfm_dagster.model.state import SlotState, withdraws_past


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """Make `event.operation` the slot's head, under `event.protection`. With no operation, it has no head."""

    slot: Slot
    event: Settled
    # The slot as the caller saw it.
    before: SlotState
    definition: Definition | None = None
    # The head is public if it is given its bytes' `sha256`.
    sha256: str | None = None
    areas: str | None = None
    rejected: bool = False
    # What the head was evaluated under.
    terms: Terms | None = None
    # What the head was built from, as it was read.
    inputs: Sequence[Input] = ()
    # The fence of the lock's holder. A decision has none: it raises the fence, so that steps start again.
    fence: int | None = None
    decisions: Sequence[Event] = ()
    # A run's or an approval's own record. Only such new work can be frozen.
    attempt: Attempt | None = None

    @property
    def reaches_downstream(self) -> bool:
        """Whether steps that have read the old head must see this before they commit."""
        old, new = self.before.latest, self.event.protection
        return self.fence is None or self.rejected or (old is not None and not old.protection.covers(new))

    def publication(self, state: SlotState) -> Publication:
        event, old, operation = self.event, state.latest, self.event.operation
        artifact = operation.artifact if operation else None
        return Publication(
            slot=self.slot,
            sequence=state.sequence + 1,
            at=clock.now(),
            outcome=event.outcome,
            key=operation.key if operation else None,
            artifact=artifact,
            previous=old.previous if old and not _moves(state, artifact) else state.artifact,
            protection=event.protection,
            public=self.sha256 is not None,
            mask=operation.recipe.mask if operation else None,
            areas=self.areas,
            sha256=self.sha256,
            run_id=event.run.id,
            rejected=self.rejected,
        )


@dataclass(frozen=True, slots=True)
class Published:
    """What `on_publish` is shown. If a rollback left no head, `checksum` is None and so is `load()`."""

    dataset: str
    partition: str | None
    sequence: int
    checksum: str | None
    load: Callable[[], Any] = field(repr=False)


def commit(
    engine: Engine,
    session: Session,
    changes: Sequence[Change],
    *,
    announce: bool = True,
    also: Callable[[], None] = lambda: None,
) -> dict[Slot, SlotState]:
    """Write the changes as one: operations, publications, journal, outbox and `on_publish`.

    A decision calls this inside the exclusive transaction in which it has worked out its changes.
    What `also` writes is committed with them.
    """
    group = str(uuid.uuid4()) if len(changes) > 1 else None
    with session.transaction(exclusive=any(each.reaches_downstream for each in changes), lazy=True):
        now = None
        for judged in (each.terms for each in changes if each.terms):
            if not (now := Terms.read(engine, session, judged.definition)).same_as(judged):
                raise InputsMoved(f"The rules or takedowns of {now.definition.dataset} changed while it ran.")
        controls = now.controls if now else slots.controls(session)
        states = {each.slot: _lock(session, each) for each in sorted(changes, key=lambda each: each.slot)}
        for change in changes:
            slot, state, definition = change.slot, states[change.slot], change.definition
            _admit(engine, session, controls, state, change)
            _check_inputs(session, controls, state, change)
            event, pipeline = _with_publication(state, change), definition.pipeline if definition else None
            events: list[Event] = [*change.decisions, event]
            for each in events:
                state = engine.append(session, slot, state, each, pipeline, group=group, announce=announce)
            states[slot] = state
            if change.attempt:
                attempts.add(session, change.attempt)
            if (
                definition
                and definition.on_publish
                and event.publication
                and event.moved
                and not engine.branch
            ):
                with session.lent() as connection:
                    definition.on_publish(connection, _shown(engine, event.publication))
            if group:
                failpoints.reached("outputs.one_written")
        also()
        failpoints.reached("before_commit")
    return states


def decision(
    run: Run, outcome: Outcome, reason: str, operation: Operation | None, protection: Protection
) -> Settled:
    """The event of a change that no step makes."""
    return Settled(
        attempt=str(uuid.uuid4()),
        run=run,
        outcome=outcome,
        reason=reason,
        operation=operation,
        protection=protection,
    )


def _lock(session: Session, change: Change) -> SlotState:
    if change.fence is None:
        return slots.raise_fence(session, change.slot)[1]
    return slots.for_update(session, change.slot, change.fence)


def _admit(engine: Engine, session: Session, controls: SlotState, state: SlotState, change: Change) -> None:
    slot, operation = change.slot, change.event.operation
    if (
        change.attempt
        and change.definition
        and (cause := why_stopped(engine, session, controls, change.definition))
    ):
        raise frozen(slot, cause)
    if operation and (change.attempt or not operation.artifact.same_content(state.artifact)):
        refuse_purged(slot, controls, operation.artifact.checksum)
        # gc removes bytes only in an exclusive transaction, so these are safe from here on.
        if not engine.store.exists(operation.artifact):
            raise InputsMoved(f"The result of {slot} was removed from the store before its commit.")


def _check_inputs(session: Session, controls: SlotState, state: SlotState, change: Change) -> None:
    """Whatever changes an input in these ways excludes this transaction, so the answer holds to its end."""
    ours = [each for each in change.inputs if each.artifact and each.slot != change.slot]
    states = slots.states_of(session, (each.slot for each in ours))
    operation = change.event.operation
    replaces = operation is not None and (state.head is None or state.head.key != operation.key)
    for read in ours:
        now = states.get(read.slot)
        if now is None or now.latest is None or read.artifact is None:
            continue
        taken, current = replaces and now.sequence != read.sequence, is_current(read, now.latest)
        marked = Protection() if current else now.marked(read.sequence)
        if taken and read.artifact.checksum in now.revoked:
            fate = "rolled back"
        elif taken and controls.decisions("purge", read.artifact.checksum):
            fate = "purged"
        elif not read.protection.covers(combined([now.latest.protection, marked])):
            fate = "protected more strictly"
        elif replaces and current and now.latest.rejected:
            fate = "rejected by its gates"
        else:
            continue
        raise InputsMoved(
            f"The result of {change.slot} was built from a version of {read.slot} that has been {fate}. "
            "Run it again."
        )


def _with_publication(state: SlotState, change: Change) -> Settled:
    old, new = state.latest, change.publication(state)
    rolled_back = new.outcome is Outcome.ROLLED_BACK
    return replace(
        change.event,
        key=new.key,
        recipe=None,
        publication=new,
        moved=_moves(state, new.artifact),
        relabelled=old is not None and (old.protection.told, old.public) != (new.protection.told, new.public),
        withdraws=old is not None and old.public and (rolled_back or withdraws_past(old, new)),
    )


def _moves(state: SlotState, artifact: Artifact | None) -> bool:
    return not artifact.same_content(state.artifact) if artifact else state.artifact is not None


def _shown(engine: Engine, new: Publication) -> Published:
    artifact = new.artifact
    return Published(
        new.slot.dataset,
        new.slot.partition or None,
        new.sequence,
        artifact.checksum if artifact else None,
        lambda: engine.load(artifact) if artifact else None,
    )
