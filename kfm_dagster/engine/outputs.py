"""The outputs of one body, which are locked, run, refused and published together. Most bodies have one."""

import shutil
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kfm_dagster.engine import previous
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.evaluate import Evaluation
from kfm_dagster.engine.plan import Action, Block, Decider, Plan
from kfm_dagster.engine.reads import SIBLING
from kfm_dagster.engine.step import Later
from kfm_dagster.engine.work import Work
from kfm_dagster.engine.writer import Writer
from kfm_dagster.model import keys
from kfm_dagster.model.errors import InputsMoved
from kfm_dagster.model.records import Check, Input, Outcome, Recipe, Slot, Verdict
from kfm_dagster.model.state import OUTPUTS, SlotState
from kfm_dagster.store.copies import make_scratch_folder

# A step that meets one of these goes no further.
STOPS = (Block.DOUBT, Block.INPUT, Block.EARLIER)


@dataclass(frozen=True, slots=True)
class Output:
    """One slot, locked and planned. If it has `begun`, the journal says already that its body runs."""

    writer: Writer
    decider: Decider
    work: Work
    plan: Plan
    begun: bool = False


def writers_of(writer: Writer, definitions: Sequence[Definition]) -> list[Writer]:
    """A writer for each output. They share the connection and its locks."""
    writer = replace(writer, sharing=len(definitions)) if definitions[1:] else writer
    return [
        replace(writer, definition=each, slot=Slot(each.dataset, writer.slot.partition), id=str(uuid.uuid4()))
        for each in definitions
    ]


def lock(writers: Sequence[Writer]) -> list[tuple[Writer, SlotState]]:
    first, *others = writers
    return [first.lock(*(each.slot for each in others)), *(each.fenced() for each in others)]


def agreed(outputs: Sequence[Output]) -> Sequence[Output]:
    """Stored results stand only if one run of the body gave them all. If not, it runs for all of them."""
    plans = [each.plan for each in outputs]
    if len(outputs) == 1 or outputs[0].work.replay or any(each.blocked_by in STOPS for each in plans):
        return outputs
    if len({_given(each.recipe) for each in plans if each.recipe}) > 1:
        raise InputsMoved(f"The source or inputs of {plans[0].slot} changed while it was planned.")
    known = [each.operation for each in plans if each.operation]
    stored = tuple(sorted((each.recipe.slot.dataset, each.artifact.checksum) for each in known))
    whole = len(known) == len(plans) and all(each.outputs == stored for each in known)
    if whole and not any(each.runs_body for each in plans):
        return outputs
    return [replace(each, plan=_with_body(each.plan, lost=whole)) for each in outputs]


def _given(recipe: Recipe) -> object:
    content = recipe.source and keys.source_content(recipe.source)
    return content, tuple((each.slot, keys.input_content(each)) for each in recipe.inputs)


def _with_body(plan: Plan, *, lost: bool) -> Plan:
    assert plan.recipe
    if lost or (plan.runs_body and plan.operation is None):
        return plan if plan.runs_body else replace(plan, action=Action.RUN)
    recipe = replace(plan.recipe, reads=None, loaded=(), previous=None, result=None)
    return replace(
        plan,
        action=Action.RUN,
        blocked_by=None,
        recipe=recipe,
        key=keys.operation_key(recipe),
        changes=plan.changes or ("another output needed the body",),
        operation=None,
        evaluation=None,
    )


def built_on(recipe: Recipe, definition: Definition, evaluated: Mapping[Slot, Evaluation]) -> Recipe:
    """The recipe with the other outputs that it is said to be built on, whose protection it inherits."""
    siblings = [
        Input(
            argument=SIBLING,
            slot=slot,
            version=each.operation.artifact.checksum,
            artifact=each.operation.artifact,
            key=each.operation.key,
            protection=each.ruling.protection,
        )
        for slot, each in evaluated.items()
        if slot.dataset in definition.built_on
    ]
    others = (each for each in recipe.loaded if each.argument != SIBLING)
    return replace(recipe, loaded=(*others, *siblings)) if siblings else recipe


def refused_together(evaluated: Mapping[Slot, Evaluation]) -> dict[Slot, Evaluation]:
    """If one new result is held or rejected, so are the others."""
    refused = sorted((each.refusal is Outcome.HELD, slot) for slot, each in evaluated.items() if each.refusal)
    found = dict(evaluated)
    for held, cause in refused[:1]:
        said = f"it is made with {cause}, which is {'held' if held else 'rejected'} ({found[cause].failures})"
        verdict = Verdict(False, said, "hold" if held else "reject")
        for slot, each in evaluated.items():
            if each.refusal is not evaluated[cause].refusal:
                check = Check(gate=OUTPUTS, checksum=each.operation.artifact.checksum, verdict=verdict)
                found[slot] = replace(each, checks=(*each.checks, check))
    return found


def previous_of(writers: Sequence[Writer], bases: Mapping[Slot, Input | None]) -> Any:
    """What `step.previous` gives."""

    def load() -> Any:
        values = {
            each.definition.output: previous.load(each.engine, base) if (base := bases[each.slot]) else None
            for each in writers
        }
        return values.get("", values) if any(bases.values()) else None

    return Later(load)


def scratch_of(writer: Writer) -> Any:
    """What `step.scratch` gives."""

    def make() -> Path:
        folder = make_scratch_folder((writer.engine.home / "scratch").absolute())
        writer.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    return Later(make)
