"""Whether what a result read still holds, by the asset's declaration and its surroundings."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, groupby
from typing import Any

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.inputs import as_input
from kfm_dagster.engine.step import Step
from kfm_dagster.model import keys
from kfm_dagster.model.changes import code_change, read_change
from kfm_dagster.model.errors import KfmError, Outage, SourceError, UsageError, describe
from kfm_dagster.model.names import listed
from kfm_dagster.model.reads import FOUND, OF_CODE, OF_PATHS, UNWATCHED, Kind, Place, Read
from kfm_dagster.model.records import Input, Operation, Publication, Recipe, Slot
from kfm_dagster.model.secrets import without_secrets
from kfm_dagster.model.shared_lists import once_for_each_list
from kfm_dagster.versioning.reads.surroundings import Surroundings

# Losing one of these from the declaration changes what the body is given or does.
_MISSED = {Kind.CODE, Kind.OBJECT, Kind.NAME, Kind.ORDER, Kind.WINDOW, Kind.METADATA}
# Stands as the argument of another output of the same body, which this one is said to be built on.
SIBLING = "another output"


@dataclass(frozen=True, slots=True)
class Comparison:
    """A result's reads against today's. `doubts` are those of its unwatched reads that nothing settles."""

    changed: tuple[tuple[Read | None, Read], ...] = ()
    doubts: tuple[Read, ...] = ()
    # It has no record of its reads.
    unrecorded: bool = False

    @property
    def holds(self) -> bool:
        return not (self.changed or self.doubts or self.unrecorded)


@dataclass(kw_only=True)
class Reads:
    """Make one for each plan of a dataset or attempt at a slot, and close its `resources` afterwards.

    `config` gives the values of the step's config. Without it, their order is not compared.
    """

    engine: Engine
    definition: Definition
    latest: Callable[[Sequence[Slot]], Mapping[Slot, Publication]]
    resources: ExitStack
    config: Callable[[], Mapping[str, Any]] | None = None
    tags: Mapping[str, str] | None = None
    writes: bool = False
    _answers: dict[tuple[str, str], str] = field(default_factory=dict)
    _opened: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def surroundings(self) -> Surroundings:
        definition = self.definition
        found = self.engine.surroundings(definition.reaches, definition.ignore_reads, writes=self.writes)
        return replace(
            found,
            tags=self.tags,
            look_up=definition.look_up,
            head=lambda name: self._head(Slot(*json.loads(name))),
        )

    def _head(self, slot: Slot) -> str:
        found = self.latest([slot]).get(slot)
        return found.artifact.checksum if found and found.artifact else "absent"

    def is_effect(self, operation: Operation) -> bool:
        """Whether running the body again may add rows somewhere, so that no doubt is reason enough."""
        if self.definition.read_only or self.definition.plain:
            return False
        if operation.artifact.is_effect or self.definition.takes_resource:
            return True
        if operation.recipe.reads is None:
            return self.definition.reaches[0].seems_to_write
        return any(each.kind is Kind.WRITES for each in operation.recipe.reads)

    def lasts_until_next_body(self, operation: Operation) -> bool:
        """Whether the result stands for work elsewhere, which any later body may have overwritten."""
        kinds = {each.kind for each in operation.recipe.reads or ()}
        reaches_out = bool(kinds & UNWATCHED - {Kind.CLOCK}) and not self.definition.read_only
        return operation.artifact.is_effect or reaches_out or self.is_effect(operation)

    def with_lost_as_doubts(self, operation: Operation) -> Operation:
        """A file that changed under an effect may be its own work, which is no reason to repeat that."""
        if not (operation.recipe.reads and self.is_effect(operation)):
            return operation
        lost = {
            each: Read(Kind.REWRITTEN, each.name)
            for each in operation.recipe.reads
            if each.kind in OF_PATHS and not each.digest and self.surroundings.counts(each.place)
        }
        reads = tuple(sorted({lost.get(each, each) for each in operation.recipe.reads}))
        return replace(operation, recipe=replace(operation.recipe, reads=reads))

    def compare(self, operation: Operation, recipe: Recipe) -> Comparison:
        """`recipe` is today's. Nothing but a probe reaches outside this machine."""
        if (reads := operation.recipe.reads) is None:
            return Comparison(unrecorded=True)
        passed_over = {Kind.LIBRARY, Kind.SECRET, Kind.SECRET_SETTING} if self.is_effect(operation) else set()
        counted = [each for each in reads if each.kind not in passed_over]
        changed = [*self._declared_changes(counted, recipe, passed_over), *self.moved(counted, recipe)]
        unstable = [now for _, now in changed if now.kind is Kind.GLOBAL]
        return Comparison(
            tuple(each for each in changed if each[1].kind is not Kind.GLOBAL),
            (*self.doubts(reads), *unstable),
        )

    def changed_since(self, reads: Sequence[Read], recipe: Recipe) -> list[tuple[Read | None, Read]]:
        """Of the reads of a body that gave no result."""
        changed = [*self._declared_changes(reads, recipe, {Kind.GLOBAL}), *self.moved(reads, recipe)]
        return [each for each in changed if each[0] is None or each[0].digest]

    def moved(self, reads: Sequence[Read], recipe: Recipe) -> Iterator[tuple[Read, Read]]:
        """A head that is also an input is taken as the recipe has it, which may be as it will be."""
        given = _heads_among(recipe.inputs) if any(each.kind is Kind.HEAD for each in reads) else {}
        rest = [each for each in reads if each.kind is not Kind.HEAD or given.get(each.name) != each.digest]
        return self.surroundings.moved(rest, str(recipe.slot))

    def doubts(self, reads: Sequence[Read]) -> list[Read]:
        if self.definition.volatile is not None or self.definition.probes:
            return []
        return [each for each in reads if each.kind in UNWATCHED and self.surroundings.counts(each.place)]

    def _declared_changes(
        self, reads: Sequence[Read], recipe: Recipe, passed_over: set[Kind]
    ) -> Iterator[tuple[Read | None, Read]]:
        then = {each.place: each for each in reads if each.kind not in FOUND}
        now = {each.place: each for each in self.declared(recipe, then)}
        missed = _MISSED - (set() if self.config else {Kind.ORDER})
        if all(each.settings is not None for each in self.definition.resources.values()):
            missed.add(Kind.RESOURCE)
        now = {place: Read(*place, "absent") for place in then if place[0] in missed} | now
        for place, read in now.items():
            checked = read.kind not in UNWATCHED and read.kind not in passed_over
            if checked and then.get(place) != read and self.surroundings.counts(place):
                yield then.get(place), read

    def declared(self, recipe: Recipe, earlier: Mapping[Place, Read] | None = None) -> list[Read]:
        """The reads that are known without running the body. `earlier` ones lend their stamps."""
        definition, found = self.definition, list(self._of_dataset)
        files = self.surroundings.files
        for text in definition.paths:
            name = files.name(files.path(text.replace("{partition}", recipe.slot.partition)))
            found.append(
                self.surroundings.now((earlier or {}).get((Kind.PATH, name)) or Read(Kind.PATH, name))
            )
        found += chain.from_iterable(_names_and_orders(recipe.inputs).values())
        return [*found, *self.answers(recipe)]

    @cached_property
    def _of_dataset(self) -> list[Read]:
        definition, keyed = self.definition, self.surroundings.keyed
        found = [Read(*place, digest) for place, digest in self.surroundings.in_code.items()]
        own = definition.reaches[0]
        if own.digest and (definition.states_version or own.hidden or own.follows_objects):
            found.append(Read(Kind.CODE, "the body", own.digest))
        for name, resource in definition.resources.items():
            found.append(Read(Kind.CODE, f"the resource {name}", resource.reach.digest))
            for setting, value in (resource.settings or {}).items():
                found.append(Read(Kind.RESOURCE, f"{name}.{setting}", keyed(without_secrets(setting, value))))
        found += [
            Read(Kind.METADATA, name, keys.digest(each)) for name, each in definition.shown.items() if each
        ]
        for name, value in self.config().items() if self.config else ():
            found += [Read(Kind.ORDER, name, keys.digest(order))] if (order := list(_orders(value))) else []
        return found

    def answers(self, recipe: Recipe, *, again: bool = False) -> Iterator[Read]:
        for name, probe in self.definition.probes.items():
            asked = name, recipe.slot.partition if probe.step else ""
            if again or asked not in self._answers:
                try:
                    arguments = {each: self._resource(each) for each in probe.resources}
                    answer = probe.call(arguments, Step.of(recipe) if probe.step else None)
                except Exception as error:
                    raise SourceError(
                        f"The probe {name} of {recipe.slot} failed: {describe(error)}"
                    ) from error
                self._answers[asked] = self._digest(name, answer)
            yield Read(Kind.PROBE, name, self._answers[asked])

    def _digest(self, name: str, answer: Any) -> str:
        try:
            return self.surroundings.keyed(keys.digest(_plain(answer), f"The answer of the probe {name}"))
        except Outage:
            raise
        except KfmError as error:
            raise UsageError(str(error)) from None

    def _resource(self, name: str) -> Any:
        if name not in self._opened:
            self._opened[name] = self.resources.enter_context(self.definition.resources[name].open())
        return self._opened[name]

    def loaded(self, earlier: Sequence[Input]) -> tuple[Input, ...]:
        """The heads that a body loaded, as they are now. Those of another ledger stay as they were."""
        latest = self.latest([each.slot for each in earlier]) if earlier else {}
        found = []
        for each in earlier:
            now = as_input(Upstream(argument="", slot=each.slot), latest.get(each.slot))
            if each.argument == SIBLING and now.artifact:
                found.append(replace(each, protection=now.protection))
            else:
                found.append(each if each.argument else now)
        return tuple(found)

    def in_words(self, operation: Operation | None, changed: Sequence[tuple[Read | None, Read]]) -> list[str]:
        named = {now.kind for _, now in changed}
        code = (
            code_change(operation.code, self.definition.code_parts) if operation and named & OF_CODE else ""
        )
        found = [
            code if now.kind is Kind.CODE and "(" in code else read_change(then, now) for then, now in changed
        ]
        return list(dict.fromkeys(found))


