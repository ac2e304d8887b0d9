"""Erasing bytes because an authority asks. The journal keeps who asked, and no run brings them back."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kfm_dagster.engine import places
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.admin.erasure import Bytes, Erasure, Holdings, checksums_in, merged
from kfm_dagster.engine.branches import registry
from kfm_dagster.engine.commit import Change, commit, decision
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.derivations import Derivations
from kfm_dagster.engine.maintenance.faults.artifacts import erase_purged
from kfm_dagster.engine.maintenance.gc import erase_outputs
from kfm_dagster.ledger import maintenance, outbox, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import KfmError, NotPublished, Refused, UsageError, describe
from kfm_dagster.model.journal import CONTROLS, Decided, Run
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.mirror import MIRROR
from kfm_dagster.outbox.old_versions import erase_old_versions
from kfm_dagster.outbox.public import error_key, reconcile

_SHORTEST = 8


@dataclass(frozen=True, slots=True)
class Purge:
    """`kept` are derived bytes that stay, each with the unrelated slots that have them too."""

    erasures: list[Erasure]
    derived: list[Slot]
    kept: dict[str, list[Slot]]
    runs: set[str]
    # The branches that it could not be applied to.
    out_of_reach: tuple[str, ...] = ()


def named(engine: Engine, slot: Slot, checksum: str | None, *, source: bool = True) -> list[str]:
    """The bytes that a purge is asked for. With `source`, that includes the snapshots behind them."""
    with engine.session() as session:
        holdings = Holdings(session, Derivations(session, {}))
        if checksum is None:
            head = slots.state(session, slot).artifact
            if head is None:
                raise NotPublished(
                    f"{slot} has no published version. "
                    f"Name the bytes with --checksum: {slot.command('history')}"
                )
            chosen = head.checksum
        else:
            chosen = _completed(checksum, holdings.all(slot), f"{slot} has never had")
        return [chosen, *(sorted(holdings.behind(slot, chosen) - {chosen}) if source else [])]


def plan(
    engine: Engine,
    slot: Slot,
    checksums: Sequence[str],
    definitions: Mapping[str, Definition],
    downstream: bool | None,
) -> Purge:
    """What a purge would erase. With `downstream` None, it refuses if anything was built from the bytes."""
    with engine.session() as session:
        return _plan(session, slot, checksums, definitions, downstream)


def _plan(
    session: Session,
    slot: Slot,
    checksums: Sequence[str],
    definitions: Mapping[str, Definition],
    downstream: bool | None,
) -> Purge:
    own = definitions.get(slot.dataset)
    holdings = Holdings(session, Derivations(session, {slot.dataset: own.beyond} if own else {}))
    common = _common_files(holdings, slot, checksums)
    checksums = [each for each in checksums if each not in common]
    roots: dict[Slot, set[str]] = {}
    for checksum, holders in holdings.holders(checksums).items():
        for holder in holders:
            roots.setdefault(holder, set()).add(checksum)
    controls = slots.controls(session)
    derived = {
        each: left
        for each, found in holdings.derived(roots).items()
        if (left := {one for one in found if not controls.decisions("purge", one)})
    }
    if derived and downstream is None:
        raise Refused(
            f"Results were built from it, and may hold the same rows: {listed(sorted(derived))}. Nothing was "
            "done. Add --downstream to erase them too, or --only to leave them."
        )
    more = [each for each in checksums_in(derived) if each not in checksums] if downstream else []
    reached = merged(roots, derived) if downstream else roots
    kept = holdings.shared(reached, more) | common
    erased = [*checksums, *(each for each in more if each not in kept)]
    return Purge(holdings.erasures(erased, derived), sorted(derived), kept, runs_behind(holdings, reached))


def _common_files(holdings: Holdings, slot: Slot, checksums: Sequence[str]) -> dict[str, list[Slot]]:
    """Of several files behind the bytes that were named, those stay which unrelated slots read too."""
    behind = holdings.among_several(slot).intersection(checksums[1:])
    if not behind:
        return {}
    roots = {slot: set(checksums)}
    derived = holdings.derived(roots)
    uncertain = behind.union(*derived.values()) - {checksums[0]}
    shared = holdings.shared(merged(roots, derived), sorted(uncertain))
    return {each: others for each, others in shared.items() if each in behind}


def runs_behind(holdings: Holdings, reached: Bytes) -> set[str]:
    """The runs in which these slots were worked on. Their op outputs may hold the same rows."""
    return {run for slot in reached for run in holdings.derivations.past(slot).runs}


def purge(
    engine: Engine,
    slot: Slot,
    checksums: Sequence[str],
    definitions: Mapping[str, Definition],
    asked: Asked,
    downstream: bool | None = None,
) -> Purge:
    """Journal the purge and take back the heads, then erase. `definitions` give the `on_publish` hooks."""
    engine.require_production("A purge")
    with engine.session() as session:
        engine.check_pair(session)
        with session.transaction(exclusive=True):
            # In here, no slot can come to have the bytes between the search and the decision.
            found = _plan(session, slot, checksums, definitions, downstream)
            touched = record(engine, session, slot, found.erasures, definitions, asked)
            failpoints.reached("purge.before_commit")
        failpoints.reached("purge.committed")
        try:
            finish(engine, session, touched, found)
        finally:
            missed = registry.catch_up_all(engine)
    return replace(found, out_of_reach=tuple(missed))


def record(
    engine: Engine,
    session: Session,
    slot: Slot,
    erasures: Sequence[Erasure],
    definitions: Mapping[str, Definition],
    asked: Asked,
) -> list[Slot]:
    """Call it in an exclusive transaction. Gives the slots that had the bytes."""
    controls = slots.for_update(session, CONTROLS)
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
            _emptied(each, states[each], definitions.get(each.dataset), asked) for each in erasure.heads
        ]
    commit(engine, session, changes)
    return touched


def finish(engine: Engine, session: Session, touched: Collection[Slot], found: Purge) -> None:
    """Erase what is on record as purged."""
    # The WAL hears of it first, so that no restore expects the bytes.
    require_mirrored(engine, session)
    engine.dispatch(session, touched)
    # The outbox owes this too, but it records a failure where this must raise one.
    try:
        erase_purged(session, engine.store)
        for holder in touched:
            engine.store.private.delete(error_key(holder))
            reconcile(session, engine.store, holder)
    except Exception as error:
        raise KfmError(
            f"The purge is on record, but copies remain in the store: {describe(error)} "
            "Mend the store, then finish it with: kfm outbox drain"
        ) from None
    engine.store.erase_staged([each.checksum for each in found.erasures])
    engine.store.sweep_copies()
    erase_outputs(engine, session, found.runs)
    places.catch_up(engine, session, {each.dataset for each in touched}, Run())
    # This comes last, so that a bucket which refuses it keeps nothing in public view.
    try:
        erase_old_versions(engine.store, touched, [each.checksum for each in found.erasures])
    except Exception as error:
        raise KfmError(f"The purge is on record, but old versions may remain. {describe(error)}") from None


def require_mirrored(engine: Engine, session: Session) -> None:
    """Until the WAL has a decision, it would be lost with the ledger."""
    engine.dispatch(session, [CONTROLS])
    if outbox.queues_of(session, [MIRROR], [CONTROLS]):
        raise KfmError(
            "It is on record, but the store could not be told, so copies remain there. "
            "Mend the store, then finish it with: kfm outbox drain"
        )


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
