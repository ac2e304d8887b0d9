"""The terms under which a dataset publishes today: its declaration, the rules that stood, and takedowns."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from typing import Any

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.gates.area import shape
from kfm_dagster.governance.flow import Ruling, after_lift, rule
from kfm_dagster.governance.rules import differences, stricter_of
from kfm_dagster.ledger import datasets, history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.errors import ArtifactDamaged
from kfm_dagster.model.journal import CONTROLS, Decided, Declared, declarations
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.labels import UNPROTECTED, Label, Protection, combined, union
from kfm_dagster.model.records import Operation, Slot
from kfm_dagster.model.rules import Quorum, Rules
from kfm_dagster.model.snapshots import snapshots
from kfm_dagster.model.state import SlotState
from kfm_dagster.model.text import to_text

LOOSENS = "loosens"
# Whether some areas cover others, by their digests. Each tick asks while a smaller area waits for approval.
_covers: dict[tuple[tuple[str, ...], tuple[str, ...]], bool] = {}
# Stands for the protected areas of a version in format 1, whose outlines were not kept.
_UNKNOWN_AREAS = "unknown"


@dataclass(frozen=True)
class Terms:
    """Nothing here writes."""

    engine: Engine
    session: Session
    definition: Definition
    controls: SlotState
    # Its `marks` name the bytes that stay down in all the dataset's partitions.
    declarations: SlotState

    @classmethod
    def read(cls, engine: Engine, session: Session, definition: Definition) -> "Terms":
        own = declarations(definition.dataset)
        found = slots.states_of(session, [CONTROLS, own])
        return cls(engine, session, definition, found.get(CONTROLS, SlotState()), found.get(own, SlotState()))

    @property
    def record(self) -> Declared | None:
        """None until the dataset's declaration has first been applied."""
        return self.declarations.declared

    @cached_property
    def stood(self) -> Rules | None:
        if self.record:
            return self.record.rules
        if not self._replaced:
            return self._as_last_published()
        rules = [each.rules for each in self._replaced.values()]
        return reduce(lambda one, other: stricter_of(one, other, self._contains, sovereign=False), rules)

    @cached_property
    def formerly(self) -> tuple[str, ...]:
        """The names that it may have had. A rename ends no takedown, and loosens no rule."""
        if self.record:
            return self.record.formerly
        return union((name, *each.formerly) for name, each in self._replaced.items())

    @cached_property
    def _replaced(self) -> dict[str, Declared]:
        """The datasets that this new one may have taken the place of, and that its project does not have."""
        if not (made_from := self.definition.made_from):
            return {}
        known = datasets.with_declarations(self.session)
        project = self.definition.find_project() if known else {}
        outside = slots.states_of(self.session, map(declarations, known - project.keys()))
        same = {
            slot.partition: each
            for slot, state in outside.items()
            if (each := state.declared)
            and (each.made_from == made_from or self._is_at_stake(slot.partition, each))
        }
        if not same or slots.states(self.session, self.definition.dataset):
            return {}
        records = slots.declared(self.session)
        # Where another new dataset is made from the same, that is the one which took its place.
        taken = {
            name
            for each in records.values()
            for name in each.formerly
            if each.made_from == records[name].made_from
        }
        others = {origin for name, origin in project.items() if name not in records}
        return {
            name: each
            for name, each in sorted(same.items())
            if each.made_from == made_from or not (name in taken or each.made_from in others)
        }

    def _is_at_stake(self, dataset: str, record: Declared) -> bool:
        """A protected dataset that leaves as this one comes may be this one, whatever else changed."""
        ours = any(each.entry.startswith(f"{self.engine.project_id}#") for each in record.owners)
        if record.retired or not (ours and self.definition.knows_project):
            return False
        down = {
            each.target.dataset
            for each in self.controls.standing
            if each.action == "takedown" and each.target
        }
        rules = record.rules
        return bool(rules.mask or rules.areas or rules.sovereignty or down & {dataset, *record.formerly})

    @cached_property
    def declared(self) -> Rules:
        """While its protected areas cannot be read, those that stood count."""
        rules, definition = self.definition.rules, self.definition
        known = self.record.rules.areas if self.record else ()
        return replace(rules, areas=known) if definition.areas_are_unreadable else rules

    @cached_property
    def in_force(self) -> Rules:
        return self.stricter_than(self.stood) if self.stood else self.declared

    def stricter_than(self, stood: Rules) -> Rules:
        if stood == self.declared:
            return stood
        sovereign = bool(self.definition.declared_upstream.sovereignty)
        return stricter_of(stood, self.declared, self._contains, sovereign=sovereign)

    @cached_property
    def ground(self) -> str:
        """The code under which a loosening to today's declaration is approved."""
        return f"{LOOSENS}:{self.record.epoch if self.record else 0}:{sha256(to_text(self.declared))[-16:]}"

    def rule(self, slot: Slot, inherited: Protection, envelope: Label | None, *, masked: bool) -> Ruling:
        stood = tuple(each for each in self._stood_for(slot) if each != self.declared)
        return self._rulings(inherited, envelope, masked, self.taken_down(slot), stood)

    @cached_property
    def _rulings(self) -> Callable[..., Ruling]:
        """Most of a dataset's slots get the same."""
        return cache(self._ruling)

    def _ruling(
        self,
        inherited: Protection,
        envelope: Label | None,
        masked: bool,
        down: Protection,
        stood: Sequence[Rules],
    ) -> Ruling:
        dataset = self.definition.dataset
        declared = replace(
            self.declared.protection(dataset), approvers=self.in_force.protection(dataset).approvers
        )
        flows = self.live(combined([inherited, down]))
        lifted = tuple(each for each in inherited.takedowns if each not in flows.takedowns)
        ruling = after_lift(rule(declared, flows, envelope, masked=masked), lifted)
        if not stood:
            return ruling
        what = " and ".join(dict.fromkeys(each for one in stood for each in differences(one, self.declared)))
        return replace(
            ruling,
            grounds={**ruling.grounds, self.ground: f"it changes {what}"},
            fallback=combined([ruling.fallback, *(each.protection(dataset) for each in stood)]),
        )

    def live(self, protection: Protection) -> Protection:
        """Without the takedowns that have been lifted, and the approvers who are no longer asked."""
        if not (protection.takedowns or protection.approvers):
            return protection
        return replace(
            protection,
            takedowns=tuple(
                each for each in protection.takedowns if self.controls.decisions("takedown", each)
            ),
            approvers=tuple(each for each in protection.approvers if self.quorum(each).needed),
        )

    def quorum(self, dataset: str) -> Quorum:
        rules = self.in_force if dataset == self.definition.dataset else self._rules_of(dataset)
        return Quorum(dataset, rules.approvers, rules.approvals)

    def takedowns(self, slot: Slot) -> list[Decided]:
        """Those in force that were asked for this slot, or for all of its dataset, under any of its names."""
        if not self.controls.standing:
            return []
        names = (slot.dataset, *self.formerly)
        named = [Slot(name, partition) for name in names for partition in (slot.partition, "")]
        return [each for each in self.controls.standing if each.action == "takedown" and each.target in named]

    def taken_down(self, slot: Slot) -> Protection:
        if not self.controls.standing:
            return UNPROTECTED
        ids = (each.subject or "" for each in self.takedowns(slot) if "earlier" not in each.grounds)
        return Protection(takedowns=tuple(sorted(ids)))

    def kept_down(self, state: SlotState, operation: Operation) -> Protection:
        """The takedowns of these very bytes, and of the snapshots that they were made from."""
        read = snapshots(operation.recipe.source) if any(each.marks for each in self._marked) else []
        result = [each.marked(0, operation.artifact) for each in (state, *self._marked)]
        snapshot = [self.live(each.marked(0, one)) for each in self._marked for one in read]
        return combined([*result, *snapshot])

    @cached_property
    def _marked(self) -> list[SlotState]:
        former = slots.states_of(self.session, map(declarations, self.formerly)) if self.formerly else {}
        return [each for each in (self.declarations, *former.values()) if each.marks]

    def why_erased(self, slot: Slot) -> str | None:
        """Why the slot may not run at all, if its data may not even be stored."""
        for each in self.takedowns(slot):
            if "erase" in each.grounds and "earlier" not in each.grounds and each.target:
                return (
                    f"{each.who} had it erased ({verbatim(each.reason)}), so it does not run. If it may "
                    f"be used again: {each.target.command('takedown')} --lift --reason REASON"
                )
        return None

    def same_as(self, other: "Terms") -> bool:
        """Whether a result that was evaluated under the other's terms is rightly judged under these."""

        def what_counts(terms: Terms) -> object:
            record = terms.record
            ids = [each.subject for each in terms.controls.standing if each.action == "takedown"]
            return record and (record.rules, record.epoch, record.retired), ids

        return what_counts(self) == what_counts(other)

    def outlines(self, digest: str) -> Any:
        """A protected area as GeoJSON."""
        if digest in self.definition.rules.areas:
            found = self.definition.outlines
        else:
            try:
                found = json.loads(self.engine.store.read(area_key(digest)))
            except FileNotFoundError:
                raise ArtifactDamaged(
                    f"The protected area {area_key(digest)} is missing from the private store."
                ) from None
        return {"type": "GeometryCollection", "geometries": found}

    def _stood_for(self, slot: Slot) -> list[Rules]:
        earlier = self._earlier.get(slot.partition, ())
        return [self.in_force, *earlier]

    @cached_property
    def _earlier(self) -> dict[str, list[Rules]]:
        found: dict[str, list[Rules]] = {}
        for each in self.record.earlier if self.record else ():
            rules = self.stricter_than(each.rules)
            for partition in each.partitions:
                found.setdefault(partition, []).append(rules)
        return found

    @cached_property
    def _rules_of(self) -> Callable[[str], Rules]:
        def read(dataset: str) -> Rules:
            record = slots.state(self.session, declarations(dataset)).declared
            return record.rules if record else Rules()

        return cache(read)

    def _contains(self, outer: Sequence[str], inner: Sequence[str]) -> bool:
        if not outer or _UNKNOWN_AREAS in inner:
            return bool(outer)
        if (key := (tuple(outer), tuple(inner))) in _covers:
            return _covers[key]
        try:
            new, old = (
                shape({"type": "GeometryCollection", "geometries": [self.outlines(each) for each in digests]})
                for digests in (outer, inner)
            )
        except ArtifactDamaged:
            return False
        return _covers.setdefault(key, bool(new.covers(old)))

    def _as_last_published(self) -> Rules | None:
        """Format 1 kept no rules, but its latest result shows its mask, areas and own sovereignty."""
        latest = history.latest_of_dataset(self.session, self.definition.dataset).values()
        heads = history.head_operations(self.session, (each.slot for each in latest if each.key))
        head = max(
            (each for each in latest if each.slot in heads),
            key=lambda each: heads[each.slot].at,
            default=None,
        )
        if head is None:
            return None
        inputs = heads[head.slot].recipe.all_inputs
        flows = combined([self.definition.declared_upstream, *(each.protection for each in inputs)])
        own = set(head.protection.sovereignty) - (set(flows.sovereignty) - set(self.declared.sovereignty))
        return Rules(
            label=self.declared.label,
            sovereignty=tuple(sorted(own)),
            mask=head.mask and replace(head.mask, distinct=head.mask.min_count > 1),
            areas=self.declared.areas or ((_UNKNOWN_AREAS,) if head.areas else ()),
            approvers=self.declared.approvers,
            approvals=self.declared.approvals,
        )


def area_key(digest: str) -> str:
    return f"areas/{digest.rpartition(':')[2]}.json"
