"""A result that was rolled back. The head stays, and is looked after as a duplicate's would be."""

import uuid
from dataclasses import replace

from kfm_dagster.engine.stages.commit import commit, refuse
from kfm_dagster.engine.stages.derive import Derived
from kfm_dagster.engine.stages.inputs import envelope_label, inherited_today
from kfm_dagster.engine.stages.judge import judge
from kfm_dagster.engine.stages.turn import Turn
from kfm_dagster.engine.work import Result
from kfm_dagster.model.errors import ArtifactDamaged
from kfm_dagster.model.labels import combined, strictest
from kfm_dagster.model.records import Operation, Outcome


def revoked(turn: Turn, operation: Operation) -> Result:
    head, standing, slot = turn.state.head, turn.head_operation, turn.slot
    stays = "the published version stays" if head else "the slot still has no published version"
    reason = f"The result is {operation.artifact.checksum}, which was rolled back, so {stays}."
    if turn.began or (turn.state.waiting and not head):
        # With the operation on record, its body need not run again.
        event = replace(turn.settled(Outcome.REVOKED, reason), operation=operation, recipe=None)
        with turn.transaction():
            turn.append(event if head else replace(event, about=turn.definition.about))
        turn.id, turn.began = str(uuid.uuid4()), False
    if head is None or standing is None:
        return turn.result(Outcome.REVOKED, reason)
    if not turn.engine.store.intact(standing.artifact):
        raise ArtifactDamaged(
            f"The version that {slot} was rolled back to is missing or damaged, and today's source and code "
            f"do not give it. Put it back from a backup, or go to another: {slot.command('rollback')} --to N"
        )
    # Bytes that came back under a stricter label than is declared keep it until someone approves.
    kept = [head.protection] if head.outcome is Outcome.ROLLED_BACK else []
    flows = combined([inherited_today(turn.session, turn.definition, standing.recipe), *kept])
    label = strictest(*(envelope_label(turn.session, each.recipe) for each in (standing, operation)))
    judgment = judge(turn.engine, turn.definition, turn.state, standing, flows, label)
    if judgment.refusal:
        return refuse(turn, Derived(standing), judgment)
    return commit(turn, Derived(standing), judgment, reported=(Outcome.REVOKED, reason))
