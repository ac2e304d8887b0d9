"""Judges whether a value would give away a location. Loaded only when something guarded goes public."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from kfm_dagster.gates.area import shape
from kfm_dagster.governance.positions import FINEST, h3, in_columns, in_labels, is_centre, positions, shapely
from kfm_dagster.model.records import MaskSettings, Verdict
from kfm_dagster.store.tables import as_pandas


def exposure(value: Any, mask: MaskSettings | None, protected_areas: Any, sovereign: bool) -> Verdict:
    problems = list(_mask_problems(value, mask)) if mask else []
    if not problems and (protected_areas is not None or not mask):
        area = None if protected_areas is None else shape(protected_areas)
        problems = list(_unmasked(value, area, sovereign and not mask))
    return Verdict(not problems, "; ".join(problems) or "no exact protected location was found")


def _unmasked(value: Any, area: Any, sovereign: bool) -> Iterator[str]:
    inside: set[bytes] = set()
    exact: set[bytes] = set()
    for found in positions(value):
        if found.shapes is None:
            yield (
                "the value has a part that cannot be inspected for locations, such as an opaque file, "
                "a geometry with no CRS, half a position or projected coordinates"
            )
            return
        if area is not None:
            inside.update(_exact(_inside(area, found.shapes)))
        if sovereign and found.certain:
            exact.update(_exact(found.shapes))
    if inside:
        yield f"{len(inside)} unmasked positions lie in a protected area"
    if exact:
        yield f"{len(exact)} positions of sovereign data are not masked; declare a mask"


def _inside(area: Any, shapes: Any) -> Any:
    if shapes.ndim == 1:
        return shapes[shapely.intersects(area, shapes)]
    west, south, east, north = area.bounds
    x, y = shapes.T
    nearby = shapes[(x >= west) & (x <= east) & (y >= south) & (y <= north)]
    return nearby[shapely.intersects_xy(area, nearby)]


def _exact(shapes: Any) -> Iterator[bytes]:
    for each in shapes if shapes.ndim == 1 else shapely.points(shapes):
        if each and not (each.geom_type == "Point" and not each.has_z and is_centre(each.y, each.x, FINEST)):
            yield each.wkb


def _mask_problems(value: Any, mask: MaskSettings) -> Iterator[str]:
    frame = as_pandas(value)
    if frame is None or "h3_cell" not in frame.columns or not frame.columns.is_unique:
        yield "the value is not a masked table"
        return
    geometry = getattr(frame, "active_geometry_name", None)
    names = [mask.latitude or "latitude", mask.longitude or "longitude"]
    if geometry and mask.latitude is None:
        names = []
    others = [name for name in frame.columns if name not in (*names, geometry, "h3_cell")]
    if extra := sum(name not in mask.keep for name in others):
        yield f"{extra} columns are not in the mask's keep"
    if not frame.index.equals(pd.RangeIndex(len(frame))) or frame.attrs:
        yield "the table still has its index or attributes"
    if any(each.certain for each in in_labels(value, frame)):
        yield "the table's metadata holds a position"

    cells = list(frame["h3_cell"])
    if bad := sum(not _is_cell(cell, mask.resolution) for cell in cells):
        yield f"{bad} of {len(cells)} rows have no cell of resolution {mask.resolution} or coarser"
        return
    if rare := sum(count for count in Counter(cells).values() if count < mask.min_count):
        yield f"{rare} of {len(cells)} rows are in cells of fewer than {mask.min_count}"
    centres = np.array([h3.cell_to_latlng(cell) for cell in cells]).reshape(-1, 2)
    for shown in _shown(frame, names, geometry):
        if moved := int((~(abs(shown - centres) < 1e-6).all(axis=1)).sum()):
            yield f"{moved} of {len(cells)} rows are not at their cell's centre"

    kept = pd.DataFrame(frame[others])
    if any(each.certain for each in in_columns(kept)) or any(
        _follows(kept[name], centres) for name in others
    ):
        yield "a kept column holds a position, or values that cannot be inspected"


def _is_cell(cell: Any, resolution: int) -> bool:
    return isinstance(cell, str) and h3.is_valid_cell(cell) and h3.get_resolution(cell) <= resolution


def _shown(frame: Any, names: list[str], geometry: str | None) -> Iterator[Any]:
    """Each form in which the table gives its rows' latitude and longitude."""
    if names:
        yield frame.reindex(columns=names).apply(pd.to_numeric, errors="coerce").to_numpy(dtype=float)
    if geometry:
        shapes = np.asarray(frame.geometry.to_crs(4326) if frame.crs else [None] * len(frame))
        flat = np.where(shapely.has_z(shapes), np.nan, shapely.get_x(shapes))
        yield np.column_stack([shapely.get_y(shapes), flat])


def _follows(column: Any, centres: Any) -> bool:
    """Whether nearly all of a column's numbers lie as near their cell's centre as its points would."""
    if column.dtype.kind in "bmM" or column.dtype.name == "geometry":
        return False
    numbers = pd.to_numeric(column.astype(str), errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    precise = np.isfinite(numbers) & (abs(numbers - numbers.round(2)) > 1e-7)
    near = abs(abs(numbers[precise, None]) - abs(centres[precise])) < 0.02
    return bool(precise.any() and (near.mean(axis=0) > 0.9).any())
