"""Checking a head against today's gates, without running its body."""

from dataclasses import replace

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.stages.inputs import envelope_label, inherited_today
from kfm_dagster.engine.stages.judge import Judgment, explain, judge
from kfm_dagster.engine.stages.tighten import tighten
from kfm_dagster.engine.stages.turn import new_turn
from kfm_dagster.engine.work import Definition
from kfm_dagster.model.errors import NotPublished
from kfm_dagster.model.journal import Run
from kfm_dagster.model.records import Outcome, Slot


def rejudge(engine: Engine, definition: Definition, slot: Slot, run: Run) -> Judgment:
    with new_turn(engine, definition, slot, run) as turn:
        turn.lock()
        operation = turn.head_operation
        if operation is None:
            raise NotPublished(f"{slot} has no published version to check. Materialize it first.")
        recipe = operation.recipe
        flows = inherited_today(turn.session, definition, recipe)
        label = envelope_label(turn.session, recipe)
        tighten(turn, flows, label)
        judgment = judge(engine, definition, turn.state, operation, flows, label)
        if judgment.checks != turn.state.checks:
            turn.set_recipe(recipe)
            turn.protection = judgment.ruling.protection
            reason = (
                explain(slot, judgment, of_head=True)
                if judgment.refusal
                else "The head passes today's gates."
            )
            event = turn.settled(judgment.refusal or Outcome.DUPLICATE, reason)
            with turn.transaction():
                turn.append(replace(event, checks=judgment.checks))
    engine.deliver([slot])
    return judgment
