"""Decide what one slot needs, and why. A step and the planner both ask `Decider.decide`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial
from typing import Any

from kfm_dagster.engine import previous
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.evaluate import Evaluation, evaluate, explain
from kfm_dagster.engine.inputs import Origin, inherited, origin_today, why_waiting
from kfm_dagster.engine.reads import Reads, digest_of, unwatched, ways_to_settle
from kfm_dagster.engine.search import Found, Search
from kfm_dagster.engine.terms import Terms
from kfm_dagster.ledger.reader import Reader
from kfm_dagster.model import keys
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.changes import changes, sentence
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.reads import Kind, Read
from kfm_dagster.model.records import Artifact, Operation, Outcome, Recipe, Slot
from kfm_dagster.model.shared_lists import extended
from kfm_dagster.model.state import SlotState


class Action(StrEnum):
    CURRENT = "current"
    RUN = "run"
    REUSE = "reuse"
    CHECK = "check"
    MAYBE = "maybe"
    ALWAYS = "always"
    ABSENT = "absent"
    ORPHAN = "orphan"


class Block(StrEnum):
    FREEZE = "freeze"
    HOLD = "hold"
    REJECTION = "rejection"
    ROLLBACK = "rollback"
    PURGE = "purge"
    TAKEDOWN = "takedown"
    INPUT = "input"
    EARLIER = "earlier"
    SOURCE = "source"
    DECLARATION = "declaration"
    DOUBT = "doubt"
    BRANCH = "branch"


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """What a slot needs. It is `due` if a step would do something that the last one has not done."""

    slot: Slot
    action: Action
    blocked_by: Block | None = None
    reasons: tuple[str, ...] = ()
    due: bool = False
    # A stricter label, mask or area applies to the head, whatever else happens.
    tightens: bool = False
    # The `copy_to` resource must be caught up, whatever else happens.
    copies: bool = False
    # It is blocked on a branch, whose change does not reach it, so its readers take production's version.
    stands_in: bool = False
    # The inputs that are expected to be run first.
    after: tuple[Slot, ...] = ()

    # What it was decided on: the slot, its head's operation, its last attempt and today's recipe.
    state: SlotState = field(default_factory=SlotState)
    head: Operation | None = None
    last: Attempt | None = None
    recipe: Recipe | None = None
    key: str | None = None
    changes: tuple[str, ...] = ()
    config: Callable[[], Mapping[str, Any]] | None = None
    volatile: bool = False
    # A digest of the reads that have changed, as they are here and now, and those that cannot be checked.
    seen: str = ""
    doubts: tuple[Read, ...] = ()
    # What is amiss with the source, though it stops nothing.
    warning: str | None = None
    # The operation that the key gave before, and what is known of it without running a gate.
    operation: Operation | None = None
    evaluation: Evaluation | None = None

    @property
    def runs_body(self) -> bool:
        return self.action in (Action.RUN, Action.ALWAYS)

    @property
    def recipe_key(self) -> str | None:
        return (
            None
            if self.recipe is None
            else (
                keys.recipe_key(self.recipe)
                if self.recipe.reads is not None or self.recipe.result
                else self.key
            )
        )

    @property
    def seconds(self) -> float | None:
        """What the body last took."""
        latest = self.state.waiting.operation if self.state.waiting else self.head or self.operation
        return latest.seconds if latest else None

    def protection(self, definition: Definition) -> Protection:
        """All that is declared for the slot or flows to it, before any mask or approval."""
        if self.recipe is None:
            return combined([definition.protection, definition.declared_upstream])
        # A replay has the head's own recipe, whose labels may be out of date. An incremental body reads it.
        reads_head = self.head and (self.recipe is self.head.recipe or previous.is_used_by(self.head))
        replayed = [self.state.head.protection] if self.state.head and reads_head else []
        flows = [inherited(self.recipe.all_inputs), Protection(self.recipe.care_label), *replayed]
        return combined([definition.protection, *flows])

    def repairs(self, definition: Definition) -> bool:
        """Whether the body only builds the head's lost bytes again, which no error budget stops."""
        lost_head = self.runs_body and self.head is not None and self.operation is self.head
        return lost_head and not self.protection(definition).sovereignty

    def blocked(self, by: Block, reason: str) -> "Plan":
        return replace(self, blocked_by=by, reasons=(*self.reasons, reason), due=False)


