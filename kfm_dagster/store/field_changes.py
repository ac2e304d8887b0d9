"""Where two values differ, field by field: through plain data, records, xarray and any pickled object."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from types import BuiltinFunctionType, FunctionType
from typing import Any

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.store.codecs import classes_of, records, table_library, tagged
from kfm_dagster.store.table_changes import table_differences


@dataclass(frozen=True, slots=True)
class At:
    """A place in a value. `shown` is its `path` with `*` for each key that may be data.

    `words` is the documentation of the class that it lies in. A key which that quotes is no data.
    """

    path: tuple[str, ...] = ()
    shown: tuple[str, ...] = ()
    words: str = ""

    def attribute(self, name: object, of: object) -> "At":
        return At((*self.path, str(name)), (*self.shown, str(name)), type(of).__doc__ or "")

    def key(self, key: object) -> "At":
        known = isinstance(key, str) and key.isidentifier() and re.search(f"['\"`]{key}['\"`]", self.words)
        return At((*self.path, str(key)), (*self.shown, str(key) if known else "*"), self.words)

    def item(self, position: int) -> "At":
        return At((*self.path, str(position)), (*self.shown, str(position)), self.words)

    def __str__(self) -> str:
        """Empty for plain data, in which a path would have no name."""
        return ".".join(self.shown) if any(each != "*" and not each.isdigit() for each in self.shown) else ""


Changes = Iterator[tuple[str, At]]


@dataclass
class Walk:
    """`same` compares values that have no fields. `ignored` gathers those of the patterns that fitted."""

    same: Callable[[Any, Any], bool]
    ignore: Sequence[str] = ()
    ignored: set[str] = field(default_factory=set)
    # Holding each pair keeps its ids from being used again.
    _open: dict[tuple[int, int], object] = field(default_factory=dict)

    def changes(self, old: Any, new: Any, at: At) -> Changes:
        if self._skips(at) or (pair := (id(old), id(new))) in self._open:
            return
        if type(old) is not type(new):
            yield f"The type changed from {type_name(old)} to {type_name(new)}", at
            return
        self._open[pair] = old, new
        yield from self._alike(old, new, at)
        del self._open[pair]

    def _alike(self, old: Any, new: Any, at: At) -> Changes:
        kind, numpy = type(old), sys.modules.get("numpy")
        if table_library(old):
            yield from ((each.rstrip("."), at) for each in self.of_tables(old, new, at))
        elif kind in classes_of("xarray"):
            yield from self._attributes(_xarray_parts(old), _xarray_parts(new), at, None)
        elif records.family(kind):
            yield from self._attributes(records.fields(old), records.fields(new), at, old)
        elif kind is dict:
            yield from self._entries(old, new, at.key)
            if not self.same([key for key in old if key in new], [key for key in new if key in old]):
                yield "The order of a mapping's entries differs", at
        elif kind in (list, tuple):
            yield from self._items(old, new, at)
        elif numpy and kind in (numpy.ndarray, numpy.ma.MaskedArray):
            yield from self._arrays(old, new, at)
        elif not _has_no_fields(old):
            yield from self._objects(old, new, at)
        elif not (old is new or (old == new if kind in (str, int) else self.same(old, new))):
            yield f"A value of type {type_name(old)} differs", at

    def of_tables(self, old: Any, new: Any, at: At) -> list[str]:
        old, new = self._without_ignored(old, at), self._without_ignored(new, at)
        if self.same(old, new):
            return []
        return list(table_differences(old, new)) or ["The tables differ only in their labels or metadata."]

    def _without_ignored(self, table: Any, at: At) -> Any:
        names = getattr(table, "column_names", None) if table_library(table) == "pyarrow" else None
        names = getattr(table, "columns", ()) if names is None else names
        if not (dropped := [name for name in names if self._skips(at.attribute(name, None))]):
            return table
        match table_library(table):
            case "pyarrow":
                return table.drop_columns(dropped)
            case "polars":
                return table.drop(dropped)
        return table.drop(columns=dropped)

    def _skips(self, at: At) -> bool:
        fitting = {each for each in self.ignore if at.path and fnmatchcase(".".join(at.path), each)}
        self.ignored |= fitting
        return bool(fitting)

    def _attributes(self, old: Mapping[Any, Any], new: Mapping[Any, Any], at: At, of: object) -> Changes:
        yield from self._entries(old, new, lambda name: at.attribute(name, of))

    def _entries(self, old: Mapping[Any, Any], new: Mapping[Any, Any], place: Callable[[Any], At]) -> Changes:
        for key in {**old, **new}:
            if key in old and key in new:
                yield from self.changes(old[key], new[key], place(key))
            elif not self._skips(place(key)):
                yield f"An entry was {'added' if key in new else 'removed'}", place(key)

    def _items(self, old: Sequence[Any], new: Sequence[Any], at: At) -> Changes:
        if len(old) != len(new):
            yield "The length of a list differs", at
            return
        pairs = enumerate(zip(old, new, strict=True))
        found = [each for position, pair in pairs for each in self.changes(*pair, at.item(position))]
        # An object's repr may leave out what differs.
        before, after = ([repr(each) for each in items] if found else [] for items in (old, new))
        if before != after and sorted(before) == sorted(after):
            yield "Only the order of a list's items differs", at
        else:
            yield from found

    def _arrays(self, old: Any, new: Any, at: At) -> Changes:
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            yield "The shape or type of an array differs", at
        elif old.dtype.names:
            # The bytes between its fields are whatever the memory held. So are those under a mask.
            before, after = ({name: each[name] for name in each.dtype.names} for each in (old, new))
            yield from self._attributes(before, after, at, None)
        elif hasattr(old, "mask"):
            mask = sys.modules["numpy"].ma.getmaskarray
            yield from self._arrays(mask(old), mask(new), at)
            yield from self._arrays(old.compressed(), new.compressed(), at)
        elif old.dtype.kind == "O":
            yield from self._items(list(old.flat), list(new.flat), at)
        elif not self.same(old, new):
            yield "An array differs", at

    def _objects(self, old: Any, new: Any, at: At) -> Changes:
        """By the parts that pickle would take, which are all that a reader gets."""
        (made, state), (remade, restate) = _reduced(old), _reduced(new)
        for before, after in zip(made, remade, strict=True):
            yield from self.changes(before, after, at)
        # A class that gives its own state may use data as keys.
        known = {*records.attributes(old), *records.attributes(new)}
        yield from self._entries(
            _named(state),
            _named(restate),
            lambda key: at.attribute(key, old) if key in known else at.key(key),
        )


def type_name(value: Any) -> str:
    return f"{table_library(value) or ''} {type(value).__name__}".strip()


def _has_no_fields(value: Any) -> bool:
    if isinstance(value, type | FunctionType | BuiltinFunctionType) or type(value) in (
        str,
        int,
        set,
        frozenset,
    ):
        return True
    try:
        return not isinstance(value, dict) and bool(tagged.dumps(value))
    except NotStorable:
        return False


def _reduced(value: Any) -> tuple[list[Any], Any]:
    """What makes an object and what it contains, and then its state."""
    try:
        parts = value.__reduce_ex__(4)
    except Exception:
        # It cannot be taken apart, so it equals only itself.
        parts = (id(value),)
    parts = (parts,) if isinstance(parts, str) else parts
    make, arguments, state, items, entries = (*parts, None, None, None, None)[:5]
    return [make, arguments, list(items or ()), dict(entries or ())], state


def _named(state: Any) -> dict[Any, Any]:
    """Python's own state is the attributes, or a pair of those and the slots."""
    match state:
        case None | dict():
            return dict(state or {})
        case (None | dict() as attributes, dict() as slots) if not slots.keys() & (attributes or {}):
            return {**(attributes or {}), **slots}
    return {"state": state}


def _xarray_parts(value: Any) -> dict[str, Any]:
    is_array = not hasattr(value, "data_vars")
    variables = {**value.coords.variables, "values": value.variable} if is_array else value.variables
    parts = {f"attrs.{name}": item for name, item in ({} if is_array else value.attrs).items()}
    for name, each in variables.items():
        parts |= {str(name): each.to_numpy(), f"{name}.dims": each.dims}
        prefix = "" if is_array and name == "values" else f"{name}."
        parts |= {f"{prefix}attrs.{key}": item for key, item in each.attrs.items()}
    names = {"coords": sorted(map(str, value.coords)), "indexes": sorted(map(str, value.xindexes))}
    return parts | {
        f"xarray.{key}": item for key, item in (names | {"name": value.name if is_array else None}).items()
    }
