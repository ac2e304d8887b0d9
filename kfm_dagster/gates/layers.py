"""Reads the polygons of a shapefile, a zip of shapefiles or a GeoPackage, in degrees."""

import json
import os
import time
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.extras import require
from kfm_dagster.model.stamps import is_settled, stamp_of

MAX_VERTICES = 2_000_000
MAX_BYTES = 256 << 20

_SIDECARS = (".shx", ".dbf", ".prj")
# An edge that is straight on a map is curved in degrees, so it is cut into pieces of this many metres.
_PIECE = 2000
# About a centimetre. Builds of the projection library differ in later digits.
_DECIMALS = 7


@dataclass(frozen=True)
class Layers:
    polygons: tuple[Any, ...]

    @cached_property
    def geojson(self) -> dict[str, Any]:
        texts = require("shapely", "geo").to_geojson(self.polygons) if self.polygons else []
        return {"type": "GeometryCollection", "geometries": [json.loads(text) for text in texts]}

    @cached_property
    def whole(self) -> Any:
        shapely = require("shapely", "geo")
        return shapely.union_all(shapely.make_valid(self.polygons))


def is_layered(area: Any) -> bool:
    return isinstance(area, str | os.PathLike) and Path(area).suffix.lower() in (".shp", ".zip", ".gpkg")


def read_layers(path: Path) -> Layers:
    """All the file's layers. It is read again only if it, or a file that belongs to it, has changed."""
    path, now = path.absolute(), time.time_ns()
    statuses = statuses_of(path)
    if all(is_settled(status, now) for status in statuses.values()):
        return _cached(path, tuple((each, stamp_of(status)) for each, status in statuses.items()))
    return _read(path)


def statuses_of(path: Path) -> dict[Path, os.stat_result]:
    """Those of an area's file, and of the files that belong to it."""
    path = path.absolute()
    try:
        statuses = {each: each.stat() for each in (path, *filter(Path.exists, _companions(path)))}
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    _refuse_bytes(statuses[path].st_size, path)
    return statuses


def refuse_vertices(count: float, where: object) -> None:
    if count > MAX_VERTICES:
        raise UsageError(
            f"{where} has more than {MAX_VERTICES:,} vertices. "
            "Simplify it, after a buffer if it must not shrink."
        )


def _refuse_bytes(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise UsageError(
            f"{path} holds more than {MAX_BYTES >> 20} MiB, which is too much for an area. Simplify it, and "
            "keep only its polygons."
        )


def _companions(path: Path) -> list[Path]:
    if path.suffix.lower() == ".shp":
        return [path.with_suffix(suffix) for each in _SIDECARS for suffix in (each, each.upper())]
    # A program that has a GeoPackage open keeps its edits in this file.
    return [Path(f"{path.resolve()}-wal")]


@lru_cache(maxsize=16)
def _cached(path: Path, stamps: object) -> Layers:
    return _read(path)


def _read(path: Path) -> Layers:
    pyogrio, shapely = require("pyogrio", "geo"), require("shapely", "geo")
    polygons: list[Any] = []
    count = 0
    try:
        for source in _sources(path):
            for layer in sorted(name for name, kind in pyogrio.list_layers(source) if kind):
                about, _, shapes, _ = pyogrio.raw.read(source, layer=layer, columns=[], force_2d=True)
                where = f"The layer {layer} of {path}"
                # A vertex takes 16 bytes, and a polygon of four takes up to 22 more.
                refuse_vertices(count + sum(len(each or b"") for each in shapes) // 22, path)
                found = _in_degrees(shapely.from_wkb(shapes), about["crs"], where)
                refuse_vertices(count := count + sum(map(shapely.get_num_coordinates, found)), path)
                polygons += found
    except (OSError, RuntimeError, zipfile.BadZipFile, shapely.errors.ShapelyError) as error:
        raise UsageError(
            f"{path} cannot be read as a shapefile or a GeoPackage ({type(error).__name__}). "
            "Check that it is whole. A shapefile needs its .shx and .prj files beside it."
        ) from None
    if not polygons:
        raise UsageError(f"{path} holds no polygon. Add at least one.")
    return Layers(tuple(polygons))


def _sources(path: Path) -> Iterator[str]:
    if path.suffix.lower() != ".zip":
        yield str(path)
        return
    with zipfile.ZipFile(path) as archive:
        read = (".shp", ".gpkg")
        _refuse_bytes(
            sum(each.file_size for each in archive.infolist() if each.filename.lower().endswith(read)), path
        )
        for name in sorted(archive.namelist()):
            if name.lower().endswith(read) and not Path(name).name.startswith("._"):
                yield f"/vsizip/{path}/{name}"


def _in_degrees(shapes: Any, declared: str | None, where: str) -> list[Any]:
    pyproj, shapely = require("pyproj", "geo"), require("shapely", "geo")
    if not len(shapes):
        return []
    if any(not each or each.geom_type not in ("Polygon", "MultiPolygon") for each in shapes):
        raise UsageError(f"{where} holds something that is not a polygon. Keep only polygons.")
    crs = pyproj.CRS(declared) if declared else None
    if crs is None or crs.name.lower().startswith("undefined") or not (crs.is_projected or crs.is_geographic):
        raise UsageError(
            f"{where} declares no CRS, so its place is unknown. Save it with one: a shapefile keeps it in "
            "its .prj file."
        )
    refuse_vertices(shapely.get_num_coordinates(shapes).sum(), where)
    misfit = UsageError(f"{where} has coordinates that do not fit its CRS. Declare the CRS that they are in.")
    if crs.is_projected:
        metres = crs.axis_info[0].unit_conversion_factor
        if not (abs(shapely.get_coordinates(shapes)) * metres < 1e8).all():
            raise misfit
        pieces = shapely.length(shapes).sum() * metres / _PIECE
        refuse_vertices(pieces, f"{where}, with its edges cut into pieces of {_PIECE:,} m,")
        shapes = shapely.segmentize(shapes, _PIECE / metres)
    move = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform
    shapes = shapely.transform(shapes, lambda points: _moved(points, move))
    if not (abs(shapely.get_coordinates(shapes)) <= (180, 90)).all():
        raise misfit
    return [_cut(each) if crs.is_projected else each for each in shapes]


def _moved(points: Any, move: Any) -> Any:
    moved = points.copy()
    moved[:, 0], moved[:, 1] = move(points[:, 0], points[:, 1])
    return moved.round(_DECIMALS)


def _cut(polygon: Any) -> Any:
    """A polygon across the 180th meridian, as a part on each side. Uncut, it would go round the other way."""
    shapely = require("shapely", "geo")
    if polygon.bounds[2] - polygon.bounds[0] <= 180:
        return polygon
    parts = []
    for part in shapely.get_parts(polygon):
        longitudes = shapely.get_coordinates(part.exterior)[:, 0]
        if abs(longitudes[1:] - longitudes[:-1]).max() <= 180:
            parts.append(part)
            continue
        eastward = shapely.make_valid(shapely.transform(part, lambda xy: xy + (xy[:, :1] < 0) * (360, 0)))
        beyond = shapely.transform(eastward & shapely.box(180, -90, 360, 90), lambda xy: xy - (360, 0))
        parts += list(shapely.get_parts([eastward & shapely.box(0, -90, 180, 90), beyond]))
    return shapely.MultiPolygon([each for each in parts if each.geom_type == "Polygon"])
