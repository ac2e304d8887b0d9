"""The ways of writing a position as text that the `locations` gate knows."""

import re
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

ANGLE = re.compile(
    r"(?<![\d.])(?:(?P<packed>\d{6,7}(?:\.\d+)?)(?=[NSEW])"
    r"|(?P<sign>[-\u2212])?(?:"
    r"(?P<d>\d{1,3})(?:\s?[°º˚]\s?|[ :-](?=\d\d?[ :-][\d.]{1,9} ?[NSEW]\b))"
    r"(?P<m>\d\d?(?:\.\d+)?)['\u2032\u2019 :-]{0,2}(?P<s>\d\d?(?:\.\d+)?)?"
    r"|(?P<decimal>\d{1,3}\.\d+)))"
    r"[°\"\u2033' ]{0,3}(?P<side>[NSEW](?![A-Za-z]))?"
)
WKT = re.compile(r"(?i)(?:multi)?(?:point|linestring|polygon) ?[zm]{0,2} ?\([( ]*-?[\d.]+ [-\d.,e ()]+\)")
WKB = re.compile(r"\b(?:010[1-7]0000[028A]0|000000000[1-7])[0-9A-Fa-f]{32,}")
CELL = re.compile(r"(?i)\b8[0-9a-f]{14}\b")

_UNIT = r"(?: ?(?:m|ft|ftus|usft|feet|met(?:er|re)s?)\.?)?"
_GROUPED = r"\d{1,3}(?:[, '\u00a0\u202f]\d{3}){1,2}(?:\.\d+)?"
_DOTTED = r"\d{1,3}\.\d{3}(?:\.\d{3}(?:,\d+)?|,\d+)"
_LENGTH = re.compile(
    rf"(?i)(?:\d\d?[c-x] |[enxy][ :=]{{0,2}})?(?P<sign>[-\u2212+])?"
    rf"(?:(?P<grouped>{_GROUPED})|(?P<dotted>{_DOTTED})"
    rf"|(?P<plain>\d{{1,9}}(?:[.,]\d+)?(?:e\+?\d\d?)?)){_UNIT} ?[en]?"
)
_LARGE = r"-?(?:\d{5,8}|\d{1,3}(?:,\d{3}){1,2})(?:\.\d+)?"
_TWO = re.compile(rf"(?i)[(\[]? ?({_LARGE}){_UNIT} ?[en]?(?:[,;/|] ?| )({_LARGE}){_UNIT} ?[en]?[)\]]?")

