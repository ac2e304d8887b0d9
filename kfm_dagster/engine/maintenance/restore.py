"""Rebuilding a ledger from the store's WAL. Nothing is announced, and no `on_publish` runs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kfm_dagster.engine.commit import commit
from kfm_dagster.engine.core import QUICKLY, Engine
from kfm_dagster.engine.maintenance.faults import REBUILD
from kfm_dagster.engine.maintenance.faults.artifacts import erase_purged
from kfm_dagster.engine.maintenance.faults.ledger import readings
from kfm_dagster.engine.maintenance.faults.public import Copies
from kfm_dagster.engine.maintenance.wal import Wal
from kfm_dagster.engine.spread import relabel
from kfm_dagster.engine.terms import Terms
from kfm_dagster.engine.tighten import tightening
from kfm_dagster.engine.work import Definition
from kfm_dagster.ledger import journal, maintenance, outbox, revisions, slots
from kfm_dagster.ledger.database import open_database, safe_url
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import LedgerError, Refused
from kfm_dagster.model.journal import CONTROLS, Began, Decided, Entry, Event, Run, Sealed, Settled
from kfm_dagster.model.records import Outcome, Recipe, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.dispatcher import dispatch
from kfm_dagster.outbox.mirror import WAL_PREFIX, read_wal, write_key
from kfm_dagster.outbox.public import public_key
from kfm_dagster.outbox.receivers import Follower
from kfm_dagster.outbox.sinks.heads import HeadSink
from kfm_dagster.store.store import Store


@dataclass(frozen=True, slots=True)
class Gap:
    """The WAL lacks the slot's entry at `position`, so the `left_out` entries after it were not restored."""

    slot: Slot
    position: int
    left_out: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Restored:
    """`superseded` counts the entries whose places were taken after an earlier restore."""

    entries: int
    slots: int
    gaps: list[Gap]
    superseded: int
    damaged_files: list[str]


def restore(engine: Engine, definitions: Iterable[Definition] = ()) -> Restored:
    """Add what the WAL has beyond the ledger, as one transaction. `definitions` give today's labels."""
    store = engine.store
    wal = Wal(store)
    if not wal.files:
        raise Refused(
            f"There is no WAL under {store.private.url(WAL_PREFIX.rstrip('/'))}, so nothing can be restored. "
            "Check that the store's URL is the right one."
        )
    with open_database(engine.ledger).session() as session:
        if not journal.is_empty(session):
            _refuse_other_history(engine, session, wal)
        with session.transaction(exclusive=True):
            states = {slot: slots.for_update(session, slot) for slot in sorted({CONTROLS, *wal.links})}
            chains = {slot: wal.after(slot, state.hash) for slot, state in states.items()}
            for slot in (slot for slot, chain in chains.items() if chain):
                slots.raise_fence(session, slot)
            wanted = {link.hash for chain in chains.values() for link in chain}
            count = len(wanted)
            for sealed in _in_order(store, wal, wanted, states):
                slot = sealed.entry.slot
                states[slot] = journal.write(session, states[slot], sealed, deliveries=[])
                _put_on_record(session, sealed.entry)
                write_key(sealed.entry, store)
            if wanted:
                raise LedgerError("The WAL changed while it was read. Nothing was restored; run this again.")
            gaps, superseded = _left_out(wal, states)
            terms = {each.dataset: Terms.read(engine, session, each) for each in definitions}
            for slot in sorted({*(gap.slot for gap in gaps), *_looser_than_declared(terms, states)}):
                _keep_out_of_public(engine, session, slot, states[slot])
            failpoints.reached("restore.before_commit")
        failpoints.reached("restore.committed")
        _match_store(engine, session, {gap.slot for gap in gaps})
    return Restored(
        entries=count,
        slots=sum(bool(chain) for slot, chain in chains.items() if slot.dataset),
        gaps=gaps,
        superseded=superseded,
        damaged_files=wal.damaged,
    )


def _refuse_other_history(engine: Engine, session: Session, wal: Wal) -> None:
    ledger = safe_url(engine.ledger)
    for reading in readings(session, wal):
        name = reading.slot.dataset or reading.slot.partition or "its controls"
        if reading.state.position and reading.state.hash not in wal.links[reading.slot]:
            raise Refused(
                f"The ledger at {ledger} holds history of {name} that the "
                "store's WAL does not. Nothing was changed. Restore into an empty ledger; or, if this one "
                "is the store's own, mirror what it owes with: kfm outbox drain"
            )
        for fault in reading.faults:
            if fault.repair == REBUILD:
                raise Refused(f"The ledger at {ledger} is damaged. {fault.problem} {REBUILD}")


