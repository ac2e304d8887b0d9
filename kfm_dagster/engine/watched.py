"""Call a body under watch, and start it again if someone changes what it reads."""

import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from datetime import datetime
from typing import Any

from kfm_dagster.engine import previous
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Upstream
from kfm_dagster.engine.inputs import as_input, why_waiting
from kfm_dagster.engine.reads import Reads, head_name
from kfm_dagster.engine.work import Produced
from kfm_dagster.ledger import history, slots
from kfm_dagster.model.errors import Blocked, NotPublished, ReadsMoved, UsageError
from kfm_dagster.model.labels import combined
from kfm_dagster.model.names import listed
from kfm_dagster.model.reads import Kind, Read
from kfm_dagster.model.records import Input, Recipe, Slot
from kfm_dagster.store.codecs import Unreadable
from kfm_dagster.versioning.reads.watch import current, note

RESTARTS = 3
# Stands as the argument of a version that was loaded from another ledger.
ELSEWHERE = "another ledger"
# For each body that is running, by its watch: its own slots' bases, and its inputs.
_bases: dict[int, Mapping[Slot, Input | None]] = {}
_declared: dict[int, set[Slot]] = {}
# How an orchestrator hears of a load outside our bodies, so that the protection can pass on.
told_of_loads: list[Callable[[Engine, Slot], None]] = []
# While a `Fetch` runs, this raises for a slot that it may not load.
check_load: ContextVar[Callable[[Slot], None]] = ContextVar("check_load", default=lambda _: None)
_engines: dict[int, Engine] = {}


def watched(
    reads: Reads,
    recipe: Recipe,
    body: Callable[[], Produced],
    *,
    bases: Mapping[Slot, Input | None],
    restarts: int,
    failed: list[Read],
) -> tuple[Produced, Recipe]:
    """The body's result, and the recipe with its reads. If it raises, `failed` gets what it had read.

    `bases` are the versions that it gets if it loads the slots that it makes.
    """
    surroundings = reads.surroundings
    for _ in range(restarts + 1):
        declared, watch = reads.declared(recipe), surroundings.watch()
        _bases[id(watch)], _declared[id(watch)] = bases, {each.slot for each in recipe.inputs}
        _engines[id(watch)] = reads.engine
        try:
            with watch.running(sys._getframe()):
                produced = body()
        except Exception:
            failed[:] = [*declared, *surroundings.recorded(watch)[0]]
            raise
        finally:
            del _bases[id(watch)], _declared[id(watch)], _engines[id(watch)]
        found, moved = surroundings.recorded(watch, produced.value)
        surroundings.files.wrote(watch.written, watch.appended, str(recipe.slot))
        if not (moved and restarts):
            break
        surroundings.forget()
    else:
        raise ReadsMoved(
            f"While the body of {recipe.slot} ran, {listed(moved)} changed, {restarts + 1} times over. "
            "Run it when that has settled, or name it in ignore_reads."
        )
    seen = {**watch.inherited(), **watch.seen}
    loaded = tuple(each for place, each in seen.items() if place[0] is Kind.HEAD)
    elsewhere = {head_name(each.slot) for each in loaded if each.argument}
    found = [
        Read(Kind.OPAQUE, ELSEWHERE) if each.kind is Kind.HEAD and each.name in elsewhere else each
        for each in found
    ]
    unique = {each.place: each for each in (*declared, *found)}
    outputs = produced.outputs and {
        dataset: replace(each, named_by_chance=watch.made(each.value))
        for dataset, each in produced.outputs.items()
    }
    produced = replace(produced, named_by_chance=watch.made(produced.value), outputs=outputs)
    return produced, replace(recipe, reads=tuple(sorted(unique.values())), loaded=loaded, result=None)


def load_input(engine: Engine, read: Input, annotation: Any = Any) -> Any:
    """The value of an input, in the form that its annotation asks for."""
    if read.rejected:
        raise Blocked(why_waiting([read]))
    if read.artifact is None:
        raise not_published(read.slot)
    try:
        return engine.load(read.artifact, annotation)
    except Unreadable as error:
        raise Unreadable(f"{read.slot} cannot be read. {error}") from None


def not_published(slot: Slot) -> NotPublished:
    return NotPublished(
        f"{slot} has no published version to read. Materialize it first. "
        f"If it has run, see: {slot.command('why')}"
    )


def load_as_read(engine: Engine, slot: Slot, sequence: int | None, as_of: datetime | None) -> Any:
    """Load a version. In a body, the slot's head becomes a read, and passes on its protection."""
    if (watch := current()) is None:
        check_load.get()(slot)
        artifact = engine.artifact(slot, sequence, as_of)
        for tell in told_of_loads:
            tell(engine, slot)
        return engine.load(artifact)
    if (running := _engines.get(id(watch))) and running.outer_ledger == engine.ledger != running.ledger:
        # A manager that the body makes itself knows nothing of `IdempotentIOManager(branch=...)`.
        engine = running
    if (
        sequence is None
        and as_of is None
        and engine.ledger == watch.ledger
        and head_name(slot) in watch.stand_ins
    ):
        return watch.stand_ins[head_name(slot)]()
    asked, bases = sequence is not None or as_of is not None, _bases.get(id(watch), {})
    if slot in bases and engine.ledger == watch.ledger:
        note(Kind.PREVIOUS, "")
        if asked:
            return engine.load(engine.artifact(slot, sequence, as_of))
        if (base := bases[slot]) is None:
            raise NotPublished(f"{slot} has no earlier version to build on. step.previous would be None.")
        return previous.load(engine, base)
    if (
        engine.ledger == watch.ledger
        and slot not in _declared.get(id(watch), ())
        and any(each.dataset == slot.dataset for each in bases)
    ):
        raise UsageError(
            f"The body loads {slot}, another partition of its own dataset. Name that in ins= or deps=, with "
            "a partition mapping, so that it is built first and never read while it is stale."
        )
    with engine.session() as session:
        head = as_input(Upstream(argument="", slot=slot), history.latest(session, [slot]).get(slot))
        earlier = history.version(session, slot, sequence, as_of) if sequence or as_of else None
        past = [earlier.protection, slots.state(session, slot).marked(earlier.sequence)] if earlier else []
    read = replace(
        head, protection=combined([head.protection, *past]), behind=(Slot(slot.dataset),) if past else ()
    )
    if engine.ledger != watch.ledger:
        read = Input(argument=ELSEWHERE, slot=slot, protection=read.protection)
    note(Kind.HEAD, head_name(slot), read)
    return engine.load(
        head.artifact if head.artifact and not asked else engine.artifact(slot, sequence, as_of)
    )