_EASTING, _NORTHING = r"0?[1-8]\d\d,?\d{3}(?:\.\d+)?", r"[1-9],?\d{3},?\d{3}(?:\.\d+)?"
_TOWNSHIP = r"\d{1,3}\.? ?(?:[ns]|north|south)"
_RANGE = r"\d{1,3}\.? ?(?:[ew]|east|west)(?![a-z])"
_PART = r"(?:[ns][ew]|[nsew])(?: ?(?:1?/[24]|[¼½24]))?"
_UNPLACED = {
    "a grid reference": re.compile(
        rf"(?i)(?<![\d.,$])(?:\d\d?[c-x][ ,]{{0,2}}{_EASTING}{_UNIT} ?e?[ ,;/]{{1,3}}{_NORTHING}"
        rf"|(?!\d{{3}},?000\b){_EASTING}{_UNIT} ?e?(?:[,;/] ?| ){_NORTHING}"
        rf"|(?!\d,?\d{{3}},?000\b){_NORTHING}{_UNIT} ?n?(?:[,;/] ?| ){_EASTING})(?!,?\d)"
        rf"|(?<![\d.]){_LARGE}{_UNIT} ?(?:e[ ,;/]{{1,3}}{_LARGE}{_UNIT} ?n"
        rf"|n[ ,;/]{{1,3}}{_LARGE}{_UNIT} ?e)\b"
        rf"|\b(?:[enxy]|easting|northing)[\"' :=]{{0,4}}{_LARGE}{_UNIT}[ ,;/&\"']{{1,4}}"
        rf"(?:[enxy]|easting|northing)[\"' :=]{{0,4}}{_LARGE}"
        r"|\b(?:easting|northing|utm)[ :=]{1,3}\d{3},?\d{3}"
        r"|(?-i:\b\d\d?[C-X] ?[A-HJ-NP-Z][A-HJ-NP-V] ?(?:\d{3} ?\d{3}|\d{4} ?\d{4}|\d{5} ?\d{5})\b"
        r"|\b[2-9CFGHJMPQRVWX]{8}\+[2-9CFGHJMPQRVWX]{2,3}\b)"
    ),
    "a township and range": re.compile(
        rf"(?i)(?<![a-z])(?:t|twp|twn|township)[ .:]{{0,2}}(?:{_TOWNSHIP}|\d\d?)[ .,;/-]{{0,3}}"
        rf"(?:r|rge|rng|range)[ .:]{{0,2}}\d{{1,3}}\.? ?(?:[ew]|east|west)(?:(?![a-z])|(?=s(?:ec)?\.? ?\d))"
        rf"|(?<![\w.:])(?:\d\d?[ ,/-]{{1,2}}\d\d?[ns][ ,/-]{{0,2}}\d\d?[ew]\b"
        rf"|\d\d?[ns][ ,/-]{{0,2}}\d\d?[ew][ ,/-]{{0,2}}(?:s|sec\.? ?|section )?\d\d?(?![\d.:]\d|\d)"
        rf"|(?:[0-2]?\d|3[0-6])-\d\d?-\d\d?[ew]\b)"
        rf"|\b(?:sec|section|{_PART})[ .,]{{1,2}}\d\d?[ ,-]{{1,2}}t?\d\d?[ns]?[ ,-]{{1,2}}r?{_RANGE}"
        r"|\br[ .]{0,2}\d\d? ?[ew][ .,;/-]{0,3}t[ .]{0,2}\d\d? ?[ns]\b|^\d\d?[ns][ -]?\d\d?[ew]$"
        # The Bureau of Land Management's identifier: state, meridian, township and range.
        r"|\b[a-z]{2}\d{6}[ns]\d{4}[ew]"
        r"|\bsec(?:tion)?[ .]{0,2}\d\d?[ ,]{1,2}(?:t|twp|township)[ .]{0,2}\d\d?[ ,]{1,2}"
        r"(?:r|rge|rng|range)[ .]{0,2}\d"
    ),
}
# A band is a position only if it is narrow: in degrees, or in metres or feet.
_NARROW_DEGREES, _NARROW_LENGTH = 0.02, 2000


def unplaced(text: str) -> str | None:
    """The notation of a position in the text that cannot be turned into degrees."""
    return next((what for what, pattern in _UNPLACED.items() if pattern.search(text)), None)


def angle(found: re.Match[str]) -> float:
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


def as_degrees(cell: Any) -> float:
    if not isinstance(cell, str):
        return _number(cell)
    found = ANGLE.fullmatch(cell.strip().removeprefix("+").replace(",", "."))
    return angle(found) if found else np.nan


def as_length(cell: Any) -> float:
    """A cell's number, which may be written as `676,038` or `676038 m`."""
    if not isinstance(cell, str):
        return _number(cell)
    if not (found := _LENGTH.fullmatch(cell.strip())):
        return np.nan
    if found["grouped"]:
        digits = re.sub(r"[^\d.]", "", found["grouped"])
    else:
        digits = found["plain"] or found["dotted"].replace(".", "")
    return float(digits.replace(",", ".")) * (-1 if found["sign"] in ("-", "\u2212") else 1)


def as_two_lengths(cell: Any) -> tuple[float, float]:
    found = _TWO.fullmatch(cell.strip()) if isinstance(cell, str) else None
    return (as_length(found[1]), as_length(found[2])) if found else (np.nan, np.nan)


def _number(cell: Any) -> float:
    if isinstance(cell, pd.Interval) and isinstance(cell.left, Real) and np.isfinite(cell.length):
        narrow = _NARROW_LENGTH if abs(cell.mid) > 1e4 else _NARROW_DEGREES
        return float(cell.mid) if cell.length <= narrow else np.nan
    if isinstance(cell, Real | Decimal) and not isinstance(cell, bool):
        # Python's own numbers can be too large for a float.
        with suppress(OverflowError, ValueError):
            return float(cell)
    return np.nan
