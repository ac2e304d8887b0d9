"""The work of an H3 mask. Loaded only when one runs."""

from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kfm_dagster.gates.area import in_box
from kfm_dagster.gates.base import muted
from kfm_dagster.governance.distinct import distinct_cells, distinct_rows
from kfm_dagster.governance.repeats import refuse_positions
from kfm_dagster.model.errors import MaskRefused, is_quotable
from kfm_dagster.model.extras import require
from kfm_dagster.model.records import MaskSettings
from kfm_dagster.store.tables import as_pandas

CELL = "h3_cell"
# Libraries differ in a centre's later digits.
DECIMALS = 6
# Positions within about a metre are one, so that rounding does not make two sites of one.
SAME = 0.9e-5


def masked(value: Any, mask: MaskSettings) -> tuple[Any, str]:
    """The libraries' errors and warnings quote the data, so none of them leaves here."""
    try:
        with muted("shapely"):
            return _masked(value, mask)
    except Exception as error:
        if is_quotable(error):
            raise
        kind = type(error).__name__
    # Raised out here, it does not carry the other error as its context.
    raise MaskRefused(
        f"H3Mask could not read {_unreadable(value, mask)}: {kind} was raised, and its message may quote the "
        "data. Convert the coordinates and the kept columns to plain numbers, text or dates."
    )


def _unreadable(value: Any, mask: MaskSettings) -> str:
    """The first column that the mask needs and that fails by itself."""
    names = getattr(value, "column_names", getattr(value, "columns", ()))
    for name in (mask.latitude or "latitude", mask.longitude or "longitude", *mask.keep):
        try:
            if name in names:
                part = value[[name]] if isinstance(value, pd.DataFrame) else value.select([name])
                as_pandas(part)[name].astype(object)
        except Exception:
            return f"the column {name}"
    return "the table"


def _masked(value: Any, mask: MaskSettings) -> tuple[Any, str]:
    h3 = require("h3.api.basic_int", "geo")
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

    places = [[_degrees(frame[name], name) for name in names]] if names else _points(frame.geometry)
    lat, lon = places[0]
    # Gazetteers write 0, 0 for a position that is not known.
    rows = np.flatnonzero(~(np.isnan(lat) | np.isnan(lon) | ((lat == 0) & (lon == 0))))
    lat, lon = lat[rows], lon[rows]
    kept = pd.DataFrame(frame[keep]).iloc[rows].reset_index(drop=True)
    _refuse_strays(lat, lon, mask)
    refuse_positions(kept, [(ys[rows], xs[rows]) for ys, xs in places], list(map(str, frame.columns)))

    if CELL in frame.columns:
        found = map(h3.str_to_int, _parents(list(frame[CELL].iloc[rows]), lat, lon, mask.resolution))
    else:
        found = map(h3.latlng_to_cell, lat.tolist(), lon.tolist(), repeat(mask.resolution))
    cell_of, cells = pd.factorize(np.fromiter(found, np.uint64, len(rows)), sort=True)
    # The input's order may follow position, so the result's follows only what it shows.
    order = np.lexsort([_narrow(each) for each in (*(_ranks(kept[name]) for name in keep[::-1]), cell_of)])
    enough = _has_enough(cell_of, lat, lon, mask.min_count)
    order = order[enough[cell_of[order]]]

    shown, place = cells[enough].tolist(), (enough.cumsum() - 1)[cell_of[order]]
    centres = [round(part, DECIMALS) for cell in shown for part in h3.cell_to_latlng(cell)]
    points = np.array(centres, dtype=float).reshape(-1, 2)[place]
    added = {name: points[:, axis] for axis, name in enumerate(names)}
    named = np.array(list(map(h3.int_to_str, shown)), dtype=object)[place].tolist()
    result = _rebuilt(value, rows[order].astype(np.int64), keep, added, named)
    if geometry:
        geopandas = require("geopandas", "geo")
        result[geometry] = geopandas.points_from_xy(points[:, 1], points[:, 0], crs=4326)
        result = geopandas.GeoDataFrame(result, geometry=geometry)
    return result, (
        f"masked {len(order)} of {len(frame)} rows at H3 resolution {mask.resolution}: "
        f"{len(frame) - len(rows)} dropped for no coordinates, "
        f"{len(rows) - len(order)} suppressed in cells of fewer than {mask.min_count}"
        # A replay compares this sentence with the stored one.
        + (" distinct positions" if mask.distinct else "")
    )


