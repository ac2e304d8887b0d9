"""Linear rings, which WKB can only write as line strings."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import shapely

_MAY_HOLD = [shapely.GeometryType.LINEARRING, shapely.GeometryType.GEOMETRYCOLLECTION]


def find(shapes: Any) -> list[list[int]]:
    """The row of each ring, followed by its place in any collections around it."""
    shapes = np.asarray(shapes)
    rows = np.flatnonzero(np.isin(shapely.get_type_id(shapes), _MAY_HOLD)).tolist()
    return [[row, *path] for row in rows for path in _paths(shapes[row])]


def restore(shapes: Any, found: Sequence[Sequence[int]]) -> Any:
    for row, *path in found:
        shapes[row] = _restored(shapes[row], path)
    return shapes


def _paths(shape: Any) -> Iterator[list[int]]:
    if isinstance(shape, shapely.LinearRing):
        yield []
    elif isinstance(shape, shapely.GeometryCollection):
        parts = shapely.get_parts(shape)
        yield from ([at, *path] for at, part in enumerate(parts) for path in _paths(part))


def _restored(shape: Any, path: Sequence[int]) -> Any:
    if not path:
        return shapely.LinearRing(None if shape.is_empty else shape.coords)
    parts = shapely.get_parts(shape)
    parts[path[0]] = _restored(parts[path[0]], path[1:])
    return shapely.geometrycollections(parts)
