"""Deriving a head again from its record, and comparing. Nothing is published."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kfm_dagster.engine.stages.derive import Derived, derive, only_tools_differ
from kfm_dagster.engine.stages.inputs import envelope_label, inherited_today
from kfm_dagster.engine.stages.judge import explain, judge
from kfm_dagster.engine.stages.retrying import retry_policy
from kfm_dagster.engine.stages.turn import Turn
from kfm_dagster.engine.work import Result, Work
from kfm_dagster.model.errors import ArtifactDamaged, NotPublished
from kfm_dagster.model.journal import Replay
from kfm_dagster.model.labels import combined
from kfm_dagster.model.records import Check, Operation, Outcome, Verdict

REPLAY = "replay"
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?")


def replay(turn: Turn, work: Work) -> Result:
    head, original = turn.state.head, turn.head_operation
    if head is None or original is None:
        raise NotPublished(f"{turn.slot} has no published version to replay. Materialize it first.")
    recipe = original.recipe
    turn.set_recipe(recipe)
    turn.protection = combined([turn.protection, head.protection])
    turn.retry = retry_policy(turn, work)
    with turn.transaction():
        turn.begin(replay=True)
    turn.began = True

    derived = derive(turn, work, recipe, original.config)
    label = envelope_label(turn.session, recipe)
    flows = inherited_today(turn.session, work.definition, recipe)
    judgment = judge(turn.engine, work.definition, turn.state, original, flows, label)
    turn.validated = judgment.validated
    divergences, notes = _compare(turn, derived, original)
    record = Replay(
        original_checksum=original.artifact.checksum,
        replay_checksum=derived.operation.artifact.checksum,
        reason="The run is tagged kfm/replay.",
        divergences=divergences,
        notes=notes,
        care_label_changed=turn.tightened or judgment.ruling.protection != head.protection,
    )
    if divergences:
        outcome = Outcome.DIVERGED
        reason = (
            f"The replay of {turn.slot} diverged: {'; '.join(divergences)}. Likely cause: "
            f"{_cause(work, derived.operation, original)}. The published version is untouched."
        )
    else:
        outcome = Outcome.REPLAYED
        reason = "; ".join(["The replay gave the published result again", *notes]) + "."
    check = Check(gate=REPLAY, checksum=original.artifact.checksum, verdict=Verdict(not divergences, reason))
    if not divergences and judgment.refusal is Outcome.REJECTED:
        outcome, reason = Outcome.REJECTED, explain(turn.slot, judgment, of_head=True)
    result = turn.end(replace(turn.settled(outcome, reason), replay=record, checks=judgment.checks))
    return replace(result, checks=(*result.checks, check))


def _compare(turn: Turn, derived: Derived, original: Operation) -> tuple[tuple[str, ...], tuple[str, ...]]:
    new, divergences, notes = derived.operation, [], []
    if only_tools_differ(turn, derived, original):
        notes.append("a library's release changed the bytes but not the values")
    elif not new.artifact.same_content(original.artifact):
        found: tuple[str, ...] = ()
        with suppress(ArtifactDamaged):
            assert derived.staged
            from kfm_dagster.store.compare import differences

            found = differences(turn.engine.load(original.artifact), derived.staged.load())
        divergences += [each.rstrip(".") for each in found] or ["the checksums differ"]
    then, now = timeless(original.metadata), timeless(new.metadata)
    if names := sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
        divergences.append(f"metadata {', '.join(names)} differs")
    events = [[(each.name, timeless(each.payload)) for each in one.emitted] for one in (original, new)]
    if events[0] != events[1]:
        divergences.append("the emitted events differ")
    if new.log_digest != original.log_digest:
        notes.append("the body's log messages differ")
    return tuple(divergences), tuple(notes)


def timeless(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: timeless(item) for name, item in value.items() if not _names_a_time(name)}
    if isinstance(value, list):
        return [timeless(item) for item in value]
    return _TIMESTAMP.sub("", value) if isinstance(value, str) else value


def _names_a_time(name: str) -> bool:
    return name.lower().endswith(("timestamp", "_at"))


def _cause(work: Work, new: Operation, original: Operation) -> str:
    if not original.replayable:
        return "a plain asset runs on today's inputs and code, which may have changed"
    if work.definition.code_version != original.recipe.code_version:
        return "the code changed"
    if work.definition.mask_settings != original.recipe.mask:
        return "the mask changed"
    tools = [
        f"{name} {release} is now {new.tools[name]}"
        for name, release in original.tools.items()
        if new.tools.get(name, release) != release
    ]
    if tools:
        return f"tool versions changed ({', '.join(tools)})"
    return "neither the code nor the tools changed, so the body is not deterministic"
