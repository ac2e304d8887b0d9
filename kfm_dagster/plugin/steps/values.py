"""The value of a step's output, for whoever asks a run's result or a hook's context for it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

import dagster as dg

from kfm_dagster.engine.work import Result
from kfm_dagster.plugin.steps.plain import AlreadyPublished


@dataclass(frozen=True, repr=False)
class _Loadable(AlreadyPublished):
    load: Callable[[], Any] = field(kw_only=True, compare=False)


def with_values(
    events: Iterable[Any], results: Sequence[Result], load: Callable[[Result], Any], *, at_once: bool
) -> Iterator[Any]:
    """The events of one output. Its value is loaded `at_once` only for an IO manager that is not ours."""

    @cache
    def value() -> Any:
        values = {each.attempt.slot.partition: load(each) for each in results if each.head}
        return values if len(results) > 1 else next(iter(values.values()))

    _answer_with_values()
    for event in events:
        if isinstance(event, dg.Output):
            given = value() if at_once else _Loadable(**vars(event.value), load=value)
            event = dg.Output(given, event.output_name, metadata=event.metadata, tags=event.tags)
        yield event


def _loaded(value: Any) -> Any:
    return value.load() if isinstance(value, _Loadable) else value


@cache
def _answer_with_values() -> None:
    """Dagster keeps each output as the step gave it, and has no hook for reading one later."""
    result: Any = dg.ExecuteInProcessResult
    hook: Any = dg.HookContext
    of_node, of_op = result.output_for_node, hook.op_output_values.fget

    @wraps(of_node)
    def output_for_node(*args: Any, **kwargs: Any) -> Any:
        return _loaded(of_node(*args, **kwargs))

    @wraps(of_op)
    def op_output_values(context: dg.HookContext) -> dict[str, Any]:
        return {name: _loaded(each) for name, each in of_op(context).items()}

    result.output_for_node, hook.op_output_values = output_for_node, property(op_output_values)
