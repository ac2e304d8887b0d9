"""One pandas column as an Arrow array, and a note of what Arrow would forget about it."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kfm_dagster.store.codecs import parquet, tagged

Note = dict[str, Any]

_EXACT = {str: pa.large_string(), bytes: pa.large_binary(), bool: pa.bool_(), date: pa.date32()}
_MASKED = (pd.arrays.IntegerArray, pd.arrays.BooleanArray, pd.arrays.FloatingArray)


@dataclass(frozen=True, slots=True)
class Columns:
    """Categories are an index, and `pack` and `unpack` turn an index into bytes and back."""

    pack: Callable[[Any], bytes]
    unpack: Callable[[bytes], Any]

    def encode(self, column: Any, place: str) -> tuple[Any, Note]:
        """`column` is a Series or a flat Index."""
        try:
            array, note = self._encode(column, place)
            if column.dtype == object or note["kind"] == "category" or _is_proven(column, array):
                return array, note
            back = pd.Series(self.decode(parquet.round_trip(array), note))
            if back.dtype == column.dtype and parquet.same_column(array, self._encode(back, place)[0]):
                return array, note
        except parquet.REFUSALS:
            pass
        raise parquet.refusal(place, column.dtype)

    def _encode(self, column: Any, place: str) -> tuple[Any, Note]:
        dtype = column.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            return self._encode_categories(column.array, place)
        if isinstance(dtype, np.dtype):
            if dtype.kind == "O":
                return _encode_objects(column.to_numpy(), place)
            native = column.to_numpy().astype(dtype.newbyteorder("="), copy=False)
            return pa.array(native, from_pandas=True), {"kind": "numpy", "dtype": dtype.str}
        if dtype.name == "geometry":
            return _encode_geometry(column.array)
        array = parquet.canonical(pa.array(column.array) if dtype.kind != "M" else pa.array(column))
        if isinstance(dtype, pd.StringDtype):
            note = {"kind": "string", "storage": dtype.storage, "nan": dtype.na_value is not pd.NA}
            return array.cast(pa.large_string()), note
        if isinstance(dtype, pd.ArrowDtype):
            return array, {"kind": "arrow"}
        if isinstance(dtype, pd.DatetimeTZDtype):
            return array, {"kind": "zoned"}
        return array, {"kind": "extension", "dtype": str(dtype)}

    def _encode_categories(self, values: Any, place: str) -> tuple[Any, Note]:
        labels, _ = self.encode(values.categories.to_flat_index(), f"the categories of {place}")
        codes = pa.array(values.codes, mask=values.codes < 0)
        note = {"kind": "category", "categories": self.pack(values.categories), "ordered": values.ordered}
        if parquet.is_text(labels.type):
            return pa.DictionaryArray.from_arrays(codes, labels, ordered=bool(values.ordered)), note
        if parquet.is_safe(labels.type) and len(pc.unique(labels)) == len(labels) > 0:
            return labels.take(codes), note
        # Intervals and the like have no form that other tools share, so their text is stored.
        text = pa.array([str(each) for each in values.categories], pa.large_string())
        if len(pc.unique(text)) < len(text):
            raise parquet.refusal(place, "category")
        return pa.DictionaryArray.from_arrays(codes, text), note | {"text": text.to_pylist()}

    def decode(self, column: Any, note: Note) -> Any:
        """A writable numpy or pandas array."""
        match note["kind"]:
            case "numpy":
                return _decode_numpy(column, np.dtype(note["dtype"]))
            case "string":
                missing = {"na_value": np.nan} if note["nan"] else {}
                return pd.StringDtype(note["storage"], **missing).__from_arrow__(column)
            case "arrow":
                return pd.arrays.ArrowExtensionArray(column)
            case "zoned":
                return column.to_pandas().array.copy()
            case "category":
                return self._decode_categories(column, note)
            case "geometry":
                from geopandas.array import from_wkb

                from kfm_dagster.store.codecs import rings

                return rings.restore(from_wkb(column.to_numpy(), crs=note["crs"]), note.get("rings", ()))
            case "objects" | "tagged":
                return _decode_objects(column, note)
        dtype = pd.api.types.pandas_dtype(note["dtype"])
        if dtype.kind == "f":
            # By way of Arrow's own conversion, NaN would become NA.
            numbers = np.array(column.fill_null(0).to_numpy())
            return pd.arrays.FloatingArray(numbers, np.array(column.is_null().to_numpy()))
        return dtype.__from_arrow__(column)

    def _decode_categories(self, column: Any, note: Note) -> Any:
        categories = self.unpack(note["categories"])
        labels = (
            pa.array(note["text"], pa.large_string())
            if "text" in note
            else self._encode(categories.to_flat_index(), "")[0]
        )
        if pa.types.is_dictionary(column.type):
            array = parquet.whole(column)
            codes = pc.index_in(array.dictionary, value_set=labels).take(array.indices)
        else:
            codes = pc.index_in(column, value_set=labels)
        dtype = pd.CategoricalDtype(categories, note["ordered"])
        return pd.Categorical.from_codes(codes.fill_null(-1).to_numpy(), dtype=dtype)


def _is_proven(column: Any, array: Any) -> bool:
    known = isinstance(column.dtype, np.dtype | pd.StringDtype | pd.ArrowDtype)
    known = known or isinstance(column.array, _MASKED) or str(getattr(column.dtype, "tz", "")) == "UTC"
    return known and parquet.is_safe(array.type)


def _decode_numpy(column: Any, dtype: Any) -> Any:
    if dtype.kind != "b" and column.num_chunks == 1 and len(column) and not column.null_count:
        # The buffer was just read and is nobody else's, so it can be handed over without a copy.
        array, native = column.chunk(0), dtype.newbyteorder("=")
        values = np.frombuffer(array.buffers()[1], native, len(array), array.offset * dtype.itemsize)
    else:
        values = column.to_numpy()
    return np.require(values, dtype, "W")


def _encode_objects(values: Any, place: str) -> tuple[Any, Note]:
    """Cells of one type, with one kind of gap, become a column of that type. Others become tagged text."""
    kinds = set(map(type, values))
    gaps = _gaps(values, kinds)
    # Missing floats and Decimals can be told apart, so only the plain markers count as gaps.
    markers = set(map(type, values[gaps]))
    if len(markers) <= 1 and markers <= {type(None), float, type(pd.NA), type(pd.NaT)}:
        note = {"kind": "objects", "gap": values[gaps.argmax()] if markers else None}
        kinds = set(map(type, values[~gaps])) if float in markers else kinds - markers
        exact = _EXACT.get(next(iter(kinds))) if len(kinds) == 1 else None
        try:
            if not kinds:
                return pa.nulls(len(values)), note
            if exact:
                return parquet.whole(pa.array(values, exact, mask=gaps)), note
            if len(kinds) == 1:
                # Tagging comes first because it refuses what nests too deeply for Arrow.
                expected = tagged.dumps(list(values), place)
                array = parquet.canonical(pa.array(values, mask=gaps))
                if tagged.dumps(list(_decode_objects(parquet.round_trip(array), note)), place) == expected:
                    return array, note
        except parquet.REFUSALS:
            pass
    cells = [tagged.dumps(cell, f"a cell in {place}") for cell in values]
    return pa.array(cells, pa.large_string()), {"kind": "tagged"}


def _gaps(values: Any, kinds: set[type]) -> Any:
    return np.zeros(len(values), bool) if kinds <= _EXACT.keys() else pd.isna(values)


def _decode_objects(column: Any, note: Note) -> Any:
    if note["kind"] == "tagged":
        return np.fromiter(map(tagged.read, column.to_pylist()), object)
    if parquet.is_text(column.type):
        values = np.require(column.to_numpy(), object, "W")
    else:
        values = np.fromiter(column.to_pylist(), object)
    if column.null_count:
        values[column.is_null().to_numpy()] = note["gap"]
    return values


def _encode_geometry(values: Any) -> tuple[Any, Note]:
    from geopandas.array import to_wkb

    from kfm_dagster.store.codecs import rings

    array = parquet.whole(pa.array(to_wkb(values, flavor="iso", byte_order=1), pa.binary()))
    note = {"kind": "geometry", "crs": values.crs.to_json() if values.crs else None}
    return array, note | ({"rings": found} if (found := rings.find(values)) else {})