def _in_order(store: Store, wal: Wal, wanted: set[str], states: dict[Slot, SlotState]) -> Iterator[Sealed]:
    """Each wanted entry once its slot is ready for it. Files are read by time, so few entries must wait."""
    early: dict[tuple[Slot, str], Sealed] = {}
    for key in sorted(wal.files, key=lambda each: each.rpartition("/")[2]) if wanted else ():
        for sealed in read_wal(key, store)[0]:
            slot = sealed.entry.slot
            if sealed.hash in wanted:
                early[slot, sealed.entry.previous] = sealed
                while ready := early.pop((slot, states[slot].hash), None):
                    wanted.remove(ready.hash)
                    yield ready


def _put_on_record(session: Session, entry: Entry) -> None:
    event = entry.event
    if isinstance(event, Decided) and event.action == "withdraw" and event.subject:
        maintenance.keep_withdrawn(session, entry.slot, event.subject)
    if (recipe := _freshly_read(event)) and recipe.source:
        # Without its stamp, the file is read again before its snapshot is trusted.
        revisions.remember(session, replace(recipe.source, stamp=None))


def _freshly_read(event: Event) -> Recipe | None:
    """The recipe of a step that read its source. A replay, relabel or rollback repeats an older one."""
    match event:
        case Began(replay=False):
            return event.recipe
        case Settled(waiting=waiting) if waiting:
            return waiting.operation.recipe
        case Settled(about=about, operation=operation) if about and event.outcome is not Outcome.ROLLED_BACK:
            return event.recipe or (operation.recipe if operation else None)
    return None


def _left_out(wal: Wal, states: dict[Slot, SlotState]) -> tuple[list[Gap], int]:
    gaps, superseded = [], 0
    for slot, state in states.items():
        links = wal.links[slot]
        tip = links.get(state.hash)
        later = [
            link
            for link in links.values()
            if link.position > state.position and (tip is None or link.at >= tip.at)
        ]
        if later:
            gaps.append(Gap(slot, state.position + 1, len(later)))
        superseded += max(len(links) - state.position - len(later), 0)
    return gaps, superseded


def _looser_than_declared(terms: dict[str, Terms], states: dict[Slot, SlotState]) -> Iterator[Slot]:
    """Entries lost from the end of the WAL leave no gap, and they may have been a withdrawal."""
    for slot, state in states.items():
        own = terms.get(slot.dataset)
        if own and tightening(own, state, own.definition.declared_upstream, None):
            yield slot


def _keep_out_of_public(engine: Engine, session: Session, slot: Slot, state: SlotState) -> None:
    """A head whose public copy has gone may have been withdrawn since. Its next run decides anew."""
    head, store = state.head, engine.store
    if not (head and head.artifact and head.public):
        return
    if store.public.exists(public_key(slot, head.artifact, store)):
        return
    change = relabel(session, slot, state, head.protection, Run())
    reason = "The WAL may have lost a withdrawal, so it has no public copy until it is run again."
    # It is mirrored only later, so that a restore which has the missing file need not follow it.
    commit(engine, session, [replace(change, event=replace(change.event, reason=reason))], announce=False)


def _match_store(engine: Engine, session: Session, with_gaps: set[Slot]) -> None:
    store = engine.store
    erase_purged(session, store)
    copies = Copies(session, store, deep=False)
    for slot in (each for each in maintenance.every_slot(session) if each.dataset):
        # What was left out may have withdrawn a copy, so none is made anew.
        copies.repair(slot, add=slot not in with_gaps)
    copies.remove_strays()
    for receiver in engine.receivers:
        if isinstance(receiver, Follower) and receiver.name == "catalogues":
            # It reads each slot from the ledger, so any one entry will do to name the slot.
            named = (next(journal.entries(session, slot), None) for slot in slots.states(session))
            receiver.follow([sealed for sealed in named if sealed], session, store)
    # A removal that these were owed went with the old ledger.
    holders = [each for each in engine.receivers if isinstance(each, HeadSink)]
    for holder in holders:
        outbox.owe_every_slot(session, holder.name)
    dispatch(session, store, holders, seconds=QUICKLY)
