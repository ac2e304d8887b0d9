"""Finds everything in a value that is, or could be, a position. The mask has its own, separate search."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import pairwise, permutations
from numbers import Real
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa

from kfm_dagster.model.extras import require
from kfm_dagster.store.tables import as_pandas

h3 = require("h3", "geo")
shapely = require("shapely", "geo")

_ANGLE = re.compile(
    r"(?<![\d.])(?:(?P<packed>\d{6,7}(?:\.\d+)?)(?=[NSEW])"
    r"|(?P<sign>[-\u2212])?(?:"
    r"(?P<d>\d{1,3})(?:\s?[°º˚]\s?|[ :-](?=\d\d?[ :-][\d.]{1,9} ?[NSEW]\b))"
    r"(?P<m>\d\d?(?:\.\d+)?)['\u2032\u2019 :-]{0,2}(?P<s>\d\d?(?:\.\d+)?)?"
    r"|(?P<decimal>\d{1,3}\.\d+)))"
    r"[°\"\u2033' ]{0,3}(?P<side>[NSEW](?![A-Za-z]))?"
)
_WKT = re.compile(r"(?i)(?:multi)?(?:point|linestring|polygon) ?[zm]{0,2} ?\([( ]*-?[\d.]+ [-\d.,e ()]+\)")
_WKB = re.compile(r"\b(?:010[1-7]0000[028A]0|000000000[1-7])[0-9A-Fa-f]{32,}")
_CELL = re.compile(r"(?i)\b8[0-9a-f]{14}\b")
_AXIS = re.compile(
    r"(?<![a-z])(?:(?P<north>latitudes?|lats?)|longitudes?|lons?|lng|long$|long(?=_d(?:ms|ec|d|eg)))(?![a-z])"
)
_GRID = re.compile(r"(?<![a-z])(easting|northing|utm|mgrs|geohash)(?![a-z])")
_COORDINATES = re.compile(r"coord|position|location|point|centre|center|bbox|lat_?lo?ng?|lon_?lat")
_GEOMETRIES = ("Point", "MultiPoint", "LineString", "MultiLineString", "Polygon", "MultiPolygon")
# Pairing costs the square of this, so past it only names mark coordinates.
_MAX_UNNAMED = 64
FINEST = 9


@dataclass(frozen=True)
class Positions:
    """Geometries or rows of (x, y), in degrees; or None for what cannot be inspected or placed.

    It is not `certain` if the numbers only might be coordinates.
    """

    shapes: Any
    certain: bool = True


def positions(value: Any) -> Iterator[Positions]:
    if isinstance(value, Path) and value.is_file():
        with value.open("rb") as file:
            start = file.read(4096)
            value = start + file.read() if re.match(rb"(\xef\xbb\xbf)?\s*[\[{]", start) else b""
    if isinstance(value, bytes):
        try:
            value = json.loads(value)
        except ValueError:
            yield Positions(None)
            return
    frame = as_pandas(value)
    if frame is None:
        yield from in_data(value)
        return
    yield from in_labels(value, frame)
    if not isinstance(frame.index, pd.RangeIndex):
        frame = pd.DataFrame(frame).reset_index(allow_duplicates=True)
    yield from in_columns(frame)


def in_labels(value: Any, frame: Any) -> Iterator[Positions]:
    """What a table carries beside its rows."""
    yield from in_data([frame.attrs, *map(str, frame.columns)])
    if isinstance(value, pa.Table | pa.RecordBatch):
        for part in (value.schema, *value.schema):
            notes = {key: note for key, note in (part.metadata or {}).items() if key != b"pandas"}
            yield from in_data({key.decode("latin-1"): note.decode("latin-1") for key, note in notes.items()})


def in_columns(frame: Any) -> Iterator[Positions]:
    axes = []
    for name, column in frame.items():
        if column.dtype.name == "geometry":
            shapes = column.array
            yield Positions(np.asarray(shapes.to_crs(4326)) if shapes.crs else None)
            continue
        if isinstance(column.dtype, pd.CategoricalDtype):
            yield from in_data(list(column.cat.categories))
        if column.dtype.kind in "iuf":
            axes.append((_words(name), column.to_numpy(dtype=float, na_value=np.nan)))
            if column.dtype.kind != "f":
                yield from in_data([f"{n:x}" for n in column[column // 2**59 == 1].dropna().unique()])
        elif column.dtype.kind not in "bmM":
            cells = column.astype(object).where(column.notna(), None).tolist()
            texts = {cell for cell in cells if isinstance(cell, str)}
            for cell in (*texts, *(cell for cell in cells if not isinstance(cell, str | None))):
                yield from in_data(cell, _words(name))
            axes.append((_words(name), np.array([_degrees(cell) for cell in cells], dtype=float)))
    yield from _paired(axes)


def in_data(node: Any, key: str = "") -> Iterator[Positions]:
    if node is not None and _GRID.search(key) and "zone" not in key:
        yield Positions(None)
    elif isinstance(node, str):
        if _AXIS.search(key) and re.search(r"[1-9]", node) and not _ANGLE.search(node.replace(",", ".")):
            yield Positions(None)
        yield from _in_text(node, key)
    elif isinstance(node, dict):
        yield from _in_mapping(node)
    elif isinstance(node, list | tuple | np.ndarray):
        if 2 <= len(node) <= 4 and all(isinstance(item, Real) for item in node):
            for first, second in ((0, 1), (2, 3))[: len(node) // 2]:
                yield from _either_way(node[first], node[second], bool(_COORDINATES.search(key)))
        for item in node:
            yield from in_data(item, key)
    elif not isinstance(node, Real | Decimal | date | time | timedelta | UUID | np.bool_ | pd.Period | None):
        yield Positions(None)


def _in_mapping(node: dict[Any, Any]) -> Iterator[Positions]:
    if "coordinates" in node and node.get("type") in _GEOMETRIES:
        try:
            yield _placed(shapely.geometry.shape(node))
        except (ValueError, TypeError, IndexError, shapely.errors.ShapelyError):
            yield Positions(None)
        node = {key: child for key, child in node.items() if key != "coordinates"}
    by_length: dict[int, list[tuple[str, Any]]] = {}
    for key, child in node.items():
        yield from in_data(key)
        yield from in_data(child, _words(key))
        cells = child if isinstance(child, list) else [child]
        if not np.isnan(degrees := np.array([_degrees(cell) for cell in cells], dtype=float)).all():
            by_length.setdefault(len(cells), []).append((_words(key), degrees))
    for axes in by_length.values():
        yield from _paired(axes)


def _paired(axes: list[tuple[str, Any]]) -> Iterator[Positions]:
    """Positions whose two halves are in separate columns or keys."""
    named: dict[bool, list[tuple[str, Any]]] = {True: [], False: []}
    unnamed = []
    for name, values in axes:
        known = values[np.isfinite(values) & (values != 0)]
        if not len(known):
            continue
        if axis := _AXIS.search(name):
            named[bool(axis["north"])].append((_AXIS.sub("", name), values))
        elif (_GRID.search(name) and "zone" not in name) or (name in ("x", "y") and abs(known).min() > 1e4):
            yield Positions(None)
        if (known % 1 != 0).any() and np.median(abs(known)) <= 180:
            unnamed.append((name, values, known))
    if bool(named[True]) != bool(named[False]):
        yield Positions(None)
    for stem, lat in named[True]:
        for lon in [values for other, values in named[False] if other == stem] or [
            v for _, v in named[False]
        ]:
            valid = not ((abs(lat) > 180) | (abs(lon) > 360)).any()
            yield Positions(_points(lat, np.where(lon > 180, lon - 360, lon)) if valid else None)
    for (a, lat, known_lat), (b, lon, known_lon) in permutations(unnamed[:_MAX_UNNAMED], 2):
        mapped = _looks_mapped(known_lat, known_lon) and not (_AXIS.search(a) and _AXIS.search(b))
        yield Positions(_points(lat, lon), certain=mapped)


def _looks_mapped(lat: Any, lon: Any) -> bool:
    """Precise numbers that cluster as a region's coordinates do, and measurements seldom do."""
    precise = all((abs(axis - axis.round(3)) > 1e-7).mean() > 0.5 for axis in (lat, lon))
    clustered = np.ptp(lat) < 15 and np.ptp(lon) < 25
    return bool(precise and clustered and 10 < np.median(abs(lat)) < 75 and -180 < np.median(lon) < -50)


