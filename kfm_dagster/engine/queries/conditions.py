"""The condition of each slot: what the planner says of it, and what is unresolved in it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.plan import Action, Block, Plan
from kfm_dagster.ledger import attempts, journal, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.errors import LockBusy
from kfm_dagster.model.journal import Began, Settled
from kfm_dagster.model.records import Outcome, Slot


class Condition(StrEnum):
    """The worst comes first."""

    FAILED = "failed"
    BLOCKED = "blocked"
    REJECTED = "rejected"
    HELD = "held"
    FROZEN = "frozen"
    ROLLED_BACK = "rolled_back"
    RUNNING = "running"
    STALE = "stale"
    MISSING = "missing"
    PUBLISHED = "published"


@dataclass(frozen=True, slots=True)
class Finding:
    """A slot's condition. One that needs a person has its `cause`, and the `command` that helps."""

    condition: Condition
    cause: str = ""
    command: str | None = None


@dataclass(frozen=True, slots=True)
class FailedRun:
    """The orchestrator's latest run of a slot, which failed."""

    id: str
    at: datetime

    def finding(self, slot: Slot) -> Finding:
        cause = f"Its step failed in run {self.id[:8]}, whose log has the error."
        return Finding(Condition.FAILED, cause, slot.command("materialize"))


def findings(
    engine: Engine, plans: Iterable[Plan], failed_runs: Mapping[Slot, FailedRun]
) -> dict[Slot, Finding]:
    """For each slot but the orphans. `plans` come upstream first."""
    by_dataset = defaultdict(list)
    for plan in (each for each in plans if each.action is not Action.ORPHAN):
        by_dataset[plan.slot.dataset].append(plan)
    found: dict[Slot, Finding] = {}
    with engine.session() as session:
        for dataset, own in by_dataset.items():
            steps, replays = (attempts.unresolved(session, dataset, replays=each) for each in (False, True))
            for plan in own:
                slot = plan.slot
                trouble = (
                    _interrupted(session, plan)
                    or _failed(session, plan, steps.get(slot))
                    or _diverged(plan, replays.get(slot))
                    or _refused(plan)
                    or _blocked(plan, found)
                    or _failed_outside(plan, failed_runs.get(slot))
                    or _rolled_back(plan)
                )
                found[slot] = _still_served(plan, trouble) or trouble or Finding(_calm(plan))
    return found


def _interrupted(session: Session, plan: Plan) -> Finding | None:
    """A body has begun and not ended, and nobody holds its slot's lock."""
    slot, began = plan.slot, plan.state.running
    if began is None:
        return None
    with suppress(LockBusy), session.locked([str(slot)], 0):
        # It may have ended since it was planned.
        if slots.state(session, slot).running == began:
            cause = (
                f"It was interrupted: the process of {began.run.actor} died in the body, or lost its lock."
            )
            return Finding(Condition.FAILED, cause, slot.command("materialize"))
    return None


def _failed(session: Session, plan: Plan, failure: Attempt | None) -> Finding | None:
    """A failure is over once a step has ended in another way, or the slot has no such work left."""
    state = plan.state
    if plan.action is Action.CURRENT or (plan.blocked_by is Block.ROLLBACK and not plan.due):
        return None
    if failure:
        verb = "materialize" if failure.terminated else "why"
        cause = "Its run was terminated." if failure.terminated else failure.reason
        return Finding(Condition.FAILED, cause, plan.slot.command(verb))
    # A restore brings the journal back, and no attempts.
    if state.position and (plan.last is None or plan.last.outcome in (Outcome.FROZEN, Outcome.BLOCKED)):
        ending = _last_body(session, plan.slot) if plan.runs_body or state.ran == "" else None
        if ending and ending.outcome is Outcome.FAILED and (state.ran == "" or ending.key == plan.recipe_key):
            return Finding(Condition.FAILED, ending.reason, plan.slot.command("why"))
    return None


def _last_body(session: Session, slot: Slot) -> Settled | None:
    """How the slot's last body ended, replays aside."""
    attempt = ending = None
    for event in (each.entry.event for each in journal.entries(session, slot)):
        if isinstance(event, Began) and not event.replay:
            attempt, ending = event.attempt, None
        elif isinstance(event, Settled) and event.attempt == attempt:
            ending = event
    return ending


def _diverged(plan: Plan, replay: Attempt | None) -> Finding | None:
    """It stands until the head is replayed with success, or is replaced."""
    if replay is None or replay.terminated or plan.head is None or replay.key != plan.head.key:
        return None
    cause = replay.reason if replay.outcome is Outcome.DIVERGED else f"Its replay failed: {replay.reason}"
    return Finding(Condition.FAILED, cause, plan.slot.command("replay"))


