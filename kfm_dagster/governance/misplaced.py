"""Tells when a protected area is not where the data is, so that it would protect nothing."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kfm_dagster.governance.positions import Positions, shapely

FAR_KM = 1000
_DEGREE_KM = 111.2
# Common slips, each with what undoes it: whether to swap the axes, and then the signs of x and y.
_SLIPS = (
    ("the sign of its longitudes were changed, so minus signs may be missing", False, -1, 1),
    ("its axes were swapped", True, 1, 1),
    ("the sign of its latitudes were changed, so minus signs may be missing", False, 1, -1),
    ("the signs of all its coordinates were changed, so minus signs may be missing", False, -1, -1),
    ("its axes were swapped and the sign of its longitudes changed", True, -1, 1),
)


def misplaced(area: Any, found: Iterable[Positions]) -> str | None:
    """Why the area seems to be in the wrong place, or None. Data with no positions gives no reason."""
    placed = [each for each in found if each.shapes is not None and each.certain and len(each.shapes)]
    # Numbers that were tried in both orders would be near an area whose axes are swapped.
    boxes = [_boxes(each.shapes) for each in [each for each in placed if each.stated] or placed]
    data = np.concatenate(boxes) if boxes else np.empty((0, 4))
    data, counts = np.unique(data[np.isfinite(data).all(axis=1)].round(), axis=0, return_counts=True)
    if not len(data):
        return None

    def near(box: Any) -> int:
        return int(counts[_kilometres(box, data) <= FAR_KM].sum())

    parts = np.unique(shapely.bounds(shapely.get_parts(area)).round(1), axis=0)
    nearby = [near(part) for part in parts]
    for part, count in zip(parts, nearby, strict=True):
        for slip, swap, east, north in _SLIPS:
            # A few rows with the same slip do not excuse it.
            if count * 10 < counts.sum() and near(_undone(part, swap, east, north)) > count * 10:
                which = "the protected area" if len(parts) == 1 else "a polygon of the protected areas"
                return (
                    f"{which} lies over {FAR_KM:,} km from the data, and would lie near it if {slip}. "
                    "Correct the area, or the data's coordinates"
                )
    if any(nearby):
        return None
    return (
        f"the protected area lies over {FAR_KM:,} km from all the data, so it protects nothing. Check both "
        "for missing minus signs, swapped axes or a wrong CRS"
    )


def _boxes(shapes: Any) -> Any:
    return shapely.bounds(shapes) if shapes.ndim == 1 else np.hstack([shapes, shapes])


def _undone(box: Any, swap: bool, east: int, north: int) -> Any:
    corners = box.reshape(2, 2)
    return np.sort((corners[:, ::-1] if swap else corners) * (east, north), axis=0).ravel()


def _kilometres(box: Any, boxes: Any) -> Any:
    """Roughly how far one box is from each of the others."""
    middle, middles = (box[:2] + box[2:]) / 2, (boxes[:, :2] + boxes[:, 2:]) / 2
    apart = abs(middles - middle)
    apart[:, 0] = np.minimum(apart[:, 0], abs(360 - apart[:, 0]))
    gaps = (apart - (box[2:] - box[:2]) / 2 - (boxes[:, 2:] - boxes[:, :2]) / 2).clip(min=0)
    shrink = np.cos(np.radians((middle[1] + middles[:, 1]) / 2))
    return np.hypot(gaps[:, 0] * shrink, gaps[:, 1]) * _DEGREE_KM
