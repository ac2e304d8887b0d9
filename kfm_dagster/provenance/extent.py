"""Where and when a published table lies, as far as its columns make that evident."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC
from typing import Any

import numpy as np
import pandas as pd

from kfm_dagster.model.records import MaskSettings
from kfm_dagster.provenance.listing import Extent, union

_AXES = {"lat": "y", "latitude": "y", "lon": "x", "long": "x", "lng": "x", "longitude": "x"}
_TIME_WORDS = {"date", "datetime", "time", "timestamp"}


def extent_of(frame: Any, mask: MaskSettings | None) -> Extent:
    """Nulls, and values that are no place on Earth or no date, are left out."""
    columns = [(str(name), column) for name, column in frame.items()]
    index = frame.index
    levels = [(str(name), pd.Series(index.get_level_values(at))) for at, name in enumerate(index.names)]
    shapes = [_of_shapes(column.array) for _, column in columns if column.dtype.name == "geometry"]
    points = (_of_points(*pair) for pair in _coordinates(dict(levels + columns), mask))
    box = union(shapes).box or union(points).box
    return Extent(box, union(_of_times(name, column) for name, column in columns + levels).period)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _coordinates(columns: dict[str, Any], mask: MaskSettings | None) -> Iterator[tuple[Any, Any]]:
    """Longitude and latitude columns: the mask's, or those whose names differ only in that word."""
    if mask and mask.longitude in columns and mask.latitude in columns:
        yield columns[mask.longitude], columns[mask.latitude]
        return
    pairs: dict[tuple[str, ...], dict[str, Any]] = {}
    for name, column in columns.items():
        words = _words(name)
        if len(axes := [_AXES[word] for word in words if word in _AXES]) == 1:
            pairs.setdefault(tuple(word for word in words if word not in _AXES), {})[axes[0]] = column
    yield from ((pair["x"], pair["y"]) for pair in pairs.values() if len(pair) == 2)


def _of_points(longitude: Any, latitude: Any) -> Extent:
    with suppress(TypeError, ValueError, OverflowError):
        x, y = (
            pd.to_numeric(each, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
            for each in (longitude, latitude)
        )
        return _of_boxes(np.column_stack([x, y, x, y]))
    return Extent()


def _of_shapes(shapes: Any) -> Extent:
    # The projection library raises a RuntimeError for a reference system that is not on Earth.
    with suppress(RuntimeError):
        if shapes.crs and len(shapes):
            return _of_boxes(shapes.to_crs(4326).bounds)
    return Extent()


def _of_boxes(boxes: Any) -> Extent:
    # (0, 0) is how many files spell a missing position.
    real = boxes[(np.abs(boxes) <= [180, 90, 180, 90]).all(axis=1) & boxes.any(axis=1)]
    if not len(real):
        return Extent()
    (west, south), (east, north) = real[:, :2].min(axis=0).tolist(), real[:, 2:].max(axis=0).tolist()
    return Extent(box=(west, south, east, north))


def _of_times(name: str, column: Any) -> Extent:
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(column.dtype, pd.PeriodDtype):
            column = pd.concat([column.dt.start_time, column.dt.end_time])
        elif column.dtype.kind != "M" and not _holds_dates(column):
            if pd.api.types.infer_dtype(column) != "string" or not _TIME_WORDS & set(_words(name)):
                return Extent()
            # Any other spelling would take a guess, at the century or at the order of day and month.
            column = column[column.str.match(r"\d{4}-\d\d-\d\d", na=False)]
        times = pd.to_datetime(column, utc=True, errors="coerce", format="ISO8601").dropna()
        if len(times := times[times.dt.year.between(1, 9998)]):
            start, end = (
                each.to_pydatetime(warn=False).astimezone(UTC) for each in (times.min(), times.max())
            )
            return Extent(period=(start, end))
    return Extent()


def _holds_dates(column: Any) -> bool:
    return column.dtype == object and pd.api.types.infer_dtype(column) in ("date", "datetime")
