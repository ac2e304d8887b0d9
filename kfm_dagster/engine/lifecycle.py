"""The lifecycle of an operation. `operate` is the whole of it."""

from dataclasses import replace

from kfm_dagster.engine.admission import admit, refuse_purged
from kfm_dagster.engine.commit import commit, refuse
from kfm_dagster.engine.derive import Derived, as_earlier_bytes, derive, only_tools_differ
from kfm_dagster.engine.inputs import inherited, read_inputs, recheck, superseded
from kfm_dagster.engine.judge import judge
from kfm_dagster.engine.replay import replay
from kfm_dagster.engine.resolve import is_volatile, read_and_tighten, resolve
from kfm_dagster.engine.revoked import revoked
from kfm_dagster.engine.turn import Turn
from kfm_dagster.engine.work import Result, Work
from kfm_dagster.model import faults, keys
from kfm_dagster.model.errors import Diverged
from kfm_dagster.model.records import Operation, Outcome, Recipe
from kfm_dagster.telemetry import tracing


def operate(turn: Turn, work: Work, scan_error: Exception | None) -> Result:
    turn.lock()
    upstreams = work.upstreams()
    inputs = read_and_tighten(turn, upstreams)
    if work.replay:
        return replay(turn, work)

    with tracing.span("kfm.resolve"):
        recipe = resolve(turn, work, inputs, scan_error)
    volatile = is_volatile(work, upstreams)
    known = _look_up(turn, recipe)
    if known and turn.state.bars(known.artifact):
        return revoked(turn, known)
    if known and not volatile and turn.engine.store.intact(known.artifact):
        derived = Derived(known)
    else:
        derived = _run_body(turn, work, recipe, known, volatile=volatile)
    operation, head = derived.operation, turn.head_operation

    if work.definition.plain and head and superseded(turn.session, recipe, head.recipe):
        reason = "A result from newer inputs was published while this one was computed, and it stays."
        return turn.end(turn.settled(Outcome.SUPERSEDED, reason))
    if turn.state.bars(operation.artifact):
        return revoked(turn, operation)

    label = recipe.envelope.care_label if recipe.envelope else None
    load = derived.staged.load if derived.staged else None
    judgment = judge(turn.engine, work.definition, turn.state, operation, inherited(inputs), label, load)
    turn.validated = judgment.refusal is not Outcome.REJECTED if judgment.ran else None
    if inputs and (turn.body_ran or judgment.ran) and not work.definition.plain:
        recheck(turn.slot, inputs, read_inputs(turn.session, work.upstreams()))
    if judgment.refusal:
        return refuse(turn, derived, judgment)
    return commit(turn, derived, judgment)


def _look_up(turn: Turn, recipe: Recipe) -> Operation | None:
    """The operation that this recipe gave before. One that is held counts, so that it stays as shown."""
    key, head, waiting = turn.follow(recipe), turn.head_operation, turn.state.waiting
    if head and head.key != key:
        turn.changes = keys.changes(head.recipe, recipe)
    known = turn.operation(key)
    if known is None and waiting and waiting.outcome is Outcome.HELD and waiting.operation.key == key:
        return waiting.operation if turn.engine.store.intact(waiting.operation.artifact) else None
    return known


def _run_body(turn: Turn, work: Work, recipe: Recipe, known: Operation | None, *, volatile: bool) -> Derived:
    with turn.transaction() as controls:
        admit(turn, controls, repair=not volatile and known is not None and known == turn.head_operation)
        if known and not volatile:
            refuse_purged(turn.slot, controls, known.artifact.checksum)
        turn.begin()
    turn.began = True
    faults.reached("began")

    derived = derive(turn, work, recipe)
    if (
        (head := turn.head_operation)
        and only_tools_differ(turn, derived, head)
        and not (known and not volatile)
    ):
        derived = as_earlier_bytes(derived, head)
    artifact = derived.operation.artifact
    if volatile:
        recipe = replace(recipe, result=f"{artifact.checksum} {artifact.codec}")
        known = turn.operation(key := turn.follow(recipe))
        operation = replace(derived.operation, key=key, recipe=recipe)
        rebuilt = known is not None and not turn.engine.store.intact(known.artifact)
        return Derived(
            replace(operation, artifact=known.artifact) if known else operation, derived.staged, rebuilt
        )
    if known is None:
        return derived
    if not artifact.same_content(known.artifact):
        raise Diverged(
            f"The stored result of {turn.slot} is missing or damaged, and building it again gave "
            f"{artifact.checksum} instead of {known.artifact.checksum}. Put the artifact back from a backup, "
            f"or accept a new result: {turn.slot.command('invalidate')} --reason REASON"
        )
    return Derived(known, derived.staged, rebuilt=True)
