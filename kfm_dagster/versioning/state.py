"""Counters, caches and other things that the reached code itself writes to.

They count by the value that this process first saw, or else running a body would change its version.
"""

import copy
from collections import deque
from collections.abc import Mapping
from types import CodeType, ModuleType
from typing import Any

from kfm_dagster.versioning.uses import MUTATORS, Use

MISSING: Any = object()
_WHOLE = object()
_WAYS_IN = {*MUTATORS, "get", "loc", "iloc", "at", "iat"}
_CONTAINERS = (list, dict, set, deque, bytearray)

Place = tuple[int, Any]
# Each entry keeps its owner alive, so that no other object can take its id.
_first: dict[Place, tuple[Any, Any]] = {}
_writers: dict[tuple[Place, str], CodeType] = {}


def holder(owner: Any) -> Any:
    """What holds an object's attributes. A module's is its globals, by which its own functions know it."""
    return vars(owner) if isinstance(owner, ModuleType) else owner


def first_seen(owner: Any, value: Any) -> Any:
    return _first.setdefault((id(owner), _WHOLE), (owner, value))[1]


class State:
    """The places that the code behind one version writes to."""

    def __init__(self) -> None:
        self._places: set[Place] = set()
        # Methods write through `self`, so those places are known by the attribute's name only.
        self._attributes: dict[str, set[str]] = {}
        self.mentioned: set[str] = set()

    def size(self) -> int:
        return len(self._places) + sum(map(self._written_by_method, self._attributes))

    def note(self, use: Use, owner: Any, value: Any, writer: CodeType) -> None:
        """Follow a use that writes. It starts at `value`, which `owner` holds under the use's name."""
        key = use.name
        for position, (kind, step) in enumerate(use.path, 1):
            if kind == "[" and isinstance(value, dict):
                inner = dict.get(value, step, MISSING)
            elif kind == "." and not _is_container(value) and hasattr(value, "__dict__"):
                inner = vars(value).get(step, MISSING)
                if inner is MISSING and (position < len(use.path) or use.write == "change"):
                    return
            elif kind == "[" or step in _WAYS_IN or use.write == "rebind":
                break
            else:
                return  # `table.copy().pop(key)` writes to another object.
            owner, key, value = holder(value), step, inner
        else:
            if owner is not None and (use.write == "rebind" or value is MISSING):
                place = id(owner), key
                # A notebook or a reload defines the writer anew, and its starting value with it.
                if _writers.get((place, writer.co_qualname), writer) is not writer:
                    _first.pop(place, None)
                _writers[place, writer.co_qualname] = writer
                self._keep(owner, key, value)
                return
        if _is_container(value):
            self._keep(value, _WHOLE, value)

    def note_attribute(self, name: str, method: str) -> None:
        if method not in ("__init__", "__post_init__", "__new__", "__setstate__"):
            self._attributes.setdefault(name, set()).add(method)

    def _written_by_method(self, name: str) -> bool:
        return any(each.startswith("__") or each in self.mentioned for each in self._attributes.get(name, ()))

    def _keep(self, owner: Any, key: Any, value: Any) -> None:
        self._places.add((id(owner), key))
        if (id(owner), key) not in _first:
            _first[id(owner), key] = owner, _copied(value, {})

    def whole(self, value: Any) -> Any:
        return self.at(value, _WHOLE, value)

    def at(self, owner: Any, key: Any, value: Any) -> Any:
        return _first[id(owner), key][1] if (id(owner), key) in self._places else value

    def items(self, owner: Any, items: Mapping[Any, Any]) -> dict[Any, Any]:
        """The entries or attributes of `owner` as they count."""
        kept = {key: _first[place, key][1] for place, key in self._places if place == id(owner)}
        kept.pop(_WHOLE, None)
        return {key: value for key, value in {**items, **kept}.items() if value is not MISSING}

    def attributes(self, owner: Any, items: Mapping[str, Any]) -> dict[str, Any]:
        for name in filter(self._written_by_method, self._attributes):
            self._keep(owner, name, items.get(name, MISSING))
        return self.items(owner, items)


def _is_container(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, _CONTAINERS) or (
        package in ("numpy", "pandas") and hasattr(value, "__setitem__")
    )


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """Containers are copied. Functions and other objects in them are not, so that they are still followed."""
    if not _is_container(value):
        return value
    if id(value) not in copies:
        copies[id(value)] = made = copy.copy(value)
        if isinstance(value, dict | list):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                made[key] = _copied(item, copies)
    return copies[id(value)]
