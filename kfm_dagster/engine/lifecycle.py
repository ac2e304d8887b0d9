"""The lifecycle of a step: lock, plan, execute, evaluate, commit. `update` has its decisions."""

import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from kfm_dagster.engine import outages, preflight, snapshots
from kfm_dagster.engine.admission import after_failed_canary, retry_policy, wait_for_canary
from kfm_dagster.engine.budgets import objectives_of, recent_standing
from kfm_dagster.engine.commit import Change, commit
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.declare import Declaring, refuse_outdated
from kfm_dagster.engine.evaluate import Evaluation, evaluate, explain
from kfm_dagster.engine.execute import Computed, execute, keep
from kfm_dagster.engine.inputs import Origin, inherited, read_inputs, recheck, superseded
from kfm_dagster.engine.outcome import duplicate, outcome_of
from kfm_dagster.engine.plan import Action, Block, Decider, Plan, why_revoked
from kfm_dagster.engine.replay import plan_replay, replay
from kfm_dagster.engine.tighten import audit, tighten
from kfm_dagster.engine.work import Result, Work
from kfm_dagster.engine.writer import Writer, head_operation, open_writer
from kfm_dagster.ledger import history, revisions, slots
from kfm_dagster.model import clock, failpoints, keys
from kfm_dagster.model.errors import (
    ArtifactDamaged,
    Blocked,
    InputsMoved,
    LedgerUnreachable,
    LockLost,
    Outage,
    WrongPair,
)
from kfm_dagster.model.journal import Decided, Waiting
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.records import Operation, Outcome, Revision, Slot
from kfm_dagster.model.retries import Retry
from kfm_dagster.model.state import SlotState
from kfm_dagster.telemetry import tracing

# How often a slot starts from the top after it lost its lock or its inputs moved. This is no retry of a
# failure, so it applies to every label.
_STARTS = Retry(
    6, initial=0.1, maximum=5, classify=lambda error: isinstance(error, Interrupted | LedgerUnreachable)
)