def _degrees(column: Any, name: str) -> Any:
    if column.dtype == np.float64:
        return column.to_numpy()
    cells = column.astype(object)
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    unread = sum(bool(str(cell).strip()) for cell in cells[np.isnan(numbers)].dropna())
    if unread or column.dtype.kind in "bmM":
        raise MaskRefused(
            f"{unread or len(column)} of {len(column)} rows of {name} are not decimal degrees. Convert them."
        )
    return numbers


def _points(shapes: Any) -> list[Any]:
    """Latitudes and longitudes: of a point on each shape, and then of others that a column may repeat."""
    shapely = require("shapely", "geo")
    if shapes.crs is None:
        raise MaskRefused("The geometry has no CRS, so H3Mask cannot tell where it lies. Use set_crs.")
    drawn = np.asarray(shapes.where(~shapes.is_empty, None))
    if not np.isfinite(shapely.get_coordinates(drawn[shapely.get_type_id(drawn) > 0])).all():
        raise MaskRefused("A line or polygon has a coordinate that is not a number. Correct or drop its row.")
    points = [drawn]
    if (shapely.get_type_id(drawn) > 0).any():
        # The same outline gives the same point, wherever its ring starts and whichever way it runs.
        valid = shapely.normalize(shapely.make_valid(drawn))
        vertices, owners = shapely.get_coordinates(drawn, return_index=True)
        ends = [owners.searchsorted(range(len(drawn)), side) for side in ("left", "right")]
        box = shapely.bounds(drawn)
        others = vertices[ends[0].clip(max=len(owners) - 1)], vertices[ends[1] - 1], box[:, :2], box[:, 2:]
        points = [shapely.point_on_surface(valid), shapely.centroid(valid), *map(shapely.points, others)]
    moved = (require("geopandas", "geo").GeoSeries(each, crs=shapes.crs).to_crs(4326) for each in points)
    return [(each.y.to_numpy(), each.x.to_numpy()) for each in moved]


def _ranks(column: Any) -> Any:
    """Where each row comes, if they are sorted by the `repr` of their cells. That order is stored data."""
    cells, places = distinct_cells(column)
    texts = pa.array(list(map(repr, cells.tolist())), pa.large_string())
    return pc.rank(texts, tiebreaker="dense").to_numpy()[places]


def _narrow(ranks: Any) -> Any:
    """NumPy sorts numbers of up to 16 bits in linear time."""
    return ranks.astype(np.min_scalar_type(ranks.max(initial=0)))


def _has_enough(cell_of: Any, lat: Any, lon: Any, enough: int) -> Any:
    """Whether each cell has that many distinct positions."""
    if enough == 1:
        return np.bincount(cell_of) > 0
    rows = distinct_rows(lat, lon, cell_of)
    rows = rows[np.argsort(_narrow(cell_of[rows]), kind="stable")]
    counts, ys, xs = np.bincount(cell_of[rows]), lat[rows].tolist(), lon[rows].tolist()
    found, ends = counts >= enough, counts.cumsum()
    for cell in np.flatnonzero(found).tolist():
        sites: list[tuple[float, float]] = []
        for at in range(ends[cell] - counts[cell], ends[cell]):
            if all(max(abs(ys[at] - y), abs(xs[at] - x)) > SAME for y, x in sites):
                sites.append((ys[at], xs[at]))
                if len(sites) == enough:
                    break
        found[cell] = len(sites) == enough
    return found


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
