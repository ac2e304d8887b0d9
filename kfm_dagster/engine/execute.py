"""Run the asset's function, mask and encode its value, and make an operation of it."""

import platform
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from kfm_dagster.engine import configs, previous
from kfm_dagster.engine.admission import after_failed_canary, frozen, refuse_purged, retry_policy, why_stopped
from kfm_dagster.engine.branches import blocks, tables
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.encoding import at_once, encode
from kfm_dagster.engine.outputs import Output, previous_of, scratch_of
from kfm_dagster.engine.plan import Plan
from kfm_dagster.engine.reads import Reads, unwatched, ways_to_settle
from kfm_dagster.engine.source_copies import copies_of
from kfm_dagster.engine.step import Step
from kfm_dagster.engine.watched import RESTARTS, watched
from kfm_dagster.engine.work import Produced
from kfm_dagster.engine.writer import Writer
from kfm_dagster.ledger import history, slots
from kfm_dagster.model import clock, failpoints, keys
from kfm_dagster.model.errors import ArtifactDamaged, Blocked, Diverged
from kfm_dagster.model.journal import Began
from kfm_dagster.model.labels import combined
from kfm_dagster.model.reads import Kind
from kfm_dagster.model.records import Check, Input, Operation, Recipe, Slot
from kfm_dagster.model.retries import Retry
from kfm_dagster.store.codecs import Unreadable
from kfm_dagster.store.staged import Staged
from kfm_dagster.telemetry import tracing
from kfm_dagster.versioning.reads.watch import note

# The libraries that write each kind of artifact. Their versions can change bytes without changing data.
_WRITERS = ("pandas", "pyarrow", "polars", "geopandas", "numpy", "duckdb", "netCDF4")


@dataclass(frozen=True, slots=True)
class Computed:
    """An operation. `staged` holds its bytes unless the store has them already."""

    operation: Operation
    staged: Staged | None = None
    rebuilt: bool = False


def execute(outputs: Sequence[Output]) -> dict[Slot, Computed]:
    """Run the body of a plan. An optional output that it does not give is left out."""
    writer, lost = outputs[0].writer, outputs[0].plan.operation
    if lost and lost.artifact.is_effect and len(outputs) == 1:
        staged = writer.cleanup.enter_context(writer.engine.store.stage(None))
        return {writer.slot: Computed(lost, staged, rebuilt=True)}
    ran = run_body(outputs)
    return {each.plan.slot: _settled(each, ran[each.plan.slot]) for each in outputs if each.plan.slot in ran}


def _settled(output: Output, computed: Computed) -> Computed:
    """If the key is known and only the bytes were lost, they must come again."""
    writer, reads, work, plan = output.writer, output.decider.reads, output.work, output.plan
    lost, head = plan.operation, plan.head
    if lost:
        if not (artifact := computed.operation.artifact).same_content(lost.artifact):
            raise Diverged(
                f"The stored result of {plan.slot} is missing or damaged, and building it again gave "
                f"{artifact.checksum} instead of {lost.artifact.checksum}. Put the artifact back from a "
                f"backup, or accept a new result: {plan.slot.command('invalidate')} --reason REASON"
            )
        return Computed(lost, computed.staged, rebuilt=True)
    if head and not computed.operation.outputs and only_tools_differ(writer.engine, computed, head):
        checks = tuple(replace(each, checksum=head.artifact.checksum) for each in computed.operation.checks)
        computed = Computed(
            replace(computed.operation, artifact=head.artifact, tools=head.tools, checks=checks)
        )
    computed = replace(computed, operation=reads.with_lost_as_doubts(computed.operation))
    if doubts := reads.doubts(computed.operation.recipe.reads or ()):
        then = (
            "a step is blocked unless something else has changed"
            if reads.is_effect(computed.operation)
            else "every step runs it"
        )
        if not plan.volatile:
            work.warn(f"{plan.slot.dataset}: {unwatched(doubts)}. So {then}. {ways_to_settle(doubts)}")
    return _keyed(writer, reads, plan, computed, uncertain=plan.volatile or bool(doubts))


