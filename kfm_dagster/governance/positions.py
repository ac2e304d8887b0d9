"""Finds everything in a value that is, or could be, a position. The mask has its own, separate search."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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

from kfm_dagster.governance import notations
from kfm_dagster.governance.grids import Column, both, on_grids
from kfm_dagster.governance.hints import Hint, hint
from kfm_dagster.model.extras import require
from kfm_dagster.store.codecs.records import family, fields
from kfm_dagster.store.tables import as_pandas

h3 = require("h3", "geo")
shapely = require("shapely", "geo")

_GEOMETRIES = ("Point", "MultiPoint", "LineString", "MultiLineString", "Polygon", "MultiPolygon")
_HARMLESS = Real | Decimal | date | time | timedelta | UUID | np.bool_ | pd.Period | pd.Interval | None
_NO_HINT = Hint()
# Pairing costs the square of this, so past it only neighbours are paired.
_MAX_UNNAMED = 64
FINEST = 9
# The names of the fields that a pydantic model was given.
_SET_FIELDS = "__pydantic_fields_set__"


@dataclass(frozen=True)
class Positions:
    """Geometries or rows of (x, y), in degrees; or None for `what` cannot be inspected or placed.

    It is not `certain` if the numbers only might be coordinates, and `stated` if it is known which is x.
    `where` names its columns. The keys of plain data can be values, so they are never named.
    """

    shapes: Any
    certain: bool = True
    stated: bool = False
    what: str = ""
    where: str = ""


def _unplaced(what: str, where: str = "") -> Positions:
    return Positions(None, what=what, where=where)


def positions(value: Any) -> Iterator[Positions]:
    if isinstance(value, Path) and value.is_file():
        with value.open("rb") as file:
            start = file.read(4096)
            value = start + file.read() if re.match(rb"(\xef\xbb\xbf)?\s*[\[{]", start) else b""
    if isinstance(value, bytes):
        try:
            value = json.loads(value)
        except ValueError:
            yield _unplaced("a file that is not JSON")
            return
    frame = as_pandas(value)
    if frame is None:
        value = _opened(value)
        yield from _in_data(value)
        yield from _grids_in([value], _NO_HINT)
        return
    yield from in_labels(value, frame)
    if not isinstance(frame.index, pd.RangeIndex):
        frame = pd.DataFrame(frame).reset_index(allow_duplicates=True)
    yield from in_columns(frame)


def _opened(node: Any) -> Any:
    """Plain data with a dict for each record, so that its fields' names count, and a list for each array."""
    if kind := family(type(node)):
        # A pickle keeps what a record has cached, too.
        held = {**({} if kind == "enum" else getattr(node, "__dict__", {})), **fields(node)}
        held.pop(_SET_FIELDS, None)
        if kind == "namedtuple":
            # It is also a row, whatever its fields are called.
            return _opened([held, list(node)])
        return _opened(held["value"] if kind == "enum" else held["root"] if list(held) == ["root"] else held)
    if isinstance(node, dict):
        return {key: _opened(item) for key, item in node.items()}
    if isinstance(node, np.ndarray) and node.dtype.names:
        return {name: _opened(node[name].reshape(-1)) for name in node.dtype.names}
    if isinstance(node, np.ndarray):
        return None if node.dtype.kind in "mM" else _opened(np.asarray(node).tolist())
    return list(map(_opened, node)) if isinstance(node, list | tuple) else node


def in_labels(value: Any, frame: Any) -> Iterator[Positions]:
    """What a table carries beside its rows."""
    yield from _in_data([frame.attrs, *map(str, frame.columns)])
    yield from _grids_in([frame.attrs], _NO_HINT)
    if isinstance(value, pa.Table | pa.RecordBatch):
        for part in (value.schema, *value.schema):
            notes = {key: note for key, note in (part.metadata or {}).items() if key != b"pandas"}
            texts = {key.decode("latin-1"): note.decode("latin-1") for key, note in notes.items()}
            yield from _in_data(texts)
            yield from _grids_in([texts], _NO_HINT)


def column_label(name: Any, at: int) -> str:
    """What a message calls a column. A name with a long number in it may be a position itself."""
    return f"number {at + 1}" if re.search(r"\d[.,°' -]\d|\d{5}|\d\d[NSEW]", str(name)) else str(name)


