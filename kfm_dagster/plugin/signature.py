"""A body's arguments, sorted into ours and Dagster's."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import dagster as dg

from kfm_dagster.engine.arguments import hints_of
from kfm_dagster.engine.step import Step

_CONTEXT_NAMES = ("context", "_context", "context_", "_")


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        hints = hints_of(function)
        written = inspect.signature(function)
        parameters = [
            each.replace(annotation=hints.get(name, each.empty)) for name, each in written.parameters.items()
        ]
        self._returns = hints.get("return", written.empty)
        self.step = next((each.name for each in parameters if each.annotation is Step), None)
        parameters = [each for each in parameters if each.name != self.step]
        named = (each for each in parameters if each.kind is not each.VAR_KEYWORD)
        context = next((each for each in named if each.name in _CONTEXT_NAMES), None)
        parameters = [each for each in parameters if each is not context]
        config = hints.get("config")
        self.config = config if isinstance(config, type) and issubclass(config, dg.Config) else None
        self.context = context.name if context else None
        self.wants_op_context = context is not None and context.annotation is dg.OpExecutionContext
        first = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self._parameters = [first, *parameters]

    @property
    def names(self) -> set[str]:
        return {each.name for each in self._parameters}

    @property
    def returns_nothing(self) -> bool:
        return self._returns in (
            type(None),
            dg.MaterializeResult,
            dg.MaterializeResult[None],
            dg.Output[None],
        )

    def stand_in(self, body: Callable[..., Any] = lambda context, **values: None) -> Callable[..., Any]:
        """A function that looks to Dagster as the body would without its Step."""

        def stand_in(context: Any, **values: Any) -> Any:
            return body(context, **values)

        # Dagster takes no output's type from a generator's annotation.
        yields = inspect.isgeneratorfunction(self._function) or inspect.isasyncgenfunction(self._function)
        self.dress(stand_in, inspect.Signature.empty if yields else self._returns)
        return stand_in

    def dress(
        self, wrapper: Any, returns: Any = inspect.Signature.empty, resources: Sequence[str] = ()
    ) -> None:
        """Give `wrapper` the body's name, the arguments that Dagster supplies, and more resources."""
        more = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=dg.ResourceParam[object])
            for name in resources
        ]
        parameters = sorted([*self._parameters, *more], key=lambda each: each.kind)
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(wrapper, name, getattr(self._function, name))
        wrapper.__signature__ = inspect.Signature(parameters, return_annotation=returns)
        annotations = {each.name: each.annotation for each in parameters} | {"return": returns}
        wrapper.__annotations__ = {
            name: kind for name, kind in annotations.items() if kind is not inspect.Signature.empty
        }
