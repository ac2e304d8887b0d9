"""The lifecycle of an operation. `operate` is the whole of it."""

from kfm_dagster.engine.stages.body import rebuild, run_body
from kfm_dagster.engine.stages.commit import commit, refuse
from kfm_dagster.engine.stages.derive import Derived
from kfm_dagster.engine.stages.inputs import inherited, read_inputs, recheck, superseded
from kfm_dagster.engine.stages.judge import judge
from kfm_dagster.engine.stages.replay import replay
from kfm_dagster.engine.stages.resolve import is_volatile, read_and_tighten, resolve
from kfm_dagster.engine.stages.revoked import revoked
from kfm_dagster.engine.stages.turn import Turn
from kfm_dagster.engine.work import Result, Work
from kfm_dagster.model import keys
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
    if volatile or known is None:
        derived = run_body(turn, work, recipe, volatile=volatile)
    elif turn.engine.store.intact(known.artifact):
        derived = Derived(known)
    else:
        derived = rebuild(turn, work, recipe, known)
    operation, head = derived.operation, turn.head_operation

    if work.definition.plain and head and superseded(turn.session, recipe, head.recipe):
        reason = "A result from newer inputs was published while this one was computed, and it stays."
        return turn.end(turn.settled(Outcome.SUPERSEDED, reason))
    if turn.state.bars(operation.artifact):
        return revoked(turn, operation)

    load = derived.staged.load if derived.staged else None
    judgment = judge(
        turn.engine, work.definition, turn.state, operation, inherited(inputs), recipe.care_label, load
    )
    turn.validated = judgment.validated
    if inputs and (turn.body_ran or judgment.ran) and not work.definition.plain:
        recheck(turn.slot, inputs, read_inputs(turn.session, work.upstreams()))
    if judgment.refusal:
        return refuse(turn, derived, judgment)
    return commit(turn, derived, judgment)


def _look_up(turn: Turn, recipe: Recipe) -> Operation | None:
    """The operation that this recipe gave before. One that is held counts, so that it stays as shown."""
    key, head, waiting = turn.set_recipe(recipe), turn.head_operation, turn.state.waiting
    if head and head.key != key:
        turn.changes = keys.changes(head.recipe, recipe)
    known = turn.operation(key)
    if known is None and waiting and waiting.outcome is Outcome.HELD and waiting.operation.key == key:
        return waiting.operation if turn.engine.store.intact(waiting.operation.artifact) else None
    return known
