"""The lifecycle of a step: lock, plan, execute, evaluate, commit. `update` has its decisions."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest

import sqlalchemy as sa

from kfm_dagster.engine import care, copies, fetching, outages, preflight, previous, snapshots
from kfm_dagster.engine.admission import retry_policy, wait_for_canary
from kfm_dagster.engine.ahead import Ahead
from kfm_dagster.engine.branches import blocks
from kfm_dagster.engine.branches.planning import on_branch
from kfm_dagster.engine.budgets import objectives_of, recent_standing
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.declare import Declaring, refuse_outdated
from kfm_dagster.engine.delivery import deliver
from kfm_dagster.engine.evaluate import Evaluation, evaluate
from kfm_dagster.engine.execute import Computed, execute, keep
from kfm_dagster.engine.inputs import Origin, read_inputs, recheck, superseded
from kfm_dagster.engine.lease import Lease
from kfm_dagster.engine.outcome import duplicate
from kfm_dagster.engine.outputs import STOPS, Output, agreed, built_on, lock, refused_together, writers_of
from kfm_dagster.engine.plan import Action, Block, Plan
from kfm_dagster.engine.publishing import Passed, keep_head, publish, refuse
from kfm_dagster.engine.replay import replay
from kfm_dagster.engine.step_plan import plan_step
from kfm_dagster.engine.tighten import audit, tighten
from kfm_dagster.engine.work import Result, Work
from kfm_dagster.engine.writer import Writer, writer_for
from kfm_dagster.ledger import history, slots
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import (
    Blocked,
    InputsMoved,
    LedgerUnreachable,
    LockLost,
    NoResult,
    Outage,
    WrongPair,
)
from kfm_dagster.model.labels import Protection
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
    def __init__(self, results: list[Result]) -> None:
        self.results = results


@dataclass(frozen=True)
class _Shared:
    """What a step works out once for all its slots. `listed` is the source's files, or why there are none."""

    lease: Lease
    ahead: Ahead
    listed: Mapping[str, Mapping[Slot, Sequence[Revision]] | Exception] = field(default_factory=dict)
    heads: Mapping[Slot, Operation] = field(default_factory=dict)
    declared: Mapping[str, Declaring] = field(default_factory=lambda: defaultdict(Declaring))
    failed: set[Slot] = field(default_factory=set)


def run(engine: Engine, works: Sequence[Work], known_partitions: Collection[str] = ()) -> list[Result]:
    """Bring one body's slots up to date. A slot's error comes back in its result, and stops no other."""
    if len(works) > 1:
        # A step over a range of partitions is a backfill, even if the orchestrator names none.
        works = [
            replace(each, run=replace(each.run, backfill=each.run.backfill or each.run.id)) for each in works
        ]
    every = [each for work in works for each in work.outputs]
    preflight.check(engine, every)
    lease, ahead = Lease(engine), Ahead()
    try:
        by_output = zip(*(each.outputs for each in works), strict=True)
        unfit = works and care.fault_among([each.definition for each in works[0].outputs])
        listed = {
            each[0].slot.dataset: snapshots.list_source(engine, each, known_partitions)
            for each in by_output
            if not unfit
        }
        shared, results = _Shared(lease, ahead, listed, _look_up_heads(lease, every)), list[Result]()
        for work, following in zip_longest(works, works[1:]):
            ahead.expect(following, partial(_planned_alone, shared))
            if outage := outages.stopping(each.error for each in results[-1:]):
                results += [outages.unrecorded(each, outage) for each in work.outputs]
                continue
            results += (ended := run_slots(engine, work, shared))
            shared.failed.update(each.attempt.slot for each in ended if not each.attempt.outcome.ok)
        return results
    finally:
        ahead.close()
        failpoints.reached("unlocked")
        # What is not delivered now stays in the outbox, so this must not hide how the slots ended.
        with suppress(Outage, LockLost, WrongPair), lease:
            definitions = (work.definition for work in every)
            deliver(engine, definitions, [work.slot for work in every], lease.session())
            if works and not engine.branch and tracing.wants_metrics():
                objectives = objectives_of(engine, works[0].definition.pipeline)
                members = works[0].definition.members if objectives.schedule else None
                tracing.report_standing(recent_standing(engine, lease.session(), objectives, members))
        tracing.flush()
        failpoints.reached("delivered")


def run_slot(engine: Engine, work: Work) -> Result:
    with Lease(engine) as lease:
        return run_slots(engine, work, _Shared(lease, Ahead()))[0]


def run_slots(engine: Engine, work: Work, shared: _Shared) -> list[Result]:
    """One partition of each output, from taking the locks to releasing them. Nothing is delivered."""
    ended: list[BaseException] = []
    try:
        return _STARTS.call(partial(_attempt, engine, work, shared), ended.append)
    except Interrupted as last:
        return last.results
    except Outage as error:
        earlier = (each.results[0].error for each in ended if isinstance(each, Interrupted))
        doubted = outages.doubted(error, earlier)
        return [outages.unrecorded(each, doubted) for each in work.outputs]


