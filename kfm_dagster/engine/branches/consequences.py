"""Carry production's rollbacks, purges, takedowns and labels on to what a branch has made itself."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache

from kfm_dagster.engine import op_outputs
from kfm_dagster.engine.admin.erasure import Bytes, Holdings, merged, snapshot_of
from kfm_dagster.engine.branches import batches, own
from kfm_dagster.engine.branches.inherit import Inheritance, News
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.derivations import Derivations
from kfm_dagster.engine.spread import Reached, Spread
from kfm_dagster.engine.terms import Terms
from kfm_dagster.governance.flow import reached
from kfm_dagster.ledger import history, maintenance, revisions, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock, keys
from kfm_dagster.model.journal import Decided, Run
from kfm_dagster.model.labels import Label, Protection, combined, strictest
from kfm_dagster.model.records import Operation, Publication, Recipe, Revision, Slot
from kfm_dagster.model.snapshots import parts, snapshots
from kfm_dagster.model.text import from_text
from kfm_dagster.outbox.old_versions import erase_old_versions
from kfm_dagster.outbox.public import error_key

_LOCKS_AT_ONCE = 200


def erases(news: News) -> bool:
    return bool(news.purged) or any("erase" in each.grounds for each in news.takedowns)


def apply(engine: Engine, session: Session, inheritance: Inheritance, news: News) -> None:
    """Call it in the transaction that inherited the news, so that a crash loses none of it."""
    touched = sorted(each for each in inheritance.touched if each.dataset)
    if touched and (news.protected or news.takedowns or news.declared):
        _protect(engine, session, inheritance.production, touched, news)
    holdings = Holdings(session, Derivations(session, {}))
    if touched and news.rolled_back:
        states = slots.states_of(inheritance.production, news.rolled_back)
        roots = {slot: found.intersection(states[slot].revoked) for slot, found in news.rolled_back.items()}
        reason = "Production rolled back what it was built from."
        take_back(engine, session, inheritance, merged(roots, holdings.derived(roots)), reason)
    if erases(news):
        doomed: Bytes = {}
        if touched:
            erased = _erased(engine, session, holdings, touched, news)
            doomed = merged(erased, holdings.derived(erased))
            take_back(engine, session, inheritance, doomed, "Production erased what it was built from.")
        _erase(engine, holdings, touched, doomed)
        for slot in slots.running(session):
            slots.raise_fence(session, slot)
    batches.follow(session, inheritance, news.merged)


def under_way(session: Session, worked_on: Sequence[Slot]) -> tuple[Slot, ...]:
    """Those that a step has locked. Its attempt may have been ended for it, so the journal cannot tell."""
    busy: list[Slot] = []
    for start in range(0, len(worked_on), _LOCKS_AT_ONCE):
        some = worked_on[start : start + _LOCKS_AT_ONCE]
        with session.locked_if_free([str(each) for each in some]) as free:
            busy += [slot for slot, is_free in zip(some, free, strict=True) if not is_free]
    return tuple(busy)


def sweep(engine: Engine, session: Session, *, temporaries: bool) -> None:
    """Remove what no result or revision names. A step whose bytes go before its commit starts again."""
    store, holdings = engine.store, Holdings(session, Derivations(session, {}))
    purged = {each.subject for each in slots.controls(session).standing if each.action == "purge"}
    read = (from_text(Revision, text) for text in maintenance.revisions_in_force(session))
    named = {each.checksum for one in read for each in snapshots(one)}
    named = named.union(*map(holdings.all, own.slots(session))) - purged
    _remove(engine, [checksum for checksum, _ in store.artifacts() if checksum not in named])
    for blob in list(store.private.list(op_outputs.PREFIX)):
        store.private.delete(blob.key)
    if temporaries:
        for temporary in list(store.temporaries(clock.now())):
            store.discard(temporary)
    store.sweep_copies()


def _erased(engine: Engine, session: Session, holdings: Holdings, touched: list[Slot], news: News) -> Bytes:
    """The purged bytes, what other code made in their place, and all of a dataset that is to be erased."""
    roots: dict[Slot, set[str]] = defaultdict(set)
    for checksum, holders in holdings.holders(news.purged).items():
        for slot in holders:
            roots[slot].add(checksum)
    terms = cache(lambda dataset: Terms.read(engine, session, Definition(dataset=dataset)))
    for slot in touched:
        made = holdings.derivations.past(slot).results
        given = {_given(each.recipe) for each in made if each.artifact.checksum in news.purged}
        ours = own.results_of(session, slot) if given else ()
        roots[slot] |= {each.artifact.checksum for each in ours if _given(each.recipe) in given}
        if terms(slot.dataset).why_erased(slot):
            roots[slot] |= holdings.all(slot)
    return {slot: found for slot, found in roots.items() if found}


def _given(recipe: Recipe) -> object:
    inputs = sorted((each.slot, each.version or "") for each in recipe.inputs)
    return recipe.source and keys.source_content(recipe.source), tuple(inputs)


def take_back(engine: Engine, session: Session, inheritance: Inheritance, doomed: Bytes, reason: str) -> None:
    """Revoke the branch's own results among these. A slot whose head is one gets production's."""
    for slot in sorted(doomed.keys() & inheritance.touched):
        state = slots.raise_fence(session, slot)[1]
        ours = {each.artifact.checksum for each in own.results_of(session, slot)} & doomed[slot]
        theirs = slots.state(inheritance.production, slot)
        kept = {*state.revoked, theirs.artifact.checksum if theirs.artifact else None}
        for checksum in sorted(ours - kept):
            # With a target, the same bytes may come again from other inputs.
            event = Decided(
                action="rollback",
                who="production",
                reason=reason,
                at=clock.now(),
                subject=checksum,
                target=slot,
            )
            # The branch's own `append` takes no rollback, since only production decides one.
            state = Engine.append(engine, session, slot, state, event, group=own.OWN)
        differs = state.latest is not None and state.latest.key != (theirs.latest and theirs.latest.key)
        if differs and state.artifact and state.artifact.checksum in doomed[slot]:
            inheritance.give_way(slot, reason)


def _erase(engine: Engine, holdings: Holdings, touched: list[Slot], doomed: Bytes) -> None:
    """Bytes that another slot has for a reason of its own stay. An error's text may quote any of them."""
    gone = set[str]().union(*doomed.values())
    spared = set[str]().union(*(holdings.all(slot) - doomed.get(slot, set()) for slot in touched))
    _remove(engine, [each for each, _ in engine.store.artifacts() if each in gone - spared])
    for slot in touched:
        engine.store.private.delete(error_key(slot))
    erase_old_versions(engine.store, touched, ())


