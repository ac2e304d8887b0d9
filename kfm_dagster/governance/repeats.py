"""Finds positions in the columns that a mask is asked to keep.

A few of many numbers always fall near a coordinate, so a column counts as a repeat when most of it matches
roughly, or when more of it matches closely than chance explains.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NoReturn
from uuid import UUID

import numpy as np
import pandas as pd

from kfm_dagster.governance.distinct import by_row, distinct_cells
from kfm_dagster.governance.projected import follows_position, is_on_known_grid
from kfm_dagster.model.errors import MaskRefused
from kfm_dagster.model.extras import require

ROUGH = 0.01
CLOSE = 1.5e-4
# Minus the logarithm of the chance below which matches are no accident.
SURPRISE = 7

_NUMBER = re.compile(r"\d{1,18}(?:\.\d+)?(?:[eE][+-]?\d{1,2}\b)?")
_DECIMAL = re.compile(r"(?<![\d.])(\d{1,3})[.,](\d{2,})")
_SEXAGESIMAL = re.compile(r"(?<![\d.])(?=(\d{1,3})[^\d.]{1,9}(\d\d?(?:\.\d+)?)(?:[^\d.]{1,9}(\d\d?)(?!\d))?)")
_TIMESTAMP = re.compile(r"\b\d{1,4}[-/]\w{1,3}[-/]\d{2,4}[ T][0-2]?\d:[0-5]\d(?::[0-5]\d)?(?![\d:.NSEW])")
_WORD = re.compile(r"[0-9a-z]{5,}")
_GROUPED = re.compile(r"(?<![\d.,])\d{1,3}(?P<mark>[,.' \u00a0\u202f])\d{3}(?:(?P=mark)\d{3})?(?!\d)")
# A cell that is one number, perhaps with a unit or a letter for its axis.
_ALONE = re.compile(
    r"[A-Za-z :=]{0,3}(?P<sign>[-\u2212])?\+?(?P<digits>\d{1,3}(?:[,' \u00a0\u202f]\d{3})+(?:\.\d+)?"
    r"|\d{1,18}(?:\.\d+)?(?:[eE][+-]?\d\d?)?)[A-Za-z° .]{0,9}"
)
_NAMED = re.compile(r"(?<![a-z])(lat|latitude|lon|lng|longitude|easting|northing|utm)(?![a-z])")
_REMARK = re.compile(
    r"(?<![a-z])(acc|accuracy|precision|err|error|uncertainty|resolution|tolerance|std|sd|stddev|sigma"
    r"|variance|delta|diff|offset|span|band|bin|method|quality|flag|datum|units|zone|count|medium|campaign"
    r"|term|content|id|source$)(?![a-z])"
)
_TOWNSHIP, _RANGE, _SECTION = (
    re.compile(rf"(?<![a-z])({words})(?![a-z])")
    for words in ("township|twp|twn|twnshp|tnshp|town|^t$", "range|rng|rge|^r$", "section|sect?|sctn|^s$")
)
_MARKED = re.compile(r"(?i:t ?\d+ ?[ns]|r ?\d+ ?[ew])|\d\d?[NS]\W?\d\d?[EW]")
_GEOHASH = "0123456789bcdefghjkmnpqrstuvwxyz"
_FILLERS = [0, 32768, *(10**digits - 1 for digits in range(3, 10))]
_NOTATIONS = {
    "degrees and minutes": (
        r"\d\s?[°º˚]\s?\d\d?(\.\d+)?\s?['\u2032\u2019]"
        r"|\b\d{6,7}(\.\d+)?[NSEW](?![A-Za-z])"
        r"|\b\d{1,3}[ :d-]\d\d?[ :m-]\d\d?(\.\d+)?s? ?[NS]\W{0,3}\d{1,3}[ :d-]\d"
    ),
    "decimal degrees": (
        r"(?<![\d.])\d{1,3}\.\d{4,}[°\sNSEW]{0,3}[,;/ ] ?[-+\u2212]?\d{1,3}\.\d{4}"
        r"|(?i:\b(lat|latitude|lon|lng|longitude))\b\D{1,12}\d{1,3}\.\d\d"
    ),
    "a geometry": (
        r"(?i:(point|linestring|polygon) ?[zm]{0,2} ?\([( ]{0,3}-?[\d.]+ -?\d)"
        r"|coordinates['\"]: ?\[|\b(0[01]0[1-7]0000[028A]0|000000000[1-7])[0-9A-Fa-f]{32}"
    ),
    "a grid reference": (
        r"\b\d\d?[C-X] ?[A-Z]{2} ?\d{3,5} ?\d{3,5}\b|\b\d{6}(\.\d+)? ?m?E?,? \d{7}(\.\d+)? ?m?N?\b"
        r"|\b[2-9CFGHJMPQRVWX]{4,8}\+[2-9CFGHJMPQRVWX]{2,3}\b"
        r"|(?<![\d,$])\d{3},(?!000)\d{3}(\.\d+)? ?m? ?E?[,;]? \d,\d{3},\d{3}\b"
    ),
    "a township and range": (
        r"(?i:(?<![a-z])t(wp|wn|ownship)?\W{0,2}\d{1,3}\W{0,2}([ns]|north|south)?\W{0,3}"
        r"r(ge|ng|ange)?\W{0,2}\d{1,3}\W{0,2}([ew]|east|west)(?![a-rt-z])"
        r"|(?<![\w.:])(\d\d?[-/, ]{1,2}\d\d?[ns][-/, ]{0,2}\d\d?[ew]\b|\d\d?-\d\d?-\d\d?[ew]\b"
        r"|\d\d?[ns][-/, ]{0,2}\d\d?[ew][-/, ]{0,2}(s|sec\W{0,2}|section )?\d\d?(?!\d))"
        r"|\br\W{0,2}\d\d? ?[ew]\W{0,3}t\W{0,2}\d\d? ?[ns]\b|\b[a-z]{2}\d{6}[ns]\d{4}[ew]"
        r"|\bsec(tion)?\W{0,2}\d\d?\W{1,2}t(wp|ownship)?\W{0,2}\d\d?\W{1,2}r(ge|ng|ange)?\W{0,2}\d)"
    ),
}


@dataclass(frozen=True, slots=True)
class _Texts:
    """The texts among a column's distinct cells, by their place, and the place of each row's cell."""

    by_place: dict[int, str]
    places: Any


def refuse_positions(kept: Any, places: Sequence[tuple[Any, Any]], all_names: Sequence[str]) -> None:
    """Raise MaskRefused if a column of `kept` gives away its rows' position, or evidently holds another.

    `places` are the latitudes and longitudes of one or more points of each row. `all_names` are the columns
    of the table before it was masked.
    """
    near: list[list[str]] = [[], []]
    surveyed = all(any(part.search(_words(name)) for name in all_names) for part in (_TOWNSHIP, _RANGE))
    for name in kept.columns:
        texts, (rows, numbers), (lone_rows, lone) = _contents(kept[name], name)
        if found := _notation(texts):
            _refuse(name, f"holds a position as {found}")
        mentioned = _mentioned(texts)
        for lat, lon in places:
            if found := _in_text(_suspects(texts, mentioned, lat, lon), lat, lon):
                _refuse(name, f"holds a position as {found}")
            if _repeats(rows, abs(numbers), (abs(lat), abs(lon))):
                _refuse(name, "repeats the position")
            if follows_position(lone, lat[lone_rows], lon[lone_rows]) or is_on_known_grid(
                rows, abs(numbers), lat, lon
            ):
                _refuse(name, "repeats the position in projected units")
        if _is_survey(_words(name), texts, lone, surveyed):
            _refuse(name, "holds a township, range or section")
        if _is_named(_words(name), lone, all_names) and ((lone % 1 != 0) | (abs(lone) > 180)).any():
            _refuse(name, "holds another position")
        for names, axis in zip(near, places[0], strict=True):
            close = abs(abs(lone) - abs(axis[lone_rows])) < 1
            if _mostly(close) and _mostly(close & (lone % 0.5 != 0)):
                names.append(name)
    if all(near) and len({*near[0], *near[1]}) > 1:
        _refuse(near[0][0], f"holds another position, together with {near[1][-1]}")


def _refuse(name: str, why: str) -> NoReturn:
    raise MaskRefused(
        f"The kept column {name} {why}. Take it out of the mask's keep. If it is no position, round it or "
        "put it in wide bands."
    )


def _mostly(matches: Any) -> bool:
    return bool(matches.sum() * 2 > len(matches))


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _is_named(words: str, numbers: Any, all_names: Sequence[str]) -> bool:
    """`spring_long` is a longitude if there is a `spring_lat`, and `how_long` is none."""
    twin = re.sub(r"(?<![a-z])long(?![a-z])", "lat", words)
    is_long = twin != words and (twin in ("lat", *map(_words, all_names)) or _mostly(numbers < 0))
    return bool(is_long or _NAMED.search(words)) and not _REMARK.search(words)


def _is_survey(words: str, texts: _Texts, numbers: Any, surveyed: bool) -> bool:
    """Even one part of a land description cuts a cell down: a section's number says which square mile."""
    rows = np.bincount(texts.places)[list(texts.by_place)]
    marked = np.array([bool(_MARKED.fullmatch(text)) for text in texts.by_place.values()], bool).repeat(rows)
    named = surveyed and any(part.search(words) for part in (_TOWNSHIP, _RANGE, _SECTION))
    return _mostly(marked) or (named and _mostly((numbers % 1 == 0) & (numbers >= 1) & (numbers <= 200)))


