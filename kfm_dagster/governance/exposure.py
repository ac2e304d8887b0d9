"""Judges whether a value would give away a location. Loaded only when something is protected."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kfm_dagster.gates.area import shape
from kfm_dagster.governance.misplaced import misplaced
from kfm_dagster.governance.positions import (
    FINEST,
    Positions,
    column_label,
    h3,
    in_columns,
    in_labels,
    is_centre,
    positions,
    shapely,
)
from kfm_dagster.model.records import MaskSettings, Verdict
from kfm_dagster.store.tables import as_pandas

_MOST_NAMED = 5
# For numbers that only look like a position.
_IF_INNOCENT = (
    "If they are no coordinates, round them to thousands, or say in a name what they are, as in `site_id` or "
    "`cost_usd`"
)


def exposure(
    value: Any, mask: MaskSettings | None, own_areas: Any, inherited_areas: Sequence[Any], sovereign: bool
) -> Verdict:
    """The verdict on a value that is about to be public."""
    if mask and (problems := list(_mask_problems(value, mask))):
        return Verdict(False, "; ".join(problems))
    own = None if own_areas is None else shape(own_areas)
    areas = [*([] if own is None else [own]), *map(shape, inherited_areas)]
    found = list(positions(value)) if areas or not mask else []
    why = None if own is None else misplaced(own, found)
    if problems := list(_unmasked(found, areas, sovereign and not mask)):
        return Verdict(False, "; ".join(filter(None, [*problems, why])))
    if why:
        return Verdict(False, why, "hold")
    return Verdict(True, "no exact protected location was found")


def placement(value: Any, own_areas: Any) -> Verdict:
    """The verdict on a private value, whose areas will protect what is built from it."""
    why = misplaced(shape(own_areas), positions(value))
    return Verdict(False, why, "hold") if why else Verdict(True, "the data is not public")


def _unmasked(found: Sequence[Positions], areas: Sequence[Any], sovereign: bool) -> Iterator[str]:
    if unplaced := [each for each in found if each.shapes is None]:
        what = unplaced[0].what
        yield (
            f"the value cannot be inspected for locations: it has {what}"
            f"{_in_columns([each for each in unplaced if each.what == what])}. Leave that out, or give "
            f"positions in decimal degrees or as geometries with a CRS{_advice(unplaced[:1])}"
        )
        return
    inside = [(each, set(_exact(_inside(area, each.shapes)))) for each in found for area in areas]
    if count := _count(inside):
        where = _in_columns([each for each, exact in inside if exact])
        yield f"{count} unmasked positions lie in a protected area{where}. Drop those rows, or declare a mask"
    certain = [(each, set(_exact(each.shapes))) for each in found if sovereign and each.certain]
    if count := _count(certain):
        where = _in_columns([each for each, exact in certain if exact])
        yield f"{count} positions of sovereign data are not masked{where}. Drop them, or declare a mask"


def _count(found: Sequence[tuple[Positions, set[bytes]]]) -> int:
    return len({shape for _, exact in found for shape in exact})


def _in_columns(found: Sequence[Positions]) -> str:
    labels = list(dict.fromkeys(each.where for each in found if each.where))
    more = ["and more"] if len(labels) > _MOST_NAMED else []
    return f" (columns: {', '.join(labels[:_MOST_NAMED] + more)})" if labels else ""


def _advice(found: Sequence[Positions]) -> str:
    return f". {_IF_INNOCENT}" if any(each.what == "projected coordinates" for each in found) else ""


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
    held = [each for each in in_columns(kept) if each.certain and (each.shapes is None or len(each.shapes))]
    held += [
        Positions(None, where=column_label(name, at))
        for at, name in enumerate(others)
        if _follows(kept[name], centres)
    ]
    if held:
        yield (
            f"a kept column holds a position, or values that cannot be inspected{_in_columns(held)}. "
            f"Take it out of the mask's keep{_advice(held)}"
        )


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
