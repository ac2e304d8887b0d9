"""One attempt's hold on a slot: its lock and fence, its journal entries, and the record of how it ended."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from kfm_dagster.engine import errors, outages
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.evaluate import Evaluation
from kfm_dagster.engine.plan import Action, Decider, Plan
from kfm_dagster.engine.reads import Reads
from kfm_dagster.engine.terms import Terms
from kfm_dagster.engine.work import Result, Work
from kfm_dagster.ledger import attempts, history, slots
from kfm_dagster.ledger.reader import Reader
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock, failpoints, keys
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.errors import Blocked, Diverged, Frozen, NoResult, Outage, describe, is_quotable
from kfm_dagster.model.journal import Event, Run, Settled
from kfm_dagster.model.reads import Read
from kfm_dagster.model.records import Operation, Outcome, Slot
from kfm_dagster.model.retries import Retry
from kfm_dagster.model.state import SlotState
from kfm_dagster.telemetry import tracing

T = TypeVar("T")

_log = logging.getLogger("kfm_dagster")

_OUTCOMES: dict[type, Outcome] = {
    Frozen: Outcome.FROZEN,
    Blocked: Outcome.BLOCKED,
    Diverged: Outcome.DIVERGED,
    NoResult: Outcome.UNCHANGED,
}


@dataclass(frozen=True, kw_only=True)
class Writer:
    """`id` names the attempt. `cleanup` releases the locks and staged bytes when it ends."""

    engine: Engine
    session: Session
    definition: Definition
    slot: Slot
    run: Run
    cleanup: ExitStack
    replay: bool = False
    default_config: bool = False
    fence: int | None = None
    # How many outputs' attempts share the CPU time of one body.
    sharing: int = 1
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    # What the body read, if it gave no result.
    read: list[Read] = field(default_factory=list)
    _started: tuple[float, float] = field(default_factory=lambda: (time.perf_counter(), time.process_time()))
    _retried: list[BaseException] = field(default_factory=list)

    def lock(self, *others: Slot) -> tuple["Writer", SlotState]:
        """Take the slot's locks, with those of `others`, and raise its fence."""
        names = [*map(str, (self.slot, *others)), *(f"locks={name}" for name in self.definition.locks)]
        with tracing.span("kfm.lock"):
            self.cleanup.enter_context(self.session.locked(names, self.engine.lock_timeout))
        return self.fenced()

    def fenced(self) -> tuple["Writer", SlotState]:
        """Raise the fence of a slot that is locked. Only the writer that this gives may write."""
        fence, state = slots.raise_fence(self.session, self.slot)
        writer = replace(self, fence=fence)
        failpoints.reached("locked")
        if state.running:
            with writer.transaction() as state:
                state = close_interrupted(self.engine, self.session, self.slot, state)
        return writer, state

    @cached_property
    def terms(self) -> Terms:
        """As they are when first asked for. The commit checks that they still hold."""
        return Terms.read(self.engine, self.session, self.definition)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started[0]

    def lock_dataset(self) -> None:
        """Always the last lock taken, so that it cannot deadlock with the others."""
        name = f"all of {self.slot.dataset}"
        self.cleanup.enter_context(self.session.locked([name], self.engine.lock_timeout))

    def decider(
        self, config: Callable[[], Mapping[str, Any]] | None, tags: Mapping[str, str] | None = None
    ) -> Decider:
        engine, definition, reader = self.engine, self.definition, Reader(self.session, [self.slot])
        reads = Reads(
            engine=engine,
            definition=definition,
            latest=reader.latest,
            resources=self.cleanup,
            config=config,
            tags=tags,
            writes=True,
        )
        return Decider(self.terms, reader, reads, engine.store.intact)

    def retrying(self, policy: Retry, function: Callable[[], T]) -> T:
        return tracing.retrying(policy, function, self._retried)

    @contextmanager
    def transaction(self) -> Iterator[SlotState]:
        """A transaction that only the lock's present holder can open. It yields the slot's state."""
        assert self.fence is not None
        with self.session.transaction(lazy=True):
            yield slots.for_update(self.session, self.slot, self.fence)

    def append(self, *events: Event, attempt: Attempt | None = None) -> SlotState:
        """Journal events that move no head."""
        with self.transaction() as state:
            for event in events:
                state = self.engine.append(self.session, self.slot, state, event, self.definition.pipeline)
            if attempt:
                attempts.add(self.session, attempt)
        return state

    def settled(self, plan: Plan, outcome: Outcome, reason: str) -> Settled:
        """The journal's word on how this attempt ended."""
        return Settled(
            attempt=self.id,
            run=self.run,
            outcome=outcome,
            reason=reason,
            key=plan.key,
            recipe=plan.recipe,
            protection=plan.protection(self.definition),
        )

    def attempt(
        self, plan: Plan, outcome: Outcome, reason: str, evaluation: Evaluation | None = None
    ) -> Attempt:
        """The record of this attempt. If it ended well, `evaluation` is of the head that it leaves."""
        recipe, head = plan.recipe, plan.state.head
        served = None if not outcome.ok else evaluation.operation if evaluation else plan.head
        protection = head.protection if head and served else plan.protection(self.definition)
        return Attempt(
            id=self.id,
            slot=self.slot,
            pipeline=self.definition.pipeline,
            at=clock.now(),
            outcome=outcome,
            reason=reason,
            run_id=self.run.id,
            backfill=self.run.backfill,
            key=plan.key,
            recipe_key=plan.recipe_key,
            config=recipe.config if recipe else None,
            default_config=self.default_config,
            event_key=keys.recipe_event_key(recipe) if recipe else None,
            event_id=recipe.envelope.event_id if recipe and recipe.envelope else None,
            checksum=served.artifact.checksum if served else None,
            protection=evaluation.ruling.protection
            if evaluation and served and not self.replay
            else protection,
            changes=plan.changes,
            body_ran=plan.runs_body,
            replay=self.replay,
            validated=evaluation.validated if evaluation else None,
            retries=len(self._retried),
            rows=served.profile.rows if served and served.profile else None,
            seconds=self.seconds,
            cpu_seconds=(time.process_time() - self._started[1]) / self.sharing,
            saved_seconds=served.seconds if served and not plan.runs_body else 0.0,
        )

    def end(
        self, plan: Plan, outcome: Outcome, reason: str, *events: Event, evaluation: Evaluation | None = None
    ) -> Result:
        """End the attempt with the head where it is. Without events, nothing is journalled."""
        attempt = self.attempt(plan, outcome, reason, evaluation)
        if events:
            self.append(*events, attempt=attempt)
        else:
            attempts.add(self.session, attempt)
        checks = evaluation.checks if evaluation else ()
        return Result(attempt=attempt, head=plan.state.head, operation=plan.head, checks=checks)

    def failed(self, plan: Plan | None, error: BaseException) -> Result:
        """Record a failure if the ledger can still be written. If not, the next holder does."""
        outcome, reason = _OUTCOMES.get(type(error), Outcome.FAILED), describe(error)
        if isinstance(error, Outage):
            reason = outages.reason(self.slot, error)
        plan = plan or Plan(slot=self.slot, action=Action.CHECK)
        attempt = replace(
            self.attempt(plan, outcome, reason),
            reads=tuple(self.read),
            no_result=isinstance(error, NoResult),
            error_withheld=not is_quotable(error),
            terminated=not isinstance(error, Exception | SystemExit),
        )
        if attempt.error_withheld:
            with suppress(Exception):
                errors.keep(self.engine, self.slot, error)
        with suppress(Exception):
            running = slots.state(self.session, self.slot).running
            if running and running.attempt == self.id:
                self.append(self.settled(plan, outcome, reason), attempt=attempt)
            else:
                attempts.add(self.session, attempt := replace(attempt, body_ran=False))
        return Result(attempt=attempt, head=plan.state.head, operation=plan.head)