def _refused(plan: Plan) -> Finding | None:
    """A held or rejected result stands until it is answered, or a run has replaced it."""
    slot, state, waiting = plan.slot, plan.state, plan.state.waiting
    if not (waiting or state.fails_gates):
        return None
    held = waiting is not None and waiting.outcome is Outcome.HELD
    checks = waiting.checks if waiting else state.checks
    said = [
        f"The {each.gate} check says: {verbatim(each.verdict.message.rstrip('.')) or 'it fails'}."
        for each in checks
        if each.fails("hold") or (each.fails("reject") and not held)
    ]
    if waiting and state.undecided is None:
        said.append("It was turned down.")
    if state.head is None:
        said.append("Nothing is published yet.")
    elif waiting and not waiting.operation.artifact.same_content(state.artifact):
        said.append("The previous version is still served.")
    elif state.head.rejected:
        said.append("This is the published version, so it has no public copy, and its readers wait.")
    else:
        said.append("This is the version that is served.")
    if plan.blocked_by is Block.HOLD and held:
        return Finding(Condition.HELD, " ".join(said), f"{slot.command('approve')} --reason REASON")
    if plan.blocked_by not in (None, Block.HOLD, Block.REJECTION, Block.FREEZE):
        said.append(plan.reasons[-1])
    elif plan.due:
        said.append("It is due to run again, which may settle this.")
    return Finding(Condition.HELD if held else Condition.REJECTED, " ".join(said), slot.command("why"))


def _blocked(plan: Plan, earlier: Mapping[Slot, Finding]) -> Finding | None:
    """Any block needs a person, unless it only waits for an input that is on its way."""
    if plan.blocked_by in (None, Block.FREEZE, Block.ROLLBACK):
        return None
    if plan.blocked_by is Block.HOLD and plan.due:
        cause = f"There is nothing to approve until a run has found this: {plan.reasons[-1]}"
        return Finding(Condition.BLOCKED, cause, plan.slot.command("materialize"))
    if plan.blocked_by is Block.INPUT and plan.recipe:
        inputs = [
            each for each in plan.recipe.all_inputs if each.rejected or each.unfinished or not each.version
        ]
        if inputs:
            coming = (Condition.RUNNING, Condition.FROZEN)
            if all(each.slot in earlier and earlier[each.slot].condition in coming for each in inputs):
                return None
        elif not plan.state.head and not any(earlier[each].command for each in plan.after if each in earlier):
            # What it lacks are partitions that do not exist yet.
            return None
    return Finding(Condition.BLOCKED, plan.reasons[-1], plan.slot.command("plan"))


def _failed_outside(plan: Plan, run: FailedRun | None) -> Finding | None:
    """The step failed where the ledger could not hear of it, as a plain asset's body does."""
    if run is None or plan.action is Action.CURRENT or plan.blocked_by:
        return None
    last = plan.last
    if last and (last.at > run.at or (last.run_id == run.id and not last.outcome.ok)):
        return None
    return run.finding(plan.slot)


def _rolled_back(plan: Plan) -> Finding | None:
    """It stands while today's source and code give what was taken back."""
    state, latest = plan.state, plan.state.latest
    # Of a body that always runs, only the last result is known.
    undone = latest is None or latest.outcome is not Outcome.ROLLED_BACK or latest.key == state.ran
    stays = plan.action is Action.ALWAYS and not (undone or plan.due or plan.blocked_by)
    if plan.blocked_by is not Block.ROLLBACK and not stays:
        return None
    cause = f"{'An earlier' if state.head else 'No'} version is served until a corrected one is published."
    return Finding(Condition.ROLLED_BACK, cause, plan.slot.command("history"))


def _still_served(plan: Plan, trouble: Finding | None) -> Finding | None:
    """Readers get what they should not, and a run ends that. No other `trouble` may hide it."""
    state, said, condition = plan.state, [], Condition.BLOCKED
    if plan.tightens and state.head and state.exposes(state.head):
        said.append("It is still public, though stricter rules are declared for it now. A run applies them.")
    rolled_back = state.head is not None and state.head.outcome is Outcome.ROLLED_BACK
    copied, checksum = state.copied, state.artifact.checksum if state.artifact else None
    has_other = copied is not None and (not copied.ended or copied.checksum != checksum)
    if plan.copies and has_other and state.is_taken_back:
        said.append("Its copy elsewhere still has what was taken back, until a run catches that up.")
    if not said:
        return None
    if trouble and trouble.condition in (Condition.FAILED, Condition.ROLLED_BACK):
        condition = trouble.condition
    elif rolled_back and not trouble:
        condition = Condition.ROLLED_BACK
    cause = " ".join([*said, trouble.cause] if trouble else said)
    return Finding(condition, cause, plan.slot.command("materialize"))


def _calm(plan: Plan) -> Condition:
    if plan.state.running:
        return Condition.RUNNING
    if plan.blocked_by is Block.FREEZE:
        return Condition.FROZEN
    if not plan.state.head:
        return Condition.MISSING
    behind = plan.due or plan.blocked_by or plan.action in (Action.RUN, Action.REUSE)
    return Condition.STALE if behind else Condition.PUBLISHED
