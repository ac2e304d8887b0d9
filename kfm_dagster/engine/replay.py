"""Deriving a head again from its record, and comparing. Nothing is published."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kfm_dagster.engine import configs
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.evaluate import evaluate, explain
from kfm_dagster.engine.execute import Computed, only_tools_differ, run_body
from kfm_dagster.engine.inputs import origin_today
from kfm_dagster.engine.outputs import Output
from kfm_dagster.engine.plan import Action, Plan
from kfm_dagster.engine.reads import Reads
from kfm_dagster.engine.work import Result, Work
from kfm_dagster.engine.writer import Writer, head_operation
from kfm_dagster.model.changes import code_change
from kfm_dagster.model.errors import ArtifactDamaged, Diverged, NotPublished
from kfm_dagster.model.journal import Replay
from kfm_dagster.model.names import listed
from kfm_dagster.model.reads import FOUND, UNWATCHED
from kfm_dagster.model.records import Check, Operation, Outcome, Verdict
from kfm_dagster.model.state import SlotState
from kfm_dagster.store.codecs import Unreadable

REPLAY = "replay"
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?")


def plan_replay(writer: Writer, state: SlotState, *, tightens: bool) -> Plan:
    """Run the head's own recipe, whatever has changed since."""
    head = head_operation(writer.session, state)
    if head is None:
        return Plan(slot=writer.slot, action=Action.RUN, state=state)
    return Plan(
        slot=writer.slot,
        action=Action.CURRENT if head.artifact.is_effect and not writer.definition.plain else Action.RUN,
        tightens=tightens,
        state=state,
        head=head,
        recipe=head.recipe,
        key=head.key,
    )


def replay(outputs: Sequence[Output]) -> list[Result]:
    if not any(each.plan.head for each in outputs):
        raise NotPublished(
            f"{outputs[0].plan.slot} has no published version to replay. Materialize it first."
        )
    if not all(each.plan.runs_body for each in outputs):
        reason = "It returns nothing, so there is nothing to compare. A replay would repeat its effect."
        return [
            each.writer.end(replace(each.plan, action=Action.CURRENT), Outcome.DUPLICATE, reason)
            for each in outputs
        ]
    # An optional output that the last run left out is from an earlier one.
    last = max((each.plan.head for each in outputs if each.plan.head), key=lambda each: each.at)
    together = [each for each in outputs if each.plan.head and each.plan.head.outputs == last.outputs]
    computed = run_body(together, configs.of(outputs[0].writer.engine, last))
    if missing := [each.plan.slot for each in together if each.plan.slot not in computed]:
        raise Diverged(
            f"The replay gave no result for {listed(missing)}. The published version is untouched."
        )
    earlier = "The body's last run left it out, so it was not replayed."
    return [
        _judged(each, computed[each.plan.slot])
        if each.plan.slot in computed
        else each.writer.end(replace(each.plan, action=Action.CURRENT), Outcome.DUPLICATE, earlier)
        for each in outputs
    ]


def _judged(output: Output, computed: Computed) -> Result:
    writer, decider, work, plan = output.writer, output.decider, output.work, output.plan
    engine, head, original = writer.engine, plan.state.head, plan.head
    assert head
    assert original
    origin = origin_today(decider.reader, work.definition, original.recipe)
    evaluation = evaluate(writer.terms, plan.state, original, origin)
    divergences, notes = _compare(engine, computed, original, work.definition.ignore_fields)
    record = Replay(
        original_checksum=original.artifact.checksum,
        replay_checksum=computed.operation.artifact.checksum,
        reason="The run is tagged kfm/replay.",
        divergences=divergences,
        notes=notes,
        reads=computed.operation.recipe.reads or (),
        care_label_changed=plan.tightens or evaluation.ruling.protection != head.protection,
    )
    if divergences:
        outcome = Outcome.DIVERGED
        reason = (
            f"The replay of {plan.slot} diverged: {'; '.join(divergences)}. Likely cause: "
            f"{_cause(decider.reads, work, computed.operation, original)}. "
            "The published version is untouched."
        )
    else:
        outcome = Outcome.REPLAYED
        reason = "; ".join(["The replay gave the published result again", *notes]) + "."
    check = Check(gate=REPLAY, checksum=original.artifact.checksum, verdict=Verdict(not divergences, reason))
    if not divergences and evaluation.refusal is Outcome.REJECTED:
        outcome, reason = Outcome.REJECTED, explain(plan.slot, evaluation, of_head=True)
    event = replace(writer.settled(plan, outcome, reason), replay=record, checks=evaluation.checks)
    result = writer.end(plan, outcome, reason, event, evaluation=evaluation)
    return replace(result, checks=(*result.checks, check))


