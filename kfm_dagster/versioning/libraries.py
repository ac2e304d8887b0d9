"""What counts of an object whose class a library defines."""

import copyreg
import dataclasses
import functools
import re
import sys
import typing
from collections import deque
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any

# These compare by value, but hold the state of the process or definitions that are not the body's business.
_OPAQUE = (
    "dagster",
    "kfm_dagster",
    "os",
    "inspect",
    "weakref",
    "logging",
    "boto3",
    "botocore",
    "contextvars",
)
# These do not compare by value, but are values.
_VALUES = {
    *("operator", "string", "textwrap", "zoneinfo", "_struct", "decimal", "sklearn", "scipy", "pyproj"),
    *("functools", "json", "pytz"),
}


def package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def parts(value: Any) -> Any:
    """Plainer values that stand for `value`, or None if it counts by its type alone."""
    match value:
        case MethodType():
            return value.__func__, None if _is_module_function(value) else value.__self__
        case BuiltinFunctionType():
            bound = not isinstance(value.__self__, ModuleType) and not _is_module_function(value)
            return value.__module__, value.__qualname__, value.__self__ if bound else None
        case functools.partial() | functools.partialmethod():
            return value.func, value.args, value.keywords
        case property():
            return value.fget, value.fset, value.fdel
        case staticmethod() | classmethod():
            return value.__func__
        case functools.cached_property():
            return value.func
        case functools.singledispatchmethod():
            return value.dispatcher
        case KeysView() | ValuesView() | ItemsView():
            return list(value)
        case re.Pattern():
            return value.pattern, value.flags
        case dataclasses.Field():
            return value.name, value.default, value.default_factory, value.init, value.compare, value.metadata
        case typing.ForwardRef():
            return value.__forward_arg__
    if origin := typing.get_origin(value):
        return origin, typing.get_args(value)
    if package(type(value)).startswith("dagster") or package(type(value)) in _OPAQUE:
        return None
    attributes = getattr(value, "__dict__", {})
    if callable(value) and "__wrapped__" in attributes:
        return attributes["__wrapped__"]
    if (table := _table(value)) is not None:
        return table
    if isinstance(value, Mapping):
        return dict(value)
    if callable(value) and isinstance(name := getattr(value, "__qualname__", None), str):
        return name, attributes.get("pyfunc")
    if type(value).__eq__ is not object.__eq__ or package(type(value)) in _VALUES:  # type: ignore[comparison-overlap]
        return _pickled(value)
    return None


def is_opaque(value: Any) -> bool:
    """Whether nothing inside the object counts."""
    plain = isinstance(value, list | tuple | dict | set | deque | Enum) or is_wrapt(value)
    return not plain and generator_state(value) is None and parts(value) is None


def wrapped(value: Any) -> Any:
    """The function beneath a decorator, or None."""
    return value.__wrapped__ if is_wrapt(value) else getattr(value, "__dict__", {}).get("__wrapped__")


def is_wrapt(value: Any) -> bool:
    """Such a wrapper claims the class, and most attributes, of what it wraps."""
    return any(each.__name__ == "_FunctionWrapperBase" for each in type(value).__mro__)


def wrapt_parts(value: Any) -> Any:
    return value.__wrapped__, value._self_wrapper, value._self_instance


def _is_module_function(method: Any) -> bool:
    """`random.choice` is a method of a hidden generator, whose state is no part of the code."""
    return any(
        getattr(sys.modules.get(name), method.__name__, None) is method for name in ("random", "numpy.random")
    )


def generator_state(value: Any) -> Any:
    """Where a random number generator stands, which every use moves on. None for anything else."""
    match f"{package(type(value))}.{type(value).__name__}":
        case "random.Random":
            return value.getstate()
        case "numpy.RandomState":
            return value.get_state()
        case "numpy.Generator":
            return value.bit_generator.state
    return None


def _table(value: Any) -> Any:
    """Arrays, tables and schemas by content. Their pickles also hold memory layout and caches."""
    kinds = {f"{package(kind)}.{kind.__name__}" for kind in type(value).__mro__}
    if "numpy.MaskedArray" in kinds:
        return value.data, value.mask
    if kinds & {"numpy.ndarray", "numpy.generic"}:
        plain = value.dtype.kind not in "OVT"
        return str(value.dtype), value.shape, value.tobytes() if plain else value.tolist()
    if "pandas.DataFrame" in kinds:
        return value.index, value.columns, [_column(column) for _, column in value.items()], value.attrs
    if "pandas.Series" in kinds:
        return value.index, value.name, _column(value)
    if "pandas.Index" in kinds:
        return list(value.names), _column(value)
    if "polars.DataFrame" in kinds:
        return value.get_columns()
    if "polars.Series" in kinds:
        return value.name, str(value.dtype), value.to_list()
    if kinds & {"pyarrow.Table", "pyarrow.RecordBatch"}:
        return value.schema, value.columns
    if kinds & {"pyarrow.Array", "pyarrow.ChunkedArray"}:
        return value.type, value.to_pylist()
    if "sqlalchemy.Table" in kinds:
        return value.fullname, [(column.name, repr(column.type)) for column in value.columns]
    if "sqlalchemy.ClauseElement" in kinds:
        compiled = value.compile()
        return str(compiled), compiled.params
    if "pydantic.FieldInfo" in kinds:
        shown = [pair for pair in value.__repr_args__() if pair[0] != "description"]
        return shown, value.annotation, value.default_factory
    return None


def _column(column: Any) -> Any:
    details = [getattr(column.dtype, name, None) for name in ("categories", "ordered")]
    crs = str(getattr(column.array, "crs", None)) if str(column.dtype) == "geometry" else None
    return (
        str(column.dtype),
        details,
        crs,
        column.to_numpy() if package(type(column.dtype)) == "numpy" else column.tolist(),
    )


def _pickled(value: Any) -> Any:
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(reduced, str):
        return reduced
    return [
        list(part)
        if isinstance(part, Iterator)
        else without_caches(type(value), part)
        if isinstance(part, dict)
        else part
        for part in reduced
    ]


def without_caches(kind: type, attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in attributes.items()
        if not isinstance(getattr(kind, str(name), None), functools.cached_property)
    }


def inherited(value: Any) -> Any:
    """What an own class's instance holds in a library's base class, out of sight of `vars`."""
    if isinstance(value, date | time | timedelta | Decimal):
        return str(value)
    return value.args if isinstance(value, BaseException | functools.partial) else _table(value)
