"""What needs someone's attention, and what they can do about it."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kfm_dagster.cli.report.heat import Condition
from kfm_dagster.engine.admission import KILL_SWITCH, kill_switch_is_set
from kfm_dagster.engine.plan import Plan
from kfm_dagster.engine.queries.exposure import Notice
from kfm_dagster.model.journal import Decided
from kfm_dagster.model.names import counted, listed
from kfm_dagster.model.records import Attempt, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.telemetry.budget import Band, Standing, budget_left

_MOST_NAMED = 8
# What is said of one slot and of several, and the command that helps.
_TROUBLES = {
    Condition.FAILED: ("failed", "failed", "why"),
    Condition.BLOCKED: ("is blocked", "are blocked", "plan"),
    Condition.REJECTED: ("was rejected by a gate", "were rejected by a gate", "why"),
    Condition.HELD: ("waits for approval", "wait for approval", "approve"),
    Condition.ROLLED_BACK: ("was rolled back", "were rolled back", "history"),
}


@dataclass(frozen=True, slots=True)
class Item:
    condition: Condition
    title: str
    detail: str
    command: str


def freezes(controls: SlotState) -> Iterator[Item]:
    if kill_switch_is_set():
        yield Item(Condition.FROZEN, "Everything is frozen", f"{KILL_SWITCH} is set.", f"unset {KILL_SWITCH}")
    for each in controls.standing:
        if each.action == "freeze":
            command = Slot(each.subject).command("unfreeze") if each.subject else "kfm unfreeze"
            detail = f"By {each.who}, since {each.at:%Y-%m-%d %H:%M} UTC: {each.reason}"
            title = f"{each.subject or 'Everything'} is frozen"
            yield Item(Condition.FROZEN, title, detail, f"{command} --reason REASON")


def notice(each: Notice) -> Item:
    name = listed(each.datasets)
    if each.kind == "takedown":
        return Item(Condition.FROZEN, f"A takedown of {name} is in force", each.message, each.next)
    if each.kind == "pair":
        return Item(Condition.FAILED, "The ledger does not fit its store", each.message, "kfm doctor")
    if each.kind == "place":
        return Item(Condition.FAILED, f"A former place may have copies of {name}", each.message, "kfm places")
    return Item(Condition.HELD, f"{name} is public and not declared here", each.message, each.next)


def budget(standing: Standing, override: Decided | None) -> Iterator[Item]:
    worst, name = standing.binding, standing.objectives.pipeline
    if worst is None or worst.band is Band.GREEN:
        return
    left = f"Its {worst.name.replace('_', ' ')} budget has {budget_left(worst)} left."
    if worst.band is Band.YELLOW:
        detail = f"{left} Retries are halved, and backfills try a canary first."
        yield Item(Condition.REJECTED, f"Pipeline {name} is slowed down", detail, "kfm slo")
    elif override:
        detail = (
            f"{left} {override.who} allowed this until {override.until:%Y-%m-%d %H:%M} UTC: {override.reason}"
        )
        yield Item(Condition.REJECTED, f"Pipeline {name} runs on an override", detail, "kfm slo")
    else:
        command = f"kfm override {shlex.quote(name)} --hours 4 --reason REASON"
        yield Item(
            Condition.FAILED, f"Pipeline {name} is stopped", f"{left} It publishes nothing new.", command
        )


def slots(
    conditions: Mapping[Slot, Condition], plans: Mapping[Slot, Plan], troubles: Mapping[Slot, Attempt]
) -> Iterator[Item]:
    """One item for each dataset and kind of trouble, however many partitions share it."""
    for wanted, (one, several, verb) in _TROUBLES.items():
        by_dataset = defaultdict(list)
        for slot, condition in conditions.items():
            if condition is wanted:
                by_dataset[slot.dataset].append(slot)
        for dataset, (first, *others) in by_dataset.items():
            title, detail = f"{first} {one}", _cause(wanted, plans[first], troubles.get(first))
            if others:
                title = f"{counted(len(others) + 1, 'partition')} of {dataset} {several}"
                named = ", ".join(each.partition for each in others[:_MOST_NAMED])
                more = f" and {len(others) - _MOST_NAMED:,} more" if len(others) > _MOST_NAMED else ""
                detail = f"{first.partition}: {detail} The others: {named}{more}."
            yield Item(wanted, title, detail, first.command(verb) + " --reason REASON" * (verb == "approve"))


def sink(name: str, error: str | None) -> Item:
    return Item(Condition.FAILED, f"Deliveries to {name} are failing", error or "", "kfm outbox list")


def _cause(condition: Condition, plan: Plan, trouble: Attempt | None) -> str:
    state = plan.state
    if condition is Condition.BLOCKED:
        return plan.reasons[-1]
    if condition is Condition.FAILED and trouble:
        return trouble.reason
    if condition is Condition.ROLLED_BACK:
        return f"{'An earlier' if state.head else 'No'} version is served until a corrected one is published."
    checks = state.waiting.checks if state.waiting else state.checks
    failing = (each for each in checks if each.fails("hold" if condition is Condition.HELD else "reject"))
    said = ". ".join(
        f"The {each.gate} check says: {each.verdict.message.rstrip('.') or 'it fails'}" for each in failing
    )
    if state.head is None:
        return f"{said}. Nothing is published yet."
    if state.waiting and not state.waiting.operation.artifact.same_content(state.artifact):
        return f"{said}. The previous version is still served."
    if state.head.rejected:
        return f"{said}. This is the published version, so it has no public copy, and its readers wait."
    return f"{said}. This is the version that is served."