def _compare(
    engine: Engine, computed: Computed, original: Operation, ignore: Sequence[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    new, divergences, notes = computed.operation, [], []
    if only_tools_differ(engine, computed, original):
        notes.append("a library's release changed the bytes but not the values")
    elif not new.artifact.same_content(original.artifact):
        found, note = _compare_values(engine, computed, original, ignore)
        divergences += found
        notes += [note] if note else []
    then, now = timeless(original.metadata), timeless(new.metadata)
    if names := sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
        divergences.append(f"metadata {', '.join(names)} differs")
    events = [[(each.name, timeless(each.payload)) for each in one.emitted] for one in (original, new)]
    # Of several outputs, only the first that changed has them.
    if events[0] != events[1] and not original.outputs:
        divergences.append("the emitted events differ")
    if new.log_digest != original.log_digest:
        notes.append("the body's log messages differ")
    return tuple(divergences), tuple(notes)


def _compare_values(
    engine: Engine, computed: Computed, original: Operation, ignore: Sequence[str]
) -> tuple[list[str], str | None]:
    """How the values behind two checksums differ, or else why the checksums may."""
    from kfm_dagster.store.compare import compare

    assert computed.staged
    with suppress(ArtifactDamaged, Unreadable):
        found = compare(engine.load(original.artifact), computed.staged.load(), ignore)
        if found.differences:
            return [each.rstrip(".") for each in found.differences], None
        if found.ignored:
            return [], f"it differs only in what ignore_fields leaves out ({', '.join(found.ignored)})"
        if original.artifact.codec == computed.staged.artifact.codec == "pickle":
            return [], "the pickles differ, and the objects in them do not"
    return ["the checksums differ"], None


def timeless(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: timeless(item) for name, item in value.items() if not _names_a_time(name)}
    if isinstance(value, list):
        return [timeless(item) for item in value]
    return _TIMESTAMP.sub("", value) if isinstance(value, str) else value


def _names_a_time(name: str) -> bool:
    return name.lower().endswith(("timestamp", "_at"))


def _cause(reads: Reads, work: Work, new: Operation, original: Operation) -> str:
    if not original.replayable:
        return "a plain asset runs on today's inputs and code, which may have changed"
    if work.definition.code_version != original.recipe.code_version:
        return code_change(original.code, new.code)
    if work.definition.mask_settings != original.recipe.mask:
        return "the mask changed"
    now = {each.place: each for each in new.recipe.reads or ()}
    changed = [
        (each, now[each.place]) for each in original.recipe.reads or () if now.get(each.place, each) != each
    ]
    if changed:
        return listed(reads.in_words(original, changed))
    if doubts := [each for each in now.values() if each.kind in UNWATCHED]:
        return f"the body is not deterministic, since it reads {listed(doubts)}"
    if original.recipe.reads is None and (found := [each for each in now.values() if each.kind in FOUND]):
        return f"it reads {listed(found)}, of which the published result has no record"
    tools = [
        f"{name} {release} is now {new.tools[name]}"
        for name, release in original.tools.items()
        if new.tools.get(name, release) != release
    ]
    if tools:
        return f"tool versions changed ({', '.join(tools)})"
    return "neither the code nor the tools changed, so the body is not deterministic" + (
        ". If those fields do not matter, name them in ignore_fields="
        if original.artifact.codec in ("pickle", "tagged", "bundle", "xarray")
        else ""
    )