def run_body(
    outputs: Sequence[Output], recorded_config: Mapping[str, Any] | None = None
) -> dict[Slot, Computed]:
    """Journal that the body begins. Then body, mask, encode."""
    first = outputs[0]
    writer, reads, work, plan = first.writer, first.decider.reads, first.work, first.plan
    assert plan.recipe
    recipe, definition = plan.recipe, work.definition
    # A replay, or another output's need, runs a body that no plan has blocked.
    if (branch := writer.engine.branch) and (
        reason := blocks.why_body_is_blocked(branch, definition, *(each.plan.head for each in outputs))
    ):
        raise Blocked(f"{plan.slot} is blocked. {reason}")
    # The body may change what it reaches.
    code = definition.code_parts
    bases = {} if definition.plain else {each.plan.slot: _base(each) for each in outputs}
    if not first.begun:
        with writer.session.transaction(lazy=True):
            for each in outputs:
                begin(each)
    failpoints.reached("began")
    protection = combined(each.plan.protection(each.work.definition) for each in outputs)
    started, policy = time.perf_counter(), retry_policy(writer, work, protection)
    steps: list[Step] = []
    body = partial(_call, outputs, bases, recorded_config, steps)
    restarts = 0 if plan.volatile or work.replay else RESTARTS
    with tracing.span("kfm.body"):
        if definition.plain:
            produced = writer.retrying(policy, body)
        else:
            call = partial(watched, reads, recipe, body, bases=bases, restarts=restarts, failed=writer.read)
            produced, recipe = writer.retrying(policy, call)
    writer.read[:] = recipe.reads or ()
    # Only its first run may show that a body reads a database.
    if branch and (reason := tables.why_blocked(branch, writer.session, definition, recipe)):
        raise Blocked(f"{plan.slot} is blocked. {reason}")
    ran = _Ran(recipe, bases, steps[-1], time.perf_counter() - started, code, policy)
    failpoints.reached("body_ran")
    given = {definition.dataset: produced} if produced.outputs is None else produced.outputs
    computed = {
        each.plan.slot: _encoded(each, given[each.plan.slot.dataset], ran)
        for each in outputs
        if each.plan.slot.dataset in given
    }
    if produced.outputs is None:
        return computed
    made = tuple(sorted((slot.dataset, each.operation.artifact.checksum) for slot, each in computed.items()))
    # The body's own events are sent once, with the first output that changes.
    heads = {each.plan.slot: each.plan.state.artifact for each in outputs}
    emits = next(
        (slot for slot, each in computed.items() if not each.operation.artifact.same_content(heads[slot])),
        None,
    )
    for slot, result in computed.items():
        emitted = result.operation.emitted if slot == emits else ()
        computed[slot] = replace(result, operation=replace(result.operation, outputs=made, emitted=emitted))
    return computed


@dataclass(frozen=True, slots=True)
class _Ran:
    """What all the outputs of one call have in common. `recipe` is the first one's, with the reads."""

    recipe: Recipe
    bases: Mapping[Slot, Input | None]
    step: Step
    seconds: float
    code: Mapping[str, str]
    policy: Retry


def _base(output: Output) -> Input | None:
    plan, decider = output.plan, output.decider
    assert plan.recipe
    volatile = plan.volatile and not plan.operation
    return previous.base(decider.reads, decider.reader, plan.state, plan.head, plan.recipe, volatile=volatile)


def begin(output: Output) -> None:
    """Journal that the body begins, unless it may not."""
    writer, work, plan = output.writer, output.work, output.plan
    assert plan.recipe
    assert plan.key
    with writer.transaction() as state:
        if not work.replay:
            _admit(writer, plan)
        began = Began(
            attempt=writer.id,
            run=writer.run,
            key=plan.key,
            recipe=plan.recipe,
            protection=plan.protection(work.definition),
            replay=work.replay,
            effect=plan.head.artifact.is_effect if plan.head else work.definition.returns_nothing,
        )
        writer.engine.append(writer.session, writer.slot, state, began, work.definition.pipeline)


def _encoded(output: Output, produced: Produced, ran: _Ran) -> Computed:
    writer, work, plan, definition = output.writer, output.work, output.plan, output.work.definition
    assert plan.recipe
    assert plan.key
    step, seconds, code, policy = ran.step, ran.seconds, ran.code, ran.policy
    incremental = any(each.kind is Kind.PREVIOUS for each in ran.recipe.reads or ())
    recipe = replace(
        plan.recipe,
        reads=ran.recipe.reads,
        loaded=ran.recipe.loaded,
        previous=ran.bases[plan.slot] if incremental else None,
        result=ran.recipe.result,
    )
    staged = produced.staged
    assert staged
    artifact, checksum = staged.artifact, staged.artifact.checksum
    if produced.named_by_chance and plan.head and artifact.same_content(plan.head.artifact):
        artifact = plan.head.artifact
    operation = Operation(
        key=plan.key,
        event_key=keys.recipe_event_key(recipe),
        recipe=recipe,
        artifact=artifact,
        at=clock.now(),
        seed=step.seed,
        seconds=seconds,
        tools=_tools(),
        profile=staged.profile,
        config_file=writer.retrying(policy, partial(configs.keep, writer.engine, work.recorded_config)),
        metadata=produced.metadata,
        emitted=tuple(step.emitted),
        checks=tuple(
            Check(gate=name, checksum=checksum, verdict=each) for name, each in produced.verdicts.items()
        ),
        log_digest=produced.log_digest,
        code=code,
        replayable=not definition.plain,
        stable_code=definition.stable_code,
        effect=f"version {produced.data_version}" if produced.data_version and artifact.is_effect else None,
    )
    return Computed(operation, staged)


