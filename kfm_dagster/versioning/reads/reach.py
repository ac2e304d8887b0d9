"""All that a function's code shows of its reads, beyond what its code version holds."""

import ast
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from kfm_dagster.model.errors import NotCanonical
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.reads import Kind, Place
from kfm_dagster.model.secrets import without_secrets
from kfm_dagster.versioning import home_of, libraries, settle
from kfm_dagster.versioning.bytecode import shape
from kfm_dagster.versioning.project import OwnCode
from kfm_dagster.versioning.reads import signs, syntax, unnamed
from kfm_dagster.versioning.state import MISSING, State
from kfm_dagster.versioning.uses import Step, reading
from kfm_dagster.versioning.walk import Walk, inside

# Gives the own function inside an orchestrator's object, such as an asset or an op, or else None.
Unwrap = Callable[[Any], Any]

_MOST_TEXTS = 5000
# Their objects hold nothing that a result depends on.
_INERT = {"builtins", "logging", "threading", "_thread", "queue", "os", "typing", "typing_extensions", "abc"}
_INERT |= {"_abc", "contextvars", "_contextvars", "weakref", "dataclasses", "inspect", "enum", "loguru"}
_INERT |= {"structlog", "concurrent", "multiprocessing", "opentelemetry", "pydantic", "pydantic_core"}
_EXTENDED = {
    "pandas": "DataFrame Series Index",
    "polars": "DataFrame LazyFrame Series Expr",
    "xarray": "Dataset DataArray",
}
_NO_SETTINGS = {"dagster", "kfm_dagster", "sys", "warnings", "signal", "atexit"}
_ONLY_NAMES_IT = {"key", "keys", "partitions_def"}


@dataclass
class Reach:
    """`digest` is like a code version, but holds no unstable global and no library's module path.

    `hidden` is own code that the code version leaves out. `caches` are the functions that may keep a read.
    """

    project: OwnCode
    digest: str = ""
    hidden: list[Any] = field(default_factory=list)
    caches: list[FunctionType] = field(default_factory=list)
    packages: set[str] = field(default_factory=set)
    # Library objects, unstable globals and what cannot be checked.
    reads: dict[Place, str] = field(default_factory=dict)
    mentions: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    # The texts that go into library objects, and the file names that the code writes to.
    object_texts: set[str] = field(default_factory=set)
    outputs: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)

    def include(self, other: "Reach") -> None:
        """Take in what other code shows, such as a resource's."""
        self.reads |= other.reads
        self.caches += other.caches
        for name in ("packages", "mentions", "texts", "object_texts", "outputs", "variables", "modules"):
            getattr(self, name).update(getattr(other, name))

    @property
    def may_write_sql(self) -> bool:
        return bool(self.mentions & signs.WRITING_METHODS) or any(
            map(signs.WRITING_SQL.search, self.texts - self.object_texts)
        )

    @property
    def seems_to_write(self) -> bool:
        """Whether the code, without having been watched, looks like a loader."""
        return self.may_write_sql and bool(self.packages & signs.DATABASE_LIBRARIES)

    @property
    def follows_objects(self) -> bool:
        return any(kind is Kind.OBJECT for kind, _ in self.reads)

    @cached_property
    def named(self) -> set[Place]:
        """The files and variables that the code names, whether or not it is seen to read them."""
        starts = {os.getcwd(), self.project.root, *map(os.path.dirname, self.modules)}
        whole = bool(self.packages & signs.UNSEEN_READERS)
        paths = signs.paths_named(self.texts, starts, folders=whole)
        paths |= signs.paths_named(self.object_texts, starts, folders=True)
        found = {each for each in paths if os.path.basename(each[1]) not in self.outputs}
        asks = self.mentions & signs.ASKS_THE_ENVIRONMENT
        variables = self.variables | (signs.variables_named(self.texts) if asks else set())
        return {each for each in found if each[1] not in self.modules} | {
            (Kind.ENV, each) for each in variables
        }


