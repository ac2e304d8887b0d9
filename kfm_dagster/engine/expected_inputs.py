"""A slot's inputs as they will be, once the slots that are planned before it have run."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

from kfm_dagster.engine.inputs import why_waiting, with_effect
from kfm_dagster.engine.plan import Block, Plan
from kfm_dagster.engine.work import Upstream
from kfm_dagster.model.labels import combined
from kfm_dagster.model.records import Input, Slot
from kfm_dagster.model.shared_lists import once_for_each_list
from kfm_dagster.model.state import SlotState


@dataclass(frozen=True, slots=True)
class Requirement:
    """The slots of one input. All must exist if it takes the `whole`, and otherwise one.

    If it is `optional`, a step can run without them, though nobody should start one unasked.
    """

    slots: Sequence[Slot]
    whole: bool
    optional: bool


@dataclass(frozen=True, slots=True, eq=False)
class Dependencies:
    """Slots that have the same should be given one object, since the planner works on each object once."""

    upstreams: Sequence[Upstream] = ()
    requirements: Sequence[Requirement] = ()


@dataclass(frozen=True, slots=True)
class Unmet:
    """A requirement's `first` slot that will have no version, and whether `none` of them will have one."""

    first: Slot
    none: bool
    optional: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpectedInputs:
    """The inputs `now`, and `then`, once those that come `before` have run."""

    now: tuple[Input, ...]
    then: tuple[Input, ...]
    before: tuple[Slot, ...]
    # Those in the slot's own dataset.
    own: tuple[Slot, ...]
    # Those whose bytes only their runs will show, the first of them, and what leaves them out of a list.
    unknown: frozenset[Slot]
    first_unknown: Slot | None
    without_unknown: Callable[[Sequence[Input]], tuple[Input, ...]]
    # Whether the step of one of them `fails`, and why the slot's own cannot start, even then.
    fails: bool
    obstacle: str | None
    unmet: tuple[Unmet, ...]
    any_present: bool


def expected_inputs(
    dataset: str, dependencies: Dependencies, today: Mapping[Upstream, Input], expected: Mapping[Slot, Plan]
) -> ExpectedInputs:
    upstreams = dependencies.upstreams
    now = tuple(today[each] for each in upstreams)
    before = {each.slot: expected[each.slot] for each in now if each.slot in expected}
    then = tuple(_as_expected(up, each, before.get(up.slot)) for up, each in zip(upstreams, now, strict=True))
    unknown = {
        slot for slot, each in before.items() if not (_gives_known_bytes(each) or _gives_nothing(each))
    }
    if failing := next((each.slot for each in before.values() if _fails(each)), None):
        obstacle: str | None = f"Its input {failing} is blocked. See: {failing.command('plan')}"
    else:
        obstacle = why_waiting([each for each in then if each.required and each.slot not in unknown])
    present, unmet = {each.slot for each in then if each.version} | unknown, []
    for needed in dependencies.requirements:
        missing = [each for each in needed.slots if each not in present]
        if missing and ((none := len(missing) == len(needed.slots)) or needed.whole):
            unmet.append(Unmet(missing[0], none, needed.optional))
    return ExpectedInputs(
        now=now,
        then=then,
        before=tuple(before),
        own=tuple(each.slot for each in upstreams if each.slot.dataset == dataset),
        unknown=frozenset(unknown),
        first_unknown=min(unknown, default=None),
        without_unknown=once_for_each_list(partial(_without, unknown)) if unknown else tuple,
        fails=failing is not None,
        obstacle=obstacle,
        unmet=tuple(unmet),
        any_present=bool(present),
    )


def _without(left_out: Set[Slot], inputs: Sequence[Input]) -> tuple[Input, ...]:
    return tuple(each for each in inputs if each.slot not in left_out)


def _fails(plan: Plan) -> bool:
    """Whether the slot's step would fail. After a rollback it ends well, on the head that stays."""
    return plan.blocked_by not in (None, Block.ROLLBACK)


def _gives_known_bytes(plan: Plan) -> bool:
    return plan.operation is not None and not _fails(plan)


def _gives_nothing(plan: Plan) -> bool:
    """Whether the body gave no result last time, and nothing has changed since."""
    return plan.last is not None and plan.last.no_result and not plan.due and not plan.blocked_by


def _as_expected(upstream: Upstream, now: Input, plan: Plan | None) -> Input:
    """The input as it will be once a plan that gives known bytes has been carried out."""
    if plan is None:
        return now
    if plan.copies and not _fails(plan):
        now = replace(now, unfinished=False)
    if plan.operation is None or plan.blocked_by:
        return replace(now, rejected=now.rejected and bool(plan.blocked_by))
    operation, now = plan.operation, replace(now, rejected=False)
    protection = (
        combined([upstream.protection, plan.evaluation.ruling.protection])
        if plan.evaluation
        else now.protection
    )
    if not upstream.in_ledger or now.key == operation.key:
        return replace(now, protection=protection)
    then = replace(
        now, version=operation.artifact.checksum, artifact=operation.artifact, key=operation.key, effect=None
    )
    return with_effect(replace(then, protection=protection), operation, SlotState())