def keep(writer: Writer, policy: Retry, staged: Staged) -> None:
    """Put a new result's bytes in the store."""
    refuse_purged(writer.slot, slots.controls(writer.session), staged.artifact.checksum)
    with tracing.span("kfm.store"):
        writer.retrying(policy, lambda: writer.engine.store.keep(staged))
    failpoints.reached("artifact_stored")


def only_tools_differ(engine: Engine, computed: Computed, earlier: Operation) -> bool:
    """Whether other bytes hold the earlier operation's value, written by another release of a library."""
    new, old = computed.operation.artifact, earlier.artifact
    if not (computed.staged and new.codec == old.codec and new.checksum != old.checksum):
        return False
    tools = computed.operation.tools
    if any(tools.get(name, release) != release for name, release in earlier.tools.items()):
        from kfm_dagster.store.compare import same_value

        with suppress(ArtifactDamaged, Unreadable):
            return same_value(engine.load(old), computed.staged.load())
    return False


def _admit(writer: Writer, plan: Plan) -> None:
    controls, repair = slots.controls(writer.session), plan.repairs(writer.definition)
    if cause := why_stopped(writer.engine, writer.session, controls, writer.definition, repair=repair):
        raise frozen(plan.slot, cause)
    if refusal := after_failed_canary(writer):
        raise refusal
    if plan.operation:
        refuse_purged(plan.slot, controls, plan.operation.artifact.checksum)


def _call(
    outputs: Sequence[Output],
    bases: Mapping[Slot, Input | None],
    recorded_config: Mapping[str, Any] | None,
    steps: list[Step],
) -> Produced:
    writer, recipe = outputs[0].writer, outputs[0].plan.recipe
    assert recipe
    given = {"previous": previous_of([each.writer for each in outputs], bases), "scratch": scratch_of(writer)}
    steps.append(Step.of(recipe, **given, **copies_of(writer.engine, recipe.source, writer.cleanup)))
    with at_once(outputs):
        produced = encode(outputs, outputs[0].work.body(steps[-1], recipe.inputs, recorded_config))
    if given["previous"].was_asked_for:
        note(Kind.PREVIOUS, "")
    return produced


def _keyed(writer: Writer, reads: Reads, plan: Plan, computed: Computed, *, uncertain: bool) -> Computed:
    """Give a new result its key, which holds the result itself if the recipe and reads do not decide it."""
    operation, artifact = computed.operation, computed.operation.artifact
    recipe, content = operation.recipe, f"{artifact.checksum} {artifact.codec}"
    writes = any(each.kind is Kind.WRITES for each in recipe.reads or ())
    acts = artifact.is_effect or (reads.is_effect(operation) and (writes or not plan.volatile))
    if acts and reads.is_effect(operation):
        # Its probes may look at what it has just written.
        answers = {each.place: each for each in reads.answers(recipe, again=True)}
        recipe = replace(recipe, reads=tuple(answers.get(each.place, each) for each in recipe.reads or ()))
    # With the journal's position in it, a key is new.
    unique = f"{content} {plan.state.position}"
    # What it was made with is not in the recipe key.
    beside = [operation.identity] if operation.outputs else []
    content, bare = " ".join([content, *beside]), [] if uncertain or beside else [None]
    for result in (
        [unique] if acts or recipe.previous else [*bare, content, f"{content} {artifact.name}", unique]
    ):
        keyed = replace(recipe, result=result)
        key = keys.operation_key(keyed)
        known = history.operation(writer.session, key) if plan.state.position else None
        if known is None or (
            known.artifact == artifact and (known.recipe.reads is None) == (recipe.reads is None)
        ):
            break
    operation = replace(
        operation,
        key=key,
        recipe=keyed,
        recipe_key=keys.recipe_key(recipe),
        effect=operation.effect or (key if acts else None),
        repeatable=operation.replayable and not (uncertain or artifact.is_effect),
    )
    lost = known is not None and not writer.engine.store.intact(known.artifact)
    return Computed(operation, computed.staged, rebuilt=lost)


def _tools() -> dict[str, str]:
    loaded = {name: getattr(sys.modules[name], "__version__", "") for name in _WRITERS if name in sys.modules}
    return {"python": platform.python_version(), "kfm_dagster": _own_version(), **loaded}


@cache
def _own_version() -> str:
    return version("kfm-dagster")
