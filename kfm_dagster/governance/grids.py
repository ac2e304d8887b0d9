"""Finds columns that place their rows on a map grid or in the public land survey, for the `locations` gate.

Nothing says which grid it is, so these positions are found but never placed.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, permutations
from typing import Any

import numpy as np

from kfm_dagster.governance.hints import Hint

# Metres or feet on the grids in use. Smaller whole numbers are too common to judge.
_LEAST, _MOST = 1e4, 4e7
# With fewer distinct rows than this, the spread of the numbers says nothing.
_ENOUGH = 6
_SAMPLE = 5000
_FILLERS = [0, *(sign * (10**digits - 1) for digits in range(3, 10) for sign in (1, -1)), -32768]


@dataclass(frozen=True, eq=False)
class Column:
    """`label` is what a message calls it, and `at` its place among its neighbours. `texts` are distinct."""

    label: str
    hint: Hint
    at: int
    numbers: Any
    texts: Sequence[str] = ()

    @cached_property
    def lengths(self) -> Any:
        return _without_fillers(self.numbers)

    @cached_property
    def known(self) -> Any:
        return self.lengths[np.isfinite(self.lengths)]

    @cached_property
    def large(self) -> Any:
        """Near a grid's origin a coordinate is small, and only a sign or a fraction marks it."""
        sizes, marked = abs(self.lengths), (self.lengths < 0) | (self.lengths % 1 != 0)
        return (sizes >= np.where(marked, 360, _LEAST)) & (sizes <= _MOST)

    @cached_property
    def could_be_axis(self) -> bool:
        """Whether it has large numbers that are not round amounts, dates or serial numbers."""
        large = self.lengths[self.large]
        if not len(large) or len(large) * 4 < len(self.known) or _mostly(large % 1000 == 0):
            return False
        distinct = np.unique(large)
        if _mostly(large % 1 != 0):
            return True
        serial = len(distinct) > max(2, 0.9 * len(large)) and _mostly(np.diff(distinct) == 1)
        return not (serial or _are_dates(large))


def _without_fillers(numbers: Any) -> Any:
    """The numbers, with NaN for those such as -9999 that stand for a missing value."""
    return np.where(np.isin(numbers, _FILLERS) | ~(abs(numbers) < 1e20), np.nan, numbers)


def on_grids(columns: Sequence[Column]) -> Iterator[tuple[str, str]]:
    """The labels of columns that hold such a position, and what it is."""
    for column in columns:
        if column.hint.grid and (abs(column.known) > 100).any():
            yield column.label, "projected coordinates"
    for x, y in permutations([each for each in columns if each.hint.plane], 2):
        if (x.hint.plane, y.hint.plane) in (("x", "y"), ("e", "n")) and _are_named_axes(x, y):
            yield both(x, y), "projected coordinates"
    for a, b in combinations([each for each in columns if each.could_be_axis], 2):
        if _are_axes(a, b):
            yield both(a, b), "projected coordinates"
    townships = [each for each in columns if _is_survey(each, "township", "ns")]
    ranges = [each for each in columns if _is_survey(each, "range", "ew")] if townships else []
    sections = any(_is_survey(each, "section", "") for each in columns) if ranges else False
    for township in townships:
        for range_ in ranges:
            # A `t` and an `r` alone could be anything.
            if township is not range_ and (sections or (_is_plain(township) and _is_plain(range_))):
                yield both(township, range_), "a township and range"


def both(a: Column, b: Column) -> str:
    """What a message calls two columns."""
    return " and ".join(dict.fromkeys(each.label for each in sorted((a, b), key=lambda each: each.at)))


def _mostly(matches: Any) -> bool:
    return bool(matches.sum() * 2 > len(matches))


def _are_dates(numbers: Any) -> bool:
    """Whether nearly all read as 195004 or 19500428."""
    months = np.where(numbers > 1e7, numbers // 100, numbers)
    days = np.where(numbers > 1e7, numbers % 100, 1)
    dated = (abs(months - 195_000) < 15_000) & (months % 100 >= 1) & (months % 100 <= 12) & (days <= 31)
    return bool(dated.mean() > 0.9)


def _are_named_axes(x: Column, y: Column) -> bool:
    """One row is enough. Near a grid's origin, one of the two numbers is small."""
    if x.hint.amount or y.hint.amount:
        return False
    sizes = abs(np.column_stack([x.lengths, y.lengths]))
    least, most = sizes.min(axis=1), sizes.max(axis=1)
    metres = ((least >= _LEAST) | ((least > 360) & (most >= 1e5))) & (most <= _MOST)
    utm_in_kilometres = (abs(x.lengths - 500) < 400) & (abs(y.lengths - 5000) < 3000) & (x.lengths % 1 != 0)
    return bool(metres.any() or utm_in_kilometres.sum() > 0.8 * len(x.known))


def _are_axes(a: Column, b: Column) -> bool:
    pairs = np.column_stack([a.lengths, b.lengths])[a.large & b.large]
    pairs = np.unique(pairs[:: len(pairs) // _SAMPLE + 1], axis=0)
    if not len(pairs) or _mostly(pairs[:, 0] == pairs[:, 1]):
        return False
    low, middle, high = np.quantile(pairs, [0.1, 0.5, 0.9], axis=0, method="nearest")
    sizes, spreads = abs(middle), high - low
    amounts, beside = a.hint.amount or b.hint.amount, abs(a.at - b.at) <= 1
    like_utm = 1e5 < middle.min() < 9e5 and 1e6 < middle.max() < 1e7
    precise = _mostly((pairs % 1 != 0).all(axis=1))
    if sizes.max() < 1e5 or (sizes.min() < _LEAST and not precise and low.min() > 0):
        return False
    if len(pairs) < _ENOUGH:
        return bool(not amounts and (like_utm or beside))
    far_from_origin = sizes.max() > 1e6 and spreads.max() < sizes.max() / 4
    if like_utm and far_from_origin and not amounts:
        return True
    # A place has one x and one y, and a region is not a hundred times as long as it is wide.
    distinct = [len(np.unique(axis)) for axis in pairs.T]
    if min(distinct) ** 2 < len(pairs) or spreads.max() > 100 * spreads.min():
        return False
    # Amounts start near zero and have a long tail.
    if ((low > 0) & (low < high / 4) & (high - middle > 3 * (middle - low))).any():
        return False
    if not amounts:
        return bool(beside or far_from_origin or like_utm or precise)
    ranks = pairs.argsort(axis=0).argsort(axis=0)
    in_step = abs(np.corrcoef(ranks[:, 0], ranks[:, 1]).min()) > 0.8
    return bool(far_from_origin and not in_step and spreads.max() < 10 * spreads.min())


def _is_survey(column: Column, part: str, sides: str) -> bool:
    """Whether it holds townships, ranges or sections: as `12S` under any name, or as 12 under their own."""
    if sides and column.texts:
        pattern = re.compile(rf"(?i:{part[0]}\.? ?\d{{1,3}} ?[{sides}]\.?)|\d\d? ?[{sides.upper()}]")
        if sum(bool(pattern.fullmatch(text.strip())) for text in column.texts) * 2 >= len(column.texts):
            return True
    known = column.known
    most = 200 if sides else 36
    return column.hint.survey == part and _mostly((known % 1 == 0) & (known >= 1) & (known <= most))


def _is_plain(column: Column) -> bool:
    return not len(column.known) or not column.hint.survey or max(map(len, column.hint.stem)) > 1
