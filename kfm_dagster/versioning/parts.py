"""A digest for each function, class and constant behind a code version, so that a change can be named."""

from collections import defaultdict
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

from kfm_dagster.model.keys import sha256
from kfm_dagster.versioning.project import OwnCode
from kfm_dagster.versioning.state import MISSING, State
from kfm_dagster.versioning.uses import reading
from kfm_dagster.versioning.walk import Walk

_LAMBDA = "<lambda>"


class Parts(Walk):
    """A walk in which one part refers to another by name alone, so that an edit changes only its own part."""

    def __init__(self, project: OwnCode, state: State, home: Mapping[str, Any]) -> None:
        super().__init__(project, state)
        self._home = home.get("__name__")
        self._parts: dict[str, set[str]] = defaultdict(set)

    def of(self, root: Any) -> dict[str, str]:
        self._named({"__name__": self._home}, getattr(root, "__name__", "the function"), root)
        for each in self._queue:
            if isinstance(each, ModuleType):
                for name, description in self._own(each):
                    self._add(each.__name__, name, description)
            elif isinstance(each, type):
                self._add(each.__module__, each.__qualname__, self._own(each))
            else:
                # What it reaches has been added under its own names.
                description = self._own(each)[1:], reading(each.__code__).shape
                if each.__code__.co_name != _LAMBDA:
                    self._add(each.__globals__.get("__name__"), each.__code__.co_qualname, description)
        return {name: sha256(" ".join(sorted(found)))[-8:] for name, found in sorted(self._parts.items())}

    def _add(self, module: str | None, name: str, description: Any) -> None:
        name = name.rpartition("<locals>.")[2]
        self._parts[name if module == self._home else f"{module}.{name}"].add(repr(description))

    def _named(self, namespace: Mapping[str, Any], name: str, value: Any) -> str:
        description = self._value(value)
        if value is not MISSING and not isinstance(value, ModuleType):
            self._add(namespace.get("__name__"), name, description)
        return description

    def _own_function(self, function: FunctionType) -> Any:
        self._queue.append(function)
        # A lambda has no name, so it belongs to whatever holds it.
        code = function.__code__
        return reading(code).shape if code.co_name == _LAMBDA else code.co_name

    def _queued(self, code: Any) -> None:
        self._queue.append(code)

    def _cycle(self) -> str:
        return "cycle"
