"""pandas frames and series: ordinary Parquet, with a layout in the footer that restores them exactly."""

import io
import json
from typing import Any

import pandas as pd
import pyarrow as pa

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.model.records import Profile
from kfm_dagster.store.codecs import Out, parquet, tagged
from kfm_dagster.store.codecs.pandas_columns import Columns, Note


def write(value: Any, out: Out) -> Profile:
    parquet.write(to_table(value), out)
    return profile(value)


def read(data: bytes) -> Any:
    return from_table(parquet.read(data))


def profile(value: Any) -> Profile:
    types = [(value.name, value.dtype)] if value.ndim == 1 else value.dtypes.items()
    return Profile(len(value), tuple((str(name), parquet.type_name(dtype)) for name, dtype in types))


def to_table(value: Any) -> Any:
    series = value.ndim == 1
    named = [("values" if value.name is None else value.name, value)] if series else list(value.items())
    index, levels = _index_layout(value.index)
    named += [
        (f"__index_level_{i}__" if each.name is None else each.name, each) for i, each in enumerate(levels)
    ]
    fields = distinct([str(name) for name, _ in named])
    encoded = [_COLUMNS.encode(column, f"column {name!r}") for name, column in named]
    layout = {
        "notes": [note for _, note in encoded],
        "index": index,
        "attrs": tagged.dumps(value.attrs, "the table's attrs"),
        "duplicates": value.flags.allows_duplicate_labels,
    }
    layout |= {"name": value.name} if series else {"columns": _columns_layout(value.columns, fields)}
    footer = {
        "kfm": tagged.dumps(layout, "the table's labels"),
        "pandas": _for_other_readers(fields, named, len(levels)),
    }
    return pa.Table.from_arrays([array for array, _ in encoded], names=fields, metadata=footer)


def from_table(table: Any) -> Any:
    layout = tagged.read(table.schema.metadata[b"kfm"])
    arrays = [_COLUMNS.decode(*pair) for pair in zip(table.columns, layout["notes"], strict=True)]
    width = len(arrays) - (0 if "range" in layout["index"] else len(layout["index"]["names"]))
    index = _index(layout["index"], arrays[width:])
    # With its type stated, pandas does not guess a better one for a column of objects.
    columns = [pd.Series(array, dtype=array.dtype, copy=False) for array in arrays[:width]]
    if "name" in layout:
        value = columns[0]
        value.name = layout["name"]
    else:
        value = pd.DataFrame(dict(enumerate(columns)), index=pd.RangeIndex(len(index)), copy=False)
        value.columns = _columns(layout["columns"], table.column_names[:width])
    value.index = index
    value.attrs = tagged.read(layout["attrs"])
    value.flags.allows_duplicate_labels = layout["duplicates"]
    return value


def _index_layout(index: Any) -> tuple[Note, list[Any]]:
    layout: Note = {"names": list(index.names)}
    if isinstance(index, pd.RangeIndex):
        steps = range(index.start, index.stop, index.step)
        start, step = steps[0] if steps else 0, steps.step if len(steps) > 1 else 1
        return layout | {"range": range(start, start + len(steps) * step, step)}, []
    if isinstance(index, pd.MultiIndex):
        return layout | {"multi": True}, [index.get_level_values(i) for i in range(index.nlevels)]
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and index.freq is not None:
        if not _has_name(index.freq):
            raise NotStorable(
                "Cannot store the index: its frequency has no name. Set `frame.index.freq = None` first."
            )
        layout["freq"] = index.freqstr
    return layout, [index]


def _has_name(frequency: Any) -> bool:
    try:
        return bool(pd.tseries.frequencies.to_offset(frequency.freqstr) == frequency)
    except ValueError:
        return False


def _index(layout: Note, arrays: list[Any]) -> Any:
    if "range" in layout:
        return pd.RangeIndex(layout["range"], name=layout["names"][0])
    levels = [pd.Index(array, dtype=array.dtype, tupleize_cols=False, copy=False) for array in arrays]
    if "multi" in layout:
        return pd.MultiIndex.from_arrays(levels, names=layout["names"])
    index = type(levels[0])(levels[0], freq=layout["freq"]) if "freq" in layout else levels[0]
    index.name = layout["names"][0]
    return index


def _columns_layout(columns: Any, fields: list[str]) -> Note:
    text = str(columns.dtype) in ("str", "object") and not isinstance(columns, pd.MultiIndex)
    if text and list(columns) == fields[: len(columns)] and set(map(type, columns)) <= {str}:
        return {"dtype": str(columns.dtype), "name": columns.name}
    return {"packed": _pack(columns)}


def _columns(layout: Note, fields: list[str]) -> Any:
    if "packed" in layout:
        return _unpack(layout["packed"])
    return pd.Index(fields, dtype=layout["dtype"], name=layout["name"])


def _pack(index: Any) -> bytes:
    out = io.BytesIO()
    parquet.write(to_table(pd.DataFrame(index=index, columns=pd.Index([], dtype=object))), out)
    return out.getvalue()


def _unpack(data: bytes) -> Any:
    return read(data).index


def distinct(names: list[str]) -> list[str]:
    found: dict[str, None] = {}
    for position, name in enumerate(names):
        name = name.encode(errors="replace").decode()
        while name in found:
            name += f"_{position}"
        found[name] = None
    return list(found)


def _for_other_readers(fields: list[str], named: list[tuple[Any, Any]], levels: int) -> str:
    """Enough of pandas' own metadata for `pd.read_parquet` to find the index and the nullable types."""
    columns = [
        {
            "name": field,
            "field_name": field,
            "pandas_type": "object",
            "numpy_type": str(column.dtype) if _is_portable(column.dtype) else "object",
            "metadata": None,
        }
        for field, (_, column) in zip(fields, named, strict=True)
    ]
    return json.dumps({"index_columns": fields[len(fields) - levels :], "columns": columns})


def _is_portable(dtype: Any) -> bool:
    return dtype.kind in "iufb" or isinstance(dtype, pd.StringDtype)


_COLUMNS = Columns(_pack, _unpack)
