"""All that needs a person, and what they can do about it. The report, `status` and `slo` show this."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from kfm_dagster.engine.admission import KILL_SWITCH, kill_switch_is_set
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.queries import health, versions
from kfm_dagster.engine.queries.conditions import Condition, Finding
from kfm_dagster.engine.queries.exposure import Notice, notices
from kfm_dagster.ledger import dead_letters
from kfm_dagster.model import clock
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.journal import CONTROLS
from kfm_dagster.model.names import counted, listed
from kfm_dagster.model.records import Slot
from kfm_dagster.telemetry.budget import Band, Budget, budget_left

_MOST_NAMED = 8
# Nothing takes a dead letter off the record, so it is listed only for a while.
_RECENT = timedelta(days=7)
# What is said of one slot, and of several.
_TROUBLES = {
    Condition.FAILED: ("failed", "failed"),
    Condition.BLOCKED: ("is blocked", "are blocked"),
    Condition.REJECTED: ("was rejected by a gate", "were rejected by a gate"),
    Condition.HELD: ("waits for approval", "wait for approval"),
    Condition.ROLLED_BACK: ("was rolled back", "were rolled back"),
}


@dataclass(frozen=True, slots=True)
class Item:
    kind: Literal["freeze", "notice", "budget", "slot", "delivery", "message"]
    condition: Condition
    title: str
    detail: str
    command: str


def items(
    engine: Engine,
    declared: Collection[str],
    found: Mapping[Slot, Finding],
    pipelines: Sequence[health.Pipeline],
) -> list[Item]:
    """The whole project's. It is empty only if nothing needs a person."""
    return [
        *_freezes(engine),
        *map(_notice, notices(engine, declared)),
        *(item for each in pipelines for item in _budgets(each, found)),
        *of_slots(found),
        *_deliveries(engine),
        *_set_aside(engine),
    ]


def of_slots(found: Mapping[Slot, Finding]) -> Iterator[Item]:
    """One item for each dataset and kind of trouble, however many partitions share it."""
    for wanted, (one, several) in _TROUBLES.items():
        by_dataset = defaultdict(list)
        for slot, each in found.items():
            if each.condition is wanted:
                by_dataset[slot.dataset].append(slot)
        for dataset, (first, *others) in by_dataset.items():
            title, detail = f"{first} {one}", found[first].cause
            if others:
                title = f"{counted(len(others) + 1, 'partition')} of {dataset} {several}"
                named = listed([verbatim(each.partition) for each in others], _MOST_NAMED)
                detail = f"{verbatim(first.partition)}: {detail.rstrip('.')}. The others: {named}."
            yield Item("slot", wanted, title, detail, found[first].command or "")


def _freezes(engine: Engine) -> Iterator[Item]:
    if kill_switch_is_set():
        detail = f"{KILL_SWITCH} is set."
        yield Item("freeze", Condition.FROZEN, "Everything is frozen", detail, f"unset {KILL_SWITCH}")
    for each in versions.state(engine, CONTROLS).standing:
        if each.action == "freeze":
            command = Slot(each.subject).command("unfreeze") if each.subject else "kfm unfreeze"
            detail = f"By {each.who}, since {each.at:%Y-%m-%d %H:%M} UTC: {verbatim(each.reason)}"
            title = f"{each.subject or 'Everything'} is frozen"
            yield Item("freeze", Condition.FROZEN, title, detail, f"{command} --reason REASON")


def _notice(each: Notice) -> Item:
    name = listed(each.datasets)
    condition, title, command = {
        "takedown": (Condition.FROZEN, f"A takedown of {name} is in force", each.next),
        "store": (Condition.FAILED, "The store cannot be read", each.next),
        "pair": (Condition.FAILED, "The ledger does not fit its store", "kfm doctor"),
        "place": (Condition.FAILED, f"A former place may have copies of {name}", "kfm places"),
        "undeclared": (Condition.HELD, f"{name} is public and not declared here", each.next),
    }[each.kind]
    return Item("notice", condition, title, each.message, command)


def _budgets(pipeline: health.Pipeline, found: Mapping[Slot, Finding]) -> Iterator[Item]:
    standing, name, override = pipeline.standing, pipeline.name, pipeline.override

    def item(condition: Condition, title: str, detail: str, command: str = "kfm slo") -> Item:
        return Item("budget", condition, f"Pipeline {name} {title}", detail, command)

    worst = standing.binding if standing.band is not Band.GREEN else None
    if worst and worst.band is Band.YELLOW:
        detail = f"{_left(worst)} Retries are halved, and backfills try a canary first."
        yield item(Condition.REJECTED, "is slowed down", detail)
    elif worst and override:
        allowed = f"{override.who} allowed this until {override.until:%Y-%m-%d %H:%M} UTC"
        detail = f"{_left(worst)} {allowed}: {verbatim(override.reason)}"
        yield item(Condition.REJECTED, "runs on an override", detail)
    elif worst:
        command = f"kfm override {shlex.quote(name)} --hours 4 --reason REASON"
        yield item(Condition.FAILED, "is stopped", f"{_left(worst)} It publishes nothing new.", command)
    if (last := standing.last_deadline) and last.late:
        detail = f"At {last.at:%Y-%m-%d %H:%M} UTC, these were not up to date: {named_late(last.late)}."
        yield item(Condition.FAILED, "missed its last deadline", detail, "kfm plan")
    conditions = {each.condition for slot, each in found.items() if slot.dataset in pipeline.datasets}
    # While failures are listed themselves, the budgets that they have spent are no news.
    told = ["success", "validation"] if conditions & {Condition.FAILED, Condition.REJECTED} else []
    told += [worst.name] if worst and worst.band is Band.RED else []
    # Under the default objectives one failure is red for a month, and nobody has promised them.
    for each in standing.budgets if pipeline.promised else ():
        if each.band is Band.RED and each.name not in told:
            detail = (
                f"{_left(each)} {each.bad:,} of {counted(each.events, 'event')} missed. This stops nothing."
            )
            yield item(Condition.FAILED, f"has spent its {each.name.replace('_', '-')} budget", detail)


def named_late(late: Sequence[Slot]) -> str:
    return ", ".join(map(str, late[:_MOST_NAMED])) + " and more" * (len(late) > _MOST_NAMED)


def _left(budget: Budget) -> str:
    return f"Its {budget.name.replace('_', '-')} budget has {budget_left(budget)} left."


def _deliveries(engine: Engine) -> Iterator[Item]:
    defined = {each.name for each in engine.receivers}
    for each in health.backlog(engine):
        if each.sink not in defined:
            title, detail = f"Deliveries to {each.sink} have no receiver", "It is not in the definitions."
        elif each.failed or each.last_error:
            title, detail = f"Deliveries to {each.sink} are failing", each.last_error or ""
        else:
            if each.cause:
                yield Item("delivery", Condition.HELD, each.waits, each.cause, "kfm outbox list")
            continue
        yield Item("delivery", Condition.FAILED, title, detail, "kfm outbox list")


def _set_aside(engine: Engine) -> Iterator[Item]:
    with engine.session() as session:
        recent = [each for each in dead_letters.messages(session) if clock.now() - each.at < _RECENT]
    if recent:
        title = f"{counted(len(recent), 'queue message')} could not be used this week"
        yield Item("message", Condition.FAILED, title, f"The latest: {recent[-1].reason}", "kfm events list")
