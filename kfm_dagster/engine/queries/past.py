"""What a dataset's bodies and copies had left elsewhere at an earlier time."""

from dataclasses import dataclass

from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import history, journal, slots
from kfm_dagster.ledger.changed import changed_since
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.keys import digest
from kfm_dagster.model.records import Operation, Slot
from kfm_dagster.model.state import SlotState


@dataclass(frozen=True, slots=True)
class Moment:
    """Some time in a run, between its `start` and `until`. Times are seconds since the epoch."""

    run_id: str
    start: float
    until: float

    def saw(self, run_id: str | None, at: float) -> bool:
        """Whether an upstream's event surely came before it."""
        return at <= self.start or run_id == self.run_id


def work_done(engine: Engine, dataset: str, when: Moment) -> str | None:
    """A digest of all its slots. None if one was being written, or was left half written."""
    with engine.session() as session:
        states = slots.states(session, dataset)
        heads = history.head_operations(session, states)
        for slot in changed_since(session, dataset, when.start):
            if (state := _state_at(session, slot, when)) is None:
                return None
            states[slot] = state
            if state.head and (operation := history.operation(session, state.head.key)):
                heads[slot] = operation
    if any(
        each.running or each.unfinished or (each.copied and not each.copied.ended) for each in states.values()
    ):
        return None
    done = {
        slot.partition: _left(each, heads.get(slot) if each.head else None) for slot, each in states.items()
    }
    done = {partition: each for partition, each in done.items() if each}
    return digest(done) if done else None


def _state_at(session: Session, slot: Slot, when: Moment) -> SlotState | None:
    state = SlotState()
    for each in journal.entries(session, slot):
        run, at = getattr(each.entry.event, "run", None), each.entry.at.timestamp()
        if not when.saw(run and run.id, at):
            return state if at > when.until else None
        state = state.after(each)
    return state


def _left(state: SlotState, head: Operation | None) -> list[str | None]:
    """Without a copy, whoever reads elsewhere gets what the body wrote, which its value may not show."""
    effect = head.effect if head else None
    if state.copied:
        return [state.copied.target, state.copied.checksum, effect]
    return [effect or head.key, None if state.ran == head.key else state.ran] if head else []
