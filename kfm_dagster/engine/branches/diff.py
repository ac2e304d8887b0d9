"""How a branch's results differ from production's heads. Protected data gets counts, and nothing else."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Literal

from kfm_dagster.engine.branches import own
from kfm_dagster.engine.branches.engine import BranchEngine
from kfm_dagster.engine.branches.results import with_ancestors
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.plan import Action, Block, Plan
from kfm_dagster.ledger import attempts, history, slots
from kfm_dagster.model.errors import ArtifactDamaged, UsageError
from kfm_dagster.model.labels import Label, Protection, combined
from kfm_dagster.model.records import Check, Operation, Outcome, Slot
from kfm_dagster.model.rules import Rules
from kfm_dagster.model.state import APPROVAL, SlotState
from kfm_dagster.sources.order import natural
from kfm_dagster.store.codecs import Unreadable
from kfm_dagster.store.compare import differences
from kfm_dagster.store.row_changes import row_changes
from kfm_dagster.store.tables import collected

Change = Literal["added", "changed", "removed", "unchanged", "failed", "stale", "untried"]
CHANGES: tuple[Change, ...] = ("added", "changed", "removed", "unchanged", "failed", "stale", "untried")
_KEYS_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Rows:
    added: int = 0
    removed: int = 0
    changed: int = 0


@dataclass(frozen=True, slots=True)
class Column:
    """A change of the schema. An added column has no `old` type, and a removed one no `new` one."""

    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class PartitionDiff:
    """`refused` says that it is held or rejected. `keys` has those of a few rows of each kind."""

    partition: str | None
    change: Change
    refused: Outcome | None = None
    rows: Rows | None = None
    schema: tuple[Column, ...] = ()
    matched_by: tuple[str, ...] = ()
    changed_columns: Mapping[str, int] | None = None
    keys: Mapping[str, list[list[str]]] | None = None
    differences: tuple[str, ...] = ()
    # False if either side's bytes are lost, or cannot be loaded.
    compared: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class GateDiff:
    """In how many of the branch's partitions a gate gave each verdict, and failed in production."""

    gate: str
    passed: int
    warned: int
    held: int
    rejected: int
    failed_in_production: int
    # By partition.
    messages: tuple[tuple[str | None, str], ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class DatasetDiff:
    """With `counts_only`, there is no `schema`, no `details` and no gate's message."""

    dataset: str
    counts_only: bool
    partitions: Mapping[Change, int]
    rows: Rows | None
    # The numbers of columns that were added, removed and given another type.
    columns: Rows
    not_compared: int
    # Production's label and the branch's, where those differ.
    labels: tuple[tuple[Label | None, Label | None], ...]
    schema: tuple[Column, ...]
    gates: tuple[GateDiff, ...]
    details: tuple[PartitionDiff, ...]


@dataclass(frozen=True, slots=True)
class _Side:
    """A slot in one ledger, with the result that stands for it there."""

    state: SlotState
    operation: Operation | None

    @property
    def protection(self) -> Protection:
        state = self.state
        return combined(each.protection for each in (state.latest, state.waiting, *state.marks) if each)

    @property
    def label(self) -> Label | None:
        standing = self.state.waiting or self.state.latest
        return standing.protection.label if standing else None

    @property
    def is_public(self) -> bool:
        """A gate may have rejected a result just because it shows too much."""
        return self.protection.label is Label.PUBLIC and not (self.state.waiting or self.state.fails_gates)

    @property
    def is_protected(self) -> bool:
        waiting = self.state.waiting
        held = waiting and (waiting.grounds or waiting.outcome is Outcome.HELD)
        return bool(held or (self.operation and self.operation.recipe.mask) or _protects(self.protection))


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """`key` names the columns that match rows. `partition` narrows it to one.

    `plans` are the branch's, upstream first.
    """

    branch: BranchEngine
    definitions: Mapping[str, Definition]
    plans: Sequence[Plan]
    key: Sequence[str] = ()
    partition: str | None = None

    def datasets(self, only: str | None = None) -> list[DatasetDiff]:
        """Those in which the branch has a result of its own, or could get none. They come upstream first."""
        with self.branch.session() as session:
            known, touched = slots.datasets(session), set(own.slots(session))
        unbuilt: dict[str, dict[Slot, Change]] = {}
        for slot, change in _unbuilt(self.plans, touched):
            if self.partition in (None, slot.partition):
                unbuilt.setdefault(slot.dataset, {})[slot] = change
        names = {each for each in (*known, *unbuilt) if only in (None, each)}
        ordered = [
            *(each for each in self.definitions if each in names),
            *sorted(names - self.definitions.keys()),
        ]
        return [found for each in ordered if (found := self._dataset(each, touched, unbuilt.get(each, {})))]

    def _dataset(
        self, dataset: str, touched: Set[Slot], unbuilt: Mapping[Slot, Change]
    ) -> DatasetDiff | None:
        ours, failed, ancestors = self._on_branch(dataset, touched)
        lacking: dict[Slot, Change] = {**unbuilt, **dict.fromkeys(failed, "failed")}
        if not (wanted := sorted({*ours, *lacking}, key=lambda each: natural(each.partition))):
            return None
        with self.branch.production_session() as session:
            states, heads = slots.states(session, dataset), history.head_operations(session, wanted)
            theirs = {slot: _Side(states.get(slot, SlotState()), heads.get(slot)) for slot in wanted}
        # A dataset that came with one push and went with another is no change.
        if all(each.state.retired for each in ours.values()) and not (
            lacking or any(each.operation for each in theirs.values())
        ):
            return None
        built = {slot: each for slot, each in ours.items() if slot not in lacking and each.operation}
        labels = ((theirs[slot].label, each.label) for slot, each in built.items() if theirs[slot].operation)
        hidden = any(each.is_protected for each in (*ours.values(), *theirs.values()))
        hidden = hidden or self._is_protected_today(dataset, ancestors)
        is_new = not any(each.head for each in states.values())
        details = [
            PartitionDiff(partition=slot.partition or None, change=lacking[slot])
            if slot in lacking
            else self._partition(slot, theirs[slot], ours[slot], hidden=hidden, is_new=is_new)
            for slot in wanted
        ]
        schema = tuple(dict.fromkeys(column for each in details for column in each.schema))
        counts, rows = Counter(each.change for each in details), [each.rows for each in details if each.rows]
        return DatasetDiff(
            dataset=dataset,
            counts_only=hidden,
            partitions={each: counts[each] for each in CHANGES},
            rows=_total(rows) if rows else None,
            columns=_total(Rows(not e.old, not e.new, bool(e.old and e.new)) for e in schema),
            not_compared=sum(not each.compared for each in details),
            labels=tuple(dict.fromkeys((old, new) for old, new in labels if old != new)),
            schema=() if hidden else schema,
            gates=tuple(_gates(built, theirs, hidden=hidden)),
            details=() if hidden else tuple(details),
        )

    def _on_branch(
        self, dataset: str, touched: Set[Slot]
    ) -> tuple[dict[Slot, _Side], set[Slot], list[Operation]]:
        """Its own results, the slots whose last attempt gave none, and all that the results came from."""
        with self.branch.session() as session:
            states = slots.states(session, dataset)
            states = {slot: each for slot, each in states.items() if self.partition in (None, slot.partition)}
            heads = history.head_operations(session, states.keys() & touched)
            ours = {
                slot: _Side(each, each.waiting.operation if each.waiting else heads.get(slot))
                for slot, each in states.items()
                if slot in touched and (each.latest or each.waiting)
            }
            failed = {
                slot
                for slot, each in attempts.latest(session, dataset, replays=False).items()
                if slot in states
                and not (each.outcome.ok or each.outcome in (Outcome.HELD, Outcome.REJECTED))
            }
            made = {each.operation.key: each.operation for each in ours.values() if each.operation}
            ours |= {slot: _Side(each.state, None) for slot, each in ours.items() if each.state.retired}
            failed -= {slot for slot, each in states.items() if each.retired}
            return ours, failed, list(with_ancestors(session, made).values())

    def _is_protected_today(self, dataset: str, ancestors: Sequence[Operation]) -> bool:
        """Production, or the code, may have protected what a result came from since the branch ran."""
        read = {each.slot for one in ancestors for each in one.recipe.all_inputs}
        read |= {each.recipe.slot for each in ancestors}
        names = {dataset, *(each.dataset for each in read)}
        with self.branch.production_session() as session:
            states, declared = slots.states_of(session, read), slots.declared(session)
            standing = slots.controls(session).standing
        rules = [declared[name].rules for name in names & declared.keys()]
        rules += [self.definitions[name].rules for name in names & self.definitions.keys()]
        definition = self.definitions.get(dataset)
        return (
            any(map(_restricts, rules))
            or bool(definition and _protects(definition.declared_upstream))
            or any(_protects(_Side(each, None).protection) for each in states.values())
            or any(
                e.action in ("takedown", "purge") and e.target and e.target.dataset in names for e in standing
            )
        )

    def _partition(
        self, slot: Slot, theirs: _Side, ours: _Side, *, hidden: bool, is_new: bool
    ) -> PartitionDiff:
        old, new, waiting = theirs.operation, ours.operation, ours.state.waiting
        same = new.artifact.same_content(old.artifact if old else None) if new else old is None
        found = PartitionDiff(
            partition=slot.partition or None,
            change="unchanged" if same else "changed" if old and new else "added" if new else "removed",
            refused=waiting.outcome if waiting else None,
        )
        if same:
            return found
        if old is None or new is None:
            added, removed = (each.profile if each else None for each in (new, old))
            rows = Rows(added.rows if added else 0, removed.rows if removed else 0)
            schema = (
                tuple(Column(name, None, kind) for name, kind in added.columns) if added and is_new else ()
            )
            return replace(found, rows=rows if added or removed else None, schema=schema)
        try:
            before, after = (collected(self.branch.load(each.artifact)) for each in (old, new))
        except (ArtifactDamaged, Unreadable):
            return replace(found, compared=False)
        if not (old.profile and new.profile):
            return replace(found, differences=() if hidden else differences(before, after))
        try:
            changes = row_changes(before, after, self.key)
        except UsageError as error:
            raise UsageError(
                f"The key does not fit {slot.dataset}." if hidden else f"{slot}: {error}"
            ) from None
        table, rows = changes.table, Rows(changes.added, changes.removed, changes.changed)
        public = not hidden and theirs.is_public and ours.is_public
        keys = {name: getattr(table, name)[:_KEYS_SHOWN] for name in ("added", "removed", "changed")}
        was, now = dict(old.profile.columns), dict(new.profile.columns)
        schema = (
            *(Column(name, None, now.get(name, "index")) for name in table.columns_added),
            *(Column(name, was.get(name, "index"), None) for name in table.columns_removed),
            *(Column(*each) for each in table.columns_retyped),
        )
        return replace(
            found,
            rows=rows,
            schema=schema,
            matched_by=changes.key,
            changed_columns=dict(changes.columns),
            keys={name: [list(map(str, row)) for row in some] for name, some in keys.items()}
            if public and changes.key
            else None,
            differences=() if hidden or schema or rows != Rows() else differences(before, after),
        )


def _unbuilt(plans: Sequence[Plan], touched: Set[Slot]) -> Iterator[tuple[Slot, Change]]:
    """The slots whose heads on the branch do not show what today's code makes of today's data."""
    unsettled: set[Slot] = set()
    for plan in plans:
        inputs = plan.recipe.all_inputs if plan.recipe else ()
        waiting = plan.state.waiting
        is_refused = plan.blocked_by in (Block.HOLD, Block.REJECTION) or bool(
            waiting and plan.operation and plan.operation.key == waiting.operation.key
        )
        is_due = plan.action in (Action.RUN, Action.REUSE) or (plan.action is Action.ALWAYS and plan.due)
        is_stale = any(each.slot in unsettled for each in inputs) or (
            is_due and not (is_refused or plan.stands_in or plan.blocked_by is Block.ROLLBACK)
        )
        if is_stale or (is_refused and plan.slot in touched):
            unsettled.add(plan.slot)
        if plan.blocked_by is Block.BRANCH:
            yield plan.slot, "untried"
        elif is_stale and plan.slot in touched:
            yield plan.slot, "stale"


def _protects(protection: Protection) -> bool:
    return bool(protection.guarded or protection.areas or protection.takedowns)


def _restricts(rules: Rules) -> bool:
    return bool(rules.mask or _protects(rules.protection("")))


def _total(counts: Iterable[Rows]) -> Rows:
    found = list(counts)
    return Rows(*(sum(getattr(each, name) for each in found) for name in ("added", "removed", "changed")))


def _gates(ours: Mapping[Slot, _Side], theirs: Mapping[Slot, _Side], *, hidden: bool) -> Iterator[GateDiff]:
    by_gate: dict[str, dict[Slot, Check]] = {}
    for slot, side in ours.items():
        for check in side.state.waiting.checks if side.state.waiting else side.state.checks:
            if not (check.gate == APPROVAL and check.verdict.passed):
                by_gate.setdefault(check.gate, {})[slot] = check
    for gate, checks in by_gate.items():
        failing = {slot: each.verdict for slot, each in checks.items() if not each.verdict.passed}
        actions = Counter(each.action for each in failing.values())
        before = (each for slot in checks for each in theirs[slot].state.checks if each.gate == gate)
        yield GateDiff(
            gate=gate,
            passed=len(checks) - len(failing),
            warned=actions["warn"],
            held=actions["hold"],
            rejected=actions["reject"],
            failed_in_production=sum(not each.verdict.passed for each in before),
            messages=() if hidden else tuple((s.partition or None, e.message) for s, e in failing.items()),
        )
