"""One xarray variable as an array that NetCDF can hold, and a note of what NetCDF would forget about it."""

from typing import Any

import cftime
import numpy as np
import pandas as pd

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.store.codecs import npy
from kfm_dagster.store.codecs.plain import SURROGATE

Note = dict[str, Any]

_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_MICROSECONDS = "microseconds since 1970-01-01"
_NO_TIME = np.int64(np.iinfo(np.int64).min)


def encoded(variable: Any, values: Any, name: str) -> tuple[Any, Note, Note]:
    """The array, its note, and the attributes that tell other readers what it means."""
    dtype = variable.dtype
    note: Note = {"shape": values.shape, "dtype": getattr(dtype, "str", "")}
    if isinstance(dtype, pd.StringDtype):
        note |= {"dtype": "|O", "string": (dtype.storage, dtype.na_value is not pd.NA)}
    elif not isinstance(dtype, np.dtype):
        raise _refusal(name, dtype)
    if dtype.kind in "biuf" and dtype.itemsize <= 8:
        held = {"b": "i1", "f": f"f{max(dtype.itemsize, 4)}"}.get(dtype.kind, dtype.newbyteorder("="))
        return npy.canonical(values.astype(held, copy=False)).reshape(values.shape), note, {}
    if dtype.kind in "mM":
        return _times(values, note)
    cells: list[Any] = values.reshape(-1).tolist() if dtype.kind in "OSU" else [None]
    cells = [each.decode("latin-1") for each in cells] if dtype.kind == "S" else cells
    if all(type(each) is str and "\0" not in each and not SURROGATE.search(each) for each in cells):
        return np.array(cells, object).reshape(values.shape), note, {}
    if len(set(map(type, cells))) == 1 and isinstance(cells[0], cftime.datetime):
        note["calendar"] = cells[0].calendar
        array = np.asarray(cftime.date2num(values, _MICROSECONDS, note["calendar"]), np.int64)
        if repr(decoded(array, note).reshape(-1).tolist()) == repr(cells):
            return array, note, {"units": _MICROSECONDS, "calendar": note["calendar"]}
    raise _refusal(name, dtype)


def decoded(stored: Any, note: Note) -> Any:
    dtype = np.dtype(note["dtype"])
    array = np.asarray(stored, object if isinstance(stored, str) else None).reshape(note["shape"])
    if "calendar" in note:
        return np.asarray(cftime.num2date(array, _MICROSECONDS, note["calendar"]), object)
    if "string" in note:
        storage, nan = note["string"]
        return pd.array(array, pd.StringDtype(storage, **({"na_value": np.nan} if nan else {})))
    if dtype.kind in "mM":
        array = array.view(f"{dtype.kind}8[{note['unit']}]")
    if dtype.kind == "S":
        array = np.char.encode(array.astype(str), "latin-1")
    return array.astype(dtype, copy=False)


def _times(values: Any, note: Note) -> tuple[Any, Note, Note]:
    """Counted in the longest unit that loses nothing, since few readers know nanoseconds."""
    kind = values.dtype.kind
    for unit in _UNITS:
        counted = values.astype(f"{kind}8[{unit}]")
        if np.array_equal(counted.astype(values.dtype), values, equal_nan=True):
            break
    about: Note = {"units": _UNITS[unit], "_FillValue": _NO_TIME}
    if kind == "M":
        about |= {"units": f"{_UNITS[unit]} since 1970-01-01", "calendar": "proleptic_gregorian"}
    return counted.view(np.int64), note | {"unit": unit}, about


def _refusal(name: str, dtype: Any) -> NotStorable:
    return NotStorable(
        f"Cannot store the variable {name!r}: its values of type {type(dtype).__name__} would not come back "
        "equal from NetCDF. Convert them to real numbers, text or times, with no gaps in text."
    )
