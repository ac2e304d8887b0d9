"""Parts of the earth, as users declare them: a box, or polygons in GeoJSON, a shapefile or a GeoPackage."""

import copy
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

from kfm_dagster.gates.base import read_json
from kfm_dagster.gates.layers import MAX_VERTICES, is_layered, read_layers, refuse_vertices, statuses_of
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.extras import require

Box = tuple[float, float, float, float]

MAX_NESTING = 32
# A vertex with a height is four, which leaves some for the features' properties.
MAX_VALUES = 5 * MAX_VERTICES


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
        return read_layers(Path(area)).geojson if is_layered(area) else _read_geojson(Path(area))
    if (shapely := sys.modules.get("shapely")) and isinstance(area, shapely.Geometry):
        refuse_vertices(shapely.get_num_coordinates(area), "The area")
    elif hasattr(area, "count_coordinates"):
        refuse_vertices(area.count_coordinates().sum(), "The area")
    if getattr(area, "crs", None):
        area = area.to_crs(4326)
    document = getattr(area, "__geo_interface__", area)
    if not isinstance(document, Mapping):
        raise UsageError(f"A {type(area).__name__} is not an area. Give GeoJSON polygons, or a path to them.")
    return document


def _read_geojson(path: Path) -> Any:
    """Its marks are counted first, since parsed JSON takes up to 30 times the room."""
    statuses_of(path)
    lists = values = 0
    with suppress(OSError), path.open("rb") as file:
        while chunk := file.read(1 << 20):
            lists += chunk.count(b"[")
            values += sum(map(chunk.count, b",[{"))
            # A polygon of four vertices is six lists.
            refuse_vertices(lists / 1.5, path)
            if values > MAX_VALUES:
                raise UsageError(f"{path} has more than {MAX_VALUES:,} JSON values. Keep only its polygons.")
    return read_json(path)


def outlines(area: Any) -> list[Any]:
    """The area's polygons, as GeoJSON geometries."""
    where = str(area) if isinstance(area, str | os.PathLike) else "The area"
    found, count = [], 0
    for outline in _polygons(geojson(area), where, 0):
        refuse_vertices(count := count + vertices(outline), where)
        found.append(outline)
    if not found:
        raise UsageError(f"{where} holds no polygon. Add at least one.")
    return found


def vertices(outline: Any) -> int:
    """What is malformed or empty counts as one."""

    def count(node: Any, levels: int) -> int:
        if not isinstance(node, list | tuple) or not node:
            return 1
        return len(node) if levels == 1 else sum(count(each, levels - 1) for each in node)

    return count(outline["coordinates"], 3 if outline["type"] == "MultiPolygon" else 2)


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
    except (ValueError, TypeError, RecursionError, KeyError, IndexError, shapely.errors.ShapelyError):
        raise UsageError("The area has a polygon whose coordinates are malformed. Correct it.") from None
    if shapely.is_empty(parts).any() or not (abs(shapely.get_coordinates(parts)) <= (180, 90)).all():
        raise UsageError(
            "The area is empty, has its axes swapped, or is not in degrees. GeoJSON gives longitude, then "
            "latitude. For another CRS, use a shapefile or a GeoPackage."
        )
    return shapely.union_all(shapely.make_valid(parts))


def _polygons(node: Any, where: str, depth: int) -> Iterator[Any]:
    if depth > MAX_NESTING:
        raise UsageError(f"{where} nests collections deeper than {MAX_NESTING} levels. Flatten it.")
    match node:
        case {"type": "FeatureCollection", "features": [*members]} | {
            "type": "GeometryCollection",
            "geometries": [*members],
        }:
            for member in members:
                yield from _polygons(member, where, depth + 1)
        case {"type": "Feature", "geometry": geometry}:
            yield from _polygons(geometry, where, depth + 1)
        case {"type": "Polygon" | "MultiPolygon" as kind, "coordinates": coordinates}:
            yield {"type": kind, "coordinates": coordinates}
        case _:
            raise UsageError(f"{where} holds something that is not a GeoJSON polygon. Keep only polygons.")
