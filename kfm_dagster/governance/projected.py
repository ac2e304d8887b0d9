"""Tells whether numbers in a kept column are their rows' positions in metres or feet, for the mask.

There are two tests. One projects the rows on the grids that are in use where they lie, and needs only one
row. The other fits the numbers to the positions, and needs no list of grids.
"""

import math
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np

from kfm_dagster.governance.distinct import distinct_rows
from kfm_dagster.model.extras import require

# In a grid's own units. The first allows for another datum, the second for rounding to thousands.
CLOSE, ROUGH = 150, 650
_LEAST, _MOST = 5e3, 4e7
_SAMPLE, _ANCHORS = 60, 4
_FIT_SAMPLE, _TRIALS = 400, 100


def is_on_known_grid(rows: Any, numbers: Any, lat: Any, lon: Any) -> bool:
    """`numbers` are unsigned, and each belongs to one of `rows`, which index `lat` and `lon`."""
    large = (numbers >= np.where(numbers % 1 != 0, 360, _LEAST)) & (numbers <= _MOST)
    found = _distinct(lat[rows[large]], lon[rows[large]], numbers[large])
    if not len(found):
        return False
    lat, lon, numbers = _spaced(found, _SAMPLE).T
    place = np.unique(np.column_stack([lat, lon]), axis=0, return_inverse=True)[1].ravel()
    count = place.max() + 1
    anchors = _spaced(np.column_stack([lat, lon]), _ANCHORS).round(1)
    for grid in sorted({grid for anchor in anchors for grid in _grids_near(*anchor)}):
        if (project := _projection(*grid)) is None:
            continue
        for axis in project(lon, lat):
            gaps = abs(abs(axis) - numbers)
            close, rough = (
                min(len(set(place[gaps < gap])), len(set(numbers[gaps < gap]))) for gap in (CLOSE, ROUGH)
            )
            # A table may use several zones, so a share of its rows is enough.
            if (close >= 3 and close * 5 >= count) or (rough >= 3 and rough * 2 > count):
                return True
            # Among so many grids one number often comes close, so alone it must be all but exact.
            if (close >= 2 and close * 2 >= count) or (count <= 2 and (gaps < _alone(numbers)).any()):
                return True
    return False


def _alone(numbers: Any) -> Any:
    return np.where(numbers < 1e5, 2, 60)


def _distinct(*columns: Any) -> Any:
    rows = distinct_rows(*columns)
    return np.column_stack([each[rows] for each in columns])


def _spaced(rows: Any, count: int) -> Any:
    return rows[np.unique(np.linspace(0, len(rows) - 1, count).round().astype(int))]


@cache
def _catalogue() -> tuple[list[tuple[str, str]], Any]:
    """EPSG's projected systems and Esri's for the United States, and where they are used."""
    known = require("pyproj.database", "geo").query_crs_info(pj_types=["PROJECTED_CRS"])
    used = [
        each
        for each in known
        if each.area_of_use and (each.auth_name == "EPSG" or each.name.startswith("USA_Contiguous"))
    ]
    boxes = np.array([each.area_of_use.bounds for each in used])
    return [(each.auth_name, each.code) for each in used], boxes


def _grids_near(lat: float, lon: float) -> list[tuple[str, str]]:
    """People use a zone well beyond its edge, to keep a whole state in one."""
    names, boxes = _catalogue()
    west, south, east, north = boxes.T
    width = np.where(east > west, east - west, east - west + 360)
    across, up = np.minimum(width / 2, 3), np.minimum(2 * (north - south), 2)
    near = ((lon - west + across) % 360 <= width + 2 * across) & (lat >= south - up) & (lat <= north + up)
    return [names[at] for at in np.flatnonzero(near)]


@lru_cache(maxsize=2048)
def _projection(authority: str, code: str) -> Any:
    pyproj = require("pyproj", "geo")
    # The register also lists families of grids, and methods that the library lacks.
    with suppress(pyproj.exceptions.ProjError):
        return pyproj.Proj(f"{authority}:{code}")
    return None


def follows_position(numbers: Any, lat: Any, lon: Any) -> bool:
    """Whether most of the numbers follow the position as a map's axis does. Odd rows are left out."""
    usable = abs(numbers) < 1e12
    if len(np.unique(numbers[usable])) < 6:
        return False
    found = _spaced(_distinct(lat[usable], lon[usable], numbers[usable]), _FIT_SAMPLE)
    y, x, numbers = (found - np.median(found, axis=0)).T
    flat = np.column_stack([y, x, np.ones(len(x))])
    if (fit := _fit(flat, numbers, 0.002, 6)) is not None and 3e4 < np.hypot(*fit[:2]) < 6e5:
        return True
    # In other units, only a fit that is all but exact tells a grid from, say, a slope of the land.
    return _fit(np.column_stack([flat, x * y, x * x, y * y]), numbers, 2e-5, 20) is not None


def _fit(terms: Any, numbers: Any, unexplained: float, least: int) -> Any:
    """The coefficients of the best fit to seven in ten rows, if they leave no more than `unexplained`."""
    count, width = terms.shape
    enough = max(math.ceil(0.7 * count), min(count, least + 4))
    if count < least:
        return None
    draw = np.random.default_rng(0)
    trials = draw.random((_TRIALS, count)).argsort(axis=1)[:, : width + 1]
    guesses = np.linalg.pinv(terms[trials]) @ numbers[trials][..., None]
    errors = abs(guesses[..., 0] @ terms.T - numbers)
    best = errors[np.sort(errors, axis=1)[:, enough - 1].argmin()].argsort()[:enough]
    terms, numbers = terms[best], numbers[best]
    if len(np.unique(numbers)) < least:
        return None
    fit = np.linalg.lstsq(terms, numbers, rcond=None)[0]
    left = ((terms @ fit - numbers) ** 2).sum()
    return fit if left < unexplained * ((numbers - numbers.mean()) ** 2).sum() else None
