"""How a step ended, as an outcome and a sentence."""

from kfm_dagster.engine.execute import Computed
from kfm_dagster.engine.plan import NOTHING_CHANGED, Action, Plan
from kfm_dagster.model.changes import sentence
from kfm_dagster.model.records import Outcome


def duplicate(plan: Plan) -> str:
    return f"{NOTHING_CHANGED}, so the body did not run. {plan.warning or ''}".strip()


def outcome_of(plan: Plan, computed: Computed, *, relabelled: bool) -> tuple[Outcome, str]:
    operation, head, waiting = computed.operation, plan.state.head, plan.state.waiting
    same_key, always = head is not None and head.key == operation.key, plan.action is Action.ALWAYS
    cause = ", and ".join(plan.changes) or ("it always runs" if always else "it was asked for again")
    if computed.rebuilt:
        return (
            Outcome.REBUILT,
            "The stored result was missing or damaged, so it was built again, and matches.",
        )
    if same_key and relabelled:
        return Outcome.RELABELLED, "Only the governance changed, so the same bytes stand under today's label."
    if same_key and not plan.runs_body:
        return Outcome.DUPLICATE, duplicate(plan)
    if operation.artifact.is_effect and head and (plan.runs_body or plan.operation):
        return Outcome.PUBLISHED, sentence(f"{cause}, so its work was done again")
    if operation.artifact.same_content(plan.state.artifact):
        return Outcome.UNCHANGED, sentence(f"{cause}, but the result is the same as the published version")
    if plan.operation and operation.branch:
        cause = ", and ".join(plan.changes) or ("it was asked for again" if head else "it had no version")
        return Outcome.REUSED, sentence(
            f"{cause}, so the result that the branch {operation.branch} computed is published"
        )
    if plan.operation and not (waiting and plan.operation is waiting.operation):
        return Outcome.REUSED, sentence(
            f"{cause}, back to an earlier state, whose stored result is published again"
        )
    if head is None:
        return Outcome.PUBLISHED, "There was no published version, so this result is the first."
    return Outcome.PUBLISHED, sentence(f"{cause}, and the result is new")
