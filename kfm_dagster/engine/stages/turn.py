"""One holder's turn at a slot: from taking its lock to recording how the attempt ended."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.work import Definition, Result
from kfm_dagster.ledger import attempts, history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock, faults
from kfm_dagster.model.errors import Diverged, Frozen, NoResult, describe
from kfm_dagster.model.journal import Began, Event, Run, Settled
from kfm_dagster.model.keys import operation_key, recipe_event_key
from kfm_dagster.model.labels import Protection
from kfm_dagster.model.records import Attempt, Check, Operation, Outcome, Recipe, Slot
from kfm_dagster.model.retries import Retry
from kfm_dagster.model.state import SlotState
from kfm_dagster.telemetry import tracing

T = TypeVar("T")

_ENDINGS: dict[type, Outcome] = {
    Frozen: Outcome.FROZEN,
    Diverged: Outcome.DIVERGED,
    NoResult: Outcome.UNCHANGED,
}


@dataclass(kw_only=True)
class Turn:
    """The stages of the lifecycle fill in the later fields as they learn them."""

    engine: Engine
    session: Session
    definition: Definition
    slot: Slot
    run: Run
    # Closed when the turn ends: the locks, and staged bytes.
    cleanup: ExitStack
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    fence: int | None = None
    state: SlotState = field(default_factory=SlotState)
    protection: Protection = field(default_factory=Protection)
    retry: Retry = field(default_factory=lambda: Retry(1))
    recipe: Recipe | None = None
    key: str | None = None
    trigger: str | None = None
    changes: tuple[str, ...] = ()
    tightened: bool = False
    began: bool = False
    body_ran: bool = False
    replay: bool = False
    validated: bool | None = None
    retries: int = 0
    _started: tuple[float, float] = field(default_factory=lambda: (time.perf_counter(), time.process_time()))
    _operations: dict[str | None, Operation | None] = field(default_factory=dict)

    def lock(self) -> None:
        names = [str(self.slot), *(f"locks={name}" for name in self.definition.locks)]
        with tracing.span("kfm.lock"):
            self.cleanup.enter_context(self.session.locked(names, self.engine.lock_timeout))
        self.fence, self.state = slots.raise_fence(self.session, self.slot)
        faults.reached("locked")
        if self.state.running:
            with self.transaction():
                self.state = close_interrupted(self.engine, self.session, self.slot, self.state)

    def lock_dataset(self) -> None:
        """Always the last lock taken, so that it cannot deadlock with the others."""
        self.cleanup.enter_context(
            self.session.locked([f"all of {self.slot.dataset}"], self.engine.lock_timeout)
        )

    def set_recipe(self, recipe: Recipe) -> str:
        self.recipe, self.key = recipe, operation_key(recipe)
        return self.key

    def operation(self, key: str | None) -> Operation | None:
        if key not in self._operations:
            self._operations[key] = history.operation(self.session, key)
        return self._operations[key]

    def know(self, operation: Operation) -> None:
        """Spare a look-up. An operation never changes, so it may have been read before the lock was taken."""
        self._operations[operation.key] = operation

    @property
    def head_operation(self) -> Operation | None:
        return self.operation(self.state.head.key) if self.state.head else None

    def retrying(self, function: Callable[[], T]) -> T:
        def count(_: BaseException) -> None:
            self.retries += 1

        return self.retry.call(function, count)

    @contextmanager
    def transaction(self) -> Iterator[SlotState]:
        """A transaction that only the lock's present holder can open. It yields the controls in force."""
        before = self.state
        try:
            with self.session.transaction():
                controls = slots.controls(self.session)
                self.state = slots.for_update(self.session, self.slot, self.fence)
                yield controls
        except BaseException:
            self.state = before
            raise

    def append(self, event: Event) -> None:
        self.state = self.engine.append(self.session, self.slot, self.state, event, self.definition.pipeline)
        if isinstance(event, Settled) and event.operation:
            self.know(event.operation)

    def begin(self, *, replay: bool = False) -> None:
        """Journal that the body is about to run. Call it inside a transaction."""
        assert self.recipe
        assert self.key
        self.replay = replay
        self.append(
            Began(
                attempt=self.id,
                run=self.run,
                key=self.key,
                recipe=self.recipe,
                protection=self.protection,
                replay=replay,
            )
        )

    def settled(self, outcome: Outcome, reason: str) -> Settled:
        """The event that ends this turn without a publication."""
        return Settled(
            attempt=self.id,
            run=self.run,
            outcome=outcome,
            reason=reason,
            began=self.began,
            key=self.key,
            recipe=self.recipe,
            protection=self.protection,
        )

    def end(self, event: Settled) -> Result:
        with self.transaction():
            self.append(event)
            return self.result(event.outcome, event.reason, event.checks)

    def result(self, outcome: Outcome, reason: str, checks: tuple[Check, ...] = ()) -> Result:
        """Record the attempt, as part of the open transaction if there is one."""
        result = self._result(outcome, reason, checks, self.head_operation)
        attempts.add(self.session, result.attempt)
        return result

    def failed(self, error: BaseException) -> Result:
        """Record a failure if the ledger can still be written. If not, the next holder does."""
        outcome = _ENDINGS.get(type(error), Outcome.FAILED)
        reason = describe(error)
        with suppress(Exception):
            if self.state.running and self.state.running.attempt == self.id:
                return self.end(replace(self.settled(outcome, reason), began=True))
            return self.result(outcome, reason)
        return self._result(outcome, reason, (), None)

    def _result(
        self, outcome: Outcome, reason: str, checks: tuple[Check, ...], operation: Operation | None
    ) -> Result:
        head, recipe = self.state.head, self.recipe
        served = operation if outcome.ok else None
        attempt = Attempt(
            id=self.id,
            slot=self.slot,
            pipeline=self.definition.pipeline,
            at=clock.now(),
            outcome=outcome,
            reason=reason,
            run_id=self.run.id,
            backfill=self.run.backfill,
            key=self.key,
            event_key=recipe_event_key(recipe) if recipe else None,
            event_id=recipe.envelope.event_id if recipe and recipe.envelope else None,
            trigger=self.trigger,
            checksum=served.artifact.checksum if served else None,
            protection=head.protection if head and served else self.protection,
            changes=self.changes,
            body_ran=self.body_ran,
            replay=self.replay,
            validated=self.validated,
            retries=self.retries,
            rows=served.profile.rows if served and served.profile else None,
            seconds=time.perf_counter() - self._started[0],
            cpu_seconds=time.process_time() - self._started[1],
            saved_seconds=served.seconds if served and not self.body_ran else 0.0,
        )
        return Result(attempt=attempt, head=head, operation=operation, checks=checks)


@contextmanager
def new_turn(engine: Engine, definition: Definition, slot: Slot, run: Run) -> Iterator[Turn]:
    """A turn on a connection of its own, not yet locked."""
    with engine.session() as session, ExitStack() as cleanup:
        yield Turn(engine=engine, session=session, definition=definition, slot=slot, run=run, cleanup=cleanup)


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
        began=True,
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
        event_key=recipe_event_key(began.recipe),
        protection=began.protection,
        body_ran=True,
    )
    attempts.add(session, attempt)
    return engine.append(session, slot, state, event)
