"""Erasing bytes because an authority asks. The journal keeps who asked, and no run brings them back."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.commit import Change, commit, decision
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.faults.artifacts import erase_purged
from kfm_dagster.engine.work import Definition
from kfm_dagster.ledger import journal, maintenance, revisions, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import KfmError, NotPublished, Refused, UsageError, describe
from kfm_dagster.model.journal import CONTROLS, Began, Decided, Settled
from kfm_dagster.model.records import Outcome, Recipe, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.old_versions import erase_old_versions
from kfm_dagster.outbox.public import reconcile

_SHORTEST = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Erasure:
    """`holders` have the bytes as a result or a snapshot, `heads` publish them, `derived` came from them."""

    checksum: str
    holders: list[Slot]
    heads: list[Slot]
    derived: list[Slot]


def plan(engine: Engine, slot: Slot, checksum: str | None, *, source: bool = False) -> list[Erasure]:
    """What a purge would erase. With `source`, that includes the snapshots behind the bytes."""
    with engine.session() as session:
        made, snapshots, _ = _bytes_of(session, slot)
        if checksum is None:
            head = slots.state(session, slot).artifact
            if head is None:
                raise NotPublished(
                    f"{slot} has no published version. "
                    f"Name the bytes with --checksum: {slot.command('history')}"
                )
            chosen = head.checksum
        else:
            chosen = _completed(checksum, {*made, *snapshots}, f"{slot} has never had")
        sources = sorted(made.get(chosen, set()) - {chosen}) if source else []
        return [_erasure(session, each) for each in (chosen, *sources)]


def purge(
    engine: Engine,
    slot: Slot,
    checksums: Collection[str],
    definitions: Mapping[str, Definition],
    asked: Asked,
) -> list[Erasure]:
    """Journal the purge and take back the heads, then erase. `definitions` give the `on_publish` hooks."""
    with engine.session() as session:
        with session.transaction(exclusive=True):
            # In here, no slot can come to have the bytes between the search and the decision.
            controls = slots.for_update(session, CONTROLS)
            erasures = [_erasure(session, each) for each in checksums]
            touched = sorted({holder for each in erasures for holder in each.holders})
            states = {each: slots.raise_fence(session, each)[1] for each in touched}
            changes = []
            for erasure in erasures:
                purged = replace(asked.to("purge", erasure.checksum), target=slot)
                if not controls.decisions("purge", erasure.checksum):
                    controls = engine.append(session, CONTROLS, controls, purged)
                for holder in erasure.holders:
                    for event in _decisions(states[holder], purged, asked):
                        states[holder] = engine.append(session, holder, states[holder], event)
                changes += [
                    _emptied(each, states[each], definitions.get(each.dataset), asked)
                    for each in erasure.heads
                ]
            commit(engine, session, changes)
            failpoints.reached("purge.before_commit")
        failpoints.reached("purge.committed")
        # The outbox owes this too, but it records a failure where this must raise one.
        try:
            erase_purged(session, engine.store)
            for holder in touched:
                reconcile(session, engine.store, holder)
        except Exception as error:
            raise KfmError(
                f"The purge is on record, but copies remain in the store: {describe(error)} "
                "Mend the store, then finish it with: kfm outbox drain"
            ) from None
    engine.store.erase_staged(checksums)
    engine.deliver([CONTROLS, *touched])
    # This comes last, so that a bucket which refuses it keeps nothing in public view.
    try:
        erase_old_versions(engine.store, touched, checksums)
    except Exception as error:
        raise KfmError(f"The purge is on record, but old versions may remain. {describe(error)}") from None
    return erasures


def lift(engine: Engine, slot: Slot, checksum: str | None, asked: Asked) -> list[str]:
    """Allow purged bytes again: those with this checksum, or all that were purged from the slot."""
    with engine.session() as session, session.transaction(exclusive=True):
        controls = slots.for_update(session, CONTROLS)
        if checksum is None:
            lifted = _purged(slots.state(session, slot))
        else:
            lifted = [_completed(checksum, _purged(controls), "No purge in force has")]
        if not lifted:
            raise Refused(f"{slot} has no purge to lift. See: {Slot(slot.dataset).command('audit')}")
        touched = sorted({each for one in lifted for each in maintenance.mentioning(session, one)})
        for each in touched:
            state = slots.for_update(session, each)
            for one in lifted:
                if state.decisions("purge", one):
                    state = engine.append(
                        session, each, state, replace(asked.to("unpurge", one), target=slot)
                    )
    engine.deliver(touched)
    return lifted


def _decisions(state: SlotState, purged: Decided, asked: Asked) -> Iterator[Decided]:
    """What a holder's journal gets: the purge, and the rejection of its held result if that is the bytes."""
    if not state.decisions("purge", purged.subject):
        yield purged
    waiting = state.waiting
    if waiting and waiting.outcome is Outcome.HELD and waiting.operation.artifact.checksum == purged.subject:
        yield asked.to("reject", purged.subject)


def _emptied(slot: Slot, state: SlotState, definition: Definition | None, asked: Asked) -> Change:
    assert state.head
    reason = f"{asked.who} purged it, leaving no version: {asked.reason}"
    event = decision(asked.run, Outcome.ROLLED_BACK, reason, None, state.head.protection)
    return Change(slot=slot, event=event, before=state, definition=definition)


def _erasure(session: Session, checksum: str) -> Erasure:
    erasure = Erasure(checksum=checksum, holders=[], heads=[], derived=[])
    for slot in sorted(maintenance.mentioning(session, checksum) - {CONTROLS}):
        made, snapshots, inputs = _bytes_of(session, slot)
        head = slots.state(session, slot).artifact
        if checksum in made or checksum in snapshots:
            erasure.holders.append(slot)
        if head and head.checksum == checksum:
            erasure.heads.append(slot)
        if checksum in inputs or any(checksum in used for result, used in made.items() if result != checksum):
            erasure.derived.append(slot)
    return erasure


def _bytes_of(session: Session, slot: Slot) -> tuple[dict[str, set[str]], set[str], set[str]]:
    """The slot's results, each with the snapshots behind it; all its snapshots; and all its inputs."""
    made: dict[str, set[str]] = {}
    on_record = (each.revision.snapshot for each in revisions.of_slot(session, slot))
    snapshots, inputs = {each.checksum for each in on_record if each}, set[str]()
    for sealed in journal.entries(session, slot):
        event = sealed.entry.event
        if isinstance(event, Began):
            snapshots |= _snapshot(event.recipe)
        elif isinstance(event, Settled) and (
            operation := event.waiting.operation if event.waiting else event.operation
        ):
            made.setdefault(operation.artifact.checksum, set()).update(_snapshot(operation.recipe))
            inputs |= {each.artifact.checksum for each in operation.recipe.all_inputs if each.artifact}
    return made, snapshots, inputs


def _snapshot(recipe: Recipe) -> set[str]:
    return {recipe.source.snapshot.checksum} if recipe.source and recipe.source.snapshot else set()


def _purged(state: SlotState) -> list[str]:
    return [each.subject for each in state.standing if each.action == "purge" and each.subject]


def _completed(start: str, known: Collection[str], nobody: str) -> str:
    digits = start.strip().lower().removeprefix("blake3:")
    found = [each for each in known if each.startswith(f"blake3:{digits}")]
    if len(digits) < _SHORTEST or len(found) > 1:
        raise UsageError(f"{start!r} is too short to name one checksum. Give more of its digits.")
    if not found:
        raise Refused(f"{nobody} the checksum {start}. Nothing was done.")
    return found[0]
