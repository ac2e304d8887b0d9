"""How a step ends once its result has been evaluated: published, refused, or with the head that stays."""

import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from kfm_dagster.engine.admission import after_failed_canary
from kfm_dagster.engine.commit import Change, commit
from kfm_dagster.engine.evaluate import Evaluation, evaluate, explain
from kfm_dagster.engine.execute import Computed
from kfm_dagster.engine.outcome import outcome_of
from kfm_dagster.engine.plan import Decider, Plan, why_revoked
from kfm_dagster.engine.work import Result
from kfm_dagster.engine.writer import Writer
from kfm_dagster.model import failpoints
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.errors import (
    ArtifactDamaged,
)
from kfm_dagster.model.journal import Decided, Waiting
from kfm_dagster.model.records import Operation, Outcome
from kfm_dagster.model.state import OUTPUTS
from kfm_dagster.telemetry import tracing


@dataclass(frozen=True, slots=True)
class Passed:
    """A stored result that may be the head. `reported` is how the step ends, if not as the head does."""

    writer: Writer
    plan: Plan
    computed: Computed
    evaluation: Evaluation
    approval: Decided | None = None
    reported: tuple[Outcome, str] | None = None


def publish(
    *passed: Passed, around: AbstractContextManager[Callable[[], None]] | None = None
) -> list[Result]:
    """Make the results heads, all in one commit. What is `around` it yields more for it to write."""
    prepared = [_prepared(each) for each in passed]
    states, writer = {}, passed[0].writer
    if changes := [each for each in prepared if isinstance(each, Change)]:
        with tracing.span("kfm.commit"), around or nullcontext(lambda: None) as also:
            states = commit(writer.engine, writer.session, changes, also=also)
        failpoints.reached("committed")
    return [
        each
        if isinstance(each, Result)
        else Result(
            attempt=cast(Attempt, each.attempt),
            head=states[each.slot].head,
            operation=each.event.operation,
            checks=each.event.checks,
        )
        for each in prepared
    ]


def _prepared(passed: Passed) -> Change | Result:
    """The change to commit. If the head stays as it is, the attempt ends here."""
    writer, plan, computed, evaluation = passed.writer, passed.plan, passed.computed, passed.evaluation
    approval, reported = passed.approval, passed.reported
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
    return Change(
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


def refuse(writer: Writer, plan: Plan, evaluation: Evaluation) -> Result:
    """Keep a rejected or held result privately, without using up its key."""
    outcome, operation = evaluation.refusal or Outcome.REJECTED, evaluation.operation
    reason = explain(plan.slot, evaluation, of_head=evaluation.is_of_head(plan.state))
    waiting = Waiting(
        outcome=outcome,
        operation=operation,
        protection=evaluation.ruling.protection,
        checks=evaluation.checks,
        grounds=evaluation.grounds,
    )
    own = tuple(each for each in evaluation.checks if each.gate != OUTPUTS)
    event = replace(writer.settled(plan, outcome, reason), checks=own, waiting=waiting)
    return writer.end(plan, outcome, reason, event, evaluation=evaluation)


def keep_head(writer: Writer, decider: Decider, plan: Plan, barred: Operation) -> Result:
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
    return publish(Passed(writer, plan, Computed(head), evaluation, reported=(Outcome.REVOKED, reason)))[0]
