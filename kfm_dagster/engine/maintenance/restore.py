"""Rebuilding a ledger from the store's WAL. Nothing new is announced, and no `on_publish` runs."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kfm_dagster.engine import claims, pairing
from kfm_dagster.engine.commit import commit
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.maintenance.faults import REBUILD, REPAIR
from kfm_dagster.engine.maintenance.faults.artifacts import erase_purged
from kfm_dagster.engine.maintenance.faults.ledger import readings
from kfm_dagster.engine.maintenance.faults.public import Copies
from kfm_dagster.engine.maintenance.resend import owe_again, show_heads_again
from kfm_dagster.engine.maintenance.verify import repair
from kfm_dagster.engine.maintenance.wal import Wal
from kfm_dagster.engine.spread import relabel
from kfm_dagster.engine.terms import Terms
from kfm_dagster.engine.tighten import tightening
from kfm_dagster.ledger import journal, maintenance, pair, revisions, slots
from kfm_dagster.ledger.database import open_database, safe_url
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock, failpoints
from kfm_dagster.model.errors import LedgerError, Refused
from kfm_dagster.model.journal import CONTROLS, Began, Decided, Entry, Event, Run, Sealed, Settled
from kfm_dagster.model.pairing import Gap, Mirrored, Pair, Restore
from kfm_dagster.model.records import Outcome, Recipe, Slot
from kfm_dagster.model.snapshots import parts, unstamped
from kfm_dagster.model.state import SlotState
from kfm_dagster.model.text import to_text
from kfm_dagster.outbox.mirror import MIRROR, WAL_PREFIX, read_wal, write_key
from kfm_dagster.outbox.old_versions import erase_old_versions
from kfm_dagster.outbox.public import public_key
from kfm_dagster.store.store import Store


@dataclass(frozen=True, slots=True, kw_only=True)
class Restored:
    """`superseded` counts the entries whose places were taken after an earlier restore.

    `resent` counts the deliveries that may not have arrived, and are made again.
    """

    entries: int
    slots: int
    gaps: list[Gap]
    superseded: int
    damaged_files: list[str]
    resent: int


def restore(engine: Engine, definitions: Iterable[Definition] = ()) -> Restored:
    """Add what the WAL has beyond the ledger, as one transaction. `definitions` give today's labels."""
    store = engine.store
    wal, theirs = Wal(store), pairing.of_store(store)
    if not (wal.files or theirs):
        raise Refused(
            f"There is no WAL under {store.private.url(WAL_PREFIX.rstrip('/'))}, so nothing can be restored. "
            "Check that the store's URL is the right one. If the store was lost, add --new-store."
        )
    with open_database(engine.ledger).session() as session:
        if not journal.is_empty(session):
            # Steps may still be committing, if the ledger is not behind.
            with session.transaction(exclusive=True):
                _refuse_other_history(engine, session, wal, theirs)
        known = theirs or pair.read(session) or Pair(uuid.uuid4().hex)
        if store.has_own_public_place:
            claims.check(store, known, take=False)
        with session.transaction(exclusive=True):
            # From here on no other ledger adds to the WAL.
            this = Restore(uuid.uuid4().hex, clock.now())
            _tell_store(store, Pair(known.store, (*known.restores, this)))
            wal.refresh()
            states = {slot: slots.for_update(session, slot) for slot in sorted({CONTROLS, *wal.links})}
            had = {slot: state.position for slot, state in states.items()}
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
            resent = sum(
                owe_again(engine, session, slot, had[slot]) for slot, chain in chains.items() if chain
            )
            pair.write(
                session, paired := Pair(known.store, (*known.restores, replace(this, gaps=tuple(gaps))))
            )
            pair.note_mirrored(session, Mirrored())
            _tell_store(store, paired)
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
        resent=resent,
    )


def adopt_new_store(engine: Engine) -> None:
    """Bind the ledger to an empty store, after its own was lost. Runs then build the lost bytes again."""
    store = engine.store
    engine.require_ledger()
    with open_database(engine.ledger).session() as session:
        with session.transaction(exclusive=True):
            old = pair.read(session)
            if pairing.of_store(store) or any(store.private.list(WAL_PREFIX)):
                raise Refused(
                    f"The store at {store.private.url('')} is not new. "
                    f"If it is this ledger's, mend it with: {REPAIR}. To go back to it from another store, "
                    "point at an empty ledger and run: kfm restore"
                )
            if old and store.has_own_public_place and not claims.is_anothers(store.public, old):
                store.public.delete(claims.CLAIM_KEY)
            pair.write(session, new := Pair(uuid.uuid4().hex))
            pair.note_mirrored(session, Mirrored())
        _tell_store(store, new)
    repair(engine, foreign=False)


def _tell_store(store: Store, paired: Pair) -> None:
    store.private.put(pairing.PAIR_KEY, to_text(paired).encode(), overwrite=True)


def _refuse_other_history(engine: Engine, session: Session, wal: Wal, theirs: Pair | None) -> None:
    ledger, ours = safe_url(engine.ledger), pair.read(session)
    if ours and theirs and ours.store != theirs.store:
        raise pairing.another_store(engine.store)
    pending = maintenance.pending(session, MIRROR) if ours and theirs else set()
    # What is no longer pending was written before now, so the store is asked second.
    wal.refresh()
    for reading in readings(session, wal):
        name = reading.slot.dataset or reading.slot.partition or "its controls"
        links, position = wal.links[reading.slot], reading.state.position
        # The store's own ledger may have entries that it has yet to mirror, if none has taken their place.
        first = min((at for slot, at in pending if slot == reading.slot), default=0)
        own = {each.hash for each in reading.entries}
        owed = first and all(link.position < first or link.hash in own for link in links.values())
        if position and reading.state.hash not in links and not owed:
            raise Refused(
                f"The ledger at {ledger} holds history of {name} that the "
                f"store's WAL does not. Nothing was changed. If the store was put back from a backup, run: "
                f"{REPAIR}. If not: {REBUILD}"
            )
        for fault in reading.faults:
            if fault.repair == REBUILD:
                raise Refused(f"The ledger at {ledger} is damaged. {fault.problem} {REBUILD}")


def _in_order(store: Store, wal: Wal, wanted: set[str], states: dict[Slot, SlotState]) -> Iterator[Sealed]:
    """Each wanted entry once its slot is ready for it. Files are read by time, so few entries must wait."""
    early: dict[tuple[Slot, str], Sealed] = {}
    for key in sorted(wal.files, key=lambda each: each.rpartition("/")[2]) if wanted else ():
        for sealed in read_wal(key, store, wal.lists)[0]:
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
    if recipe := _freshly_read(event):
        for each in parts(recipe.source):
            revisions.remember(session, unstamped(each))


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
    # A removal that the sinks were owed went with the old ledger.
    show_heads_again(engine, session, set(slots.datasets(session)))
    purges = [each for each in slots.controls(session).standing if each.action == "purge"]
    erase_old_versions(
        store, {each.target for each in purges if each.target}, [each.subject or "" for each in purges]
    )
