"""Answer a held result, and check a head against today's gates. No body runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.admin.signing import Request, Signing, gather
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.declare import adopt, declare
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.delivery import deliver
from kfm_dagster.engine.evaluate import Evaluation, evaluate
from kfm_dagster.engine.execute import Computed
from kfm_dagster.engine.inputs import Origin, origin_today
from kfm_dagster.engine.outputs import lock, writers_of
from kfm_dagster.engine.plan import Action, Plan
from kfm_dagster.engine.publishing import Passed, publish, refuse
from kfm_dagster.engine.spread import Reached, Spread, withdraw
from kfm_dagster.engine.terms import Terms
from kfm_dagster.engine.tighten import audit
from kfm_dagster.engine.writer import Writer, head_operation, open_writer
from kfm_dagster.ledger import history, revisions, slots
from kfm_dagster.ledger.reader import Reader
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import InputsMoved, NotPublished, Refused
from kfm_dagster.model.journal import Run, Waiting
from kfm_dagster.model.keys import revision_id
from kfm_dagster.model.labels import Label, Protection, combined
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Operation, Outcome, Publication, Revision, Slot
from kfm_dagster.model.snapshots import parts
from kfm_dagster.model.state import SlotState
from kfm_dagster.model.text import to_data


@dataclass(frozen=True, slots=True)
class Approved:
    """`head` is None while signatures are `missing`."""

    slot: Slot
    checksum: str
    head: Publication | None
    missing: str | None = None


def approve(
    engine: Engine,
    definition: Definition,
    slot: Slot,
    checksum: str | None,
    asked: Asked,
    signing: Signing | None = None,
) -> Approved:
    """Publish the held result. `checksum` is the identity of the one that the approver was shown, if any."""
    [done] = approve_each(engine, definition, {slot: checksum}, asked, signing or Signing())
    if isinstance(done, Refused):
        raise done
    return done


def approve_each(
    engine: Engine, definition: Definition, shown: Mapping[Slot, str | None], asked: Asked, signing: Signing
) -> list[Approved | Refused]:
    """One slot's refusal stops no other. All are signed for by the approvers who stood at the start."""
    done: list[Approved | Refused] = []
    definitions = definition.find_outputs() or [definition]
    with engine.session() as session:
        declare(engine, session, [*definition.find_ancestors(), *definitions], asked.run)
    try:
        for slot, checksum in shown.items():
            try:
                with open_writer(engine, definition, slot, asked.run) as unlocked:
                    done.append(_approve(_held(unlocked, definitions, checksum), slot, asked, signing))
            except InputsMoved as error:
                done.append(Refused(f"Nothing was approved. {error}"))
            except Refused as error:
                done.append(error)
    finally:
        approved = [each.slot.partition for each in done if isinstance(each, Approved) and each.head]
        for output in definitions:
            adopt(engine, output, [Slot(output.dataset, each) for each in approved], asked.run)
        touched = [Slot(output.dataset, each.partition) for output in definitions for each in shown]
        deliver(engine, definitions, touched)
    return done


def request(engine: Engine, definition: Definition, slot: Slot) -> Request:
    """What the approvers of the held result must sign."""
    with engine.session() as session:
        state = slots.state(session, slot)
        today, _ = _today(Terms.read(engine, session, definition), state, held_result(slot, state))
        return _request(state, today)


def _request(state: SlotState, today: Evaluation) -> Request:
    operation, protection = today.operation, today.ruling.protection
    return Request.to(
        "approve",
        operation.recipe.slot,
        [today.terms.quorum(each) for each in protection.approvers],
        checksum=operation.artifact.checksum,
        care_label=protection.label,
        sovereignty=protection.sovereignty,
        public=today.ruling.public,
        rules=to_data(today.terms.declared),
        grounds=today.grounds,
        because=list(today.ruling.grounds.values()),
        revocations=state.revocations,
    )


def _today(terms: Terms, state: SlotState, waiting: Waiting) -> tuple[Evaluation, Origin]:
    operation, slot = waiting.operation, waiting.operation.recipe.slot
    if operation.recipe.mask != terms.definition.mask_settings:
        raise Refused(f"The mask of {slot} has changed since its result was held. Run it again first.")
    if source := _withdrawn_source(terms.session, operation):
        raise Refused(f"The held result was built from {source.uri}, which has been withdrawn. Run it again.")
    # Labels that the held step saw only in declarations still count.
    then = [each.protection for each in operation.recipe.all_inputs]
    origin = origin_today(Reader(terms.session, [slot]), terms.definition, operation.recipe, at_least=then)
    return evaluate(terms, _reconsidered(state), operation, origin), origin


def _reconsidered(state: SlotState) -> SlotState:
    """An operator may change their mind about a result that they rejected."""
    return replace(state, standing=tuple(each for each in state.standing if each.action != "reject"))


def _held(
    unlocked: Writer, definitions: Sequence[Definition], checksum: str | None
) -> list[tuple[Writer, SlotState, Waiting]]:
    """Lock the slot and its body's other outputs, and give those that wait with its result."""
    locked, slot = {each[0].slot: each for each in lock(writers_of(unlocked, definitions))}, unlocked.slot
    waiting = held_result(slot, locked[slot][1], checksum)
    made, found = waiting.operation.outputs, []
    for writer, state in locked.values():
        if writer.slot == slot or (state.waiting and made and state.waiting.operation.outputs == made):
            found.append((writer, state, held_result(writer.slot, state)))
    if made and len(found) != len(made):
        raise Refused(f"The outputs that were held with {slot} have changed since. Run it again first.")
    return found


