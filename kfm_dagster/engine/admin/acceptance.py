"""Record that today's code and libraries give the present heads, so that no body has to show it."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.evaluate import evaluate, explain
from kfm_dagster.engine.execute import Computed
from kfm_dagster.engine.inputs import Origin
from kfm_dagster.engine.plan import Action, Block, Decider, Plan, why_revoked
from kfm_dagster.engine.publishing import Passed, publish
from kfm_dagster.engine.reads import Reads
from kfm_dagster.engine.search import Search
from kfm_dagster.engine.writer import Writer, open_writer
from kfm_dagster.ledger import journal
from kfm_dagster.model import keys
from kfm_dagster.model.changes import changes
from kfm_dagster.model.errors import InputsMoved, Refused
from kfm_dagster.model.journal import Run
from kfm_dagster.model.names import listed
from kfm_dagster.model.reads import FOUND, OF_CODE, UNWATCHED, Kind, Read
from kfm_dagster.model.records import Input, Operation, Outcome, Slot

_ACCEPTABLE = {*OF_CODE, Kind.LIBRARY}
_SEEN_IN_A_RUN = {*FOUND, *UNWATCHED, Kind.WRITES, Kind.PREVIOUS}


@dataclass(frozen=True, slots=True)
class Candidate:
    """A slot whose `operation` today's code is said to give, as a replay may show."""

    plan: Plan
    operation: Operation
    replayable: bool


def candidate(engine: Engine, definition: Definition, plan: Plan) -> Candidate | None:
    """None if there is nothing to accept. It raises Refused if more than code and libraries differ."""
    if plan.action in (Action.CURRENT, Action.CHECK, Action.ABSENT, Action.ORPHAN) or plan.volatile:
        return None
    if plan.blocked_by in (Block.HOLD, Block.REJECTION, Block.ROLLBACK) or not plan.state.latest:
        return None
    if (recipe := plan.recipe) is None or plan.action is Action.MAYBE:
        raise Refused(" ".join(plan.reasons))
    if plan.operation and not plan.operation.artifact.same_content(plan.state.artifact):
        raise Refused("Today's code is known to give another result, which the next run brings back.")
    with open_writer(engine, definition, plan.slot, Run()) as writer:
        decider = writer.decider(plan.config)
        reads, search = decider.reads, Search(decider.reads, decider.reader, plan.state, plan.head)
        # After a rollback, today's source still gives the result that was taken back.
        last = decider.reader.operation(search.last_result(recipe))
        stands = last and (last.artifact.is_effect or decider.rolled_back(plan.state, last))
        if (operation := last if stands else plan.head) is None:
            return None
        found = search.judged(operation, recipe)
        changed = [each for each in found.comparison.changed if each[1].kind not in _ACCEPTABLE]
        others = [
            *changes(operation, replace(recipe, code_version=operation.recipe.code_version), {}),
            *reads.in_words(None, changed),
            *(["a body has run there since"] if found.overwritten else []),
        ]
        if others and plan.state.waiting:
            return None
        if others:
            raise Refused(f"More than its code differs: {listed(others)}.")
        if operation.recipe.code_version == recipe.code_version and not (
            found.comparison.changed or found.comparison.unrecorded
        ):
            return None
        effect = operation.artifact.is_effect or reads.is_effect(operation)
        is_head = plan.head is not None and plan.head.key == operation.key
        return Candidate(plan, operation, replayable=is_head and not effect)


def found_by_replay(engine: Engine, samples: Sequence[Candidate]) -> set[Read]:
    """The reads that the samples' latest replays made and their records lack. They must agree."""
    found = []
    with engine.session() as session:
        for each in samples:
            *_, replay = filter(None, (event.replay for _, event in journal.endings(session, each.plan.slot)))
            known = {read.place for read in each.operation.recipe.reads or ()}
            found.append(
                {read for read in replay.reads if read.kind in _SEEN_IN_A_RUN and read.place not in known}
            )
    if differing := sorted(set().union(*found) - set.intersection(*found)) if found else ():
        raise Refused(
            f"The partitions that were replayed differ in what they read ({listed(differing)}), so "
            "nothing can be said of the others. Accept them one by one with --partition, or let them run."
        )
    return found[0] if found else set()


def accept(
    engine: Engine, definition: Definition, chosen: Candidate, found: Collection[Read], asked: Asked
) -> None:
    """`found` are the reads that replays have shown."""
    plan, slot = chosen.plan, chosen.plan.slot
    try:
        with open_writer(engine, definition, slot, asked.run) as unlocked:
            writer, state = unlocked.lock()
            if (state.latest, state.invalidations, state.waiting) != (
                plan.state.latest,
                plan.state.invalidations,
                plan.state.waiting,
            ) or (not chosen.replayable and state.ran != plan.state.ran):
                raise Refused("It has changed meanwhile. Ask again.")
            decider = writer.decider(plan.config)
            operation = _under_todays_code(decider.reads, chosen, found, state.position)
            plan = replace(plan, action=Action.CHECK, state=state, recipe=operation.recipe, key=operation.key)
            _record(
                writer,
                decider,
                replace(plan, changes=(f"{asked.who} accepted today's code",)),
                operation,
                asked,
            )
    except InputsMoved as error:
        raise Refused(str(error)) from None
    finally:
        engine.deliver([slot])


def _record(writer: Writer, decider: Decider, plan: Plan, operation: Operation, asked: Asked) -> None:
    decision = asked.to("accept", operation.key)
    if decider.rolled_back(plan.state, operation):
        event = writer.settled(plan, Outcome.REVOKED, why_revoked(plan.state, operation))
        writer.append(decision, replace(event, operation=operation, recipe=None))
        return
    evaluation = evaluate(writer.terms, plan.state, operation, Origin.of(operation.recipe))
    if evaluation.refusal:
        raise Refused(explain(plan.slot, evaluation, of_head=True))
    publish(Passed(writer, replace(plan, operation=None), Computed(operation), evaluation, decision))


def _under_todays_code(reads: Reads, chosen: Candidate, found: Collection[Read], position: int) -> Operation:
    old, recipe, definition = chosen.operation, chosen.plan.recipe, reads.definition
    assert recipe
    surroundings, recipe = reads.surroundings, replace(recipe, code_version=definition.code_version)
    kept = [each for each in old.recipe.reads or () if each.kind in _SEEN_IN_A_RUN]
    kept = [surroundings.now(each) if each.kind is Kind.IMPORTED else each for each in kept]
    named = surroundings.recorded(surroundings.watch())[0]
    if old.recipe.reads is None and reads.is_effect(old):
        named.append(Read(Kind.WRITES, ""))
    unique = {each.place: each for each in (*named, *kept, *found, *reads.declared(recipe))}
    heads = [Input(argument="", slot=Slot(*json.loads(name))) for kind, name in unique if kind is Kind.HEAD]
    recipe = replace(
        recipe,
        reads=tuple(sorted(unique.values())),
        loaded=reads.loaded([*heads, *(each for each in old.recipe.loaded if each.argument)]),
        previous=old.recipe.previous,
        result=f"{old.artifact.checksum} {old.artifact.codec} {position}",
    )
    return replace(
        old,
        key=keys.operation_key(recipe),
        recipe=recipe,
        recipe_key=keys.recipe_key(recipe),
        code=definition.code_parts,
        stable_code=definition.stable_code,
        # Readers go on counting what they have counted.
        effect=old.effect or (f"{old.key} 0" if old.artifact.is_effect else None),
        repeatable=old.is_repeatable,
        replayable=True,
    )
