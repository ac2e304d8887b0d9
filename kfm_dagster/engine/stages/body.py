"""Running a body on the record, and squaring its result with what the ledger knows."""

from dataclasses import replace

from kfm_dagster.engine.stages.admission import admit, refuse_purged
from kfm_dagster.engine.stages.derive import Derived, as_earlier_bytes, derive, only_tools_differ
from kfm_dagster.engine.stages.turn import Turn
from kfm_dagster.engine.work import Work
from kfm_dagster.model import faults
from kfm_dagster.model.errors import Diverged
from kfm_dagster.model.records import Operation, Recipe


def run_body(turn: Turn, work: Work, recipe: Recipe, *, volatile: bool) -> Derived:
    _begin(turn, None)
    derived = derive(turn, work, recipe)
    if (head := turn.head_operation) and only_tools_differ(turn, derived, head):
        derived = as_earlier_bytes(derived, head)
    return _keyed_by_result(turn, derived) if volatile else derived


def rebuild(turn: Turn, work: Work, recipe: Recipe, lost: Operation) -> Derived:
    """Run the body of an operation whose artifact is missing or damaged. It must give the same bytes."""
    _begin(turn, lost)
    derived = derive(turn, work, recipe)
    if not (artifact := derived.operation.artifact).same_content(lost.artifact):
        raise Diverged(
            f"The stored result of {turn.slot} is missing or damaged, and building it again gave "
            f"{artifact.checksum} instead of {lost.artifact.checksum}. Put the artifact back from a backup, "
            f"or accept a new result: {turn.slot.command('invalidate')} --reason REASON"
        )
    return Derived(lost, derived.staged, rebuilt=True)


def _begin(turn: Turn, lost: Operation | None) -> None:
    with turn.transaction() as controls:
        admit(turn, controls, repair=lost is not None and lost == turn.head_operation)
        if lost:
            refuse_purged(turn.slot, controls, lost.artifact.checksum)
        turn.begin()
    turn.began = True
    faults.reached("began")


def _keyed_by_result(turn: Turn, derived: Derived) -> Derived:
    artifact = derived.operation.artifact
    recipe = replace(derived.operation.recipe, result=f"{artifact.checksum} {artifact.codec}")
    operation = replace(derived.operation, key=turn.set_recipe(recipe), recipe=recipe)
    if (known := turn.operation(operation.key)) is None:
        return Derived(operation, derived.staged)
    lost = not turn.engine.store.intact(known.artifact)
    return Derived(replace(operation, artifact=known.artifact), derived.staged, rebuilt=lost)
