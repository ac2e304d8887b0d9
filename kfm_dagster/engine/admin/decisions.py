"""Decisions that an operator takes. Each is journalled with who took it and why."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from kfm_dagster.engine import admission
from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import slots
from kfm_dagster.model import clock
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.model.journal import CONTROLS, Decided, Decision, Run
from kfm_dagster.model.records import Slot

_MOST_HOURS = 24 * 90


@dataclass(frozen=True, slots=True)
class Asked:
    """Who asks for a decision, and why. Only a job has a `request`."""

    who: str
    reason: str
    run: Run = field(default_factory=Run)
    request: str | None = None

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise UsageError("A decision needs a reason, for the record.")

    def to(self, action: Decision, subject: str | None = None) -> Decided:
        return Decided(
            action=action,
            who=self.who,
            reason=self.reason.strip(),
            at=clock.now(),
            subject=subject,
            request=self.request,
        )


def invalidate(engine: Engine, targets: Sequence[Slot], asked: Asked) -> None:
    """Make the next run of each slot run its body. A run that is under way starts again."""
    with engine.session() as session, session.transaction():
        for slot in sorted(targets):
            _, state = slots.raise_fence(session, slot)
            engine.append(session, slot, state, asked.to("invalidate"))
    engine.deliver(targets)


def freeze(engine: Engine, dataset: str | None, asked: Asked) -> None:
    """Once this returns, no commit of a new publication is under way or can start."""
    _control(engine, asked.to("freeze", dataset))


def unfreeze(engine: Engine, dataset: str | None, asked: Asked) -> None:
    if dataset not in (freezes := frozen(engine)):
        others = ", ".join(each or "everything" for each in freezes) or "nothing"
        raise Refused(f"There is no freeze on {dataset or 'everything'} to lift. Frozen now: {others}.")
    _control(engine, asked.to("unfreeze", dataset))


def frozen(engine: Engine) -> list[str | None]:
    """The datasets that are frozen. None stands for all."""
    with engine.session() as session:
        return [each.subject for each in slots.controls(session).standing if each.action == "freeze"]


def still_frozen(engine: Engine) -> list[str]:
    switched = [f"everything, by {admission.KILL_SWITCH}"] if admission.kill_switch_is_set() else []
    return [each or "everything" for each in frozen(engine)] + switched


def override_for(
    engine: Engine, pipeline: str, known: Collection[str], hours: float, asked: Asked
) -> datetime:
    """Override the budget of one of the `known` pipelines. Gives the time at which that ends."""
    if pipeline not in known:
        others = ", ".join(sorted(known)) or "none at all"
        raise UsageError(f"There is no pipeline {pipeline!r}. There is: {others}.")
    if not 0 < hours <= _MOST_HOURS:
        raise UsageError(f"`hours` must be more than 0 and at most {_MOST_HOURS}.")
    override(engine, pipeline, until := clock.now() + timedelta(hours=hours), asked)
    return until


def override(engine: Engine, pipeline: str, until: datetime, asked: Asked) -> None:
    """Let a pipeline publish with its error budget spent, for a while."""
    if until <= clock.now():
        raise UsageError("An override must end in the future.")
    _control(engine, replace(asked.to("override", pipeline), until=until))


def _control(engine: Engine, decision: Decided) -> None:
    with engine.session() as session, session.transaction(exclusive=True):
        engine.append(session, CONTROLS, slots.for_update(session, CONTROLS), decision)
    engine.deliver([CONTROLS])
