"""A gate for coordinates that lie outside an area."""

from typing import Any

from kfm_dagster.gates.area import box, in_box, outlines, shape
from kfm_dagster.gates.base import GateError, absent, gate_name, table
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.extras import require
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import digest
from kfm_dagster.model.records import Verdict


class Within:
    """Checks that rows lie in a box (west, south, east, north) or in GeoJSON polygons.

    Without `latitude` and `longitude` it reads a GeoDataFrame's geometry, or else the columns of those names.
    Rows with no coordinates pass.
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
        return digest(["within", self._box or outlines(self._area), self._columns])

    def check(self, candidate: Candidate) -> Verdict:
        frame = table(candidate.value, self.name)
        if self._columns is None and getattr(frame, "active_geometry_name", None):
            what = "geometry"
            placed, inside = self._shapes(frame.geometry)
        else:
            columns = self._columns or ("latitude", "longitude")
            if lacking := absent(frame, *columns):
                return Verdict(False, lacking)
            what = ", ".join(columns)
            placed, inside = self._points(frame[list(columns)])
        rule = f"{what} within the {'box' if self._box else 'area'}"
        if failed := int((placed & ~inside).sum()):
            return Verdict(False, f"{failed} of {len(frame)} rows fail {rule}", failed_rows=failed)
        return Verdict(True, f"{placed.sum()} rows have {rule}, and {(~placed).sum()} have no coordinates")

    def _points(self, pairs: Any) -> tuple[Any, Any]:
        import pandas as pd

        pairs = pairs.astype(object)
        placed = (pairs.notna() & (pairs.fillna("") != "")).all(axis=1).to_numpy()
        lat, lon = (pd.to_numeric(pairs[name], errors="coerce").to_numpy(dtype=float) for name in pairs)
        if self._box:
            return placed, in_box(self._box, lat, lon)
        return placed, require("shapely", "geo").intersects_xy(shape(self._area), lon, lat)

    def _shapes(self, shapes: Any) -> tuple[Any, Any]:
        if shapes.crs is None:
            raise GateError(f"The gate {self.name} cannot place a geometry that has no CRS. Use set_crs.")
        shapes = shapes.to_crs(4326)
        placed = ~(shapes.is_empty | shapes.values.isna()).to_numpy()
        if self._box:
            west, south, east, north = shapes.bounds.to_numpy().T
            return placed, in_box(self._box, south, west) & in_box(self._box, north, east)
        return placed, shapes.covered_by(shape(self._area)).to_numpy()
