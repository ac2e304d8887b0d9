"""Carrying on the config that was given for a head, in runs that nobody configures by hand."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import dagster as dg

from kfm_dagster.engine import configs
from kfm_dagster.engine.definition import CHECK_SPECS, TIME_WINDOWS
from kfm_dagster.engine.queries import versions
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.config_records import GIVEN, WITHHELD
from kfm_dagster.model.errors import ArtifactDamaged, UsageError
from kfm_dagster.model.keys import config_digests
from kfm_dagster.model.records import Operation, Slot
from kfm_dagster.plugin.declaration import declaration_of
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.steps import config

# The config of an asset's op under "", and that of its resources by key.
Given = Mapping[str, Any]
# A shorter partition key is in other text by chance.
_TELLING = 4
_LOST = {WITHHELD: False}


@dataclass(frozen=True, slots=True)
class _Known:
    """One dataset. `published` are the places of those `partitions` that have a head."""

    partitions: Sequence[str]
    places: Mapping[str, int]
    published: Sequence[int]
    heads: Mapping[Slot, Operation]
    attempts: Mapping[Slot, Attempt]


class Carrier:
    """Make one for each command or tick, since it remembers the heads."""

    def __init__(
        self, project: Project, instance: dg.DagsterInstance, partitions: Callable[[str], Sequence[str]]
    ) -> None:
        self._project, self._instance, self._partitions = project, instance, partitions
        self._known, self._of_run = cache(self._read), cache(self._given_to_run)
        self._configurable = cache(self._takes_config)
        self._latest = cache(partial(versions.latest, project.engine))
        self._records: dict[str, Mapping[str, Any]] = {}

    def carried(self, slot: Slot, replaced: Callable[[str, str | None], bool]) -> Given:
        """What was given for the slot's head, or for its nearest partition's if it has none.

        `replaced` says whether the caller has its own value for a field of a part, which is then left out.
        Raises UsageError if the rest cannot be given again.
        """
        if not self._configurable(slot.dataset):
            return {}
        known = self._known(slot.dataset)
        found = {} if slot in known.heads else self._of_attempt(known.attempts.get(slot))
        others = [] if found or slot in known.heads else self._nearest(slot)
        origin = others[0] if others else slot
        found = self.of_head(origin) if origin in known.heads else found
        kept: dict[str, Any] = {}
        for part, field, value in _fields(found):
            if part == config.UNSEEN or replaced(part, field):
                continue
            name = ".".join(filter(None, [part, field])) or "config"
            if cause := self._why_not(origin, value, unseen=config.UNSEEN in found):
                raise UsageError(
                    f"{origin} was given {name}{cause}. Run {slot} once with its config, or give that with "
                    "kfm.sensors(..., run_config=...) or --config FILE."
                )
            if others and self._is_its_own(others, part, field, value):
                raise UsageError(
                    f"{slot} is new, and each partition before it seems to have its own {name}. Run it once "
                    "with its config, from a schedule, the Launchpad or --config FILE. If a schedule always "
                    "does that, add auto=False."
                )
            kept[part] = value if field is None else {**kept.get(part, {}), field: value}
        return kept

    def of_head(self, slot: Slot) -> Given:
        """With marks in place of what cannot be given again."""
        known = self._known(slot.dataset)
        head, last = known.heads[slot], known.attempts.get(slot)
        record = self._record(head)
        if GIVEN in record or not record:
            return dict(record.get(GIVEN, {}))
        # An earlier release has recorded only what the body got, or the record is lost.
        last = last if last and last.key == head.key else None
        if last and last.default_config:
            return {}
        return self._of_attempt(last) or self._unlike_defaults(head, record)

    def _record(self, head: Operation) -> Mapping[str, Any]:
        if head.config_file is None:
            return head.config
        if head.config_file not in self._records:
            try:
                self._records[head.config_file] = configs.of(self._project.engine, head)
            except ArtifactDamaged:
                names = (each for each in head.recipe.config if each not in (TIME_WINDOWS, CHECK_SPECS))
                self._records[head.config_file] = dict.fromkeys(names, _LOST)
        return self._records[head.config_file]

    def _why_not(self, origin: Slot, value: Any, *, unseen: bool) -> str | None:
        if value == _LOST:
            return ", and the record of that is missing from the store"
        if WITHHELD in json.dumps(value):
            return " as text that may be a secret. That is not kept, though the name of a dg.EnvVar would be"
        if not unseen or self._instance.is_ephemeral:
            return None
        head = self._latest(origin.dataset)[origin]
        if head.protection.guarded or head.protection.takedowns or head.mask:
            return " outside Dagster, and its data is protected, so Dagster's UI must not show that"
        return None

    def _nearest(self, slot: Slot) -> list[Slot]:
        """Two slots that have a head: those before it, or else those after it."""
        known = self._known(slot.dataset)
        at = bisect_left(known.published, known.places.get(slot.partition, len(known.partitions)))
        places = known.published[max(0, at - 2) : at][::-1] or known.published[:2]
        return [Slot(slot.dataset, known.partitions[each]) for each in places]

    def _is_its_own(self, nearest: Sequence[Slot], part: str, field: str | None, value: Any) -> bool:
        """Whether a value may belong to one partition, as those of Dagster's partitioned config do."""
        text, keys = json.dumps(value, ensure_ascii=False), nearest[0].partition.split("|")
        if any(str(value) == key or (len(key) >= _TELLING and key in text) for key in keys):
            return True
        before = (each for slot in nearest[1:] for each in _fields(self.of_head(slot)))
        return any(each[:2] == (part, field) and each[2] != value for each in before)

    def _of_attempt(self, attempt: Attempt | None) -> Given:
        return self._of_run(attempt.slot.dataset, attempt.run_id) if attempt and attempt.run_id else {}

    def _given_to_run(self, dataset: str, run_id: str) -> Given:
        run, assets = self._instance.get_run_by_id(run_id), self._assets(dataset)
        found = config.given_in(run.run_config, assets, assets.resource_defs) if run else {}
        return {part: config.withheld("", each) for part, each in found.items()}

    def _unlike_defaults(self, head: Operation, record: Mapping[str, Any]) -> Given:
        assets = self._assets(head.recipe.slot.dataset)
        declared, digests = declaration_of(assets), head.recipe.config
        try:
            defaults = config_digests(config.planned(assets, declared.config_type if declared else None, {}))
        except UsageError:
            defaults = {}
        found = config.as_given(
            {key: each for key, each in record.items() if digests.get(key) != defaults.get(key)}
        )
        return {"": found.get("", found), config.UNSEEN: True} if found else {}

    def _assets(self, dataset: str) -> dg.AssetsDefinition:
        return self._project.graph.assets(self._project.keys[dataset])

    def _takes_config(self, dataset: str) -> bool:
        declared = declaration_of(assets := self._assets(dataset))
        if declared is None:
            return isinstance(assets.node_def, dg.OpDefinition)
        kind = assets.op.config_field.config_type if assets.op.config_field else None
        empty = kind is None or kind.key == "Any" or (type(kind) is dg.Shape and not kind.fields)
        resources = set(assets.op.required_resource_keys) - {declared.io_manager_key}
        return bool(declared.context_argument or resources or not empty)

    def _read(self, dataset: str) -> _Known:
        engine, partitions = self._project.engine, self._partitions(dataset)
        heads = configs.heads(engine, (Slot(dataset, each) for each in partitions))
        return _Known(
            partitions,
            {each: at for at, each in enumerate(partitions)},
            [at for at, each in enumerate(partitions) if Slot(dataset, each) in heads],
            heads,
            configs.attempted(engine, dataset),
        )


def _fields(given: Given) -> Iterator[tuple[str, str | None, Any]]:
    """Each part's fields. A part that is one value has the field None."""
    for part, value in given.items():
        whole = not isinstance(value, Mapping) or set(value) in ({"env"}, {WITHHELD})
        yield from [(part, None, value)] if whole else [(part, name, each) for name, each in value.items()]


def with_carried(run_config: Mapping[str, Any], op: str, carried: Given) -> dict[str, Any]:
    """The run config, with carried fields beside its own."""
    merged = dict(run_config)
    for part, value in carried.items():
        section, name = ("resources", part) if part else ("ops", op)
        entry = (merged.get(section) or {}).get(name) or {}
        own = entry.get("config")
        both = {**value, **own} if isinstance(value, Mapping) and isinstance(own, Mapping) else value
        merged[section] = {**(merged.get(section) or {}), name: {**entry, "config": both}}
    return merged
