"""One walk over all that a function reaches."""

import hashlib
import re
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from kfm_dagster.model.keys import sha256
from kfm_dagster.versioning import libraries
from kfm_dagster.versioning.ours import counted_module, counted_name
from kfm_dagster.versioning.project import OwnCode
from kfm_dagster.versioning.state import MISSING, State, first_seen
from kfm_dagster.versioning.uses import Step, Use, reading

# On a function that watches for reads: the library's own, which it counts as.
SPIES_ON = "__kfm_spies_on__"

_SCALARS = (type(None), bool, float, complex, range, type(...))
_BASES = (str, int, float, bytes, bytearray, list, tuple, deque, dict, set, frozenset)
# What Python and libraries note on a class, function or module: names, places, documentation and caches.
_NOTES = re.compile(
    r"__(module|doc|dict|weakref|qualname|name|firstlineno|static_attributes|slotnames|signature|builtins|file"
    r"|cached|loader|spec|path|package|warningregistry|annotations|annotate\w*|class_vars|protocol_attrs"
    r"|pydantic_(?!fields__|private__|extra__)\w+)__|_abc_impl|_value2member_map_|_inverted_|_hashable_values_"
)


class Walk:
    """Values are described where they are met. Own code waits in a queue and is referred to by its number."""

    def __init__(self, project: OwnCode, state: State) -> None:
        self._project, self._state = project, state
        self._queue: list[Any] = []
        self._setters: list[Any] = []
        # Holding each object keeps its id from being used again.
        self._seen: dict[int, tuple[Any, str]] = {}

    def digest(self, root: Any) -> str:
        lines = [self._value(root)]
        for each in self._queue:
            lines.append(repr(self._own(each)))
        return sha256("\n".join(lines))

    def _own(self, code: Any) -> Any:
        if isinstance(code, FunctionType):
            return self._function(code)
        return self._class(code) if isinstance(code, type) else self._members(vars(code), vars(code))

    def _value(self, value: Any) -> str:
        kind = type(value)
        if kind is str:
            relative = self._project.relative(value) if value.startswith("/") else None
            return repr(value) if relative is None else f"project {relative!r}"
        if kind is int:
            return hex(value)
        if kind in _SCALARS:
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._cycle()
            self._seen[id(value)] = value, sha256(repr(self._describe(self._state.whole(value))))
        return self._seen[id(value)][1]

    def _cycle(self) -> str:
        return f"cycle {len(self._seen)}"

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in _BASES:
            return kind.__name__, self._content(value)
        if libraries.is_wrapt(value):
            return self._value(libraries.wrapt_parts(value))
        if kind is FunctionType:
            if SPIES_ON in vars(value):
                return self._describe(vars(value)[SPIES_ON])
            if self._project.owns(value.__globals__):
                return self._own_function(value)
            return self._library_function(value)
        if issubclass(kind, type):
            if self._project.owns_class(value) and not getattr(value, "__kfm_opaque__", False):
                return self._queued(value), value.__name__
            ours, name = self._project.owns_class(value), counted_name(value)
            return name, None if ours else self._module_of(value.__module__, name)
        if issubclass(kind, ModuleType):
            return self._queued(value) if self._project.owns(vars(value)) else value.__name__
        if getattr(kind, "__kfm_opaque__", False):
            return self._value(kind)
        if kind is property:
            self._setters.append(value.fset)
        if issubclass(kind, PurePath):
            return "path", self._value(str(value))
        if issubclass(kind, Enum):
            extra = {name: item for name, item in vars(value).items() if not name.startswith("_")}
            return self._value(kind), value.name, self._value(value.value), self._value(extra)
        if self._project.owns_class(kind):
            return self._value(kind), self._instance(value)
        if issubclass(kind, _BASES) and libraries.package(kind) == "collections":
            extra = {"factory": getattr(value, "default_factory", None)}
            return self._value(kind), self._content(value), self._value(extra)
        if (position := libraries.generator_state(value)) is not None:
            return self._value(kind), self._value(first_seen(value, position))
        return self._value(kind), self._value(libraries.parts(value))

    def _module_of(self, module: str | None, qualified_name: str) -> str | None:
        """What a library's class or function counts by, beside its name."""
        return counted_module(module, qualified_name)

    def _own_function(self, function: FunctionType) -> Any:
        return self._queued(function), reading(function.__code__).shape

    def _queued(self, code: Any) -> object:
        self._queue.append(code)
        return len(self._queue)

    def _content(self, value: Any) -> Any:
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, dict):
            items = self._state.items(value, value)
            return [(self._value(key), self._value(item)) for key, item in items.items()]
        if isinstance(value, set | frozenset):
            # The order must not depend on the hash seed, nor on the numbers that this walk gives out.
            value = sorted(value, key=lambda item: Walk(self._project, self._state)._value(item))
        if isinstance(value, list | tuple | deque):
            return [self._value(item) for item in list(value)], getattr(value, "maxlen", None)
        return next((base.__repr__(value) for base in (str, int, float) if isinstance(value, base)), None)

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        attributes = libraries.without_caches(kind, vars(value) if kind.__dictoffset__ else {})
        for base in kind.__mro__:
            for name, slot in vars(base).items():
                if isinstance(slot, MemberDescriptorType) and not _NOTES.fullmatch(name):
                    with suppress(AttributeError):
                        attributes[name] = slot.__get__(value)
        counted = self._state.attributes(value, attributes)
        inherited = libraries.inherited(value)
        value = dict(value) if isinstance(value, dict) else value
        return (
            self._content(value),
            self._members(None, dict(sorted(counted.items()))),
            self._value(inherited),
        )

    def _members(self, owner: Any, members: Mapping[str, Any]) -> list[tuple[str, str]]:
        counted = self._state.items(owner, members)
        return [(name, self._value(item)) for name, item in counted.items() if not _NOTES.fullmatch(name)]

    def _class(self, kind: type) -> Any:
        members = self._members(None, self._state.attributes(kind, vars(kind)))
        namespace = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        decorators = getattr(vars(kind).get("__pydantic_decorators__"), "field_validators", {})
        validated = [(each.info.fields, each.info.mode) for each in decorators.values()]
        annotations = self._annotations(getattr(kind, "__annotations__", {}), namespace)
        return self._value((type(kind), kind.__bases__, validated)), members, annotations

    def _library_function(self, function: FunctionType) -> Any:
        """Its name, and what a decorator or a factory gave it."""
        code, given = function.__code__, []
        if "<locals>" in code.co_qualname:
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                value = inside(cell)
                for use in reading(code).uses:
                    if use.write and use.name == name and not use.is_global:
                        self._state.note(use, cell, value, code)
                given.append(self._state.at(cell, name, value))
        wrapped = [vars(function).get(name) for name in ("__wrapped__", "registry")]
        module = self._module_of(function.__globals__.get("__name__"), code.co_qualname)
        return module, code.co_qualname, self._value([given, wrapped])

    def _function(self, function: FunctionType) -> Any:
        code, namespace = function.__code__, function.__globals__
        read = reading(code)
        self._state.mentioned |= read.mentions
        parameters = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        imports = [(each.name, self._project.imported(each, namespace)) for each in read.imports]

        def starts(use: Use) -> Iterable[tuple[Any, Any]]:
            """What may hold the use's name, and the value that it has there."""
            bound: list[tuple[Any, Any]] = [(None, value) for name, value in imports if name == use.name]
            if use.is_global:
                return bound or [(namespace, namespace.get(use.name, MISSING))]
            return [*bound, (cells[use.name], inside(cells[use.name]))] if use.name in cells else bound

        for use in read.uses:
            if not use.write:
                continue
            for owner, value in starts(use):
                self._state.note(use, owner, value, code)
            # Reading a property names its setter too, which is no sign that the setter runs.
            through_self = use.name in ("self", "cls") and function not in self._setters
            if through_self and use.path and use.path[0][0] == ".":
                self._state.note_attribute(use.path[0][1], code.co_name)
            if not use.is_global and use.name in defaults and (use.path or use.write == "change"):
                self._state.note(use, None, defaults[use.name], code)

        reached = {
            (use.name, use.path): [
                self._named(
                    namespace, *self._reach(use.name, self._state.at(owner, use.name, value), use.path)
                )
                for owner, value in starts(use)
            ]
            for use in read.uses
            if use.name not in ("__name__", "__package__", "__spec__", "__builtins__")
        }
        dynamic = any(use.is_global and use.name in ("globals", "eval") for use in read.uses)
        return (
            sorted(repr(each) for each in reached.items() if each[1]),
            self._value(defaults),
            self._members(function, vars(function)),
            self._annotations(function.__annotations__, namespace),
            self._members(namespace, namespace) if dynamic else None,
        )

    def _named(self, namespace: Mapping[str, Any], name: str, value: Any) -> str:
        """A value that the code of `namespace` knows by a name."""
        return self._value(value)

    def _reach(self, dotted: str, value: Any, path: Iterable[Step]) -> tuple[str, Any]:
        """The name and value that count. Of an own module, only the attribute that is named does."""
        for kind, name in path:
            if name == "__doc__":
                return f"{dotted}.__doc__", (value, value.__doc__)
            if kind != "." or type(value) is not ModuleType or not self._project.owns(vars(value)):
                break
            if name not in vars(value) and "__getattr__" in vars(value):
                break
            dotted, value = (
                f"{dotted}.{name}",
                self._state.at(vars(value), name, vars(value).get(name, MISSING)),
            )
        return dotted, value

    def _annotations(self, annotations: Mapping[str, Any], namespace: Mapping[str, Any]) -> list[Any]:
        """One that is text counts with all that it names."""
        found: list[Any] = []
        for name, annotation in annotations.items():
            found.append((name, self._value(annotation)))
            for dotted in re.findall(r"[^\W\d][\w.]*", annotation) if isinstance(annotation, str) else ():
                first, *rest = dotted.split(".")
                found.append(
                    self._value(self._reach(first, namespace.get(first), [(".", each) for each in rest])[1])
                )
        return found


def inside(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