class Interrupted(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


def run(engine: Engine, works: Sequence[Work], known_partitions: Collection[str] = ()) -> list[Result]:
    """Bring slots of one dataset up to date. A slot's error comes back in its result, and stops no other."""
    preflight.check(engine, works)
    if len(works) > 1:
        # A step over a range of partitions is a backfill, even if the orchestrator names none.
        works = [
            replace(each, run=replace(each.run, backfill=each.run.backfill or each.run.id)) for each in works
        ]
    try:
        listed, heads = snapshots.list_source(engine, works, known_partitions), _look_up_heads(engine, works)
        results: list[Result] = []
        declared = Declaring()
        for work in works:
            if outage := outages.stopping(each.error for each in results[-1:]):
                results.append(outages.unrecorded(work, outage))
                continue
            files = listed if isinstance(listed, Exception) else listed.get(work.slot, ())
            results.append(run_slot(engine, work, files, heads.get(work.slot), declared))
        return results
    finally:
        failpoints.reached("unlocked")
        # What is not delivered now stays in the outbox, so this must not hide how the slots ended.
        with suppress(Outage, LockLost, WrongPair):
            engine.deliver([work.slot for work in works])
            if works and tracing.wants_metrics():
                objectives = objectives_of(engine, works[0].definition.pipeline)
                with engine.session() as session:
                    tracing.report_standing(recent_standing(engine, session, objectives))
        tracing.flush()
        failpoints.reached("delivered")


def run_slot(
    engine: Engine,
    work: Work,
    listed: Sequence[Revision] | Exception = (),
    head: Operation | None = None,
    declared: Declaring | None = None,
) -> Result:
    """From taking the lock to releasing it. What the commit owes stays in the outbox."""
    ended: list[BaseException] = []
    try:
        return _STARTS.call(
            partial(_attempt, engine, work, listed, head, declared or Declaring()), ended.append
        )
    except Interrupted as last:
        return last.result
    except Outage as error:
        earlier = (each.result.error for each in ended if isinstance(each, Interrupted))
        return outages.unrecorded(work, outages.doubted(error, earlier))


def _attempt(
    engine: Engine,
    work: Work,
    listed: Sequence[Revision] | Exception,
    head: Operation | None,
    declared: Declaring,
) -> Result:
    slot = work.slot
    with (
        tracing.span("kfm.operation", dataset=slot.dataset, partition=slot.partition),
        open_writer(engine, work.definition, slot, work.run, replay=work.replay, on_wait=work.warn) as writer,
    ):
        plan = refusal = None
        try:
            declared.once(writer, work.owner)
            refusal = None if work.replay else wait_for_canary(writer)
            writer, state = replace(writer, default_config=work.default_config).lock()
            refuse_outdated(writer.terms)
            decider = writer.decider(lambda: work.config, work.tags)
            with tracing.span("kfm.resolve"):
                plan = plan_step(
                    writer, decider, work, state, listed, head, declared.relabelled(writer, state)
                )
            result = (replay if work.replay else update)(writer, decider, work, plan)
        except BaseException as raised:
            # Behind a failed canary a duplicate still passes, and nothing else may burn the budget.
            error = refusal if refusal and isinstance(raised, Exception) else raised
            lost = writer.session.connection.invalidated and isinstance(error, sa.exc.DBAPIError)
            result = writer.failed(plan, error)
            tracing.report(result.attempt, error)
            if not isinstance(error, Exception):
                raise
            if lost or isinstance(error, LockLost | InputsMoved):
                raise Interrupted(replace(result, error=error)) from None
            _look_after_head(writer)
            return replace(result, error=error)
        if not result.attempt.outcome.ok:
            _look_after_head(writer)
        tracing.report(result.attempt)
        return result


def _look_after_head(writer: Writer) -> None:
    """A step that fails leaves the old head in place, which must pass today's gates too."""
    # The step has its own error to report, and the next one looks again.
    with suppress(Exception):
        state = slots.state(writer.session, writer.slot)
        if writer.fence is None or state.head is None:
            return
        if not state.fails_gates and state.head.mask == writer.definition.mask_settings:
            audit(writer, state, only_news=True)
        else:
            tighten(writer, state, Protection(), None)


def update(writer: Writer, decider: Decider, work: Work, plan: Plan) -> Result:
    """Carry out the plan that `plan_step` made under the slot's lock."""
    definition = work.definition
    if plan.blocked_by in (Block.DOUBT, Block.INPUT):
        raise Blocked(f"{plan.slot} is blocked. {' '.join(plan.reasons)}")
    if plan.action is Action.CURRENT:
        return writer.end(plan, Outcome.DUPLICATE, duplicate(plan), evaluation=plan.evaluation)
    if plan.blocked_by is Block.ROLLBACK and plan.operation:
        return _keep_head(writer, decider, plan, plan.operation)

    stored = None if plan.runs_body else plan.operation
    computed = Computed(stored) if stored else execute(writer, decider.reads, work, plan)
    operation = computed.operation
    if plan.operation is None:
        plan = replace(plan, key=operation.key, recipe=operation.recipe)
    recipe = plan.recipe
    assert recipe
    if definition.plain and plan.head and superseded(writer.session, recipe, plan.head.recipe):
        reason = "A result from newer inputs was published while this one was computed, and it stays."
        return writer.end(plan, Outcome.SUPERSEDED, reason, writer.settled(plan, Outcome.SUPERSEDED, reason))
    if plan.runs_body and decider.rolled_back(plan.state, operation):
        return _keep_head(writer, decider, plan, operation)

    load = computed.staged.load if computed.staged else None
    evaluation = evaluate(writer.terms, plan.state, operation, Origin.of(recipe), load=load)
    # The commit checks the inputs that are pinned by a checksum. The others can only be read again.
    if not definition.plain and not all(each.is_pinned and each.artifact for each in recipe.inputs):
        recheck(plan.slot, recipe.inputs, read_inputs(writer.session, work.upstreams()))

    if computed.staged:
        keep(writer, retry_policy(writer, work, plan.protection(definition)), computed.staged)
    if evaluation.refusal:
        return refuse(writer, plan, evaluation)
    return publish(writer, plan, computed, evaluation)


def plan_step(
    writer: Writer,
    decider: Decider,
    work: Work,
    locked: SlotState,
    listed: Sequence[Revision] | Exception,
    head: Operation | None,
    relabelled: bool,
) -> Plan:
    """Read what the slot depends on, and plan it. A stricter label comes before anything that can fail.

    `listed` is the source's files, or why they could not be listed. `head` may spare a look-up.
    `relabelled` is true if the step has changed the slot by applying its declaration.
    """
    session, definition, upstreams = writer.session, work.definition, work.upstreams()
    inputs = read_inputs(session, upstreams)
    if head is None or locked.head is None or head.key != locked.head.key:
        head = head_operation(session, locked)
    loaded = decider.reads.loaded(head.recipe.loaded if head else ())
    state = tighten(writer, locked, inherited([*inputs, *loaded]), None)
    if erased := writer.terms.why_erased(work.slot):
        raise Blocked(f"{work.slot} is blocked. {erased}")
    if combined([definition.protection, inherited([*inputs, *loaded])]).sovereignty:
        writer.lock_dataset()
        inputs = read_inputs(session, upstreams)
    if work.replay:
        return plan_replay(writer, state, tightens=relabelled or state.sequence != locked.sequence)
    if isinstance(listed, Exception):
        raise listed

    source = warning = None
    if definition.source:
        kind = writer.engine.anchored(definition.source)
        source = snapshots.choose(kind, work.slot, revisions.of_slot(session, work.slot), listed)
        if source.care_label:
            state = tighten(writer, state, inherited(inputs), source.care_label)
        protection = combined([definition.protection, inherited(inputs), Protection(source.care_label)])
        source, warning = snapshots.snapshot(
            writer, retry_policy(writer, work, protection), kind, source, listed
        )
    if work.force and work.force not in state.forced:
        who, reason = f"run {work.force}", "The run is tagged kfm/force."
        state = writer.append(
            Decided(action="invalidate", who=who, reason=reason, at=clock.now(), subject=work.force)
        )

    recipe = definition.recipe(work.slot, state, keys.config_digests(work.config), source, inputs)
    volatile, tightens = definition.is_volatile(upstreams), relabelled or state.sequence != locked.sequence
    if warning:
        work.warn(warning)
    return replace(decider.decide(state, head, recipe, volatile=volatile, tightens=tightens), warning=warning)


def publish(
    writer: Writer,
    plan: Plan,
    computed: Computed,
    evaluation: Evaluation,
    *,
    approval: Decided | None = None,
    reported: tuple[Outcome, str] | None = None,
) -> Result:
    """Make a stored result the head. `reported` is how the step ends, if not as the head does."""
    definition, operation, ruling = writer.definition, computed.operation, evaluation.ruling
    stays, decisions = evaluation.is_head(plan.state), [approval] if approval else []
    outcome, reason = outcome_of(plan, computed, relabelled=plan.tightens or not stays)
    event = replace(
        writer.settled(plan, outcome, reason),
        protection=ruling.protection,
        checks=evaluation.checks,
        about=definition.about,
    )
    if stays:
        unfinished = plan.runs_body and not reported
        news = unfinished or approval or not evaluation.is_on_record(plan.state, definition)
        events = [*decisions, replace(event, operation=operation, recipe=None) if computed.rebuilt else event]
        return writer.end(
            plan, *(reported or (outcome, reason)), *(events if news else ()), evaluation=evaluation
        )

    if not plan.runs_body and (refusal := after_failed_canary(writer)):
        raise refusal
    sha256 = (
        computed.staged.sha256 if computed.staged else partial(writer.engine.store.sha256, operation.artifact)
    )
    attempt = writer.attempt(plan, *(reported or (outcome, reason)), evaluation)
    change = Change(
        slot=plan.slot,
        event=replace(event, operation=operation),
        before=plan.state,
        definition=definition,
        sha256=sha256() if ruling.public else None,
        areas=evaluation.areas,
        terms=evaluation.terms,
        inputs=evaluation.inputs,
        fence=writer.fence,
        decisions=decisions,
        attempt=attempt,
    )
    with tracing.span("kfm.commit"):
        state = commit(writer.engine, writer.session, [change])[plan.slot]
    failpoints.reached("committed")
    return Result(attempt=attempt, head=state.head, operation=operation, checks=evaluation.checks)


def refuse(writer: Writer, plan: Plan, evaluation: Evaluation) -> Result:
    """Keep a rejected or held result privately, without using up its key."""
    outcome, operation = evaluation.refusal or Outcome.REJECTED, evaluation.operation
    reason = explain(plan.slot, evaluation, of_head=operation.artifact.same_content(plan.state.artifact))
    waiting = Waiting(
        outcome=outcome,
        operation=operation,
        protection=evaluation.ruling.protection,
        checks=evaluation.checks,
        grounds=evaluation.grounds,
    )
    event = replace(writer.settled(plan, outcome, reason), checks=evaluation.checks, waiting=waiting)
    return writer.end(plan, outcome, reason, event, evaluation=evaluation)


def _keep_head(writer: Writer, decider: Decider, plan: Plan, barred: Operation) -> Result:
    """The result was rolled back. The head stays, and is looked after as a duplicate's would be."""
    state, head, reason = plan.state, plan.head, why_revoked(plan.state, barred)
    if plan.runs_body or (state.waiting and not head):
        # With the operation on record, its body need not run again.
        event = replace(writer.settled(plan, Outcome.REVOKED, reason), operation=barred, recipe=None)
        writer.append(event if head else replace(event, about=writer.definition.about))
        writer = replace(writer, id=str(uuid.uuid4()))
    if head is None:
        return writer.end(plan, Outcome.REVOKED, reason)
    if not writer.engine.store.intact(head.artifact):
        raise ArtifactDamaged(
            f"The version that {plan.slot} was rolled back to is missing or damaged, and today's source and "
            "code do not give it. Put it back from a backup, or go to another: "
            f"{plan.slot.command('rollback')} --to N"
        )
    origin = decider.head_origin(state, head, barred)
    evaluation = evaluate(writer.terms, state, head, origin)
    if evaluation.refusal:
        return refuse(writer, plan, evaluation)
    return publish(writer, plan, Computed(head), evaluation, reported=(Outcome.REVOKED, reason))


def _look_up_heads(engine: Engine, works: Sequence[Work]) -> dict[Slot, Operation]:
    """What a range's duplicates will turn out to be, in bulk. Each is still confirmed under its lock."""
    if len(works) > 1:
        # The slots wait for a ledger that is away.
        with suppress(Outage), engine.session() as session:
            return history.head_operations(session, (work.slot for work in works))
    return {}
