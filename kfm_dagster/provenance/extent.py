"""Where and when a published table lies, as far as its columns make that evident."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC
from typing import Any

import numpy as np
import pandas as pd

from kfm_dagster.model.records import MaskSettings
from kfm_dagster.provenance.listing import WIDE_GAP, Extent, union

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
    import shapely

    # The projection library raises a RuntimeError for a reference system that is not on Earth.
    with suppress(RuntimeError):
        if shapes.crs and len(shapes):
            # A shape that is cut at the 180th meridian has a part on each side. Collections hold such shapes.
            parts = shapely.get_parts(shapely.get_parts(np.asarray(shapes.to_crs(4326))))
            boxes = shapely.bounds(parts)
            # In a projection, a shape can run across that meridian uncut.
            for at in np.flatnonzero(boxes[:, 2] - boxes[:, 0] > 180) if shapes.crs.is_projected else ():
                x = shapely.get_coordinates(parts[at])[:, 0] % 360
                if np.ptp(x) < 180 and _spans_the_meridian(shapes.crs, parts[at]):
                    boxes[at, [0, 2]] = x.min(), x.max()
            return _of_boxes(boxes)
    return Extent()


def _spans_the_meridian(crs: Any, part: Any) -> bool:
    """Whether the projection joins the two sides. On a world map, such a shape goes the long way round."""
    from pyproj import Transformer

    x, y = Transformer.from_crs(4326, crs, always_xy=True).transform(
        [179.9, -179.9, 179.0], [part.bounds[1]] * 3
    )
    return bool(np.hypot(x[0] - x[1], y[0] - y[1]) < np.hypot(x[0] - x[2], y[0] - y[2]))


def _of_boxes(boxes: Any) -> Extent:
    on_earth = ((boxes >= [-180, -90] * 2) & (boxes <= [360, 90] * 2)).all(axis=1)
    # (0, 0) is how many files spell a missing position.
    west, south, east, north = boxes[on_earth & boxes.any(axis=1)].T
    if not len(west):
        return Extent()
    # Some count longitudes from 0 to 360.
    beyond, across = (east > 180) & (west >= 180), (east > 180) & (west < 180)
    starts = np.concatenate([west - 360 * beyond, np.full(across.sum(), -180.0)])
    ends = np.concatenate([np.where(across, 180, east - 360 * beyond), east[across] - 360])
    order = np.argsort(starts)
    starts, reach = starts[order], np.maximum.accumulate(ends[order])
    gaps = np.flatnonzero(starts[1:] - reach[:-1] >= WIDE_GAP)
    groups = zip(starts[[0, *(gaps + 1)]].tolist(), reach[[*gaps, -1]].tolist(), strict=True)
    return union(Extent((start, float(south.min()), end, float(north.max()))) for start, end in groups)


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
