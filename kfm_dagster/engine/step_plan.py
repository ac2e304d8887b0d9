"""Plan a slot under its lock: read its inputs and source, and apply any stricter label."""

from collections.abc import Sequence
from dataclasses import replace

from kfm_dagster.engine import fetching, snapshots
from kfm_dagster.engine.admission import retry_policy
from kfm_dagster.engine.inputs import inherited, read_inputs
from kfm_dagster.engine.plan import Decider, Plan
from kfm_dagster.engine.replay import plan_replay
from kfm_dagster.engine.tighten import tighten
from kfm_dagster.engine.work import Work
from kfm_dagster.engine.writer import Writer, head_operation
from kfm_dagster.ledger import revisions
from kfm_dagster.model import clock, keys
from kfm_dagster.model.errors import (
    Blocked,
)
from kfm_dagster.model.journal import Decided
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.records import Operation, Revision
from kfm_dagster.model.state import SlotState


def plan_step(
    writer: Writer,
    decider: Decider,
    work: Work,
    locked: SlotState,
    *,
    listed: Sequence[Revision] | Exception,
    fetch: fetching.Fetching,
    head: Operation | None,
    relabelled: bool,
) -> Plan:
    """Read what the slot depends on, and plan it. A stricter label comes before anything that can fail.

    `listed` is the source's files, or why they could not be listed. `head` may spare a look-up.
    `relabelled` is true if the step has changed the slot by applying its declaration.
    """
    session, definition, upstreams = writer.session, work.definition, work.upstreams()
    inputs = read_inputs(session, upstreams)
    if head is None or locked.head is None or head.key != locked.head.key:
        head = head_operation(session, locked)
    loaded = decider.reads.loaded(head.recipe.loaded if head else ())
    state = tighten(writer, locked, inherited([*inputs, *loaded]), None)
    if erased := writer.terms.why_erased(work.slot):
        raise Blocked(f"{work.slot} is blocked. {erased}")
    if combined([definition.protection, inherited([*inputs, *loaded])]).sovereignty:
        writer.lock_dataset()
        inputs = read_inputs(session, upstreams)
    if work.replay:
        return plan_replay(writer, state, tightens=relabelled or state.sequence != locked.sequence)
    if isinstance(listed, Exception):
        raise listed

    source = warning = None
    if definition.source:
        kind = writer.engine.anchored(definition.source)
        latest = snapshots.choose(kind, work.slot, revisions.of_slot(session, work.slot), listed)
        source = work.in_turn(latest)
        for label in filter(None, dict.fromkeys([latest.care_label, source.care_label])):
            state = tighten(writer, state, inherited(inputs), label)
        protection = combined([definition.protection, inherited(inputs), Protection(source.care_label)])
        source, warning = snapshots.snapshot(
            writer, retry_policy(writer, work, protection), kind, source, listed
        )
    if work.fetch:
        policy = retry_policy(writer, work, combined([definition.protection, inherited(inputs)]))
        source = fetch.snapshot(writer, policy) or fetching.last(state, head)
    if work.force and work.force not in state.forced:
        who, reason = f"run {work.force}", "The run is tagged kfm/force."
        state = writer.append(
            Decided(action="invalidate", who=who, reason=reason, at=clock.now(), subject=work.force)
        )

    recipe = definition.recipe(work.slot, state, keys.config_digests(work.config), source, inputs)
    volatile, tightens = definition.is_volatile(upstreams), relabelled or state.sequence != locked.sequence
    if warning:
        work.warn(warning)
    return replace(decider.decide(state, head, recipe, volatile=volatile, tightens=tightens), warning=warning)
