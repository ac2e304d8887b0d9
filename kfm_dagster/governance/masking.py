"""The work of an H3 mask. Loaded only when one runs."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from kfm_dagster.gates.area import in_box
from kfm_dagster.governance.repeats import refuse_positions
from kfm_dagster.model.errors import MaskRefused
from kfm_dagster.model.extras import require
from kfm_dagster.model.records import MaskSettings
from kfm_dagster.store.tables import as_pandas

CELL = "h3_cell"
# Libraries differ in a centre's later digits.
DECIMALS = 6


def masked(value: Any, mask: MaskSettings) -> tuple[Any, str]:
    h3 = require("h3", "geo")
    frame = as_pandas(value)
    if frame is None:
        raise MaskRefused(f"H3Mask cannot inspect a {type(value).__name__}. Return a table.")
    geometry = getattr(frame, "active_geometry_name", None)
    if geometry and mask.latitude is None:
        names: tuple[str, ...] = ()
    else:
        names = (mask.latitude or "latitude", mask.longitude or "longitude")
    keep = [name for name in mask.keep if name not in (*names, geometry, CELL)]
    if unclear := [name for name in (*names, *keep) if list(frame.columns).count(name) != 1]:
        raise MaskRefused(
            f"H3Mask needs exactly one column named each of: {', '.join(unclear)}. "
            "Check its latitude, longitude and keep."
        )

    lat, lon = (_degrees(frame[name], name) for name in names) if names else _points(frame.geometry)
    # Gazetteers write 0, 0 for a position that is not known.
    rows = np.flatnonzero(~(np.isnan(lat) | np.isnan(lon) | ((lat == 0) & (lon == 0))))
    lat, lon = lat[rows], lon[rows]
    _refuse_strays(lat, lon, mask)
    kept = pd.DataFrame(frame[keep]).iloc[rows].reset_index(drop=True)
    refuse_positions(kept, lat, lon)

    if CELL in frame.columns:
        cells = _parents(list(frame[CELL].iloc[rows]), lat, lon, mask.resolution)
    else:
        cells = [h3.latlng_to_cell(*point, mask.resolution) for point in zip(lat, lon, strict=True)]
    counts = Counter(cells)
    # The input's order may follow position, so the result's follows only what it shows.
    shown = zip(cells, *(map(repr, kept[name].tolist()) for name in keep), rows, strict=True)
    order = sorted(row for row in shown if counts[row[0]] >= mask.min_count)

    centres = {cell: [round(part, DECIMALS) for part in h3.cell_to_latlng(cell)] for cell in counts}
    points = np.array([centres[row[0]] for row in order], dtype=float).reshape(-1, 2)
    added = {name: points[:, axis] for axis, name in enumerate(names)}
    result = _rebuilt(
        value, np.array([row[-1] for row in order], dtype=np.int64), keep, added, [row[0] for row in order]
    )
    if geometry:
        geopandas = require("geopandas", "geo")
        result[geometry] = geopandas.points_from_xy(points[:, 1], points[:, 0], crs=4326)
        result = geopandas.GeoDataFrame(result, geometry=geometry)
    return result, (
        f"masked {len(order)} of {len(frame)} rows at H3 resolution {mask.resolution}: "
        f"{len(frame) - len(rows)} dropped for no coordinates, "
        f"{len(rows) - len(order)} suppressed in cells of fewer than {mask.min_count}"
    )


def _degrees(column: Any, name: str) -> Any:
    cells = column.astype(object)
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    unread = sum(bool(str(cell).strip()) for cell in cells[np.isnan(numbers)].dropna())
    if unread or column.dtype.kind in "bmM":
        raise MaskRefused(
            f"{unread or len(column)} of {len(column)} rows of {name} are not decimal degrees. Convert them."
        )
    return numbers


def _points(shapes: Any) -> tuple[Any, Any]:
    if shapes.crs is None:
        raise MaskRefused("The geometry has no CRS, so H3Mask cannot tell where it lies. Use set_crs.")
    shapes = shapes.where(~shapes.is_empty, None)
    if others := int((shapes.geom_type.dropna() != "Point").sum()):
        raise MaskRefused(f"{others} of {len(shapes)} geometries are not points. H3Mask masks only points.")
    shapes = shapes.to_crs(4326)
    return shapes.y.to_numpy(), shapes.x.to_numpy()


def _refuse_strays(lat: Any, lon: Any, mask: MaskSettings) -> None:
    for sides, what in ((-180.0, -90.0, 180.0, 90.0), "the range of degrees"), (mask.bounds, "the bounds"):
        if sides and (outside := int((~in_box(sides, lat, lon)).sum())):
            swapped = in_box(sides, lon, lat).all()
            advice = "Latitude and longitude look swapped." if swapped else "Correct or drop those rows."
            raise MaskRefused(f"{outside} of {len(lat)} positions lie outside {what}. {advice}")


def _parents(cells: list[Any], lat: Any, lon: Any, resolution: int) -> list[str]:
    """A point's own coarse cell is not always its fine cell's parent, and the two together narrow it down."""
    h3 = require("h3", "geo")
    for cell, *point in zip(cells, lat, lon, strict=True):
        if not (isinstance(cell, str) and h3.is_valid_cell(cell)):
            raise MaskRefused(f"The column {CELL} holds something other than H3 cells. Drop or rename it.")
        if h3.get_resolution(cell) < resolution:
            raise MaskRefused(
                f"The column {CELL} is coarser than resolution {resolution}, and a mask only goes coarser. "
                f"Use resolution {h3.get_resolution(cell)} or less."
            )
        if h3.latlng_to_cell(*point, h3.get_resolution(cell)) != cell.lower():
            raise MaskRefused(f"The column {CELL} does not match the coordinates. Drop or correct it.")
    return [h3.cell_to_parent(cell, resolution) for cell in cells]


def _rebuilt(value: Any, rows: Any, keep: list[str], added: dict[str, Any], cells: list[str]) -> Any:
    """A new table, so that no index, metadata or unused category comes along."""
    if isinstance(value, pd.DataFrame):
        columns = {name: _used(value[name].array.take(rows)) for name in keep}
        return pd.DataFrame({**columns, **added, CELL: pd.Series(cells, dtype=str)})
    if isinstance(value, pa.Table | pa.RecordBatch):
        columns = {name: _plain(value[name]).take(pa.array(rows, pa.int64())) for name in keep}
        return pa.table({**columns, **added, CELL: pa.array(cells, pa.string())})
    pl = require("polars", "polars")
    columns = {name: value[name].gather(pl.Series(rows, dtype=pl.Int64)) for name in keep}
    table = pl.DataFrame({**columns, **added, CELL: pl.Series(cells, dtype=pl.String)})
    coded = [name for name in keep if isinstance(table[name].dtype, pl.Categorical | pl.Enum)]
    return table.cast(dict.fromkeys(coded, pl.String))


def _used(values: Any) -> Any:
    if isinstance(values, pd.Categorical):
        values = values.remove_unused_categories()
        return values if values.ordered else values.reorder_categories(sorted(values.categories, key=str))
    if isinstance(values.dtype, pd.ArrowDtype):
        return pd.arrays.ArrowExtensionArray(_plain(pa.array(values)))
    return values


def _plain(column: Any) -> Any:
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