def reach(
    root: Any, unwrap: Unwrap = lambda _: None, home: Mapping[str, Any] | None = None, key: str = ""
) -> Reach:
    """`home` is the globals of the asset's module, if `root` is not the asset's function.

    `key` is the name under which a dictionary hands `root` to the orchestrator.
    """
    project = OwnCode(home_of(root) if home is None else home)
    modules = syntax.own_modules(project)
    try:
        return settle(root, lambda state: _Reaching(project, state, unwrap, modules).run(root, key))
    except NotCanonical:
        return Reach(project, reads={(Kind.OPAQUE, "a value that nests too deeply"): ""})


class _Reaching(Walk):
    def __init__(self, project: OwnCode, state: State, unwrap: Unwrap, modules: list[Any]) -> None:
        super().__init__(project, state)
        self._found, self._unwrap, self._modules = Reach(project), unwrap, modules
        # The name under which the walk met what it is now describing, and the function that uses it.
        self._holder: tuple[Any, str, Any] | None = None
        self._user: FunctionType | None = None
        self._objects: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._written: dict[str, list[FunctionType]] = defaultdict(list)
        self._read: set[str] = set()

    def run(self, root: Any, key: str) -> Reach:
        self._key, self._holder = key, (self._project.namespace, key, None) if key else None
        found, lines, done = self._found, [self._value(root)], 0
        explained, looked_at = set[tuple[int, str]](), 0
        while True:
            if done < len(self._queue):
                lines.append(repr(self._own(self._queue[done])))
                done += 1
            elif waiting := [key for key in self._objects if key not in explained]:
                explained.add(waiting[0])
                self._explain(*self._objects[waiting[0]])
            elif extensions := [each for each in self._extensions() if id(each) not in self._seen]:
                found.hidden += extensions
                lines += map(self._value, extensions)
            elif len(self._queue) > looked_at:
                looked_at = len(self._queue)
                self._note_unnamed()
            else:
                break
        found.digest = sha256("\n".join(lines))
        found.mentions |= self._state.mentioned
        if found.mentions & signs.USES_LOCAL_TIME:
            found.reads[Kind.ZONE, "local"] = f"{time.tzname} {time.timezone}"
        found.caches += [each for name in self._read & self._written.keys() for each in self._written[name]]
        found.reads |= {(Kind.OPAQUE, each): "" for each in found.packages & signs.UNSEEN_CLIENTS}
        return found

    def _own(self, code: Any) -> Any:
        self._user = code if isinstance(code, FunctionType) else None
        if isinstance(code, ModuleType):
            self._found.modules.add(str(vars(code).get("__file__")))
            names = [name for name in vars(code) if not name.startswith("__")]
            self._found.texts.discard(vars(code).get("__doc__"))
            for name in names:
                self._named(vars(code), name, self._state.at(vars(code), name, vars(code)[name]))
            return [(name, self._value(self._state.at(vars(code), name, vars(code)[name]))) for name in names]
        namespace = (
            code.__globals__ if self._user else getattr(sys.modules.get(code.__module__), "__dict__", {})
        )
        self._found.modules.add(str(namespace.get("__file__")))
        self._holder = namespace, code.__name__, None
        if self._user:
            self._study(self._user)
        elif any(libraries.package(each) == "pydantic_settings" for each in code.__mro__):
            prefix = code.model_config.get("env_prefix", "")
            self._found.variables |= {f"{prefix}{name}".upper() for name in code.model_fields}
        return super()._own(code)

    def _study(self, function: FunctionType) -> None:
        found, code, namespace = self._found, function.__code__, function.__globals__
        read = reading(code)
        found.texts.update(each for each in signs.texts_in(code) if each != function.__doc__)
        foreign = {
            each.name: each for each in read.imports if self._project.imported(each, namespace) is None
        }
        found.packages.update(each.module.partition(".")[0] for each in foreign.values() if not each.level)
        values = dict(namespace) if code.co_freevars else namespace
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            values[name] = inside(cell)
        called = []
        for use in read.uses:
            path = [str(step) for _, step in use.path]
            if use.is_global or use.name in code.co_freevars or use.name in ("self", "cls"):
                place = path[0] if use.name in ("self", "cls") and path else use.name
                self._written[place].append(function) if use.write else self._read.add(place)
            elif use.write and function.__defaults__ and use.name in code.co_varnames[: code.co_argcount]:
                found.caches.append(function)
            if use.name in foreign:
                called.append(".".join([foreign[use.name].module, *foreign[use.name].members[:1], *path]))
            elif (use.is_global or use.name in code.co_freevars) and (
                start := self._library_name(values.get(use.name))
            ):
                called.append(".".join([start, *path]))
        if clock := signs.clock_in(
            code, called, any(each.startswith(("pandas", "numpy")) for each in called)
        ):
            found.reads[Kind.CLOCK, f"{clock} in {function.__name__}"] = ""
        places = list(syntax.written(namespace, code))
        given = [values.get(each[0]) for place in places for each in syntax.loaded(place)]
        paths = [*syntax.texts(places), *(each for each in given if isinstance(each, str | PurePath))]
        found.outputs.update(os.path.basename(each) for each in paths)

    def _library_name(self, value: Any) -> str | None:
        if isinstance(value, ModuleType):
            return None if self._project.owns(vars(value)) else value.__name__
        if isinstance(value, type):
            return None if self._project.owns_class(value) else value.__name__
        return f"{value.__module__}.{value.__name__}" if isinstance(value, BuiltinFunctionType) else None

    def _named(self, namespace: Mapping[str, Any], name: str, value: Any) -> str:
        outer, self._holder = self._holder, (namespace, name, value)
        try:
            return self._value(value)
        finally:
            self._holder = outer

    def _reach(self, dotted: str, value: Any, path: Iterable[Step]) -> tuple[str, Any]:
        dotted, value = super()._reach(dotted, value, path)
        only_named = any(name in _ONLY_NAMES_IT for _, name in path) and self._unwrap(value)
        return dotted, MISSING if only_named else value

    @cached_property
    def _unstable(self) -> dict[int, str]:
        namespaces = [*self._modules, self._project.namespace]
        found = {name: each.get(name) for each in namespaces for name in syntax.unstable(syntax.source(each))}
        shared = (None, True, False, "", *range(-5, 257))
        return {id(value): name for name, value in found.items() if not any(value is each for each in shared)}

    def _value(self, value: Any) -> str:
        if (name := self._unstable.get(id(value))) and not self._is_opaque(value):
            self._found.reads[Kind.GLOBAL, name] = sha256(Walk(self._project, self._state).digest(value))
            return f"unstable {name}"
        if type(value) is str and len(self._found.texts) < _MOST_TEXTS:
            self._found.texts.add(value)
        return super()._value(value)

    def _module_of(self, module: str | None, qualified_name: str) -> str | None:
        package = str(module).partition(".")[0]
        self._found.packages.add(package)
        return package

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if (inner := self._unwrap(value)) is not None:
            self._found.hidden.append(inner)
            return self._value(inner)
        if isinstance(value, ModuleType | BuiltinFunctionType) and (name := self._library_name(value)):
            self._found.packages.add(
                name.lstrip("_").partition(".")[0] if "duckdb" in name else name.partition(".")[0]
            )
            if "duckdb" in name and name.endswith(".connect"):
                self._found.reads[Kind.OPAQUE, "duckdb's connect, imported by name"] = ""
        elif issubclass(kind, type) and self._project.owns_class(value):
            if "__subclasses__" in self._state.mentioned and (children := type.__subclasses__(value)):
                self._found.hidden += children
                return super()._describe(value), self._value(children)
        elif self._is_opaque(value):
            self._note_object(value)
        wrapped = (
            getattr(value, "func", None) if isinstance(value, cached_property) else libraries.wrapped(value)
        )
        if type(wrapped) is FunctionType and not (
            kind is FunctionType and self._project.owns(value.__globals__)
        ):
            self._found.caches.append(wrapped)
        return super()._describe(value)

    def _is_opaque(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, type | ModuleType | PurePath) or self._project.owns_class(kind):
            return False
        if libraries.package(kind) in _INERT or hasattr(kind, "__kfm_opaque__"):
            return False
        return kind.__name__ == "LazyFrame" or libraries.is_opaque(value)

    def _note_object(self, value: Any) -> None:
        if self._holder:
            namespace, name, held = self._holder
            self._objects.setdefault(
                (id(namespace), name),
                (namespace, name, (value if name == self._key else held, value, self._user)),
            )

    def _explain(self, namespace: Any, dotted: str, objects: tuple[Any, Any, FunctionType | None]) -> None:
        """A library object counts by the statements that make it, and by the values that those name."""
        held, value, user = objects
        found, kind = self._found, type(value)
        places = [(each, name) for each in self._modules for name, item in each.items() if item is held]
        lines = [_shown(value, self._project)]
        handed = [(each, dotted) for each in self._modules] if dotted == self._key else []
        for where, name in [(namespace, dotted), *(places if held is not None else ()), *handed]:
            statements = syntax.makers(where, name, user.__code__ if user and where is namespace else None)
            statements += syntax.entries(where, name) if handed else []
            statements = [each for each in statements if not isinstance(each, ast.Import | ast.ImportFrom)]
            lines += [without_secrets("", ast.unparse(each)) for each in statements]
            found.object_texts.update(texts := syntax.texts(statements))
            found.texts.update(texts)
            for first, *rest in (path for each in statements for path in syntax.loaded(each)):
                found.mentions.update([first, *rest])
                if first != name and first in where:
                    reached = self._reach(
                        first, self._state.at(where, first, where[first]), [(".", each) for each in rest]
                    )
                    lines.append(self._named(where, *reached))
                    found.object_texts.update(
                        [str(reached[1])] if isinstance(reached[1], str | PurePath) else []
                    )
        found.reads[Kind.OBJECT, dotted] = sha256("\n".join(sorted(set(lines))))
        if libraries.package(kind).lstrip("_") in signs.DATABASE_LIBRARIES and "Connection" in kind.__name__:
            if libraries.package(kind) != "sqlalchemy":
                found.reads[Kind.DATABASE, f"behind {dotted}"] = ""
        elif not lines[0] and not syntax.source(namespace):
            found.reads[Kind.OPAQUE, f"the {kind.__name__} {dotted}"] = ""

    def _note_unnamed(self) -> None:
        found, whole = self._found, partial(Walk, self._project, self._state)
        for function in [each for each in self._queue if isinstance(each, FunctionType)]:
            namespace = function.__globals__
            for name in unnamed.globals_in_text(function, list(found.texts), self._state.mentioned):
                value = self._state.at(namespace, name, namespace[name])
                if self._unwrap(value) is None:
                    self._named(namespace, name, value)
                    found.reads.setdefault((Kind.OBJECT, name), whole().digest(value))
        settings = defaultdict(list)
        for namespace in self._modules:
            for package, statement in unnamed.library_settings(namespace):
                if package in found.packages - _INERT - _NO_SETTINGS:
                    given = [namespace.get(first) for first, *_ in syntax.loaded(statement)]
                    plain = [
                        each for each in given if isinstance(each, str | int | float | list | tuple | dict)
                    ]
                    settings[package].append(
                        without_secrets("", ast.unparse(statement)) + whole().digest(plain)
                    )
        for package, lines in settings.items():
            found.reads[Kind.OBJECT, f"the settings of {package}"] = sha256("\n".join(sorted(set(lines))))

    def _extensions(self) -> Iterable[Any]:
        """Own accessors and methods that were added to a library's tables, if the code mentions them."""
        for package, names in _EXTENDED.items():
            for table in (getattr(sys.modules.get(package), name, None) for name in names.split()):
                members = vars(table) if table else {}
                for member in (members[each] for each in sorted(self._state.mentioned & members.keys())):
                    inside_it = getattr(member, "__dict__", {})
                    code = (
                        inside_it.get("_accessor") or inside_it.get("_ns") or getattr(member, "fget", member)
                    )
                    if self._project.defines(code):
                        yield code


def _shown(value: Any, project: OwnCode) -> str:
    """What some objects say of themselves, since a factory may have made them from its arguments."""
    match libraries.package(type(value)), type(value).__name__:
        case "jinja2", "Template":
            return shape(value.root_render_func.__code__)
        case "sqlalchemy", "Engine":
            return without_secrets("", str(value.url).replace(project.root, ""))  # type: ignore[no-any-return]
        case "pandas", "Grouper" | "TimeGrouper":
            return repr((value.key, value.level, value.freq))
    return ""