def _attempt(engine: Engine, work: Work, shared: _Shared) -> list[Result]:
    slot, works, begun = work.slot, work.outputs, shared.ahead.take(work)
    with (
        tracing.span("kfm.operation", dataset=slot.dataset, partition=slot.partition),
        begun.resumed() if begun else writer_for(engine, work, shared.lease.session()) as first,
    ):
        planned = [begun.output] if begun else []
        writers = [first] if begun else writers_of(first, [each.definition for each in works])
        refusal, reported, rejected = None, None, list[Result]()
        try:
            if not begun:
                for writer in writers:
                    shared.declared[writer.slot.dataset].once(writer, work.owner)
                refusal = None if work.replay else wait_for_canary(first)
                locked = lock(writers)
                writers = [writer for writer, _ in locked]
                if not (rejected := care.refuse(locked, works)):
                    with tracing.span("kfm.resolve"):
                        planned += _planned(locked, works, shared)
                    planned[:] = agreed(planned)
            results = rejected or (replay(planned) if work.replay else update(planned, shared.ahead))
        except BaseException as raised:
            # Behind a failed canary a duplicate still passes, and nothing else may burn the budget.
            reported = error = refusal if refusal and isinstance(raised, Exception) else raised
            lost = first.session.connection.invalidated and isinstance(error, sa.exc.DBAPIError)
            plans = {each.plan.slot: each.plan for each in planned}
            results = [writer.failed(plans.get(writer.slot), error) for writer in writers]
            for result in () if engine.branch else results:
                tracing.report(result.attempt, error)
            if not isinstance(error, Exception):
                raise
            results = [replace(each, error=error) for each in results]
            if lost or isinstance(error, LockLost | InputsMoved):
                raise Interrupted(results) from None
            if isinstance(error, Outage):
                return results
        for writer, result in zip(writers, results, strict=True):
            if result.error or not result.attempt.outcome.ok:
                _look_after_head(writer)
            if reported is None and not engine.branch:
                tracing.report(result.attempt)
        try:
            return [copies.catch_up(*each) for each in zip(writers, works, results, strict=True)]
        except Outage as error:
            results = [outages.during_copy(each, error) for each in results]
            if isinstance(error, LockLost):
                raise Interrupted(results) from None
            return results
        except LockLost as moved:
            raise Interrupted([copies.interrupted(each, moved) for each in results]) from None


def _planned_alone(shared: _Shared, writer: Writer, state: SlotState, work: Work) -> Output:
    return next(_planned([(writer, state)], [work], shared))


def _planned(
    locked: Sequence[tuple[Writer, SlotState]], works: Sequence[Work], shared: _Shared
) -> Iterator[Output]:
    heads = {writer.slot: previous.head_of(state) for writer, state in locked} if works[0].fetch else {}
    fetch = fetching.Fetching([writer for writer, _ in locked], works[0], heads)
    for (writer, state), work in zip(locked, works, strict=True):
        refuse_outdated(writer.terms)
        if (branch := writer.engine.branch) and (
            reason := blocks.why_fetch_is_blocked(branch, work.definition)
        ):
            raise Blocked(f"{work.slot} is blocked. {reason}")
        decider, listed = (
            writer.decider(partial(getattr, work, "config"), work.tags),
            shared.listed.get(work.slot.dataset, {}),
        )
        plan = plan_step(
            writer,
            decider,
            work,
            state,
            listed=listed if isinstance(listed, Exception) else listed.get(work.slot, ()),
            fetch=fetch,
            head=shared.heads.get(work.slot),
            relabelled=work.slot in shared.ahead.tightened
            or shared.declared[work.slot.dataset].relabelled(writer, state),
        )
        if not work.replay and (reason := work.stale() or _after_failure(plan, shared.failed)):
            plan = plan.blocked(Block.EARLIER, reason)
        yield Output(writer, decider, work, on_branch(writer.terms, plan))


def _after_failure(plan: Plan, failed: Collection[Slot]) -> str | None:
    inputs = plan.recipe.inputs if plan.recipe and failed else ()
    if (cause := next((each.slot for each in inputs if each.slot in failed), None)) is None:
        return None
    return f"It is built on {cause}, which did not end well in this run. See: {cause.command('why')}"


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


