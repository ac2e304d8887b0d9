"""A slot's plan on a branch. A step and the planner both pass theirs through `on_branch`."""

from dataclasses import replace

from kfm_dagster.engine.branches import blocks, tables
from kfm_dagster.engine.plan import Action, Block, Plan
from kfm_dagster.engine.terms import Terms
from kfm_dagster.ledger import following


def on_branch(terms: Terms, plan: Plan) -> Plan:
    """Block what could write elsewhere. A result that is known already needs no body, and passes."""
    branch, definition = terms.engine.branch, terms.definition
    if not branch or plan.action is Action.ABSENT or plan.blocked_by is Block.BRANCH:
        return plan
    recipes = plan.recipe, plan.head.recipe if plan.head else None
    runs = plan.runs_body or (plan.action is Action.MAYBE and plan.after)
    if runs and (reason := tables.why_blocked(branch, terms.session, definition, *recipes)):
        return plan.blocked(Block.BRANCH, reason)
    if plan.blocked_by is Block.INPUT:
        return plan
    reason = blocks.why_fetch_is_blocked(branch, definition)
    if not reason and runs:
        waiting = plan.state.waiting.operation if plan.state.waiting else None
        reason = blocks.why_body_is_blocked(branch, definition, plan.head, waiting)
    if not reason:
        return plan
    return replace(plan.blocked(Block.BRANCH, reason), stands_in=_is_unreached(terms, plan))


def _is_unreached(terms: Terms, plan: Plan) -> bool:
    """Whether it would run only because it always does, and not for anything that the branch has changed."""
    if plan.action not in (Action.ALWAYS, Action.CURRENT) or plan.after or plan.recipe is None:
        return False
    if plan.head:
        return not (plan.changes or plan.seen or plan.state.unfinished)
    # The ledger has no record of an asset on another IO manager, so only its inputs can tell.
    read = {each.slot: each.key for each in plan.recipe.inputs if each.key}
    theirs = following.cursors_of(terms.session, read)
    return terms.definition.plain and all(
        slot in theirs and theirs[slot].key == key for slot, key in read.items()
    )
