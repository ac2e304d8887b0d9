"""Plan the slots of one dataset ahead of their steps: with inputs still to come, and files not yet read."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from typing import Any

from kfm_dagster.engine import care, copies, fetching, previous, unseen, unseen_revisions
from kfm_dagster.engine.admission import frozen, refuse_purged, why_stopped
from kfm_dagster.engine.branches.planning import on_branch
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.expected_inputs import Dependencies, ExpectedInputs, Expecting
from kfm_dagster.engine.inputs import inherited
from kfm_dagster.engine.partial_config import PartialConfig
from kfm_dagster.engine.plan import Action, Block, Decider, Plan
from kfm_dagster.engine.reads import Reads, digest_of
from kfm_dagster.engine.source_check import SourceCheck, SourceFile
from kfm_dagster.engine.terms import Terms
from kfm_dagster.engine.tighten import tightening
from kfm_dagster.ledger import attempts, history, slots
from kfm_dagster.ledger.reader import Reader
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock, keys
from kfm_dagster.model.changes import sentence
from kfm_dagster.model.errors import KfmError, NoSource, Outage, Refused, SourceError, describe
from kfm_dagster.model.records import Artifact, Outcome, Recipe, Slot
from kfm_dagster.model.shared_lists import extended
from kfm_dagster.model.snapshots import snapshots
from kfm_dagster.model.state import SlotState

# How often a file is fetched whose server cannot prove that it is the same.
POLL = timedelta(hours=1)


class DatasetPlan:
    """All that the ledger has on some slots, read at once.

    `config` gives a partition's config. If slots `keep_config`, one that last ran with its own keeps that.
    `resources` closes what the probes have opened.
    """

    def __init__(
        self,
        engine: Engine,
        session: Session,
        definition: Definition,
        *,
        dependencies: Mapping[str, Dependencies],
        source: SourceCheck,
        config: Callable[[str], Mapping[str, Any]],
        keep_config: bool,
        resources: ExitStack,
        stored: Callable[[Slot, Artifact], bool],
    ) -> None:
        self._engine, self._definition, self._dependencies = engine, definition, dependencies
        self._source, self._stored = source, stored
        self._config, self._by_config = config, dict[str, tuple[Mapping[str, str], Reads]]()
        self._keep_config, self._session = keep_config, session
        # Of the slots that have been planned: their order, the stale ones, and the first that each waits for.
        self._order, self._stale, self._behind = dict[Slot, int](), set[Slot](), dict[Slot, Slot]()
        wanted = [Slot(definition.dataset, each) for each in dependencies]
        self.states = slots.states(session, definition.dataset, staged=True)
        self._terms = Terms.read(engine, session, definition)
        self._controls = self._terms.controls
        self._heads = history.head_operations(session, wanted)
        self._attempts = attempts.latest(session, definition.dataset, replays=False)
        self._reader = Reader(session, wanted)
        self._reads = Reads(
            engine=engine,
            definition=definition,
            latest=self._reader.latest,
            resources=resources,
        )
        self._stopped = cache(partial(why_stopped, engine, session, self._controls, definition))
        self._fault = care.fault_of(definition)
        self._expecting = Expecting(session, definition.dataset, dependencies.values())

    def plan(self, slot: Slot, expected: Mapping[Slot, Plan]) -> Plan:
        """`expected` are the plans of slots that are taken to be run before this one."""
        inputs = self._expecting.inputs(self._dependencies[slot.partition], expected)
        plan = self._given_fetch(self._given_backlog(self._plan(slot, inputs)))
        plan = self._given_earlier(plan, inputs.own, expected)
        if not copies.is_behind(self._engine, self._definition, plan.state):
            return plan
        settled = plan.action in (Action.CURRENT, Action.ABSENT) or plan.blocked_by is Block.ROLLBACK
        reason = f"Its copy in {self._definition.copy_to} is behind, until a run catches it up."
        return replace(
            plan,
            action=Action.CHECK if settled else plan.action,
            reasons=(reason, *(() if plan.action is Action.CURRENT else plan.reasons)),
            due=True,
            copies=True,
        )

    def _given_backlog(self, plan: Plan) -> Plan:
        """An incremental body is given each version of its inputs, so the latest do not tell all."""
        if plan.blocked_by or self._definition.fetch or plan.head is None:
            return plan
        if not ((feeds := self._definition.feeds) or previous.is_used_by(plan.head)):
            return plan
        outputs = [Slot(each.dataset, plan.slot.partition) for each in self._definition.find_outputs()]
        upstreams = self._dependencies[plan.slot.partition].upstreams
        found = unseen.at_next(self._session, outputs or [plan.slot], upstreams, feeds=feeds)
        reason = unseen.named(found, self._engine.branch)
        if (reason := reason or self._unseen_revision(plan, outputs or [plan.slot])) is None:
            return plan
        reasons = (*(plan.reasons if plan.runs_body else ()), reason)
        due = plan.due or not plan.runs_body
        return self._given_controls(
            replace(plan, action=Action.RUN, reasons=reasons, due=due, operation=None, evaluation=None)
        )

    def _unseen_revision(self, plan: Plan, outputs: Sequence[Slot]) -> str | None:
        source, latest = self._definition.source, plan.recipe and plan.recipe.source
        if not (source and latest and latest.revision and plan.runs_body):
            return None
        kind, feeds = self._engine.anchored(source), self._definition.feeds
        found = unseen_revisions.at_next(self._session, outputs, kind, latest, feeds=feeds)
        return None if found == latest else unseen_revisions.named(found, latest)

    def _given_fetch(self, plan: Plan) -> Plan:
        if not self._definition.fetch or plan.action is Action.ABSENT:
            return plan
        reasons = (*(() if plan.action is Action.CURRENT else plan.reasons), "Every step calls its Fetch.")
        if plan.blocked_by:
            return replace(plan, action=Action.ALWAYS)
        return replace(plan, action=Action.ALWAYS, reasons=reasons, operation=None)

    def _given_earlier(self, plan: Plan, own: Sequence[Slot], expected: Mapping[Slot, Plan]) -> Plan:
        """A slot that is built on its own earlier partitions waits while any of those is stale."""
        slot = plan.slot
        causes = [self._behind[each] for each in own if each in self._behind]
        causes += [each for each in own if each in self._stale and each not in expected]
        file = self._source.files.get(slot.partition)
        if _is_stale(plan, touched=bool(file and file.touched)):
            self._stale.add(slot)
        self._order[slot] = len(self._order)
        if not causes or plan.action is Action.ABSENT or self._fault:
            return plan
        first = self._behind[slot] = min(causes, key=self._order.__getitem__)
        span = shlex.join([slot.dataset, "--partition-range", f"{first.partition}...{slot.partition}"])
        plan = (
            replace(plan, action=Action.MAYBE, reasons=(), operation=None)
            if plan.action is Action.CURRENT
            else plan
        )
        return plan.blocked(
            Block.EARLIER,
            f"It is built on {first}, which is stale. Run the range from there: kfm materialize {span}",
        )

    def _plan(self, slot: Slot, inputs: ExpectedInputs) -> Plan:
        state, dependencies = self.states.get(slot) or SlotState(), self._dependencies[slot.partition]
        file = self._source.files.get(slot.partition) or SourceFile(error=self._source.error)
        label = file.revision.care_label if file.revision else None
        head = self._heads.get(slot) if state.head else None
        loaded = self._reads.loaded(head.recipe.loaded if head else ())
        stricter = tightening(self._terms, state, inherited(extended(inputs.now, loaded)), label)
        bare = Plan(
            slot=slot,
            action=Action.RUN if state.head else Action.ABSENT,
            tightens=stricter is not None or state.retired,
            after=inputs.before,
            state=state,
            head=head,
            last=self._attempts.get(slot),
        )
        if erased := self._terms.why_erased(slot):
            return replace(bare, action=Action.RUN).blocked(Block.TAKEDOWN, erased)
        if self._fault:
            lacking = any(each.none and each.first.dataset != slot.dataset for each in inputs.unmet)
            unfed = not state.head and (isinstance(file.error, NoSource) or lacking)
            return care.blocked(
                bare if unfed else replace(bare, action=Action.RUN), self._definition, self._fault
            )
        if file.error:
            if isinstance(file.error, NoSource) and not state.head:
                return replace(bare, reasons=(str(file.error),))
            action = bare.action if self._source.error else Action.RUN
            return replace(bare, action=action).blocked(Block.SOURCE, describe(file.error))
        if inputs.before:
            stricter = tightening(self._terms, state, inherited(extended(inputs.then, loaded)), label)
        if stricter and state.head:
            latest = replace(state.head, protection=stricter.protection, rejected=state.fails_gates)
            state = replace(
                state, latest=latest if stricter.public else replace(latest, public=False, areas=None)
            )
        keeps = self._keep_config and not (bare.last and bare.last.default_config)
        try:
            config, reads = (_last_config(bare), self._reads) if keeps else self._configured(bare)
            decider = Decider(self._terms, self._reader, reads, partial(self._stored, slot))
            source = fetching.last(state, head) if self._definition.fetch else file.revision
            recipe = self._definition.recipe(slot, state, config, source, inputs.then)
            volatile = self._definition.is_volatile(dependencies.upstreams)
            plan = decider.decide(
                state, bare.head, recipe, volatile=volatile, tightens=stricter is not None or state.retired
            )
            plan = self._given_last_attempt(
                replace(plan, after=bare.after, last=bare.last, warning=file.warning)
            )
        except Outage:
            raise
        except KfmError as error:
            block = Block.SOURCE if isinstance(error, SourceError) else Block.DECLARATION
            return replace(bare, action=Action.RUN).blocked(block, describe(error))
        plan = self._given_source(plan, file)
        plan = self._given_controls(self._given_inputs(plan, inputs))
        as_now = plan.state is bare.state and plan.tightens == bare.tightens
        return plan if as_now else replace(plan, state=bare.state, tightens=bare.tightens)

    def _configured(self, plan: Plan) -> tuple[Mapping[str, str], Reads]:
        """The digests of the slot's config, and the reads that go with it."""
        values = self._config(plan.slot.partition)
        if isinstance(values, PartialConfig):
            return values.digests(_last_config(plan)), self._reads
        if (name := repr(values)) not in self._by_config:
            self._by_config[name] = keys.config_digests(values), replace(self._reads, config=lambda: values)
        return self._by_config[name]

    def _given_last_attempt(self, plan: Plan) -> Plan:
        """A slot is not due if its last step had this very recipe, and another would end the same way."""
        last, state = plan.last, plan.state
        if (
            last is None
            or not (plan.due or plan.runs_body)
            or plan.blocked_by
            or last.recipe_key != plan.recipe_key
        ):
            return plan
        if last.reads and plan.recipe and (changed := self._reads.changed_since(last.reads, plan.recipe)):
            causes = [sentence(each) for each in self._reads.in_words(None, changed)[:3]]
            reasons = tuple(dict.fromkeys([*plan.reasons, *causes]))
            return replace(plan, reasons=reasons, seen=digest_of(changed), due=True)
        if last.outcome is Outcome.FAILED:
            retried = (
                self._definition.retry or self._engine.retry or not plan.protection(self._definition).guarded
            )
            return replace(
                plan, reasons=(*plan.reasons, f"Its last attempt failed: {last.reason}"), due=bool(retried)
            )
        if last.outcome is Outcome.DIVERGED and plan.runs_body:
            return replace(plan, reasons=(*plan.reasons, last.reason), due=False)
        if last.no_result and plan.runs_body:
            return replace(plan, action=Action.ALWAYS, reasons=(last.reason,), due=False)
        if last.outcome is Outcome.FROZEN:
            return replace(plan, due=True)
        if (
            plan.action is Action.ALWAYS
            and last.outcome.ok
            and plan.due
            and not plan.seen
            and not state.unfinished
        ):
            barred = last.checksum in state.revoked and last.checksum not in state.revoked_with_input
            answered = barred or self._controls.decisions("purge", last.checksum)
            return replace(
                plan, due=not answered and last.outcome not in (Outcome.REVOKED, Outcome.SUPERSEDED)
            )
        return plan

    def _given_source(self, plan: Plan, file: SourceFile) -> Plan:
        revision, last = file.revision, plan.last
        if revision is None or (content := keys.source_content(revision)) is None:
            return plan
        old = last is None or clock.now() - last.at > POLL
        if file.touched or (
            file.unproven and old and (last is None or last.outcome.ok or not revision.validator)
        ):
            reason = f"{revision.uri} may have changed, which only reading it will show."
            action = Action.ALWAYS if plan.action is Action.ALWAYS else Action.MAYBE
            return replace(plan, action=action, blocked_by=None, reasons=(reason,), due=True, operation=None)
        had = plan.head.recipe.source if plan.head else None
        needed = (
            file.to_look_for(quick=self._keep_config) if had and keys.source_content(had) == content else []
        )
        lost = (each for each in needed if each.snapshot and not self._stored(plan.slot, each.snapshot))
        if first := next(lost, None):
            reason = f"The snapshot of {first.uri} is missing or damaged."
            if first.uri in file.gone:
                return replace(plan, action=Action.RUN).blocked(
                    Block.SOURCE, f"{reason} The file has gone too."
                )
            if plan.action is Action.CURRENT:
                return replace(plan, action=Action.CHECK, reasons=(reason,), due=True)
        return plan

    def _given_inputs(self, plan: Plan, inputs: ExpectedInputs) -> Plan:
        if inputs.unknown and plan.recipe:
            plan = self._with_unknown(plan, plan.recipe, inputs)
        if not plan.blocked_by and (obstacle := inputs.obstacle):
            plan = plan.blocked(Block.INPUT, obstacle)
        if inputs.failing:
            return plan
        for unmet in inputs.unmet if plan.runs_body else ():
            if unmet.optional:
                plan = replace(plan, due=False)
                continue
            reason = f"Its input {unmet.first} has no published version. See: {unmet.first.command('plan')}"
            if unmet.none and not plan.state.head and unmet.first.dataset != plan.slot.dataset:
                return replace(plan, action=Action.ABSENT, blocked_by=None, reasons=(reason,), due=False)
            plan = plan if plan.blocked_by else plan.blocked(Block.INPUT, reason)
        # Nothing tells when a new partition of an asset that reads nothing is due.
        fed = self._definition.source or inputs.any_present or not plan.slot.partition
        tried = plan.slot in self.states and not plan.state.only_staged
        return plan if fed or tried else replace(plan, due=False)

    def _with_unknown(self, plan: Plan, recipe: Recipe, inputs: ExpectedInputs) -> Plan:
        """Unless some result was made from all the rest of this recipe, the body runs whatever they give."""

        def rest(of: Recipe) -> str:
            return keys.recipe_key(replace(of, inputs=inputs.without_unknown(of.inputs)))

        ours, waiting = rest(recipe), [plan.state.waiting.operation] if plan.state.waiting else []
        staged = self._reader.offered(plan.slot, plan.state.offers)
        possible = (plan.head and rest(plan.head.recipe) == ours) or any(
            rest(each.recipe) == ours for each in (*waiting, *staged, *self._reader.operations(plan.slot))
        )
        first, others = inputs.unknown[0], len(inputs.unknown) - 1
        which = f"Its inputs {first} and {others:,} more are" if others else f"Its input {first} is"
        reasons = (*(plan.reasons if plan.runs_body and not plan.blocked_by else ()), f"{which} built first.")
        always = plan.action is Action.ALWAYS
        action = (
            plan.action
            if always
            else Action.MAYBE
            if possible and not self._runs_anyway(plan)
            else Action.RUN
        )
        return replace(
            plan, action=action, blocked_by=None, reasons=reasons, due=True, operation=None, evaluation=None
        )

    def _runs_anyway(self, plan: Plan) -> bool:
        """Whether the head's own reads rule it out, whatever its inputs give."""
        head = plan.head
        if head is None or plan.recipe is None or not plan.runs_body:
            return False
        return bool(plan.seen) or (head.recipe.reads is None and not self._reads.is_effect(head))

    def _given_controls(self, plan: Plan) -> Plan:
        plan = on_branch(self._terms, plan)
        source, definition = plan.recipe.source if plan.recipe else None, self._definition
        stored = [*snapshots(source), plan.operation.artifact if plan.operation else None]
        try:
            for each in filter(None, stored if plan.action is not Action.CURRENT else ()):
                refuse_purged(plan.slot, self._controls, each.checksum)
        except Refused as error:
            return plan if plan.blocked_by is Block.ROLLBACK else plan.blocked(Block.PURGE, str(error))
        evaluation = plan.evaluation
        relabels = evaluation is not None and not evaluation.is_head(plan.state)
        moves = not plan.blocked_by and (relabels or plan.action in (Action.REUSE, Action.MAYBE))
        if (plan.runs_body or moves) and (cause := self._stopped(repair=plan.repairs(definition))):
            return plan.blocked(Block.FREEZE, f"{frozen(plan.slot, cause)}")
        return plan


def _last_config(plan: Plan) -> Mapping[str, str]:
    if plan.last and plan.last.config is not None:
        return plan.last.config
    operation = plan.state.waiting.operation if plan.state.waiting else plan.head
    return operation.recipe.config if operation else {}


def _is_stale(plan: Plan, *, touched: bool) -> bool:
    """Whether a step could give other bytes, for a cause that can be seen."""
    if plan.blocked_by is Block.ROLLBACK or plan.action in (Action.CURRENT, Action.CHECK, Action.ABSENT):
        return False
    if plan.action is Action.ALWAYS:
        return (
            plan.due
            or plan.blocked_by is not None
            or bool(plan.changes and not (plan.last and plan.last.outcome.ok))
        )
    return plan.action is not Action.MAYBE or touched or bool(plan.after)