def _in_text(text: str, key: str) -> Iterator[Positions]:
    for pattern, parse in ((_WKT, shapely.from_wkt), (_WKB, shapely.from_wkb)):
        for found in pattern.findall(text):
            yield _placed(parse(found, on_invalid="ignore"))
        text = pattern.sub(" ", text)
    for cell in filter(h3.is_valid_cell, _CELL.findall(text)):
        lat, lon = h3.cell_to_latlng(cell)
        yield Positions(_points([lat], [lon]))
    labelled = bool(re.search(r"(?i)\b(lat|latitude|coordinates)\b", text) or "coord" in key)
    for first, second in pairwise(_ANGLE.finditer(text)):
        adjacent = second.start() - first.end() < 4
        evident = all(
            not each["decimal"] or each["side"] or (adjacent and len(each["decimal"].split(".")[1]) > 3)
            for each in (first, second)
        )
        yield from _either_way(_angle(first), _angle(second), evident or labelled)


def _angle(found: re.Match[str]) -> float:
    if found["packed"]:
        packed = float(found["packed"])
        size = packed // 10_000 + packed // 100 % 100 / 60 + packed % 100 / 3600
    else:
        size = (
            float(found["decimal"] or found["d"])
            + float(found["m"] or 0) / 60
            + float(found["s"] or 0) / 3600
        )
    return -size if found["sign"] or found["side"] in ("S", "W") else size


