"""What `@task` keeps of a function: its `Definition`, and its arguments sorted into ours and Airflow's."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from kfm_dagster.engine.arguments import hints_of
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.step import Step

PARTITION, CONFIG = "partition", "config"
_Kind = inspect.Parameter


class Declaration:
    """Airflow stores the text of a mapped task's arguments, so this one's shows nothing."""

    __kfm_opaque__ = True

    def __init__(
        self, function: Callable[..., Any], definition: Definition, manager: Any, options: Mapping[str, Any]
    ) -> None:
        """`options` are the decorator's arguments that the definition and the manager were made from."""
        self.options = options
        self.function, self.definition, self._manager = function, definition, manager
        self.hints, self.signature = hints_of(function), inspect.signature(function)
        self.parameters = self.signature.parameters
        self.step = next((name for name in self.parameters if self.hints.get(name) is Step), None)
        self.rest = next(
            (name for name, each in self.parameters.items() if each.kind is _Kind.VAR_KEYWORD), None
        )
        kind = self.hints.get(CONFIG)
        self.config_type = kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None

    def __repr__(self) -> str:
        return "kfm"

    def __deepcopy__(self, _: object) -> "Declaration":
        return self

    @property
    def engine(self) -> Engine:
        engine: Engine = self._manager.__kfm_engine__()
        return engine

    @cached_property
    def shown(self) -> inspect.Signature:
        """The function as a DAG calls it: with no Step, with a partition, and with optional config."""
        found = {name: each for name, each in self.parameters.items() if name != self.step}
        found.setdefault(PARTITION, _Kind(PARTITION, _Kind.KEYWORD_ONLY, default=None))
        if self.config_type and found[CONFIG].default is _Kind.empty:
            found[CONFIG] = found[CONFIG].replace(kind=_Kind.KEYWORD_ONLY, default=None)
        return inspect.Signature(sorted(found.values(), key=lambda each: each.kind))

    @cached_property
    def stand_in(self) -> Callable[..., Any]:
        """Airflow checks a call against this one's signature."""

        def stand_in() -> None: ...

        vars(stand_in).update(__signature__=self.shown, __wrapped__=self.function)
        stand_in.__name__ = getattr(self.function, "__name__", "task")
        return stand_in

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name."""
        found = dict(self.shown.bind_partial(*args, **kwargs).arguments)
        more = found.pop(self.rest, {}) if self.rest else {}
        return found | more

    def call(self, arguments: Mapping[str, Any]) -> Any:
        """`arguments` are by name. Those that the function does not name go to its `**`, if it has one."""
        bound = self.signature.bind_partial()
        bound.arguments.update({name: each for name, each in arguments.items() if name in self.parameters})
        if self.rest:
            bound.arguments[self.rest] = {k: v for k, v in arguments.items() if k not in self.parameters}
        bound.apply_defaults()
        return self.function(*bound.args, **bound.kwargs)
