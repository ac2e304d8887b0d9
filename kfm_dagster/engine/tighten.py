"""Apply a stricter label, mask or protected area, or a gate's rejection, to what is already published."""

from dataclasses import replace

from kfm_dagster.engine.evaluate import Evaluation, evaluate, explain
from kfm_dagster.engine.inputs import origin_today
from kfm_dagster.engine.plan import Action, Plan
from kfm_dagster.engine.spread import Reached, Spread, withdraw
from kfm_dagster.engine.terms import Terms
from kfm_dagster.engine.writer import Writer, head_operation
from kfm_dagster.governance.flow import reached
from kfm_dagster.ledger import slots
from kfm_dagster.ledger.reader import Reader
from kfm_dagster.model.labels import Label, Protection, combined
from kfm_dagster.model.records import Outcome, Publication
from kfm_dagster.model.state import SlotState, rejects


def tighten(writer: Writer, state: SlotState, inherited: Protection, envelope: Label | None) -> SlotState:
    """Tighten the locked slot if its head needs that, with all that was built from it. Gives its state."""
    engine, session, slot, terms = writer.engine, writer.session, writer.slot, writer.terms
    if not tightening(terms, state, inherited, envelope):
        return state
    with session.transaction(exclusive=True):
        state = slots.for_update(session, slot, writer.fence)
        spread = Spread(engine, session, [writer.definition])
        spread.start([as_declared(terms, state, each, inherited, envelope) for each in spread.versions(slot)])
        changed = spread.apply(writer.run, f"{slot} is protected more strictly.", fences={slot: writer.fence})
    withdraw(engine, session, changed)
    return slots.state(session, slot)


def tightening(
    terms: Terms, state: SlotState, inherited: Protection, envelope: Label | None
) -> Reached | None:
    """What the head must move to, or None if it complies."""
    if state.head is None:
        return None
    found = as_declared(terms, state, state.head, inherited, envelope)
    return found if found.moves(state) else None


def as_declared(
    terms: Terms, state: SlotState, version: Publication, inherited: Protection, envelope: Label | None
) -> Reached:
    """What today's declaration, and the protection that flows to the slot, say of one of its versions."""
    definition, rules = terms.definition, terms.in_force
    mask = definition.mask_settings
    unmasked = mask is not None and not (version.mask and version.mask.satisfies(mask))
    own = combined(
        [
            terms.declared.protection(definition.dataset),
            Protection(envelope),
            Protection(Label.SENSITIVE if unmasked else None),
            terms.taken_down(version.slot),
        ]
    )
    had = terms.live(version.protection)
    if version.areas and definition.has_checked(version):
        had = combined([had, Protection(areas=own.areas)])
    protection, public = reached(
        state,
        version if had is version.protection else replace(version, protection=had),
        terms.live(own),
        # A takedown has reached exactly what was built from its versions already.
        terms.live(replace(inherited, takedowns=()) if inherited.takedowns else inherited),
        labelled=rules.label is not None,
    )
    rejected = state.fails_gates and version.artifact == state.artifact
    allowed = terms.declared.label is Label.PUBLIC and not definition.areas_are_unreadable and not rejected
    return Reached(version, combined([version.protection, protection]), public and allowed)


def audit(writer: Writer, state: SlotState, *, only_news: bool = False) -> Evaluation | None:
    """Evaluate the locked slot's head, and take it down if today's gates reject it. None if there is none.

    With `only_news`, the verdicts go on record only if they newly reject it.
    """
    slot = writer.slot
    if (operation := head_operation(writer.session, state)) is None:
        return None
    origin = origin_today(Reader(writer.session, [slot]), writer.definition, operation.recipe)
    state = tighten(writer, state, origin.inherited, origin.envelope)
    today = evaluate(writer.terms, state, operation, origin)
    if (rejects(today.checks) and not state.fails_gates) if only_news else today.checks != state.checks:
        reason = explain(slot, today, of_head=True) if today.refusal else "The head passes today's gates."
        plan = Plan(slot=slot, action=Action.CHECK, recipe=operation.recipe, key=operation.key)
        event = writer.settled(plan, today.refusal or Outcome.DUPLICATE, reason)
        state = writer.append(replace(event, checks=today.checks, protection=today.ruling.protection))
        tighten(writer, state, origin.inherited, origin.envelope)
    return today