@contextmanager
def open_writer(engine: Engine, definition: Definition, slot: Slot, run: Run) -> Iterator[Writer]:
    """A writer on a connection of its own, not yet locked."""
    with engine.session() as session, ExitStack() as cleanup:
        session.holder, session.on_wait = run.actor, _log.warning
        yield Writer(
            engine=engine, session=session, definition=definition, slot=slot, run=run, cleanup=cleanup
        )


@contextmanager
def writer_for(engine: Engine, work: Work, session: Session) -> Iterator[Writer]:
    """A step's writer on the step's connection, not yet locked."""
    session.holder, session.on_wait = work.run.actor, work.warn
    with ExitStack() as cleanup:
        yield Writer(
            engine=engine,
            session=session,
            definition=work.definition,
            slot=work.slot,
            run=work.run,
            cleanup=cleanup,
            replay=work.replay,
            default_config=work.default_config,
        )


def head_operation(session: Session, state: SlotState) -> Operation | None:
    return history.operation(session, state.head.key) if state.head else None


def close_interrupted(engine: Engine, session: Session, slot: Slot, state: SlotState) -> SlotState:
    """End the attempt of a holder that died or lost its lock. The caller holds the lock, in a transaction."""
    began = state.running
    if began is None:
        return state
    reason = "The attempt was interrupted: its process died or lost its lock."
    event = Settled(
        attempt=began.attempt,
        run=began.run,
        outcome=Outcome.FAILED,
        reason=reason,
        key=began.key,
        recipe=began.recipe,
        protection=began.protection,
    )
    attempt = Attempt(
        id=began.attempt,
        slot=slot,
        pipeline=state.pipeline,
        at=clock.now(),
        outcome=Outcome.FAILED,
        reason=reason,
        run_id=began.run.id,
        key=began.key,
        event_key=keys.recipe_event_key(began.recipe),
        protection=began.protection,
        recipe_key=began.key,
        config=began.recipe.config,
        body_ran=True,
        replay=began.replay,
    )
    attempts.add(session, attempt)
    return engine.append(session, slot, state, event)