def _contents(column: Any, name: str) -> tuple[_Texts, tuple[Any, Any], tuple[Any, Any]]:
    """The column's texts; every number in it, with its row; and those that fill a cell."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        numbers = column.to_numpy(float)
        # Numbers of this size may be H3 cells.
        if not ((numbers >= 2**59) & (numbers <= 2**60)).any():
            rows = np.flatnonzero(_is_known(numbers))
            return _Texts({}, rows[:0]), (rows, numbers[rows]), (rows, numbers[rows])
    cells, places = distinct_cells(column)
    texts, inner, lone = _read(cells[:0] if cells.dtype.kind in "mM" else cells, name)
    return _Texts(texts, places), _known(inner, places), _known(lone, places)


def _read(cells: Any, name: str) -> tuple[dict[int, str], list[tuple[int, float]], list[tuple[int, float]]]:
    texts, inner, lone = {}, [], []
    for row, cell in cells.astype(object).dropna().items():
        if isinstance(cell, str):
            texts[row] = cell = _TIMESTAMP.sub(" ", cell)
            inner += [(row, float(number)) for number in _NUMBER.findall(cell)]
            inner += [(row, float(re.sub(r"\D", "", each[0]))) for each in _GROUPED.finditer(cell)]
            if found := _ALONE.fullmatch(cell.strip()):
                number = float(re.sub(r"[^\d.eE+-]", "", found["digits"]))
                lone.append((row, -number if found["sign"] else number))
        elif isinstance(cell, Integral) and int(cell) >> 59 == 1:
            texts[row] = f"{cell:x}"
        elif isinstance(cell, float) and 2**59 <= cell < 2**60:
            _refuse(name, "may hold H3 cells as numbers")
        elif isinstance(cell, Real | Decimal):
            inner.append((row, float(cell)))
            lone.append(inner[-1])
        elif isinstance(cell, pd.Interval):
            if isinstance(cell.left, Real):
                left, right = float(cell.left), float(cell.right)
                inner += [(row, left), (row, right), (row, (left + right) / 2)]
                lone.append(inner[-1])
        elif not isinstance(cell, date | time | timedelta | UUID | np.bool_ | pd.Period):
            _refuse(name, f"holds values of type {type(cell).__name__}, which a mask cannot inspect")
    return texts, inner, lone


def _known(found: list[tuple[int, float]], places: Any) -> tuple[Any, Any]:
    """Rows and their numbers, from those of the distinct cells."""
    owners, numbers = np.array(found, dtype=float).reshape(-1, 2).T
    known = _is_known(numbers)
    rows, finds = by_row(places, owners[known].astype(int))
    return rows, numbers[known][finds]


def _is_known(numbers: Any) -> Any:
    """Numbers such as 0 and -9999 stand for a missing value."""
    return np.isfinite(numbers) & ~np.isin(abs(numbers), _FILLERS)


def _notation(texts: _Texts) -> str | None:
    h3 = require("h3", "geo")
    distinct = "\0".join(set(texts.by_place.values()))
    for notation, pattern in _NOTATIONS.items():
        if re.search(pattern, distinct):
            return notation
    if any(h3.is_valid_cell(word) for word in re.findall(r"(?i)8[0-9a-f]{14}(?![0-9a-f])", distinct)):
        return "an H3 cell"
    return None


def _mentioned(texts: _Texts) -> tuple[Any, Any, Any]:
    """Rows, the degrees that their texts could stand for, and a gap past which `_in_text` finds nothing."""
    found: list[tuple[int, float, float]] = []
    for place, text in texts.by_place.items():
        if decimals := _DECIMAL.findall(text):
            gap = 0.51 if len(decimals) > 1 else 0.002
            found += [(place, float(f"{whole}.{part}"), gap) for whole, part in decimals]
        if angles := _SEXAGESIMAL.findall(text):
            found += [(place, _degrees(*angle), 0.03) for angle in angles]
        for word in _WORD.findall(text.lower()):
            if (latitude := _geohash_latitude(word[:5])) is not None:
                found.append((place, abs(latitude), 0.03))
    owners, degrees, gaps = np.array(found, dtype=float).reshape(-1, 3).T
    rows, finds = by_row(texts.places, owners.astype(int))
    return rows, degrees[finds], gaps[finds]


def _suspects(
    texts: _Texts, mentioned: tuple[Any, Any, Any], lat: Any, lon: Any
) -> Iterator[tuple[int, str]]:
    """The rows whose text comes near their position, or whose position is no proper one, with that text."""
    if not texts.by_place:
        return
    rows, degrees, gaps = mentioned
    suspect = ~((abs(lat) <= 90) & (abs(lon) <= 180))
    for axis in (lat, lon):
        suspect[rows[abs(degrees - abs(axis[rows])) < gaps]] = True
    for row in np.flatnonzero(suspect).tolist():
        if (text := texts.by_place.get(texts.places[row])) is not None:
            yield row, text


def _degrees(whole: str, minutes: str, seconds: str) -> float:
    return int(whole) + float(minutes) / 60 + int(seconds or 0) / 3600


def _in_text(texts: Iterator[tuple[int, str]], lat: Any, lon: Any) -> str | None:
    for row, text in texts:
        if not re.search(r"\d", text) and (" " in text or not text.islower()):
            continue
        position = abs(lat[row]), abs(lon[row])
        decimals = [(float(f"{whole}.{part}"), len(part)) for whole, part in _DECIMAL.findall(text)]
        if any(places > 2 and abs(n - axis) < 0.001 for n, places in decimals for axis in position) or (
            len(decimals) > 1 and all(any(abs(n - axis) < 0.5 for n, _ in decimals) for axis in position)
        ):
            return "decimal degrees"
        angles = _SEXAGESIMAL.findall(text)
        degrees = [_degrees(*angle) for angle in angles]
        close = [any(abs(angle - axis) < 0.0004 for angle in degrees) for axis in position]
        rough = [any(abs(angle - axis) < 0.02 for angle in degrees) for axis in position]
        if all(rough) or (any(close) and any(s for *_, s in angles) and position[0] > 31):
            return "degrees and minutes"
        if (words := _WORD.findall(text.lower())) and _geohash(lat[row], lon[row]) in {w[:5] for w in words}:
            return "a geohash"
    return None


def _geohash(lat: float, lon: float) -> str:
    """The first five characters, which name a cell about 5 km wide."""
    across = f"{min(int((lon + 180) / 360 * 2**13), 2**13 - 1):013b}"
    up = f"{min(int((lat + 90) / 180 * 2**12), 2**12 - 1):012b}"
    bits = "".join(a + b for a, b in zip(across, up, strict=False)) + across[-1]
    return "".join(_GEOHASH[int(bits[i : i + 5], 2)] for i in range(0, 25, 5))


@lru_cache(maxsize=1 << 17)
def _geohash_latitude(word: str) -> float | None:
    """The middle of the cell that five characters name. Its edges are 0.022 degrees away."""
    if word.strip(_GEOHASH):
        return None
    bits = "".join(f"{_GEOHASH.index(letter):05b}" for letter in word)
    return (int(bits[1::2], 2) + 0.5) / 2**12 * 180 - 90


def _readings(numbers: Any) -> Iterator[Any]:
    """The degrees that the numbers could stand for."""
    whole = numbers == np.floor(numbers)
    yield np.where(whole, np.nan, numbers)
    yield np.where(whole, np.nan, 360 - numbers)
    yield np.where(abs(numbers - numbers.round(3)) < 1e-9, np.nan, np.degrees(numbers))
    for scale in (*(10**power for power in range(2, 10)), 3600, 3_600_000):
        yield np.where(numbers < 1000, np.nan, numbers / scale)
    yield np.where(whole, np.nan, numbers // 100 + numbers % 100 / 60)
    for packed in (numbers, numbers / 100, (numbers * 10_000).round(4)):
        yield packed // 10_000 + packed // 100 % 100 / 60 + packed % 100 / 3600


def _repeats(rows: Any, numbers: Any, axes: Sequence[Any]) -> bool:
    """`rows` are in rising order."""
    if not len(rows):
        return False
    filled, ordered = _count(rows), [np.sort(axis) for axis in axes]
    places, distinct = pd.factorize(numbers.clip(max=1e18))
    for degrees in _readings(distinct):
        for axis, its_order in zip(axes, ordered, strict=True):
            # Nothing beyond the axis's range can match, and most readings lie wholly there.
            within = (degrees > its_order[0] - 2 * ROUGH) & (degrees < np.fmax.reduce(axis) + 2 * ROUGH)
            if within.any():
                at = np.flatnonzero(within[places])
                if _matches(rows[at], degrees[places[at]], axis[rows[at]], its_order, filled):
                    return True
    for axis in axes:
        same = rows[abs(numbers - axis[rows]) < 1e-9]
        own = axis[same]
        if (abs(own - own.round(3)) > 1e-6).any() or ((own % 1 != 0).any() and _count(same) * 2 >= filled):
            return True
    return False


def _matches(rows: Any, degrees: Any, own: Any, ordered: Any, filled: int) -> bool:
    """Whether most of the `filled` rows match their `own` coordinate roughly, or too many do closely."""
    gaps = abs(degrees - own)
    if _count(rows[(gaps < ROUGH) & (degrees > 1)]) * 2 > filled:
        return True
    precise = abs(own - own.round(2)) > CLOSE
    if not (hits := int(((gaps < CLOSE) & precise & (degrees > 1)).sum())):
        return False
    plausible = np.sort(degrees[(degrees > ordered[0] - CLOSE) & (degrees < ordered[-1] + CLOSE)])
    pairs = (ordered.searchsorted(plausible + CLOSE) - ordered.searchsorted(plausible - CLOSE)).sum()
    spread = max(ordered[-1] - ordered[0], ROUGH)
    chance = max(pairs - hits, 0) / len(ordered) + len(plausible) * 2 * CLOSE / spread
    return bool(hits > chance and hits * math.log(hits / chance) - hits + chance > SURPRISE)


def _count(rows: Any) -> int:
    """How many different rows there are, of some in rising order."""
    return int(np.count_nonzero(np.diff(rows, prepend=-1)))
