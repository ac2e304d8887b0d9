"""Plain data that JSON would change or refuse. Every array in the document starts with a tag."""

import json
import math
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import partial
from importlib import import_module
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.store.codecs import Out, classes, records
from kfm_dagster.store.codecs.plain import MAX_DEPTH, is_json

# Gives the tag and the parts of a value that is not plain data, or None.
Other = Callable[[Any], tuple[Any, ...] | None]

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}


def _wall_clock(value: Any) -> tuple[Any, ...]:
    return value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold


def _on_clock(kind: Any) -> Callable[..., Any]:
    return lambda text, zone, fold: kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _array_parts(value: Any) -> tuple[Any, ...]:
    from kfm_dagster.store.codecs.npy import canonical

    flat = canonical(value)
    return flat.dtype.str, value.shape, list(flat) if flat.dtype.kind == "O" else flat.tobytes()


def _array(dtype: str, shape: tuple[int, ...], content: Any) -> Any:
    numpy = import_module("numpy")
    flat = numpy.fromiter(content, object) if dtype == "|O" else numpy.frombuffer(bytearray(content), dtype)
    return flat.reshape(shape)


def _pandas() -> Any:
    return import_module("pandas")


def _timestamp(moment: Any, zone: Any) -> Any:
    naive = _pandas().Timestamp(moment)
    return naive.tz_localize("UTC").tz_convert(zone) if zone else naive


# For each tag: how to take a value apart, and how to build it from those parts.
_FORMS: dict[str, tuple[Callable[[Any], tuple[Any, ...]], Callable[..., Any]]] = {
    "int": (lambda v: (hex(v),), lambda text: int(text, 16)),
    "float": (lambda v: ("nan" if math.isnan(v) else repr(v),), float),
    "complex": (lambda v: (v.real, v.imag), complex),
    "str": (lambda v: (v.encode(errors="surrogatepass"),), lambda data: data.decode(errors="surrogatepass")),
    "bytes": (lambda v: (b64encode(v).decode(),), b64decode),
    "bytearray": (lambda v: (bytes(v),), bytearray),
    "range": (lambda v: (v.start, v.stop, v.step), range),
    "Decimal": (lambda v: (str(v),), Decimal),
    "UUID": (lambda v: (str(v),), UUID),
    "date": (lambda v: (v.isoformat(),), date.fromisoformat),
    "datetime": (_wall_clock, _on_clock(datetime)),
    "time": (_wall_clock, _on_clock(time)),
    "timedelta": (lambda v: (v.days, v.seconds, v.microseconds), timedelta),
    "timezone": (lambda v: v.__getinitargs__(), timezone),
    "ZoneInfo": (lambda v: (v.key,), ZoneInfo),
    "numpy.ndarray": (_array_parts, _array),
    "numpy.scalar": (_array_parts, lambda *parts: _array(*parts)[()]),
    "pandas.NAType": (lambda v: (), lambda: _pandas().NA),
    "pandas.NaTType": (lambda v: (), lambda: _pandas().NaT),
    "pandas.Timestamp": (lambda v: (v.to_datetime64(), v.tzinfo), _timestamp),
    "pandas.Timedelta": (lambda v: (v.to_timedelta64(),), lambda span: _pandas().Timedelta(span)),
}
_STANDARD = {int, float, complex, str, bytes, bytearray, range, Decimal, UUID}
_STANDARD |= {date, datetime, time, timedelta, timezone, ZoneInfo}


class _Refused(Exception):
    def __init__(self, what: str) -> None:
        self.what = what
        self.places: list[str] = []


def _tag(value: Any) -> str:
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    if kind in _STANDARD and not (kind is ZoneInfo and value.key is None):
        return kind.__name__
    if library == "pandas" and f"pandas.{kind.__name__}" in _FORMS:
        return f"pandas.{kind.__name__}"
    if library == "numpy":
        numpy = import_module("numpy")
        # Long doubles have padding, and differ from one machine to the next.
        if (kind is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.char not in "VTgG":
            return "numpy.ndarray" if kind is numpy.ndarray else "numpy.scalar"
    raise _Refused(f"is of type {library}.{kind.__qualname__}".replace("builtins.", ""))


def record_form(value: Any) -> tuple[Any, ...] | None:
    if (family := records.family(kind := type(value))) is None:
        return None
    if (name := classes.name_of(kind)) is None:
        raise _Refused(f"is of the class {kind.__qualname__}, which is not defined at the top of a module")
    return "record", family, name, records.declared(kind), records.fields(value)


def _encode(value: Any, depth: int, other: Other | None) -> Any:
    kind = type(value)
    if kind not in (list, dict) and is_json(value):
        return value
    if depth >= MAX_DEPTH:
        raise NotStorable(f"The value nests deeper than {MAX_DEPTH} levels or holds itself. Flatten it.")
    named = kind is records.Fields
    mapping, collection = named or kind in _MAPPINGS.values(), kind in _COLLECTIONS.values()
    if not (mapping or collection):
        form = other(value) if other and kind not in _STANDARD else None
        tag, *parts = form or (_tag(value), *_FORMS[_tag(value)][0](value))
        return [tag, *(_encode(part, depth + 1, other) for part in parts)]
    items: list[Any] = []
    try:
        for item in value.items() if mapping else value:
            inner = [_encode(each, depth + 1, other) for each in (item if mapping else [item])]
            items.append(inner if mapping else inner[0])
    except _Refused as refusal:
        # Positions stand in for keys, which may be data.
        refusal.places.append(f"the field {item[0]}" if named else f"item {len(items) + 1}")
        raise
    tag = "dict" if named else kind.__name__
    return [tag, *(sorted(items, key=json.dumps) if kind in (set, frozenset) else items)]


def _decode(node: Any, others: Mapping[str, Callable[..., Any]]) -> Any:
    if type(node) is not list:
        return node
    tag, *items = node
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({_decode(key, others): _decode(item, others) for key, item in items})
    parts = [_decode(item, others) for item in items]
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](parts)
    return (others[tag] if tag in others else _FORMS[tag][1])(*parts)


def dumps(value: Any, place: str = "the result", other: Other | None = None) -> str:
    """Without `other`, only plain data is taken."""
    try:
        return json.dumps(_encode(value, 0, other), ensure_ascii=False, separators=(",", ":"))
    except _Refused as refusal:
        raise NotStorable(
            f"Cannot store {' of '.join([*refusal.places, place])}: it {refusal.what}, so it would not come "
            "back equal. Convert it to plain data or a dataclass, or return a table, bytes or a Path by "
            "itself. Other results need a kfm.Codec, or allow_pickle=True."
        ) from None


def write(value: Any, out: Out) -> None:
    out.write(dumps(value, other=record_form).encode())


def read(data: bytes | str, annotated: Sequence[type] = (), **others: Callable[..., Any]) -> Any:
    """`others` build the values of further tags."""
    return _decode(json.loads(data), {"record": partial(records.build, annotated), **others})
