"""The results that wait for an answer, and how each differs from what is published."""

from collections.abc import Iterator
from dataclasses import dataclass

from kfm_dagster.engine import errors
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.ledger import history, slots
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.errors import describe
from kfm_dagster.model.journal import Waiting
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.names import counted
from kfm_dagster.model.records import Operation, Outcome, Slot

# Larger results are not loaded for a comparison.
_MOST_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class Unpublished:
    """A held or rejected result beside the `head`. It is `declined` if an operator turned it down."""

    slot: Slot
    waiting: Waiting
    head: Operation | None
    declined: bool
    # The strictest of what holds for the two.
    protection: Protection

    @property
    def checksum(self) -> str:
        return self.waiting.operation.artifact.checksum

    @property
    def status(self) -> str:
        return "turned down" if self.declined else self.waiting.outcome.value

    @property
    def is_held(self) -> bool:
        return self.waiting.outcome is Outcome.HELD

    @property
    def why(self) -> str:
        failed = (each for each in self.waiting.checks if not each.verdict.passed)
        return "; ".join(f"{each.gate}: {verbatim(each.verdict.message)}" for each in failed)


def unpublished(engine: Engine, dataset: str) -> list[Unpublished]:
    with engine.session() as session:
        states = {slot: each for slot, each in slots.states(session, dataset).items() if each.waiting}
        heads = history.head_operations(session, states)
    found = []
    for slot, state in states.items():
        assert state.waiting
        marks = (each.protection for each in state.marks)
        published = [state.latest.protection] if state.latest else []
        protection = combined([state.waiting.protection, *published, *marks])
        head = heads.get(slot) if state.head else None
        found.append(Unpublished(slot, state.waiting, head, state.undecided is None, protection))
    return found


def comparison(engine: Engine, definition: Definition, result: Unpublished, *, load: bool) -> str:
    """It never has a value. For protected data, or without `load`, it has only counts from the records."""
    old, new = result.head, result.waiting.operation
    if old is None:
        return f"Nothing is published yet. It has {_size(new)}."
    if old.artifact.same_content(new.artifact):
        return "It has the same bytes as the published version."
    counts = " ".join(_counts(old, new))
    if errors.are_private(definition, combined([definition.protection, result.protection])):
        return f"{counts} The data is protected, so only counts are shown."
    if not load or max(old.artifact.size, new.artifact.size) > _MOST_BYTES:
        return counts
    from kfm_dagster.store.compare import differences
    from kfm_dagster.store.tables import collected

    try:
        found = differences(*(collected(engine.load(each.artifact)) for each in (old, new)))
        return f"{counts} {verbatim(' '.join(found))}"
    except Exception as error:
        return f"{counts} They could not be compared further: {describe(error)}"


def _size(operation: Operation) -> str:
    if profile := operation.profile:
        return f"{counted(profile.rows, 'row')} and {counted(len(profile.columns), 'column')}"
    return counted(operation.artifact.size, "byte")


def _counts(old: Operation, new: Operation) -> Iterator[str]:
    yield f"It has {_size(new)}, and the published version {_size(old)}."
    if old.profile and new.profile and set(old.profile.columns) != set(new.profile.columns):
        before, after = dict(old.profile.columns), dict(new.profile.columns)
        retyped = sum(before[name] != after[name] for name in before.keys() & after)
        yield (
            f"Of the columns, {len(after.keys() - before):,} added, {len(before.keys() - after):,} removed "
            f"and {retyped:,} of another type."
        )
