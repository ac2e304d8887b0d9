"""Dataclasses, named tuples, enums and pydantic models, taken apart and put together again.

No constructor or validator runs on reading, since it could change a value for a second time.
"""

import dataclasses
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from enum import Enum, Flag
from functools import cached_property, lru_cache
from types import MemberDescriptorType
from typing import Any

from kfm_dagster.model.names import listed
from kfm_dagster.model.reads import Kind
from kfm_dagster.store.codecs import Unreadable, classes
from kfm_dagster.versioning.reads.watch import note

_BUILT_IN = 1 << 8


class Fields(dict[str, Any]):
    """A record's attributes. Their names are code, so a message may give them."""


def family(kind: type) -> str | None:
    """Which kind of record the class makes. These words are stored."""
    return None if kind.__module__ == "builtins" and kind.__flags__ & _BUILT_IN else _family(kind)


@lru_cache(maxsize=1024)
def _family(kind: type) -> str | None:
    if issubclass(kind, Enum):
        return "enum"
    if _descends(kind, "pydantic.networks", "AnyUrl"):
        return "url"
    if _descends(kind, "pydantic_core", "TzInfo"):
        return "zone"
    # A built-in base keeps state that no attribute shows.
    bases = {each for each in kind.__mro__ if each.__flags__ & _BUILT_IN and each.__module__ != "typing"}
    if bases == {tuple, object} and hasattr(kind, "_fields"):
        return "namedtuple"
    if bases == {object} and dataclasses.is_dataclass(kind):
        return "dataclass"
    return "pydantic" if bases == {object} and _descends(kind, "pydantic.main", "BaseModel") else None


def declared(kind: Any) -> list[str]:
    match family(kind):
        case "namedtuple":
            return list(kind._fields)
        case "dataclass":
            return [each.name for each in dataclasses.fields(kind)]
        case "pydantic":
            return list(kind.model_fields)
    return []


def fields(value: Any) -> Fields:
    """All that a record holds: its declared fields in their order, and then any other attribute."""
    kind = type(value)
    match family(kind):
        case "enum":
            return Fields(name=value.name, value=value.value)
        case "url":
            return Fields(text=str(value))
        case "zone":
            return Fields(offset=value.utcoffset(None))
    held, names = attributes(value), declared(kind)
    if isinstance(value, tuple):
        held |= zip(names, value, strict=True)
    # A field that was never set shows the class's default, which may change.
    held |= {name: getattr(value, name) for name in names if name not in held and hasattr(value, name)}
    return Fields({name: held[name] for name in (*names, *sorted(held)) if name in held})


def as_data(value: Any) -> Any:
    """A record as JSON would show it, one level deep. Any other value is given back."""
    match family(type(value)):
        case None:
            return value
        case "enum":
            return as_data(value.value)
        case "url":
            return str(value)
    held = fields(value)
    if _descends(type(value), "pydantic.root_model", "RootModel"):
        return as_data(held["root"])
    shown = {name: held[name] for name in declared(type(value)) if name in held}
    return shown | (held.get("__pydantic_extra__") or {})


def attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes and slots, without what it has only cached."""
    kind: type = type(value)
    cached = {"__orig_class__", *_members(kind, cached_property)}
    found = (
        {name: item for name, item in vars(value).items() if name not in cached}
        if kind.__dictoffset__
        else {}
    )
    for name, slot in _members(kind, MemberDescriptorType).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def build(annotated: Sequence[type], stored: str, name: str, names: list[str], held: dict[str, Any]) -> Any:
    """The record again. A class that no longer fits what was stored is refused, and nothing is guessed."""
    kind: Any = classes.find(name, annotated)
    if family(kind) != stored:
        raise _changed(kind, f"it is no longer a {stored}")
    note(Kind.IMPORTED, f"{kind.__module__}:{kind.__qualname__}")
    if differing := sorted({*names} ^ {*declared(kind)}):
        raise _changed(kind, f"it has gained or lost {listed(differing)}")
    match stored:
        case "enum":
            return _member(kind, **held)
        case "url":
            return kind(held["text"])
        case "zone":
            return kind(held["offset"] / timedelta(seconds=1))
        case "namedtuple":
            value = tuple.__new__(kind, [held.pop(each) for each in kind._fields])
        case _:
            value = object.__new__(kind)
    slots = _members(kind, MemberDescriptorType)
    for each, item in held.items():
        if each in slots:
            slots[each].__set__(value, item)
        elif kind.__dictoffset__:
            vars(value)[each] = item
        else:
            raise _changed(kind, f"it has no place for {each}")
    return value


def _member(kind: Any, name: str | None, value: Any) -> Enum:
    from kfm_dagster.store.compare import same_value

    found: Enum | None = kind.__members__.get(name)
    if found is None and issubclass(kind, Flag):
        with suppress(ValueError):
            found = kind(value)
    if found is None or found.name != name or not (found.value == value or same_value(found.value, value)):
        raise _changed(kind, "a member is gone, or has another value")
    return found


def _changed(kind: type, how: str) -> Unreadable:
    return Unreadable(
        f"the class {kind.__qualname__} has changed since this was stored: {how}. "
        "Materialize its asset again, or put the class back as it was."
    )


@lru_cache(maxsize=1024)
def _members(kind: type, of_type: type) -> dict[str, Any]:
    bases = reversed(kind.__mro__)
    return {name: each for base in bases for name, each in vars(base).items() if isinstance(each, of_type)}


def _descends(kind: type, module: str, name: str) -> bool:
    """A library that was never imported cannot have made the class."""
    return module in sys.modules and issubclass(kind, getattr(sys.modules[module], name))
