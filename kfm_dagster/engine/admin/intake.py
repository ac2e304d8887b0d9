"""Putting envelopes on record, and taking revisions off it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.spread import Reached, Spread
from kfm_dagster.ledger import dead_letters, revisions, slots
from kfm_dagster.ledger.revisions import OnRecord
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import BadEnvelope, Refused, UsageError
from kfm_dagster.model.journal import Received, Run
from kfm_dagster.model.keys import of_envelope, revision_id
from kfm_dagster.model.labels import Label, Protection, combined, strictest
from kfm_dagster.model.names import check_limits
from kfm_dagster.model.records import Envelope, Revision, Slot
from kfm_dagster.model.snapshots import parts
from kfm_dagster.sources.named import event_source

SHORTEST_PREFIX = 4


@dataclass(frozen=True, slots=True)
class Admitted:
    """An envelope that its dataset takes."""

    slot: Slot
    definition: Definition
    envelope: Envelope


@dataclass(frozen=True, slots=True)
class Receipt:
    id: str
    slot: Slot
    version: str
    status: Literal["received", "duplicate", "relabelled", "withdrawn"]


def admit(definition: Definition, envelope: Envelope) -> Admitted:
    if (source := event_source(definition.source)) is None:
        raise BadEnvelope(
            f"dataset_id is refused: {definition.dataset} takes no envelopes. "
            "Give it source=kfm.EventSource(allow=[...])."
        )
    envelope = source.admit(envelope)
    slot = Slot(definition.dataset, envelope.partition)
    try:
        check_limits(slot, definition.pipeline)
    except UsageError as error:
        raise BadEnvelope(f"partition is refused: {error}") from None
    return Admitted(slot, definition, envelope)


def submit(engine: Engine, admitted: Sequence[Admitted]) -> list[Receipt]:
    """All of them go on record, or none does."""
    receipts = receive(engine, admitted, (), ())
    relabelled = any(each.status in ("relabelled", "withdrawn") for each in receipts)
    engine.deliver(None if relabelled else {each.slot for each in admitted})
    return receipts


def _record(engine: Engine, session: Session, admitted: Admitted) -> Receipt:
    slot, envelope = admitted.slot, admitted.envelope
    identifier = revision_id(of_envelope(slot, envelope))
    receipt = Receipt(identifier, slot, envelope.version, "received")
    known = revisions.find(session, slot, identifier)
    if known is None or (first := known.revision.envelope) is None:
        engine.append(
            session,
            slot,
            slots.state(session, slot),
            Received(envelope=envelope),
            admitted.definition.pipeline,
        )
        return receipt
    revisions.count_duplicate(session, slot, identifier)
    label = strictest(first.care_label, envelope.care_label)
    if label != first.care_label:
        # A step under way has read the looser label, and must start again.
        _, state = slots.raise_fence(session, slot)
        engine.append(session, slot, state, Received(envelope=replace(first, care_label=label)))
        _relabel(engine, session, admitted, identifier, label)
    # Queues deliver more than once, so a repeat must not undo an operator's decision.
    if known.withdrawn:
        return replace(receipt, status="withdrawn")
    return replace(receipt, status="duplicate" if label == first.care_label else "relabelled")


def _relabel(
    engine: Engine, session: Session, admitted: Admitted, revision: str, label: Label | None
) -> None:
    """The versions that came from the revision get its label, and so does all that was built from them."""
    if not Protection(label).guarded:
        return
    slot, spread = admitted.slot, Spread(engine, session, [admitted.definition])
    sources = {key: each.recipe.source for key, each in spread.derivations.past(slot).operations.items()}
    spread.start(
        [
            Reached(each, combined([each.protection, Protection(label)]), public=False)
            for each in spread.versions(slot)
            if revision in map(revision_id, parts(sources[each.key]))
        ]
    )
    spread.apply(Run(), f"An envelope has labelled {slot} {label}.")


def withdraw(engine: Engine, name: str, asked: Asked) -> OnRecord:
    """Take an envelope or a listed file off the record for good, by its id or its `event_id`."""
    with engine.session() as session:
        found = _named(revisions.of_dataset(session, None), name)
        slot = found.revision.slot
        if not found.revision.revision:
            raise Refused(
                f"{found.revision.uri} is the only name that the file of {slot} can have, so without it "
                f"the slot could never run again. Replace the file, or see: {slot.command('rollback')}"
            )
        with session.transaction():
            _, state = slots.raise_fence(session, slot)
            if not found.withdrawn:
                engine.append(session, slot, state, asked.to("withdraw", found.id))
    engine.deliver([slot])
    return replace(found, withdrawn=True)


def _named(on_record: Sequence[OnRecord], name: str) -> OnRecord:
    found = [
        each for each in on_record if each.revision.envelope and each.revision.envelope.event_id == name
    ] or [each for each in on_record if len(name) >= SHORTEST_PREFIX and each.id.startswith(name)]
    if not found:
        raise UsageError(f"Nothing on record has the id or event_id {name!r}. See: kfm events list")
    if len(found) > 1:
        some = ", ".join(f"{each.id} ({each.revision.slot} {each.revision.revision})" for each in found[:5])
        raise UsageError(f"{name!r} names {len(found)} revisions. Give the id of one, such as: {some}")
    return found[0]


def receive(
    engine: Engine, admitted: Sequence[Admitted], seen: Sequence[Revision], refused: Sequence[tuple[str, str]]
) -> list[Receipt]:
    """Put a queue's envelopes and files on record, and keep each refused message with its reason."""
    # A stricter label on a published version must be seen by every commit that has read it.
    may_tighten = any(Protection(each.envelope.care_label).guarded for each in admitted)
    with engine.session() as session, session.transaction(exclusive=may_tighten):
        # In one order, so that two senders cannot deadlock.
        for slot in sorted({each.slot for each in admitted}):
            slots.for_update(session, slot)
        receipts = [_record(engine, session, each) for each in admitted]
        revisions.see(session, seen)
        for body, reason in refused:
            dead_letters.add(session, body, reason)
    return receipts