def in_columns(frame: Any) -> Iterator[Positions]:
    angles: list[Column] = []
    lengths: list[Column] = []
    for at, (name, column) in enumerate(frame.items()):
        label, hinted = column_label(name, at), hint(str(name))
        found: list[Positions] = []
        if column.dtype.name == "geometry":
            found.append(_geometries(column.array))
        elif column.dtype.kind in "iuf":
            numbers = column.to_numpy(dtype=float, na_value=np.nan)
            angles.append(Column(label, hinted, at, numbers))
            lengths.append(angles[-1])
            if column.dtype.kind != "f":
                cells = column[(numbers >= 2**59) & (numbers < 2**60)].unique()
                found += _in_data([f"{cell:x}" for cell in cells])
        elif column.dtype.kind not in "bmM":
            cells = column.astype(object).where(column.notna(), None).tolist()
            texts = dict.fromkeys(cell for cell in cells if isinstance(cell, str))
            others = [cell for cell in cells if not isinstance(cell, str | None)]
            if isinstance(column.dtype, pd.CategoricalDtype):
                found += [each for cell in column.cat.categories for each in _in_data(cell)]
            found += [each for cell in (*texts, *others) for each in _in_data(cell, hinted)]
            found += _grids_in([cell for cell in others if not isinstance(cell, _HARMLESS)], hinted)
            angles.append(Column(label, hinted, at, _each(notations.as_degrees, cells)))
            lengths += _lengths(label, hinted, at, cells)
        yield from (replace(each, where=label) for each in found)
    yield from (_unplaced(what, where) for where, what in on_grids(lengths))
    yield from _paired(angles)


def _geometries(shapes: Any) -> Positions:
    if not shapes.crs:
        return _unplaced("geometries with no CRS")
    moved = np.asarray(shapes.to_crs(4326))
    given = np.isfinite(shapely.get_coordinates(np.asarray(shapes))).all(axis=1)
    fits = (abs(shapely.get_coordinates(moved)) <= (360, 180)).all(axis=1)
    if fits.sum() * 2 < given.sum():
        return _unplaced("geometries that do not fit their CRS")
    eastward = shapely.bounds(moved)[:, 0] > 180
    moved = moved.copy()
    moved[eastward] = shapely.transform(moved[eastward], lambda xy: xy - (360, 0))
    return Positions(moved, stated=True)


def _each(read: Any, cells: Sequence[Any]) -> Any:
    texts = {text: read(text) for text in {cell for cell in cells if isinstance(cell, str)}}
    return np.array([texts[cell] if isinstance(cell, str) else read(cell) for cell in cells], dtype=float)


def _lengths(label: str, hinted: Hint, at: int, cells: Sequence[Any]) -> list[Column]:
    """The cells as a column of numbers, and as two more if they hold pairs."""
    texts = list({cell for cell in cells if isinstance(cell, str) and re.search(r"\d", cell)})
    found = [Column(label, hinted, at, _each(notations.as_length, cells), texts)]
    if texts and np.isfinite(pairs := _each(notations.as_two_lengths, cells)).any():
        found += [Column(label, _half(hinted, axis), at, pairs[:, axis]) for axis in (0, 1)]
    return found


def _half(hinted: Hint, at: int) -> Hint:
    """The hint for one of the numbers that share a name."""
    return replace(hinted, plane="xy"[at] if hinted.place and at < 2 else None)


def _grids_in(nodes: Sequence[Any], key: Hint) -> Iterator[Positions]:
    """Grid positions in plain data. `nodes` are read together, as the rows of a table are."""
    tables: list[list[tuple[Hint, list[Any]]]] = []
    if records := [node for node in nodes if isinstance(node, dict)]:
        by_keys: dict[tuple[Any, ...], list[dict[Any, Any]]] = {}
        for record in records:
            by_keys.setdefault(tuple(record), []).append(record)
        for names, alike in by_keys.items():
            named = [(hint(str(name)), [record[name] for record in alike]) for name in names]
            tables.append(named)
            by_length: dict[int, list[tuple[Hint, list[Any]]]] = {}
            for hinted, cells in named:
                yield from _grids_in(cells, hinted)
                if items := [item for cell in cells if isinstance(cell, list | tuple) for item in cell]:
                    by_length.setdefault(len(items), []).append((hinted, items))
            tables += by_length.values()
    if lists := [node for node in nodes if isinstance(node, list | tuple | np.ndarray) and np.iterable(node)]:
        yield from _grids_in([item for each in lists for item in each], key)
        for width in {len(each) for each in lists}:
            rows = [each for each in lists if len(each) == width]
            if width == 2 or (width <= 4 and (key.place or len(rows) > 1)) or len(rows) > width:
                tables.append([(_half(key, at), [row[at] for row in rows]) for at in range(width)])
    for table in tables:
        columns = [
            each for at, (hinted, cells) in enumerate(table) for each in _lengths("", hinted, at, cells)
        ]
        yield from (_unplaced(what) for _, what in on_grids(columns))


