"""The ways in which a judged result ends: published or refused."""

from dataclasses import replace

from kfm_dagster.engine.stages.admission import admit, refuse_purged
from kfm_dagster.engine.stages.derive import Derived
from kfm_dagster.engine.stages.judge import Judgment, explain
from kfm_dagster.engine.stages.publication import publication_event, run_hook
from kfm_dagster.engine.stages.turn import Turn
from kfm_dagster.engine.work import Result
from kfm_dagster.ledger import slots
from kfm_dagster.model import faults
from kfm_dagster.model.errors import InputsMoved
from kfm_dagster.model.journal import Decided, Waiting
from kfm_dagster.model.records import Outcome
from kfm_dagster.telemetry import tracing


def commit(
    turn: Turn,
    derived: Derived,
    judgment: Judgment,
    *,
    approval: Decided | None = None,
    reported: tuple[Outcome, str] | None = None,
) -> Result:
    """Store the artifact, then write the operation, publication, journal, outbox and hook as one.

    `reported` is the step's outcome and reason, where they are not those of what happens to the head.
    """
    operation, ruling = derived.operation, judgment.ruling
    head, about = turn.state.head, turn.definition.about
    areas = turn.definition.areas if ruling.public else None
    wanted = (operation.key, ruling.protection, ruling.public, areas)
    stays = head is not None and (head.key, head.protection, head.public, head.areas) == wanted
    outcome, reason = _outcome(turn, derived, relabelled=turn.tightened or not stays)
    news = (turn.state.checks, turn.state.about, turn.state.waiting) != (judgment.checks, about, None)
    if stays and not (news or turn.began or approval):
        return turn.result(*(reported or (outcome, reason)), judgment.checks)

    _keep(turn, derived)
    event = replace(
        turn.settled(outcome, reason), protection=ruling.protection, checks=judgment.checks, about=about
    )
    if not stays:
        sha256 = _sha256(turn, derived) if ruling.public else None
        event = publication_event(
            event, turn.slot, turn.state, operation, ruling.protection, sha256=sha256, areas=areas
        )
    elif derived.rebuilt:
        event = replace(event, operation=operation, recipe=None)
    with tracing.span("kfm.commit"), turn.transaction() as controls:
        if not stays:
            admit(turn, controls)
            refuse_purged(turn.slot, controls, operation.artifact.checksum)
            # gc removes bytes only while it has the controls to itself, so these are safe from here on.
            if not turn.engine.store.exists(operation.artifact):
                raise InputsMoved(f"The result of {turn.slot} was removed from the store before its commit.")
        if approval:
            turn.append(approval)
        turn.append(event)
        result = turn.result(*(reported or (outcome, reason)), judgment.checks)
        run_hook(turn.engine, turn.session, turn.definition, event)
        faults.reached("before_commit")
    faults.reached("committed")
    return result


def refuse(turn: Turn, derived: Derived, judgment: Judgment) -> Result:
    """Keep a rejected or held result privately, without using up its key."""
    outcome, operation = judgment.refusal or Outcome.REJECTED, derived.operation
    _keep(turn, derived)
    reason = explain(turn.slot, judgment, of_head=operation.artifact.same_content(turn.state.artifact))
    waiting = Waiting(
        outcome=outcome, operation=operation, protection=judgment.ruling.protection, checks=judgment.checks
    )
    return turn.end(replace(turn.settled(outcome, reason), checks=judgment.checks, waiting=waiting))


def _keep(turn: Turn, derived: Derived) -> None:
    if staged := derived.staged:
        refuse_purged(turn.slot, slots.controls(turn.session), staged.artifact.checksum)
        with tracing.span("kfm.store"):
            turn.retrying(lambda: turn.engine.store.keep(staged))
        faults.reached("artifact_stored")


def _sha256(turn: Turn, derived: Derived) -> str:
    return derived.staged.sha256() if derived.staged else turn.engine.store.sha256(derived.operation.artifact)


def _outcome(turn: Turn, derived: Derived, *, relabelled: bool) -> tuple[Outcome, str]:
    operation, head = derived.operation, turn.state.head
    volatile = operation.recipe.result is not None
    cause = ", and ".join(turn.changes) or ("it always runs" if volatile else "it was asked for again")
    cause = cause[0].upper() + cause[1:]
    if derived.rebuilt:
        return (
            Outcome.REBUILT,
            "The stored result was missing or damaged, so it was built again, and matches.",
        )
    if head and head.key == operation.key and relabelled:
        return Outcome.RELABELLED, "Only the governance changed, so the same bytes stand under today's label."
    if head and head.key == operation.key and not volatile:
        return (
            Outcome.DUPLICATE,
            "Nothing changed in the source, inputs, code or config, so the body did not run.",
        )
    if operation.artifact.same_content(turn.state.artifact):
        return Outcome.UNCHANGED, f"{cause}, but the result is the same as the published version."
    if turn.operation(operation.key) and not volatile:
        return Outcome.REUSED, f"{cause}, back to an earlier state, whose stored result is published again."
    if head is None:
        return Outcome.PUBLISHED, "There was no published version, so this result is the first."
    return Outcome.PUBLISHED, f"{cause}, and the result is new."