@once_for_each_list
def _heads_among(inputs: Sequence[Input]) -> Mapping[str, str | None]:
    return {head_name(each.slot): each.version for each in inputs if each.artifact}


def _by_argument(inputs: Sequence[Input]) -> dict[str, list[Read]]:
    """What a body sees of each argument beside the bytes: the files' names, and the partitions' order."""
    found: dict[str, list[Read]] = {}
    for argument, group in groupby(inputs, key=lambda each: each.argument):
        if not argument:
            continue
        given, reads = list(group), found.setdefault(argument, [])
        if names := [each.artifact.name for each in given if each.artifact and each.artifact.name]:
            reads.append(Read(Kind.NAME, argument, keys.digest(names)))
        if (order := [each.slot.partition for each in given]) != sorted(order):
            reads.append(Read(Kind.WINDOW, argument, keys.digest(order)))
    return found


def _unless_split(parts: Sequence[dict[str, list[Read]]]) -> dict[str, list[Read]] | None:
    found = {argument: reads for each in parts for argument, reads in each.items()}
    return found if len(found) == sum(map(len, parts)) else None


_names_and_orders = once_for_each_list(_by_argument, _unless_split)


def head_name(slot: Slot) -> str:
    return json.dumps([slot.dataset, slot.partition], ensure_ascii=False)


def digest_of(changed: Sequence[tuple[Read | None, Read]]) -> str:
    return keys.sha256(repr([(*now.place, now.digest) for _, now in changed]))


def unwatched(doubts: Sequence[Read]) -> str:
    return f"Its body rests on what cannot be checked: {listed(doubts)}"


def ways_to_settle(doubts: Sequence[Read]) -> str:
    if unstable := [each.name for each in doubts if each.kind is Kind.GLOBAL]:
        return (
            f'Make it inside the body, or if it does not matter, add ignore_reads=["global:{unstable[0]}"].'
        )
    return (
        "To settle it, add depends_on=[a probe that changes when that does], volatile=True to run it every "
        "time, or volatile=False if it does not matter."
    )


def _orders(value: Any) -> Iterator[list[str]]:
    if isinstance(value, Mapping) and len(value) > 1:
        yield [str(key) for key in value]
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    for item in items:
        yield from _orders(item)


def _plain(answer: Any) -> Any:
    """Database rows and NumPy's numbers, as the lists and numbers that they stand for."""
    if hasattr(answer, "tolist"):
        return answer.tolist()
    if isinstance(answer, Sequence) and not isinstance(answer, str | bytes):
        return [_plain(each) for each in answer]
    return answer
