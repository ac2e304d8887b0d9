"""Find the values that a database has changed to make a table fit its own column types."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from kfm_dagster.store.tables import as_pandas


def changed_columns(given: Any, kept: Any) -> list[str]:
    """The columns of `given` whose values are others in `kept`, which is what the database gave back.

    A type may differ where the values do not. The order of rows and the case of names count for nothing.
    """
    # Rows that belong to another partition are not given back.
    if len(ours := as_pandas(given)) != len(kept):
        return []
    found = {str(name).casefold(): column for name, column in kept.items()}
    return [
        str(name)
        for name, column in ours.items()
        if (other := found.get(str(name).casefold())) is None or not _same(column.dropna(), other.dropna())
    ]


def _same(ours: Any, theirs: Any) -> bool:
    kind = types.infer_dtype(ours.astype(object) if ours.dtype == "category" else ours)
    try:
        if kind in ("integer", "floating", "decimal", "boolean", "mixed-integer-float"):
            left, right = (np.sort(each.to_numpy(dtype=float)) for each in (ours, theirs))
            return left.shape == right.shape and bool(np.allclose(left, right, rtol=1e-12, atol=0))
        if kind in ("datetime64", "datetime", "date"):
            left, right = (np.sort(_moments(each)) for each in (ours, theirs))
            return bool(np.array_equal(left, right))
    except (TypeError, ValueError):
        return False
    # Databases differ too much in how they give back lists, structures and shapes.
    return kind != "string" or sorted(ours) == sorted(map(str, theirs))


def _moments(column: Any) -> Any:
    """To the millisecond, which every database keeps."""
    return pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy(dtype="datetime64[ms]")
