"""Put today's declarations on record, and apply them to all that is published."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace

from kfm_dagster.engine import places
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.spread import Spread, withdraw
from kfm_dagster.engine.terms import Terms, area_key
from kfm_dagster.engine.tighten import as_declared
from kfm_dagster.engine.writer import Writer
from kfm_dagster.governance.rules import stricter_of
from kfm_dagster.ledger import slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.errors import Refused
from kfm_dagster.model.journal import Decided, Decision, Declared, Run, declarations
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.model.rules import Owner, Stood
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.public import remove_returned

# A project that is deployed to a new folder each time is a new owner each time.
_MOST_OWNERS = 16


class Declaring:
    """A step applies its declaration, and those that it is built on, before it waits for any lock."""

    def __init__(self) -> None:
        self._done = False
        self._changed: set[Slot] = set()

    def once(self, writer: Writer, owner: Owner | None) -> None:
        engine, session, definition = writer.engine, writer.session, writer.definition
        if not self._done:
            engine.check_pair(session)
            self._changed = set(
                declare(engine, session, [*definition.find_ancestors(), definition], writer.run, owner)
            )
            self._done = True

    def relabelled(self, writer: Writer, state: SlotState) -> bool:
        head = state.head
        ours = head is not None and (head.outcome, head.run_id) == (Outcome.RELABELLED, writer.run.id)
        return ours and writer.slot in self._changed


def refuse_outdated(terms: Terms) -> None:
    """A step that began before a deployment must not publish under the rules that it began with."""
    if terms.record and terms.record.rules != terms.in_force:
        raise Refused(
            f"Another run has declared other rules for {terms.definition.dataset} since this one began. "
            "Run it again with today's definitions."
        )


def declare(
    engine: Engine, session: Session, definitions: Sequence[Definition], run: Run, owner: Owner | None = None
) -> list[Slot]:
    """Gives the slots that it changed. `definitions` come upstream first."""
    changed: list[Slot] = []
    read = [Terms.read(engine, session, each) for each in definitions]
    due = [each.definition for each in read if _news(each, owner)]
    for definition in due:
        for digest in definition.rules.areas:
            engine.store.private.put(area_key(digest), json.dumps(definition.outlines).encode())
    if due:
        with session.transaction(exclusive=True):
            for definition in due:
                changed += _apply(Terms.read(engine, session, definition), run, owner)
            changed += places.follow_project(engine, session, [each.dataset for each in due], run)
        withdraw(engine, session, changed)
    if due or any(each.record and each.record.left for each in read):
        places.clear_left(engine, session)
    return changed


def declare_project(
    engine: Engine, definitions: Sequence[Definition], owner: Owner, *, whole: bool = True
) -> list[Slot]:
    """If these are the `whole` project, the datasets that it no longer declares come down."""
    with engine.session() as session:
        engine.check_pair(session)
        changed = declare(engine, session, definitions, Run(), owner)
        names = {each.dataset for each in definitions}
        if whole and dropped(session, names, owner):
            with session.transaction(exclusive=True):
                for dataset, record in dropped(session, names, owner).items():
                    engine.record(session, dataset, record, Run())
                    changed += [declarations(dataset), *_retire(engine, session, dataset, "retire", Run())]
            withdraw(engine, session, changed)
        for dataset in slots.datasets(session) if whole else names:
            remove_returned(session, engine.store, dataset)
    return changed


def retire_dropped(engine: Engine, definitions: Sequence[Definition], owner: Owner) -> None:
    """Take down what the project no longer declares. It costs one query if there is nothing."""
    with engine.session() as session:
        gone = dropped(session, {each.dataset for each in definitions}, owner)
    if gone:
        declare_project(engine, definitions, owner)


def spread_of(terms: Terms) -> Spread:
    """What the declaration says of every version of its dataset."""
    definition = terms.definition
    spread = Spread(terms.engine, terms.session, [definition])
    states = slots.states(terms.session, definition.dataset)
    spread.derivations.expect(states)
    for slot, state in states.items():
        upstream = definition.declared_upstream
        spread.start([as_declared(terms, state, each, upstream, None) for each in spread.versions(slot)])
    return spread


def adopt(engine: Engine, definition: Definition, approved: Collection[Slot], run: Run) -> None:
    """A looser declaration holds once it is approved. Each other partition needs an approval of its own."""
    dataset = definition.dataset
    with engine.session() as session:
        with session.transaction(exclusive=True):
            terms = Terms.read(engine, session, definition)
            states = slots.states(session, dataset)
            done = {
                slot.partition
                for slot in approved
                if any(
                    each.action == "approve" and terms.ground in each.grounds
                    for each in states.get(slot, SlotState()).standing
                )
            }
            if not (done and terms.record):
                return
            record, declared = terms.record, terms.declared
            had = tuple(slot.partition for slot, state in states.items() if state.latest)
            stood = replace(terms.in_force, approvers=declared.approvers, approvals=declared.approvals)
            earlier = tuple(
                Stood(replace(each.rules, approvers=stood.approvers, approvals=stood.approvals), left)
                for each in (*record.earlier, *([Stood(stood, had)] if stood != declared else []))
                if (left := tuple(partition for partition in each.partitions if partition not in done))
            )
            before = None if record.rules == declared else record.rules
            if (record.rules.approvers, record.rules.approvals) != (declared.approvers, declared.approvals):
                record = replace(record, epoch=record.epoch + 1)
            engine.record(
                session, dataset, replace(record, rules=declared, earlier=earlier), run, before=before
            )
        engine.dispatch(session, [declarations(dataset)])


def _news(terms: Terms, owner: Owner | None) -> Declared | None:
    """The record as it should be, if that is not as it is."""
    record = terms.record or Declared()
    known = owner is None or any(
        each == owner or (each.entry == owner.entry and not owner.location) for each in record.owners
    )
    new = replace(
        places.moved(terms.engine, terms.definition.dataset, terms.record),
        rules=terms.in_force,
        upstream=terms.definition.declared_upstream,
        owners=record.owners if known or owner is None else (*record.owners, owner)[-_MOST_OWNERS:],
        retired=False,
        made_from=terms.definition.made_from or record.made_from,
        formerly=terms.formerly,
    )
    return None if new == terms.record else new


def _apply(terms: Terms, run: Run, owner: Owner | None) -> list[Slot]:
    engine, session, dataset, old = terms.engine, terms.session, terms.definition.dataset, terms.record
    if (new := _news(terms, owner)) is None:
        return []
    before = terms.stood if terms.stood != new.rules else None
    if old and before and stricter_of(new.rules, before, lambda *_: False, sovereign=True) != before:
        new = replace(new, epoch=new.epoch + 1)
    engine.record(session, dataset, new, run, before=before, pipeline=terms.definition.pipeline)
    changed = [declarations(dataset)]
    if old is None or (old.rules, old.upstream) != (new.rules, new.upstream) or old.retired:
        changed += spread_of(Terms.read(engine, session, terms.definition)).apply(
            run, f"The rules of {dataset} changed."
        )
    if old and old.retired:
        changed += _retire(engine, session, dataset, "reinstate", run)
    if old is None or old.places != new.places:
        changed += places.fill(engine, session, dataset, new, old)
    return changed


def dropped(session: Session, declared: Collection[str], owner: Owner) -> dict[str, Declared]:
    """The records of the project's former datasets, as they must become."""
    records = slots.declared(session)
    # A command is not told the code location's name, but the project's other datasets may show it.
    seen = (each for name in declared if name in records for each in records[name].owners)
    locations = {owner.location} - {""} or {each.location for each in seen if each.entry == owner.entry} - {
        ""
    }

    def ours(each: Owner) -> bool:
        return each.entry == owner.entry and (not (each.location and locations) or each.location in locations)

    return {
        name: replace(record, retired=True, owners=tuple(each for each in record.owners if not ours(each)))
        for name, record in records.items()
        if name not in declared and any(map(ours, record.owners))
    }


def _retire(engine: Engine, session: Session, dataset: str, action: Decision, run: Run) -> list[Slot]:
    reason = "Its project no longer declares it." if action == "retire" else "It is declared again."
    event = Decided(action=action, who=run.actor, reason=reason, at=clock.now())
    found = [
        slot
        for slot, state in slots.states(session, dataset).items()
        if state.latest and state.retired != (action == "retire")
    ]
    for slot in found:
        engine.append(session, slot, slots.for_update(session, slot), event)
    return found