def _in_data(node: Any, key: Hint = _NO_HINT) -> Iterator[Positions]:
    if type(node) not in (float, int, str) and family(type(node)):
        yield from _in_data(opened := _opened(node), key)
        yield from _grids_in([opened], key)
    elif isinstance(node, str):
        if key.code and re.fullmatch(r"(?i)[0-9b-hjkmnp-z]{5,12}|\d\d?[a-z ]{3,5}[\d ]+", node.strip()):
            yield _unplaced("a geohash or a grid reference")
        elif key.grid and re.search(r"\d{3}[,. ]?\d{3}", node):
            yield _unplaced("projected coordinates")
        elif key.degrees and not key.doubtful and _is_unread(node):
            yield _unplaced("a coordinate in an unknown notation")
        yield from _in_text(node, key)
    elif isinstance(node, dict):
        yield from _in_mapping(node)
    elif isinstance(node, list | tuple | np.ndarray):
        if 2 <= len(node) <= 4 and all(isinstance(item, Real) for item in node):
            for first, second in ((0, 1), (2, 3))[: len(node) // 2]:
                yield from _either_way(node[first], node[second], key.place)
        for item in node:
            yield from _in_data(item, key)
    elif not isinstance(node, _HARMLESS):
        yield _unplaced(f"values of type {type(node).__name__}")


def _is_unread(text: str) -> bool:
    return bool(
        re.search(r"[1-9]", text)
        and not re.fullmatch(r"-?9{3,}", text.strip())
        and not notations.ANGLE.search(text.replace(",", "."))
    )


def _in_mapping(node: dict[Any, Any]) -> Iterator[Positions]:
    if "coordinates" in node and node.get("type") in _GEOMETRIES:
        try:
            yield _placed(shapely.geometry.shape(node))
        except (ValueError, TypeError, IndexError, shapely.errors.ShapelyError):
            yield _placed(None)
        node = {key: child for key, child in node.items() if key != "coordinates"}
    by_length: dict[int, list[Column]] = {}
    for at, (key, child) in enumerate(node.items()):
        yield from _in_data(key)
        yield from _in_data(child, hint(str(key)))
        cells = child if isinstance(child, list) else [child]
        if not np.isnan(degrees := _each(notations.as_degrees, cells)).all():
            by_length.setdefault(len(cells), []).append(Column("", hint(str(key)), at, degrees))
    for columns in by_length.values():
        yield from _paired(columns)


def _paired(columns: list[Column]) -> Iterator[Positions]:
    """Positions in degrees whose two halves are in separate columns or keys."""
    columns = [each for each in columns if len(each.known)]
    north, east = ([each for each in columns if each.hint.degrees == side] for side in ("north", "east"))
    sure = [each for each in east if not each.hint.doubtful]
    named = set()
    for lat in north:
        partners = [each for each in east if each.hint.stem == lat.hint.stem] or sure
        partners = partners or [each for each in east if _has_degrees(each)]
        if not partners:
            yield _unplaced("half a position", lat.label)
        for lon in partners:
            named |= {lat, lon}
            y, x = (np.where(each.numbers == 0, 0, each.lengths) for each in (lat, lon))
            if ((abs(y) > 180) | (abs(x) > 360)).any():
                yield _unplaced("coordinates that are not degrees", both(lat, lon))
            if (abs(y) > 90).sum() * 2 > len(lat.known):
                y, x = x, y
            yield Positions(_points(y, x), stated=True, where=both(lat, lon))
    for lon in east if not north else ():
        # Nothing is minus so many days or metres long.
        if lon in sure or (_has_degrees(lon) and (not lon.hint.stem or np.median(lon.known) < 0)):
            yield _unplaced("half a position", lon.label)
    unnamed = [each for each in columns if _has_degrees(each) or each.hint.plane]
    pairs = list(permutations(unnamed[:_MAX_UNNAMED], 2))
    pairs += [pair for two in pairwise(unnamed[_MAX_UNNAMED - 1 :]) for pair in (two, two[::-1])]
    for lat, lon in pairs:
        points = _points(lat.lengths, lon.lengths)
        planar = (lat.hint.plane, lon.hint.plane) in (("y", "x"), ("n", "e"))
        mapped = not {lat, lon} <= named and _looks_mapped(points, planar, abs(lat.at - lon.at) == 1)
        yield Positions(points, certain=mapped, stated=mapped and planar, where=both(lat, lon))


def _has_degrees(column: Column) -> bool:
    return bool(((column.known % 1 != 0) & (abs(column.known) <= 360)).any())


def _looks_mapped(points: Any, planar: bool = False, beside: bool = False) -> bool:
    """Whether most rows lie as a region's coordinates do, and as measurements seldom do.

    Columns that are called x and y may lie anywhere but near zero. Others must lie in the Americas.
    """
    lon, lat = points.T
    places = sum((abs(points - points.round(n)) > 1e-7).astype(int) for n in (1, 3))
    if planar:
        fits = (np.min(places, axis=1) > 0) & (abs(lat) < 85) & (abs(points).max(axis=1) > 10)
    else:
        fits = (np.min(places, axis=1) > 1) & (abs(lat) > 10) & (abs(lat) < 75) & (lon < -50)
    in_states = (points % 1 != 0).any(axis=1) & (lat > 24) & (lat < 50) & (lon > -125) & (lon < -66)
    if (planar or beside) and len(points) and in_states.mean() >= 0.5:
        return True
    if not len(points) or fits.mean() < 0.5:
        return False
    low, high = np.quantile(points[fits], [0.2, 0.8], axis=0, method="nearest")
    return bool((high - low < (25, 15)).all())


def _in_text(text: str, key: Hint) -> Iterator[Positions]:
    if not re.search(r"\d", text):
        return
    for pattern, parse in ((notations.WKT, shapely.from_wkt), (notations.WKB, shapely.from_wkb)):
        for found in pattern.findall(text):
            yield _placed(parse(found, on_invalid="ignore"))
        text = pattern.sub(" ", text)
    for cell in filter(h3.is_valid_cell, notations.CELL.findall(text)):
        lat, lon = h3.cell_to_latlng(cell)
        yield Positions(_points([lat], [lon]), stated=True)
    if what := notations.unplaced(text):
        yield _unplaced(what)
    labelled = bool(re.search(r"(?i)\b(lat|latitude|coordinates)\b", text)) or "coord" in "".join(key.stem)
    for first, second in pairwise(notations.ANGLE.finditer(text)):
        adjacent = second.start() - first.end() < 4
        evident = all(
            not each["decimal"] or each["side"] or (adjacent and len(each["decimal"].split(".")[1]) > 3)
            for each in (first, second)
        )
        yield from _either_way(notations.angle(first), notations.angle(second), evident or labelled)


def _either_way(a: float, b: float, certain: bool) -> Iterator[Positions]:
    orders = [(lat, lon) for lat, lon in ((a, b), (b, a)) if abs(lat) <= 90 and abs(lon) <= 180]
    centres = [order for order in orders if is_centre(*order, FINEST)]
    for lat, lon in centres or orders:
        points = _points([lat], [lon])
        yield Positions(points, certain or _looks_mapped(points))


def is_centre(lat: float, lon: float, resolution: int) -> bool:
    """A cell's centre is also the centre of a cell at each finer resolution, so coarser cells pass too."""
    centre = h3.cell_to_latlng(h3.latlng_to_cell(lat, lon, resolution))
    return bool(abs(centre[0] - lat) < 1e-6 and abs(centre[1] - lon) < 1e-6)


def _points(lat: Any, lon: Any) -> Any:
    lat, lon = np.asarray(lat, dtype=float), np.asarray(lon, dtype=float)
    known = (abs(lat) <= 180) & (abs(lon) <= 360) & ((lat != 0) | (lon != 0))
    return np.column_stack([np.where(lon > 180, lon - 360, lon)[known], lat[known]])


def _placed(shape: Any) -> Positions:
    if shape is None or (abs(shapely.get_coordinates(shape)) > 180).any():
        return _unplaced("a geometry that is malformed or not in degrees")
    return Positions(np.array([shape]), stated=True)
