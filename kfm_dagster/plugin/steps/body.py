"""Calling a user's function as Dagster would, and gathering what it gives."""

import asyncio
import copy
import hashlib
import inspect
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import dagster as dg

from kfm_dagster.engine.encoding import seal
from kfm_dagster.engine.replay import timeless
from kfm_dagster.engine.step import Step
from kfm_dagster.engine.work import Produced
from kfm_dagster.model.config_records import restored
from kfm_dagster.model.errors import NoResult, UsageError
from kfm_dagster.model.records import Input, Slot
from kfm_dagster.plugin import internals, windows
from kfm_dagster.plugin.declaration import Declaration
from kfm_dagster.plugin.graph import Edge
from kfm_dagster.plugin.steps import config, metadata
from kfm_dagster.plugin.steps.context import SlotContext
from kfm_dagster.plugin.steps.events import Given
from kfm_dagster.plugin.steps.loading import PromisedInput
from kfm_dagster.plugin.steps.results import Gathered, by_position
from kfm_dagster.versioning.reads.watch import note_classes

_EVENTS = (dg.Output, dg.MaterializeResult, dg.AssetCheckResult)
_END = object()


@dataclass(kw_only=True)
class Body:
    """The body for one slot. `partition` is None unless the step has several."""

    declared: Declaration
    context: dg.AssetExecutionContext
    values: Mapping[str, Any]
    edges: Mapping[str, Edge]
    # The upstream partitions of an input, for the whole step.
    loaded: Callable[[str], Sequence[str]]
    partition: str | None
    # The slots that ended well in this run, and have no published version.
    empty: Callable[[], Collection[Slot]]
    # Each output's dataset, and what the last call gave for it beside its value.
    datasets: Mapping[str, str]
    given: dict[str, Given] = field(default_factory=dict)

    def __call__(self, step: Step, inputs: Sequence[Input], recorded: Mapping[str, Any] | None) -> Produced:
        declared, arguments = self.declared, dict(self.values)
        self._skip_after_no_result(inputs)
        for name in declared.input_types:
            arguments[name] = self._input(name, [each for each in inputs if each.argument == name])
        note_classes([arguments[name] for name in declared.input_types])
        settings = self.context.op_execution_context.op_config
        if isinstance(arguments.get("config"), dg.Config):
            arguments["config"] = copy.deepcopy(arguments["config"])
        if recorded:
            settings = restored(recorded, config.resolved(settings, arguments.get("config")))
            settings = settings.get("", settings)
            if (given := arguments.get("config")) is not None:
                arguments["config"] = type(given)(**settings) if isinstance(given, dg.Config) else settings
        context = SlotContext(self.context, self.partition, settings)
        if declared.context_argument:
            arguments[declared.context_argument] = (
                context.op_execution_context if declared.wants_op_context else context
            )
        if declared.step_argument:
            arguments[declared.step_argument] = step
        keys, sealed = self.context.assets_def.node_keys_by_output_name, dict[str, Produced]()
        gathered = Gathered(declared, keys)
        with internals.as_current(context), _log_digest(context.log) as logged:
            for event in _events(declared.function(**arguments), list(declared.outputs)):
                if output := gathered.add(event):
                    sealed[output] = self._sealed(output, event)
        gathered.finish(context.added_metadata)
        for event in gathered.others:
            self.context.log_event(event)
        self.given = gathered.given
        produced = {
            self.datasets[name]: replace(
                each,
                metadata={**metadata.recorded(self.given[name].metadata), **each.metadata},
                verdicts=gathered.verdicts(name),
                log_digest=logged.hexdigest()[:32],
                borrowed=arguments,
            )
            for name, each in sealed.items()
        }
        return Produced(value=None, outputs=produced) if len(keys) > 1 else next(iter(produced.values()))

    def _sealed(self, name: str, result: dg.Output[Any] | dg.MaterializeResult[Any]) -> Produced:
        declared, value = self.declared, None if result.value is internals.NoValueSentinel else result.value
        kind = declared.outputs[name].kind
        # An output that is declared by a spec has no type, whatever Dagster says.
        if not (kind.is_nothing and declared.definition.output):
            self._check_type(f"Output {name}" if len(declared.outputs) > 1 else "The result", kind, value)
        version = result.data_version.value if result.data_version else None
        return replace(seal(self.datasets[name], value), data_version=version)

    def _skip_after_no_result(self, inputs: Sequence[Input]) -> None:
        """Dagster skips a step whose input gave no result. In a range, that holds slot by slot."""
        if all(each.version for each in inputs):
            return
        for _, group in groupby(inputs, key=lambda each: (each.argument, each.slot.dataset)):
            reads = list(group)
            if all(not each.version and each.slot in self.empty() for each in reads):
                raise NoResult(f"Its input {reads[0].slot} gave no result, so the body did not run.")

    def _input(self, name: str, reads: Sequence[Input]) -> Any:
        value, edge = self.values[name], self.edges[name]
        if isinstance(value, PromisedInput):
            value = value.load(reads, fans_in=edge.gives_several)
            self._check_type(f"Input {name}", self.declared.input_types[name], value)
            return value
        wanted = [
            windows.typed_key(edge.partitions, each.slot.partition) for each in reads if each.slot.partition
        ]
        if self.partition is not None and edge.partitions is not None and not edge.fans_in:
            # Another IO manager has loaded the whole range at once.
            if len(self.loaded(name)) == 1:
                return self._own_copy(name, value) if wanted else None
            if not isinstance(value, Mapping):
                raise UsageError(
                    f"Input {name} came from another IO manager as one {type(value).__name__} for the whole "
                    "range, which cannot be split by partition. Backfill this asset one partition a run."
                )
            chosen = {key: value[key] for key in wanted if key in value}
            value = chosen if len(wanted) > 1 else next(iter(chosen.values()), None)
        elif len(wanted) > 1 and type(value) is dict and value.keys() == set(wanted):
            value = {key: value[key] for key in wanted}
        return self._own_copy(name, value)

    def _own_copy(self, name: str, value: Any) -> Any:
        """Dagster loads it once, and a body that changed it would change it for the next slot or try."""
        try:
            return copy.deepcopy(value)
        except Exception:
            if self.partition is None:
                return value
            raise UsageError(
                f"Input {name} is a {type(value).__name__} from another IO manager, and cannot be copied "
                "for each partition of a range. Backfill this asset one partition a run."
            ) from None

    def _check_type(self, what: str, kind: dg.DagsterType, value: Any) -> None:
        if not kind.is_any and not internals.has_type(self.context, kind, value):
            # Dagster's own description quotes the value.
            raise UsageError(
                f"{what} of {self.declared.function.__name__} is a {type(value).__name__}, "
                f"which is not a valid {kind.display_name}."
            )


