"""Answer a held result, and check a head against today's gates. No body runs."""

from dataclasses import replace

from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.evaluate import Evaluation, evaluate, explain
from kfm_dagster.engine.execute import Computed
from kfm_dagster.engine.inputs import origin_today
from kfm_dagster.engine.lifecycle import publish, refuse
from kfm_dagster.engine.plan import Action, Plan
from kfm_dagster.engine.tighten import tighten
from kfm_dagster.engine.work import Definition, Result
from kfm_dagster.engine.writer import Writer, head_operation, open_writer
from kfm_dagster.ledger import history, revisions
from kfm_dagster.ledger.reader import Reader
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import InputsMoved, NotPublished, Refused
from kfm_dagster.model.journal import Run, Waiting
from kfm_dagster.model.keys import revision_id
from kfm_dagster.model.records import Operation, Outcome, Revision, Slot
from kfm_dagster.model.state import SlotState


def approve(engine: Engine, definition: Definition, slot: Slot, checksum: str | None, asked: Asked) -> Result:
    """Publish the held result. `checksum` is the one that the approver was shown, if any."""
    try:
        with open_writer(engine, definition, slot, asked.run) as unlocked:
            writer, state = unlocked.lock()
            return _approve(writer, state, held_result(slot, state, checksum), asked)
    except InputsMoved as error:
        raise Refused(f"Nothing was approved. {error}") from None
    finally:
        engine.deliver([slot])


def _approve(writer: Writer, state: SlotState, waiting: Waiting, asked: Asked) -> Result:
    engine, definition, operation = writer.engine, writer.definition, waiting.operation
    if operation.recipe.mask != definition.mask_settings:
        raise Refused(f"The mask of {writer.slot} has changed since its result was held. Run it again first.")
    if source := _withdrawn_source(writer.session, operation):
        raise Refused(f"The held result was built from {source.uri}, which has been withdrawn. Run it again.")
    plan = replace(_plan_of(writer, state, operation), changes=(f"{asked.who} approved it",))
    # Labels that the held step saw only in declarations still count.
    then = [each.protection for each in operation.recipe.all_inputs]
    origin = origin_today(Reader(writer.session, [writer.slot]), definition, operation.recipe, at_least=then)
    # An operator may change their mind about a result that they rejected.
    state = replace(state, standing=tuple(each for each in state.standing if each.action != "reject"))
    today = evaluate(engine, definition, state, operation, origin)
    relabelled = today.ruling.protection != waiting.protection
    if today.refusal and (today.refusal is Outcome.REJECTED or relabelled or today.unseen_in(waiting)):
        reason = refuse(writer, plan, today).attempt.reason
        raise Refused(
            f"Nothing was approved, since today's rules say otherwise than what was shown. {reason}"
        )
    approval = replace(
        asked.to("approve", operation.artifact.checksum),
        label=today.ruling.protection.label,
        grounds=today.grounds,
    )
    granted = replace(state, standing=(*state.standing, approval))
    approved = evaluate(engine, definition, granted, operation, origin, known=today.checks)
    return publish(writer, plan, Computed(operation), approved, approval=approval)


def _withdrawn_source(session: Session, operation: Operation) -> Revision | None:
    waiting, seen = [operation], set[str | None]()
    for each in waiting:
        source = each.recipe.source
        if (
            source
            and (found := revisions.find(session, source.slot, revision_id(source)))
            and found.withdrawn
        ):
            return source
        # An input that has the same bytes today is sound, wherever they first came from.
        latest = history.latest(session, (read.slot for read in each.recipe.all_inputs if read.key))
        for read in (read for read in each.recipe.all_inputs if read.slot in latest and read.artifact):
            now = latest[read.slot]
            key = now.key if read.artifact and read.artifact.same_content(now.artifact) else read.key
            waiting += filter(None, [None if key in seen else history.operation(session, key)])
            seen.add(key)
    return None


def reject(engine: Engine, definition: Definition, slot: Slot, checksum: str | None, asked: Asked) -> None:
    """Turn the held result down. The same bytes are not held again."""
    with open_writer(engine, definition, slot, asked.run) as unlocked:
        writer, state = unlocked.lock()
        writer.append(asked.to("reject", held_result(slot, state, checksum).operation.artifact.checksum))
    engine.deliver([slot])


def held_result(slot: Slot, state: SlotState, checksum: str | None = None) -> Waiting:
    """The result that is held, or that an operator rejected and may yet approve."""
    waiting = state.waiting
    overruled = waiting and state.decisions("reject", waiting.operation.artifact.checksum)
    if waiting is None or not (waiting.outcome is Outcome.HELD or overruled):
        raise Refused(f"{slot} has no result that waits for approval. See: {slot.command('why')}")
    if checksum not in (None, waiting.operation.artifact.checksum):
        raise Refused(f"A newer result of {slot} has replaced {checksum}. Look at that one, and ask again.")
    return waiting


def check_head(engine: Engine, definition: Definition, slot: Slot, run: Run) -> Evaluation:
    """Evaluate the head, and put the verdicts on record if they are new."""
    with open_writer(engine, definition, slot, run) as unlocked:
        writer, state = unlocked.lock()
        if (operation := head_operation(writer.session, state)) is None:
            raise NotPublished(f"{slot} has no published version to check. Materialize it first.")
        origin = origin_today(Reader(writer.session, [slot]), definition, operation.recipe)
        state = tighten(writer, state, origin.inherited, origin.envelope)
        today = evaluate(engine, definition, state, operation, origin)
        if today.checks != state.checks:
            reason = explain(slot, today, of_head=True) if today.refusal else "The head passes today's gates."
            event = writer.settled(
                _plan_of(writer, state, operation), today.refusal or Outcome.DUPLICATE, reason
            )
            writer.append(replace(event, checks=today.checks, protection=today.ruling.protection))
    engine.deliver([slot])
    return today


def _plan_of(writer: Writer, state: SlotState, operation: Operation) -> Plan:
    return Plan(
        slot=writer.slot,
        action=Action.CHECK,
        state=state,
        head=head_operation(writer.session, state),
        recipe=operation.recipe,
        key=operation.key,
    )
