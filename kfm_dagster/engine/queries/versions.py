"""What slots hold, and what has happened to them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Upstream
from kfm_dagster.engine.inputs import as_input, read_inputs
from kfm_dagster.ledger import attempts, history, journal, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.labels import Label
from kfm_dagster.model.records import Input, Operation, Outcome, Publication, Slot
from kfm_dagster.model.state import SlotState


@dataclass(frozen=True, slots=True, kw_only=True)
class Version:
    slot: Slot
    sequence: int
    at: datetime
    outcome: Outcome
    reason: str
    key: str | None
    checksum: str | None
    revoked: bool
    label: Label | None
    run_id: str | None


@dataclass(frozen=True, slots=True)
class LastEvent:
    """The latest thing that happened to a slot. `changes` are the parts of the key that differed."""

    at: datetime
    outcome: Outcome
    reason: str
    key: str | None
    run_id: str | None
    changes: tuple[str, ...] = ()
    error_withheld: bool = False


def datasets(engine: Engine) -> list[str]:
    with engine.session() as session:
        return slots.datasets(session)


def state(engine: Engine, slot: Slot) -> SlotState:
    """The slot `CONTROLS` has the freezes, purges, takedowns and overrides."""
    with engine.session() as session:
        return slots.state(session, slot)


def states(engine: Engine, dataset: str) -> dict[Slot, SlotState]:
    with engine.session() as session:
        return slots.states(session, dataset)


def latest(engine: Engine, dataset: str, among: Collection[Slot] | None = None) -> dict[Slot, Publication]:
    """Each slot's latest publication, which may have taken its head away."""
    with engine.session() as session:
        if among is None:
            return history.latest_of_dataset(session, dataset)
        return history.latest(session, (each for each in among if each.dataset == dataset))


def operation(engine: Engine, head: Publication | None) -> Operation | None:
    with engine.session() as session:
        return history.operation(session, head.key if head else None)


def heads(engine: Engine, wanted: Collection[Slot]) -> dict[Slot, tuple[Publication, Operation]]:
    """Slots with no head are left out."""
    with engine.session() as session:
        found = history.latest(session, wanted)
        operations = history.head_operations(session, found)
    return {slot: (found[slot], each) for slot, each in operations.items()}


def partitions(engine: Engine, dataset: str) -> list[str]:
    """Those that the ledger has heard of."""
    return [slot.partition for slot in states(engine, dataset)]


def last_change(engine: Engine, head: Publication) -> Publication:
    """The publication since which the slot has had the head's bytes or, for an effect, its work."""
    if head.outcome is Outcome.PUBLISHED or head.artifact is None:
        return head
    found = head
    for each in reversed([each for each in publications(engine, head.slot) if each.sequence < head.sequence]):
        if not head.artifact.same_content(each.artifact) or found.outcome is Outcome.PUBLISHED:
            break
        found = each
    return found


def publications(engine: Engine, slot: Slot) -> list[Publication]:
    with engine.session() as session:
        return history.of_slot(session, slot)


def as_inputs(engine: Engine, wanted: Iterable[Slot]) -> tuple[Input, ...]:
    """The slots' heads, as a reader would take them now."""
    with engine.session() as session:
        return read_inputs(session, [Upstream(argument="", slot=each) for each in wanted])


def inputs_at(
    engine: Engine, wanted: Sequence[Slot], run_id: str | None, started: float
) -> dict[Slot, Input]:
    """Where others have published since a run began, the version that the run may have read."""

    def visible(publication: Publication) -> bool:
        return publication.run_id == run_id or publication.at.timestamp() <= started

    found = {}
    with engine.session() as session:
        for slot, head in history.latest(session, wanted).items():
            if not visible(head) and (earlier := list(filter(visible, history.of_slot(session, slot)))):
                found[slot] = as_input(Upstream(argument="", slot=slot), earlier[-1])
    return found


def attempts_of_run(engine: Engine, run_id: str) -> dict[Slot, tuple[Attempt, SlotState]]:
    """The run's last attempt at each slot, with the slot as it is now.

    A duplicate does not hide the run's own success: a range has turns until its last slot has caught up.
    """
    found: dict[Slot, Attempt] = {}
    with engine.session() as session:
        for each in attempts.of_run(session, run_id):
            earlier = found.get(each.slot)
            if not (earlier and earlier.outcome.ok and each.outcome is Outcome.DUPLICATE):
                found[each.slot] = each
        now = slots.states_of(session, found)
    return {slot: (each, now.get(slot, SlotState())) for slot, each in found.items()}


def last_event(engine: Engine, slot: Slot) -> LastEvent | None:
    """Only the attempts show a duplicate. Only the journal shows a rollback, or survives a restore."""
    with engine.session() as session:
        tried = next(iter(attempts.recent(session, slot, 1)), None)
        endings = list(journal.endings(session, slot))
    for at, event in endings[-1:]:
        # A step that fails may take its head down afterwards, and the failure is what explains that.
        own = tried and (event.attempt == tried.id or (event.run.id and event.run.id == tried.run_id))
        if tried is None or (not own and at > tried.at):
            reason = verbatim(event.reason) if event.publication else event.reason
            return LastEvent(at, event.outcome, reason, event.key, event.run.id)
    if tried is None:
        return None
    return LastEvent(
        tried.at, tried.outcome, tried.reason, tried.key, tried.run_id, tried.changes, tried.error_withheld
    )


def versions(engine: Engine, wanted: Iterable[Slot]) -> list[Version]:
    """Oldest first, slot by slot."""
    with engine.session() as session:
        return [version for slot in wanted for version in _versions(session, slot)]


def _versions(session: Session, slot: Slot) -> Iterator[Version]:
    revoked = slots.state(session, slot).revoked
    for _, event in journal.endings(session, slot):
        if made := event.publication:
            checksum = made.artifact.checksum if made.artifact else None
            yield Version(
                slot=slot,
                sequence=made.sequence,
                at=made.at,
                outcome=made.outcome,
                reason=verbatim(event.reason),
                key=made.key,
                checksum=checksum,
                revoked=checksum in revoked,
                label=made.protection.label,
                run_id=made.run_id,
            )