def _events(returned: Any, outputs: Sequence[str]) -> Iterator[Any]:
    """The events that a call amounts to. A generator goes on only when the next one is asked for."""
    if inspect.isawaitable(returned) or inspect.isasyncgen(returned):

        async def awaited(pending: Any) -> Any:
            return await pending

        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            if inspect.isasyncgen(returned):
                while (event := runner.run(awaited(anext(returned, _END)))) is not _END:
                    yield event
                return
            returned = runner.run(awaited(returned))
    yield from returned if inspect.isgenerator(returned) else _returned(returned, outputs)


def _returned(returned: Any, outputs: Sequence[str]) -> list[Any]:
    if isinstance(returned, _EVENTS):
        return [returned]
    if len(outputs) > 1:
        return by_position(returned, outputs)
    if type(returned) is tuple and any(isinstance(each, _EVENTS) for each in returned):
        return [each if isinstance(each, _EVENTS) else dg.Output(each) for each in returned]
    return [dg.Output(returned)]


@contextmanager
def _log_digest(logger: logging.Logger) -> Iterator[Any]:
    """A running hash of what the body logs, for a replay to compare."""
    digest = hashlib.sha256()

    def note(record: logging.LogRecord) -> bool:
        digest.update(timeless(record.getMessage()).encode(errors="replace") + b"\0")
        return True

    logger.addFilter(note)
    try:
        yield digest
    finally:
        logger.removeFilter(note)