def _approve(
    held: Sequence[tuple[Writer, SlotState, Waiting]], slot: Slot, asked: Asked, signing: Signing
) -> Approved:
    checksum = next(each.operation.artifact.checksum for writer, _, each in held if writer.slot == slot)
    passed, signed, missing = [], [], []
    for writer, state, waiting in held:
        today, origin = _today(writer.terms, state, waiting)
        plan = _as_shown(writer, state, waiting, today, asked)
        decision = None
        if today.refusal or len(held) == 1:
            approval = replace(
                asked.to("approve", waiting.operation.artifact.checksum),
                label=today.ruling.protection.label,
                grounds=today.grounds,
            )
            # A signature is of one output's statement. A key signs for each.
            given = signing if writer.slot == slot else replace(signing, signatures={})
            gathered = gather(_request(state, today), state, given, approval, asked)
            signed.append((writer, decision := gathered.decision))
            if gathered.missing:
                missing.append(gathered.missing + ("" if writer.slot == slot else f", for {writer.slot}"))
                continue
        granted = replace(state, standing=(*_reconsidered(state).standing, *filter(None, [decision])))
        approved = evaluate(writer.terms, granted, waiting.operation, origin, known=today.checks)
        passed.append(Passed(writer, plan, Computed(waiting.operation), approved, decision))
    if missing:
        for writer, recorded in signed:
            writer.append(recorded)
        return Approved(slot, checksum, None, listed(missing))
    return Approved(slot, checksum, next(each.head for each in publish(*passed) if each.attempt.slot == slot))


def _as_shown(writer: Writer, state: SlotState, waiting: Waiting, today: Evaluation, asked: Asked) -> Plan:
    """The plan to publish a held result, unless today's rules refuse it for a cause that was not shown."""
    plan = Plan(
        slot=writer.slot,
        action=Action.CHECK,
        state=state,
        head=head_operation(writer.session, state),
        recipe=waiting.operation.recipe,
        key=waiting.operation.key,
        changes=(f"{asked.who} approved it",),
    )
    relabelled = today.ruling.protection.told != waiting.protection.told
    if today.refusal and (today.refusal is Outcome.REJECTED or relabelled or today.unseen_in(waiting)):
        reason = refuse(writer, plan, today).attempt.reason
        raise Refused(
            f"Nothing was approved, since today's rules say otherwise than what was shown. {reason}"
        )
    return plan


def revoke(engine: Engine, definition: Definition, targets: Sequence[Slot], asked: Asked) -> list[Slot]:
    """Take back the slots' approvals. What rested on them comes down. Gives the slots that had any."""
    with engine.session() as session:
        with session.transaction(exclusive=True):
            revoked: dict[Slot, set[str | None]] = {}
            for slot in sorted(targets):
                _, state = slots.raise_fence(session, slot)
                for checksum in dict.fromkeys(
                    each.subject for each in state.standing if each.action == "approve"
                ):
                    state = engine.append(session, slot, state, asked.to("revoke", checksum))
                    revoked.setdefault(slot, set()).add(checksum)
            if not revoked:
                raise Refused(f"{definition.dataset} has no approval there to revoke.")
            spread = Spread(engine, session, [definition])
            for slot, checksums in revoked.items():
                operations = spread.derivations.past(slot).operations
                spread.start(
                    [
                        Reached(
                            each, _unapproved(session, definition, each, operations[each.key]), public=False
                        )
                        for each in spread.versions(slot)
                        if each.artifact and each.artifact.checksum in checksums
                    ]
                )
            changed = spread.apply(asked.run, f"{asked.who} revoked an approval of {definition.dataset}.")
        withdraw(engine, session, {*revoked, *changed})
    return list(revoked)


def _unapproved(
    session: Session, definition: Definition, version: Publication, made: Operation
) -> Protection:
    origin = origin_today(Reader(session, [version.slot]), definition, made.recipe)
    return combined([version.protection, origin.inherited, Protection(Label.SENSITIVE)])


def _withdrawn_source(session: Session, operation: Operation) -> Revision | None:
    waiting, seen = [operation], set[str | None]()
    for each in waiting:
        for source in parts(each.recipe.source):
            if (found := revisions.find(session, source.slot, revision_id(source))) and found.withdrawn:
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
        held = _held(unlocked, definition.find_outputs() or [definition], checksum)
        with unlocked.session.transaction():
            for writer, _, waiting in held:
                writer.append(asked.to("reject", waiting.operation.identity))
    engine.deliver([writer.slot for writer, _, _ in held])


def held_result(slot: Slot, state: SlotState, checksum: str | None = None) -> Waiting:
    """The result that is held, or that an operator rejected and may yet approve."""
    waiting = state.waiting
    overruled = waiting and state.decisions("reject", waiting.operation.identity)
    if waiting is None or not (waiting.outcome is Outcome.HELD or overruled):
        raise Refused(f"{slot} has no result that waits for approval. See: {slot.command('why')}")
    if waiting.operation.outputs and checksum == waiting.operation.artifact.checksum:
        raise Refused(f"{slot} is held with other outputs, and {checksum} does not name their bytes.")
    if checksum not in (None, waiting.operation.identity):
        raise Refused(f"A newer result of {slot} has replaced {checksum}. Look at that one, and ask again.")
    return waiting


def check_head(engine: Engine, definition: Definition, slot: Slot, run: Run) -> Evaluation:
    """Evaluate the head, and put the verdicts on record if they are new."""
    with open_writer(engine, definition, slot, run) as unlocked:
        writer, state = unlocked.lock()
        if (today := audit(writer, state)) is None:
            raise NotPublished(f"{slot} has no published version to check. Materialize it first.")
    engine.deliver([slot])
    return today
