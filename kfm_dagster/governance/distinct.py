"""Finds the rows that are alike, so that the mask looks at each value once."""

from itertools import count
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa


def distinct_cells(column: Any) -> tuple[Any, Any]:
    """A Series with each value, in the order in which they first appear, and each row's place in it.

    Rows share a place only if nothing tells them apart: 1 and 1.0 do not, nor do 0.0 and -0.0.
    """
    places, _ = pd.factorize(_identities(column))
    firsts = np.flatnonzero(np.diff(np.maximum.accumulate(places), prepend=-1))
    return column.iloc[firsts].reset_index(drop=True), places


def _identities(column: Any) -> Any:
    """Whole numbers that are equal only where the cells are the same."""
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return column.array.codes
    if isinstance(dtype, pd.DatetimeTZDtype):
        return column.array.asi8
    if isinstance(dtype, np.dtype) and dtype.kind in "iufbmM" and dtype.itemsize <= 8:
        return _bits(column.to_numpy())
    if hasattr(dtype, "numpy_dtype") and dtype.kind in "iufb":
        filled = column.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type())
        return pd.factorize(_bits(filled))[0] * 2 + column.isna().to_numpy()
    if isinstance(dtype, pd.StringDtype) and dtype.storage == "pyarrow":
        coded = pa.chunked_array(pa.array(column.array)).combine_chunks().dictionary_encode()
        return coded.indices.fill_null(-1).to_numpy()
    cells, seen = column.astype(object).tolist(), dict[object, int]()
    keys = (cell if type(cell) is str else id(cell) for cell in cells)
    return np.fromiter(map(seen.setdefault, keys, count()), np.int64, len(cells))


def _bits(values: Any) -> Any:
    return values.view(f"u{values.dtype.itemsize}")


def by_row(places: Any, owners: Any) -> tuple[Any, Any]:
    """Spread what was found in the distinct cells over the rows that hold them.

    `owners` has the cell of each find, in rising order. Gives each find's rows, and the find's own index.
    """
    counts = np.bincount(owners, minlength=places.max(initial=-1) + 1)
    each = counts[places]
    rows = np.repeat(np.arange(len(places)), each)
    return rows, np.arange(len(rows)) + (counts.cumsum()[places] - each.cumsum())[rows]


def distinct_rows(*columns: Any) -> Any:
    """The indices of one of each distinct row, sorted by the first column, then by the second, and so on."""
    order = np.argsort(columns[0])
    ordered = columns[0][order]
    # Only rows that tie in the first column need the others. NaN, which comes last, ties with itself.
    ties = np.r_[False, (ordered[1:] == ordered[:-1]) | np.isnan(ordered[:-1])][: len(order)]
    tied = np.flatnonzero(ties | np.roll(ties, -1))
    rows = order[tied]
    order[tied] = rows = rows[np.lexsort([each[rows] for each in reversed(columns)])]
    repeats = np.logical_and.reduce([each[rows[1:]] == each[rows[:-1]] for each in columns])
    return np.delete(order, tied[1:][repeats])
