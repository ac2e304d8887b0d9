"""A gate for coordinates that lie outside an area."""

from typing import Any

from kfm_dagster.gates.area import box, in_box, shape
from kfm_dagster.gates.area_digests import Area
from kfm_dagster.gates.base import GateError, absent, gate_name, table
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.extras import require
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import digest
from kfm_dagster.model.records import Verdict


class Within:
    """Checks that rows lie in a box (west, south, east, north) or in GeoJSON polygons.

    Without `latitude` and `longitude` it reads a GeoDataFrame's geometry, or else the columns of those names.
    A row with no coordinates passes, and one with half a position is judged by that half. A table that has
    rows, but no whole position, fails.
    """

    def __init__(
        self, area: Any, *, latitude: str | None = None, longitude: str | None = None, name: str = "within"
    ) -> None:
        if (latitude is None) != (longitude is None):
            raise UsageError("Within needs both latitude and longitude, or neither.")
        self.name = gate_name(name)
        self._box = box(area) if isinstance(area, list | tuple) else None
        self._area = area
        self._columns = (latitude, longitude) if latitude and longitude else None

    def fingerprint(self) -> str:
        if self._box:
            return digest(["within", 2, self._box, self._columns])
        return Area(self._area).digest(["within", 2], [self._columns])

    def check(self, candidate: Candidate) -> Verdict:
        frame = table(candidate.value, self.name)
        if self._columns is None and getattr(frame, "active_geometry_name", None):
            what = "geometry"
            placed, inside = self._shapes(frame.geometry)
            outside = placed & ~inside
        else:
            columns = self._columns or ("latitude", "longitude")
            if lacking := absent(frame, *columns):
                return Verdict(False, lacking)
            what = ", ".join(columns)
            placed, outside = self._points(frame[list(columns)])
        rule = f"{what} within the {'box' if self._box else 'area'}"
        if failed := int(outside.sum()):
            return Verdict(False, f"{failed} of {len(frame)} rows fail {rule}", failed_rows=failed)
        if len(frame) and not placed.any():
            return Verdict(False, f"{rule} fails: none of the {len(frame)} rows has a whole position")
        return Verdict(True, f"{placed.sum()} rows have {rule}, and {(~placed).sum()} have no coordinates")

    def _points(self, pairs: Any) -> tuple[Any, Any]:
        """Which rows have a whole position, and which cannot lie in the area."""
        import numpy as np
        import pandas as pd

        pairs = pairs.astype(object)
        has_lat, has_lon = (pairs.where(pairs.notna(), "") != "").to_numpy(dtype=bool).T
        lat, lon = (
            pd.to_numeric(pairs[name], errors="coerce").to_numpy(dtype=float, na_value=np.nan)
            for name in pairs
        )
        placed, half = has_lat & has_lon, has_lat ^ has_lon
        if self._box:
            boxes, inside = [self._box], in_box(self._box, lat, lon)
        else:
            shapely, area = require("shapely", "geo"), shape(self._area)
            boxes, inside = shapely.bounds(shapely.get_parts(area)), shapely.intersects_xy(area, lon, lat)
        for sides in boxes if half.any() else ():
            # The missing coordinate is taken to be one that fits.
            inside |= half & in_box(sides, np.where(has_lat, lat, sides[1]), np.where(has_lon, lon, sides[0]))
        return placed, (placed | half) & ~inside

    def _shapes(self, shapes: Any) -> tuple[Any, Any]:
        if shapes.crs is None:
            raise GateError(f"The gate {self.name} cannot place a geometry that has no CRS. Use set_crs.")
        shapes = shapes.to_crs(4326)
        placed = ~(shapes.is_empty | shapes.values.isna()).to_numpy()
        if self._box:
            west, south, east, north = shapes.bounds.to_numpy().T
            return placed, in_box(self._box, south, west) & in_box(self._box, north, east)
        return placed, shapes.covered_by(shape(self._area)).to_numpy()
