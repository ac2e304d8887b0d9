"""A slot's inputs as they will be, once the slots that are planned before it have run."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial

from kfm_dagster.engine.definition import Upstream
from kfm_dagster.engine.inputs import read_inputs, why_waiting, with_effect
from kfm_dagster.engine.plan import Block, Plan
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.labels import combined
from kfm_dagster.model.records import Input, Slot
from kfm_dagster.model.shared_lists import Joined, joined, once_for_each_list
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
    # Where a long list stands beside others, each edge's own. So slots can share the long one alone.
    parts: Sequence["Dependencies"] = ()

    @classmethod
    def together(cls, edges: Sequence["Dependencies"]) -> "Dependencies":
        upstreams = joined(tuple(each.upstreams) for each in edges)
        requirements = [one for each in edges for one in each.requirements]
        return cls(upstreams, requirements, edges if isinstance(upstreams, Joined) else ())


@dataclass(frozen=True, slots=True)
class Unmet:
    """A requirement's `first` slot that will have no version, and whether `none` of them will have one."""

    first: Slot
    none: bool
    optional: bool


@dataclass(frozen=True, kw_only=True)
class ExpectedInputs:
    """The inputs `now`, and `then`, once those that come `before` have run."""

    now: tuple[Input, ...]
    then: tuple[Input, ...]
    before: tuple[Slot, ...]
    # Those in the slot's own dataset.
    own: tuple[Slot, ...]
    # In order: those whose bytes only their runs will show.
    unknown: tuple[Slot, ...]
    # The first whose step would fail, and the others that nothing is built without.
    failing: Slot | None
    required: tuple[Input, ...]
    unmet: tuple[Unmet, ...]
    any_present: bool

    @property
    def obstacle(self) -> str | None:
        """Why the slot's step cannot start, even then."""
        if self.failing:
            return f"Its input {self.failing} is blocked. See: {self.failing.command('plan')}"
        return why_waiting(self.required) if self.required else None

    @cached_property
    def without_unknown(self) -> Callable[[Sequence[Input]], tuple[Input, ...]]:
        return once_for_each_list(partial(_without, set(self.unknown)), joined)


class Expecting:
    """For one dataset's slots. While those are planned, nothing new is expected of any other dataset."""

    def __init__(self, session: Session, dataset: str, of_slots: Iterable[Dependencies]) -> None:
        parts = {part for each in set(of_slots) for part in each.parts or [each]}
        upstreams = list({each for part in parts for each in part.upstreams})
        self._today = dict(zip(upstreams, read_inputs(session, upstreams), strict=True))
        self._dataset, self._shared = dataset, dict[Dependencies, ExpectedInputs]()

    def inputs(self, dependencies: Dependencies, expected: Mapping[Slot, Plan]) -> ExpectedInputs:
        if found := self._shared.get(dependencies):
            return found
        parts = [self.inputs(each, expected) for each in dependencies.parts]
        found = _together(parts) if parts else self._worked_out(dependencies, expected)
        if not found.own:
            self._shared[dependencies] = found
        return found

    def _worked_out(self, dependencies: Dependencies, expected: Mapping[Slot, Plan]) -> ExpectedInputs:
        upstreams = dependencies.upstreams
        now = tuple(self._today[each] for each in upstreams)
        before = {each.slot: expected[each.slot] for each in now if each.slot in expected}
        then = tuple(
            _as_expected(up, each, before.get(up.slot)) for up, each in zip(upstreams, now, strict=True)
        )
        unknown = {
            slot for slot, each in before.items() if not (_gives_known_bytes(each) or _gives_nothing(each))
        }
        present, unmet = {each.slot for each in then if each.version} | unknown, []
        for needed in dependencies.requirements:
            missing = [each for each in needed.slots if each not in present]
            if missing and ((none := len(missing) == len(needed.slots)) or needed.whole):
                unmet.append(Unmet(missing[0], none, needed.optional))
        return ExpectedInputs(
            now=now,
            then=then if before else now,
            before=tuple(before),
            own=tuple(each.slot for each in upstreams if each.slot.dataset == self._dataset),
            unknown=tuple(sorted(unknown)),
            failing=next((slot for slot, each in before.items() if _fails(each)), None),
            required=tuple(each for each in then if each.required and each.slot not in unknown),
            unmet=tuple(unmet),
            any_present=bool(present),
        )


def _together(parts: Sequence[ExpectedInputs]) -> ExpectedInputs:
    before, unknown = ([each.before for each in parts], [each.unknown for each in parts])
    # One slot may be an input twice.
    several = sum(map(bool, before)) > 1
    return ExpectedInputs(
        now=joined(each.now for each in parts),
        then=joined(each.then for each in parts),
        before=tuple(dict.fromkeys(joined(before))) if several else joined(before),
        own=joined(each.own for each in parts),
        unknown=tuple(sorted(dict.fromkeys(joined(unknown)))) if several else joined(unknown),
        failing=next((each.failing for each in parts if each.failing), None),
        required=joined(each.required for each in parts),
        unmet=joined(each.unmet for each in parts),
        any_present=any(each.any_present for each in parts),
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