_MOST_READS = 8
_DATA = {Kind.FILE, Kind.FILES, Kind.PATH, Kind.HEAD, Kind.PROBE}
NOTHING_CHANGED = "Nothing changed in the source, inputs, code or config"


@dataclass(frozen=True, slots=True)
class Decider:
    """`stored` says whether an artifact is in the store. Nothing here writes, or runs a gate."""

    terms: Terms
    reader: Reader
    reads: Reads
    stored: Callable[[Artifact], bool]

    @property
    def definition(self) -> Definition:
        return self.terms.definition

    def decide(
        self, state: SlotState, head: Operation | None, recipe: Recipe, *, volatile: bool, tightens: bool
    ) -> Plan:
        """`state` is the slot's as it is once any stricter label has been applied."""
        search = Search(self.reads, self.reader, state, head)
        sought = search.aligned(recipe)
        key = keys.operation_key(sought)
        differs = head is not None and keys.recipe_key_of(head) != key
        code = self.definition.code_parts if head and head.recipe.code_version != sought.code_version else {}
        causes = changes(head, sought, code) if head and differs else ()
        plan = Plan(
            slot=recipe.slot,
            action=Action.RUN,
            reasons=tuple(map(sentence, causes)) if head else (_first(recipe),),
            due=True,
            tightens=tightens,
            state=state,
            head=head,
            recipe=recipe,
            key=key if sought is recipe else keys.operation_key(recipe),
            changes=causes,
            config=self.reads.config,
            volatile=volatile,
        )
        loaded = self.reads.loaded(head.recipe.loaded if head else ())
        if reason := why_waiting(extended(recipe.inputs, loaded)):
            return plan.blocked(Block.INPUT, reason)
        found = None if self.definition.plain else search.closest(sought, key, volatile=volatile)
        if found and found.is_hit and not volatile:
            known = found.operation
            if head and not differs and known.key != head.key:
                plan = self._with_changed_reads(plan, search.judged(head, sought))
            reads, loaded = known.recipe.reads, self.reads.loaded(known.recipe.loaded)
            base = previous.marked(state, known.recipe.previous)
            recipe = replace(sought, reads=reads, loaded=loaded, previous=base, result=known.recipe.result)
            return self._hit(replace(plan, recipe=recipe, key=known.key, operation=known))
        plan = self._with_changed_reads(plan, found) if found else plan
        if volatile:
            why = f"It is {'plain' if self.definition.plain else 'volatile'}, so every step runs its body."
            plan = replace(
                plan, action=Action.ALWAYS, reasons=(*plan.reasons, why), due=self._is_due(plan, key)
            )
        elif found and not plan.seen:
            plan = self._in_doubt(plan, found, key)
        return plan if plan.blocked_by else self._unless_refused(plan)

    def _hit(self, plan: Plan) -> Plan:
        state, known, recipe = plan.state, plan.operation, plan.recipe
        assert known
        assert recipe
        if self.rolled_back(state, known):
            return self._staying(replace(plan, action=Action.REUSE), known)
        if self.stored(known.artifact):
            return self._from_store(plan, self._recall(state, known, Origin.of(recipe)))
        purged = self.terms.controls.decisions("purge", known.artifact.checksum)
        is_head = known.artifact.same_content(state.artifact)
        if (state.waiting and known is state.waiting.operation) or not (is_head or purged):
            # Nobody reads these bytes now, so the body may give others.
            return replace(plan, operation=None)
        return replace(plan, reasons=(*plan.reasons, "Its stored result is missing or damaged."))

    def _with_changed_reads(self, plan: Plan, found: Found) -> Plan:
        if not (changed := found.comparison.changed):
            return plan
        causes = self.reads.in_words(found.operation, changed)
        causes[_MOST_READS:] = (
            [f"{len(causes) - _MOST_READS} more reads changed"] if causes[_MOST_READS:] else []
        )
        return replace(
            plan,
            reasons=(*plan.reasons, *map(sentence, causes)),
            changes=(*plan.changes, *causes),
            seen=digest_of(changed),
        )

    def _in_doubt(self, plan: Plan, found: Found, key: str) -> Plan:
        """Nothing is known to have changed since a result of this recipe, and yet it is no hit."""
        slot, doubts = plan.slot, found.comparison.doubts
        if found.overwritten:
            cause = "its work is elsewhere, and another body has begun there since"
            return replace(plan, reasons=(*plan.reasons, sentence(cause)), changes=plan.changes or (cause,))
        if found.comparison.unrecorded:
            cause = "the published result has no record of what its body read"
            plan = replace(plan, reasons=(*plan.reasons, sentence(cause)), changes=plan.changes or (cause,))
            choices = f"If it is as today's code would leave it: {slot.command('accept')} --reason REASON."
        else:
            reasons, choices = (*plan.reasons, f"{unwatched(doubts)}."), ways_to_settle(doubts)
            plan = replace(
                plan, action=Action.ALWAYS, reasons=reasons, doubts=doubts, due=self._is_due(plan, key)
            )
        if unknown := previous.why_unknown(found.operation, doubts, self.reads.definition.feed):
            return plan.blocked(Block.DOUBT, unknown)
        if not self.reads.is_effect(found.operation):
            return replace(plan, reasons=(*plan.reasons, choices)) if doubts else plan
        return plan.blocked(
            Block.DOUBT,
            f"It may write elsewhere, so it is not repeated on a doubt. {choices} If it only reads, add "
            f"read_only=True. To run it once more: {slot.command('materialize')} --force",
        )

    def rolled_back(self, state: SlotState, operation: Operation) -> bool:
        """Whether a rollback has answered this result. Barred bytes that come from new inputs are held."""
        if not state.bars(operation):
            return False
        slot, checksum = operation.recipe.slot, operation.artifact.checksum
        history = self.reader.publications(slot)
        had = [each for each in history if each.artifact and each.artifact.checksum == checksum]
        if operation.identity in state.revoked_sets:
            made = ((each, self.reader.operation(each.key)) for each in had)
            had = [each for each, by in made if by and by.outputs == operation.outputs]
        if not had:
            # A branch has learnt of the rollback, and never had the version.
            return True
        kept = (Outcome.ROLLED_BACK, Outcome.RELABELLED, Outcome.UNCHANGED)
        if any(each.outcome not in kept for each in history[had[-1].sequence :]):
            # Other data has been published since, so the rollback says nothing of today's.
            return False
        earlier = (self.reader.operation(each.key) for each in had)
        return any(each and _same_given(each.recipe, operation.recipe) for each in earlier)

    def head_origin(self, state: SlotState, head: Operation, instead_of: Operation) -> Origin:
        """What flows to a head that stays, since the result that would replace it was rolled back."""
        assert state.head
        # Bytes that came back under a stricter label than is declared keep it until someone approves.
        kept = [state.head.protection] if state.head.outcome is Outcome.ROLLED_BACK else []
        return origin_today(self.reader, self.definition, head.recipe, at_least=kept, instead_of=instead_of)

    def _is_due(self, plan: Plan, key: str) -> bool:
        """A body that always runs is due only if something that can be seen has changed since its head."""
        state, head, recipe = plan.state, plan.head, plan.recipe
        if not (head and recipe) or plan.seen or state.unfinished or keys.recipe_key_of(head) != key:
            return True
        origin = self._origin(state, recipe, head)
        return not (
            self.stored(head.artifact)
            and self._recall(state, head, origin).is_on_record(state, self.definition)
        )

    def _origin(self, state: SlotState, recipe: Recipe, known: Operation) -> Origin:
        base = previous.marked(state, known.recipe.previous)
        return Origin.of(replace(recipe, loaded=self.reads.loaded(known.recipe.loaded), previous=base))

    def _recall(self, state: SlotState, operation: Operation, origin: Origin) -> Evaluation:
        return evaluate(self.terms, state, operation, origin, run_gates=False)

    def _unless_refused(self, plan: Plan) -> Plan:
        """The body runs. If today's rules refuse this recipe's last result, they will refuse the next."""
        waiting = plan.state.waiting
        if plan.recipe and waiting and keys.recipe_key_of(waiting.operation) == plan.key:
            comparison = self.reads.compare(waiting.operation, plan.recipe)
            if comparison.changed:
                found = Found(waiting.operation, comparison)
                return replace(plan if plan.seen else self._with_changed_reads(plan, found), due=True)
            origin = self._origin(plan.state, plan.recipe, waiting.operation)
            evaluation = self._recall(plan.state, waiting.operation, origin)
            if evaluation.refusal and not evaluation.unknown and self.stored(waiting.operation.artifact):
                return self._refused(plan, evaluation)
        return plan

    def _from_store(self, plan: Plan, evaluation: Evaluation) -> Plan:
        state, is_head = plan.state, plan.operation is plan.head
        judged = partial(
            replace, plan, action=Action.CHECK if is_head else Action.REUSE, evaluation=evaluation
        )
        if not is_head:
            branch = plan.operation and plan.operation.branch
            reason = (
                f"The result for this is stored already{f', from the branch {branch}' if branch else ''}."
            )
        elif plan.tightens or not evaluation.is_head(state):
            reason = "Its governance changed."
        elif evaluation.unknown:
            reason = f"It must be checked again by: {', '.join(evaluation.unknown)}."
        elif state.running:
            reason = (
                "A body has begun and not ended. If its process is dead, the next run closes the attempt."
            )
        elif not evaluation.is_on_record(state, self.definition):
            reason = "What the ledger says of its checks or its description is out of date."
        elif evaluation.doubtful and not evaluation.refusal:
            reason = (
                f"What {', '.join(evaluation.doubtful)} reads cannot be checked, so every step asks it again."
            )
            return judged(reasons=(reason,), due=False)
        elif not evaluation.refusal:
            return judged(action=Action.CURRENT, reasons=(f"{NOTHING_CHANGED}.",), due=False)
        else:
            return self._refused(judged(), evaluation)
        plan = judged(reasons=(*plan.reasons, reason))
        return self._refused(plan, evaluation) if evaluation.refusal and not evaluation.unknown else plan

    def _refused(self, plan: Plan, evaluation: Evaluation) -> Plan:
        of_head = evaluation.is_of_head(plan.state)
        block = Block.HOLD if evaluation.refusal is Outcome.HELD else Block.REJECTION
        blocked = plan.blocked(block, explain(plan.slot, evaluation, of_head=of_head))
        return replace(blocked, due=not evaluation.is_on_record(plan.state, self.definition))

    def _staying(self, plan: Plan, barred: Operation) -> Plan:
        """The head stays. A step has work only if the head itself needs looking after."""
        state, head = plan.state, plan.head
        undo = (
            f"To go on, deliver corrected data, or bring it back with: {plan.slot.command('rollback')} --to N"
        )
        plan = plan.blocked(Block.ROLLBACK, f"{why_revoked(state, barred)} {undo}")
        if head is None:
            return replace(plan, due=state.waiting is not None)
        evaluation = self._recall(state, head, self.head_origin(state, head, barred))
        settled = evaluation.is_on_record(state, self.definition) and self.stored(head.artifact)
        return replace(plan, due=not settled, evaluation=evaluation)


def why_revoked(state: SlotState, operation: Operation) -> str:
    stays = "the published version stays" if state.head else "the slot still has no published version"
    return f"The result is {operation.artifact.checksum}, which was rolled back, so {stays}."


def _first(recipe: Recipe) -> str:
    source = f", and its source is {recipe.source_uri}" if recipe.source else ""
    return f"It has no published version{source}."


def _same_given(earlier: Recipe, now: Recipe) -> bool:
    """Whether two bodies were given the same, and read the same data, whatever their code."""
    bare = (
        replace(each, dataset_version="", code_version="", mask=None, invalidations=0)
        for each in (earlier, now)
    )
    then = {each.place: each for each in earlier.reads or () if each.kind in _DATA}
    same_reads = all(then.get(each.place, each) == each for each in now.reads or ())
    return same_reads and len(set(map(keys.recipe_key, bare))) == 1