def _degrees(cell: Any) -> float:
    if isinstance(cell, str):
        found = _ANGLE.fullmatch(cell.strip().removeprefix("+").replace(",", "."))
        return _angle(found) if found else np.nan
    return float(cell) if isinstance(cell, Real | Decimal) and not isinstance(cell, bool) else np.nan


def _either_way(a: float, b: float, certain: bool) -> Iterator[Positions]:
    orders = [(lat, lon) for lat, lon in ((a, b), (b, a)) if abs(lat) <= 90 and abs(lon) <= 180]
    centres = [order for order in orders if is_centre(*order, FINEST)]
    for lat, lon in centres or orders:
        yield Positions(_points([lat], [lon]), certain or _looks_mapped(np.array([lat]), np.array([lon])))


def is_centre(lat: float, lon: float, resolution: int) -> bool:
    """A cell's centre is also the centre of a cell at each finer resolution, so coarser cells pass too."""
    centre = h3.cell_to_latlng(h3.latlng_to_cell(lat, lon, resolution))
    return bool(abs(centre[0] - lat) < 1e-6 and abs(centre[1] - lon) < 1e-6)


def _points(lat: Any, lon: Any) -> Any:
    lat, lon = np.asarray(lat, dtype=float), np.asarray(lon, dtype=float)
    known = np.isfinite(lat) & np.isfinite(lon) & ((lat != 0) | (lon != 0))
    return np.column_stack([lon[known], lat[known]])


def _placed(shape: Any) -> Positions:
    in_degrees = shape is not None and not (abs(shapely.get_coordinates(shape)) > 180).any()
    return Positions(np.array([shape]) if in_degrees else None)


def _words(name: Any) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
