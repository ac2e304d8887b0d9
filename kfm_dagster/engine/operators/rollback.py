"""Carrying out a rollback: every head in the plan moves, or none does."""

import uuid
from collections.abc import Callable
from dataclasses import replace

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.operators.decisions import Asked
from kfm_dagster.engine.operators.rollback_plan import Move, Plan
from kfm_dagster.engine.stages.admission import refuse_purged
from kfm_dagster.engine.stages.inputs import envelope_label, inherited_today
from kfm_dagster.engine.stages.judge import judge
from kfm_dagster.engine.stages.publication import publication_event, run_hook
from kfm_dagster.engine.work import Definition
from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import faults
from kfm_dagster.model.errors import Refused
from kfm_dagster.model.journal import Settled
from kfm_dagster.model.labels import combined, strictest
from kfm_dagster.model.records import Operation, Outcome, Publication, Slot


def rollback(
    engine: Engine,
    plan: Plan,
    definitions: Callable[[str], Definition],
    asked: Asked,
    *,
    dry_run: bool = False,
) -> list[Publication]:
    """The new heads. It waits for no lock: raising the fences makes runs under way start again."""
    declared = {dataset: definitions(dataset) for dataset in {slot.dataset for slot in plan.moves}}
    events: dict[Slot, Settled] = {}
    heads: dict[Slot, Publication] = {}
    with engine.session() as session:
        for slot, move in plan.moves.items():
            events[slot] = event = _prepare(engine, session, declared[slot.dataset], move, heads, asked)
            assert event.publication
            heads[slot] = event.publication
        if dry_run:
            return list(heads.values())
        with session.transaction():
            controls = slots.controls(session)
            states = {slot: slots.raise_fence(session, slot)[1] for slot in sorted(events)}
            for slot, event in events.items():
                state, definition = states[slot], declared[slot.dataset]
                if state.latest != plan.moves[slot].state.latest:
                    raise Refused(
                        f"{slot} changed while the rollback was planned. Nothing was done; ask again."
                    )
                if event.operation:
                    refuse_purged(slot, controls, event.operation.artifact.checksum)
                    _require(engine.store.exists(event.operation.artifact), plan.moves[slot])
                decision = replace(
                    asked.to("rollback", plan.moves[slot].revokes), target=plan.moves[slot].behind
                )
                state = engine.append(session, slot, state, decision)
                engine.append(session, slot, state, event, definition.pipeline)
                run_hook(engine, session, definition, event)
            faults.reached("rollback.before_commit")
    faults.reached("rollback.committed")
    engine.deliver(list(events))
    return list(heads.values())


def _prepare(
    engine: Engine,
    session: Session,
    definition: Definition,
    move: Move,
    heads: dict[Slot, Publication],
    asked: Asked,
) -> Settled:
    slot, state = move.slot, move.state
    to = f"to version {move.target.sequence}" if move.target else "leaving no version"
    event = Settled(
        attempt=str(uuid.uuid4()),
        run=asked.run,
        outcome=Outcome.ROLLED_BACK,
        reason=f"{asked.who} rolled it back, {to}: {asked.reason}",
        about=definition.about,
    )
    operation = history.operation(session, move.target.key) if move.target else None
    if operation is None:
        protection = combined([definition.protection, *([state.latest.protection] if state.latest else [])])
        return publication_event(event, slot, state, None, protection)
    _require(engine.store.intact(operation.artifact), move)
    _require_mask(definition, operation, move)
    current = history.operation(session, state.latest.key) if state.latest else None
    label = strictest(*(envelope_label(session, each.recipe) for each in (operation, current) if each))
    assert move.target
    # A looser label was declared for other bytes than these, so it needs an approval here.
    flows = combined([inherited_today(session, definition, operation.recipe, heads), move.target.protection])
    revoked = replace(state, revoked=(*state.revoked, move.revokes or ""))
    judgment = judge(engine, definition, revoked, operation, flows, label)
    if judgment.refusal is Outcome.REJECTED:
        raise Refused(
            f"{slot} cannot go back {to}, which fails today's gates: {judgment.faults}. Nothing was done."
        )
    event, ruling = replace(event, checks=judgment.checks), judgment.ruling
    if judgment.refusal is Outcome.HELD:
        # The bad version must go all the same. The next run asks for the approval.
        return publication_event(event, slot, state, operation, ruling.fallback)
    if not ruling.public:
        return publication_event(event, slot, state, operation, ruling.protection)
    sha256 = engine.store.sha256(operation.artifact)
    return publication_event(
        event, slot, state, operation, ruling.protection, sha256=sha256, areas=definition.areas
    )


def _require(stored: bool, move: Move) -> None:
    if not stored:
        raise Refused(
            f"{move.slot} cannot go back to {move.checksum}, which is missing from the store or damaged. "
            f"Nothing was done. Choose another version with --to: {move.slot.command('history')}"
        )


def _require_mask(definition: Definition, operation: Operation, move: Move) -> None:
    used, wanted = operation.recipe.mask, definition.mask_settings
    if wanted and not (used and used.satisfies(wanted)):
        raise Refused(
            f"{move.slot} cannot go back to {move.checksum}, which shows more than today's mask allows."
        )