def update(outputs: Sequence[Output], ahead: Ahead) -> list[Result]:
    """Carry out the plans that were made under the slots' locks."""
    plans = [each.plan for each in outputs]
    for plan in (each for each in plans if each.blocked_by in (*STOPS, Block.BRANCH)):
        reasons = plan.reasons[-1:] if plan.blocked_by in (Block.EARLIER, Block.BRANCH) else plan.reasons
        raise Blocked(f"{plan.slot} is blocked. {' '.join(reasons)}")
    if outputs[0].work.fetch and plans[0].recipe and not plans[0].recipe.source:
        raise NoResult("Its Fetch has given nothing yet, so nothing was published.")
    if all(each.action is Action.CURRENT for each in plans):
        return [
            each.writer.end(plan, Outcome.DUPLICATE, duplicate(plan), evaluation=plan.evaluation)
            for each, plan in zip(outputs, plans, strict=True)
        ]
    stored = {each.slot: Computed(each.operation) for each in plans if each.operation}
    computed = execute(outputs) if plans[0].runs_body else stored
    nothing = NoResult("The body gave no result for it, so nothing was published.")
    ended = {
        each.plan.slot: replace(each.writer.failed(each.plan, nothing), error=nothing)
        for each in outputs
        if each.plan.slot not in computed
    }
    made = [_with_key(each, computed[each.plan.slot]) for each in outputs if each.plan.slot in computed]
    ended |= {each.attempt.slot: each for each in _judge(made, computed, ahead)}
    return [ended[each.slot] for each in plans]


def _with_key(output: Output, computed: Computed) -> Output:
    plan, operation = output.plan, computed.operation
    return (
        output
        if plan.operation
        else replace(output, plan=replace(plan, key=operation.key, recipe=operation.recipe))
    )


def _judge(outputs: Sequence[Output], computed: dict[Slot, Computed], ahead: Ahead) -> list[Result]:
    """Evaluate the results, and publish all of them or none."""
    writer, work, plan = outputs[0].writer, outputs[0].work, outputs[0].plan
    assert plan.recipe
    if work.definition.plain and plan.head and superseded(writer.session, plan.recipe, plan.head.recipe):
        reason = "A result from newer inputs was published while this one was computed, and it stays."
        return [
            writer.end(plan, Outcome.SUPERSEDED, reason, writer.settled(plan, Outcome.SUPERSEDED, reason))
        ]
    made = [(each, computed[each.plan.slot].operation) for each in outputs]
    if all(each.decider.rolled_back(each.plan.state, operation) for each, operation in made):
        return [keep_head(each.writer, each.decider, each.plan, operation) for each, operation in made]
    evaluated: dict[Slot, Evaluation] = {}
    loads = {slot: each.staged.load for slot, each in computed.items() if each.staged}
    for each, operation in made:
        slot = each.plan.slot
        assert each.plan.recipe
        recipe = built_on(each.plan.recipe, each.work.definition, evaluated)
        if each.plan.operation is None:
            operation = replace(operation, recipe=recipe)
            computed[slot] = replace(computed[slot], operation=operation)
        evaluated[slot] = evaluate(
            each.writer.terms,
            each.plan.state,
            operation,
            Origin.of(recipe),
            load=loads.get(slot),
            staged=loads,
        )
    # The commit checks the inputs that are pinned by a checksum. The others can only be read again.
    if not work.definition.plain and not all(each.is_pinned and each.artifact for each in plan.recipe.inputs):
        recheck(plan.slot, plan.recipe.inputs, read_inputs(writer.session, work.upstreams()))
    for each in outputs:
        if staged := computed[each.plan.slot].staged:
            keep(
                each.writer,
                retry_policy(each.writer, each.work, each.plan.protection(each.work.definition)),
                staged,
            )
    if not any(each.refusal for each in evaluated.values()):
        return publish(
            *(
                Passed(each.writer, each.plan, computed[each.plan.slot], evaluated[each.plan.slot])
                for each in outputs
            ),
            around=ahead.along_with(outputs[0], computed[plan.slot].operation),
        )
    if any(
        each.plan.state.head is None or each.plan.state.head.key != operation.key for each, operation in made
    ):
        evaluated = refused_together(evaluated)
    refused = [each for each in outputs if evaluated[each.plan.slot].refusal]
    with writer.session.transaction():
        results = [refuse(each.writer, each.plan, evaluated[each.plan.slot]) for each in refused]
    # Where these are the heads already, one that fails today's gates takes no other down.
    for each in (each for each in outputs if not evaluated[each.plan.slot].refusal):
        results += publish(
            Passed(each.writer, each.plan, computed[each.plan.slot], evaluated[each.plan.slot])
        )
    return results


def _look_up_heads(lease: Lease, works: Sequence[Work]) -> dict[Slot, Operation]:
    """What a range's duplicates will turn out to be, in bulk. Each is still confirmed under its lock."""
    if len(works) > 1:
        # The slots wait for a ledger that is away.
        with suppress(Outage):
            return history.head_operations(lease.session(), (work.slot for work in works))
    return {}