def _remove(engine: Engine, checksums: Collection[str]) -> None:
    for each in checksums:
        engine.store.erase(each)
    erase_old_versions(engine.store, (), list(checksums))


def _protect(engine: Engine, session: Session, production: Session, touched: list[Slot], news: News) -> None:
    spread, in_force = Spread(engine, session), slots.controls(session)
    terms = cache(lambda dataset: Terms.read(engine, session, Definition(dataset=dataset)))

    def start(version: Publication, protection: Protection) -> None:
        standing = tuple(each for each in protection.takedowns if in_force.decisions("takedown", each))
        more, state = replace(protection, takedowns=standing), spread.state(version.slot)
        spread.start([Reached(version, *reached(state, version, more, Protection(), labelled=True))])

    for theirs, protection in news.protected:
        made, ours = (
            history.operation(production, theirs.key),
            spread.derivations.past(theirs.slot).operations,
        )
        assert made
        for version in spread.versions(theirs.slot):
            if _holds_the_same(ours[version.key], made):
                start(version, protection)
    for slot in touched:
        for version, protection in _as_ruled(session, spread, terms(slot.dataset), slot):
            start(version, protection)
    spread.follow()
    # Production has answered for the slots that only it has written.
    for slot in spread.reached.keys() - set(touched):
        del spread.reached[slot]
    spread.apply(Run(), "Production protects what it was built from more strictly.")


def _holds_the_same(ours: Operation, theirs: Operation) -> bool:
    snapshot = snapshot_of(ours.recipe)
    return ours.artifact.same_content(theirs.artifact) or bool(
        snapshot and snapshot == snapshot_of(theirs.recipe)
    )


def _as_ruled(
    session: Session, spread: Spread, terms: Terms, slot: Slot
) -> Iterator[tuple[Publication, Protection]]:
    """What the rules, takedowns and envelopes on record say of each of the slot's versions."""
    rules, operations = terms.record.rules if terms.record else None, spread.derivations.past(slot).operations
    labels = {each.id: each.revision.care_label for each in revisions.of_slot(session, slot)}
    for version in spread.versions(slot):
        read = (labels.get(keys.revision_id(each)) for each in parts(operations[version.key].recipe.source))
        unmasked = rules and rules.mask and not (version.mask and version.mask.satisfies(rules.mask))
        found = [terms.taken_down(slot), Protection(strictest(*read, Label.SENSITIVE if unmasked else None))]
        yield version, combined([*found, rules.protection(slot.dataset) if rules else Protection()])
