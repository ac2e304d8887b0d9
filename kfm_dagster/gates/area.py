"""Parts of the earth, as users declare them: a box, or polygons in GeoJSON, a shapefile or a GeoPackage."""

import copy
import os
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from kfm_dagster.gates.base import read_json
from kfm_dagster.gates.layers import is_layered, read_layers
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.extras import require

Box = tuple[float, float, float, float]


def box(sides: Any) -> Box:
    """West, south, east, north. A box whose west lies east of its east crosses the 180th meridian."""
    if isinstance(sides, list | tuple) and len(sides) == 4 and all(isinstance(side, Real) for side in sides):
        west, south, east, north = map(float, sides)
        if -90 <= south < north <= 90 and abs(west) <= 180 and abs(east) <= 180:
            return west, south, east, north
    raise UsageError("A box is four numbers in degrees: (west, south, east, north). Check their order.")


def in_box(sides: Box, latitudes: Any, longitudes: Any) -> Any:
    west, south, east, north = sides
    after, before = longitudes >= west, longitudes <= east
    across = (after & before) if west <= east else (after | before) & (abs(longitudes) <= 180)
    return across & (latitudes >= south) & (latitudes <= north)


def geojson(area: Any) -> Any:
    """The GeoJSON in a file, a mapping, or a Shapely or GeoPandas object."""
    if isinstance(area, str | os.PathLike):
        return read_layers(Path(area)).geojson if is_layered(area) else read_json(Path(area))
    if getattr(area, "crs", None):
        area = area.to_crs(4326)
    document = getattr(area, "__geo_interface__", area)
    if not isinstance(document, Mapping):
        raise UsageError(f"A {type(area).__name__} is not an area. Give GeoJSON polygons, or a path to them.")
    return document


def outlines(area: Any) -> list[Any]:
    """The area's polygons, as GeoJSON geometries."""
    where = str(area) if isinstance(area, str | os.PathLike) else "The area"
    found = list(_polygons(geojson(area), where))
    if not found:
        raise UsageError(f"{where} holds no polygon. Add at least one.")
    return found


def shape(area: Any) -> Any:
    """The area as one prepared Shapely geometry."""
    shapely = require("shapely", "geo")
    # A prepared geometry is not safe to share between threads, so each caller gets a copy.
    whole = copy.copy(read_layers(Path(area)).whole) if is_layered(area) else _union(area, shapely)
    shapely.prepare(whole)
    return whole


def _union(area: Any, shapely: Any) -> Any:
    try:
        parts = [shapely.geometry.shape(outline) for outline in outlines(area)]
    except (ValueError, TypeError, KeyError, IndexError, shapely.errors.ShapelyError):
        raise UsageError("The area has a polygon whose coordinates are malformed. Correct it.") from None
    if shapely.is_empty(parts).any() or not (abs(shapely.get_coordinates(parts)) <= (180, 90)).all():
        raise UsageError(
            "The area is empty, has its axes swapped, or is not in degrees. GeoJSON gives longitude, then "
            "latitude. For another CRS, use a shapefile or a GeoPackage."
        )
    return shapely.union_all(shapely.make_valid(parts))


def _polygons(node: Any, where: str) -> Iterator[Any]:
    match node:
        case {"type": "FeatureCollection", "features": [*members]} | {
            "type": "GeometryCollection",
            "geometries": [*members],
        }:
            for member in members:
                yield from _polygons(member, where)
        case {"type": "Feature", "geometry": geometry}:
            yield from _polygons(geometry, where)
        case {"type": "Polygon" | "MultiPolygon" as kind, "coordinates": coordinates}:
            yield {"type": kind, "coordinates": coordinates}
        case _:
            raise UsageError(f"{where} holds something that is not a GeoJSON polygon. Keep only polygons.")
