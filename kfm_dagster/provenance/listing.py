"""What the catalogues say of a public head, and where they keep it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from itertools import accumulate

from kfm_dagster.model.names import path_segment
from kfm_dagster.model.records import About, Slot

TITLE = "Public datasets"
DESCRIPTION = "The datasets of this project that are declared public and have passed their gates."
CATALOG_KEY = "stac/catalog.json"
DCAT_KEY = "dcat.ttl"
# A dataset with more distributions than this has a DCAT file of its own.
MOST_INLINE = 10
# A box crosses the 180th meridian only to leave out this many degrees, so that the world's does not.
WIDE_GAP = 90

Box = tuple[float, float, float, float]


@dataclass(frozen=True, slots=True)
class Extent:
    """`box` is west, south, east and north, in degrees of WGS 84. `period` is in UTC.

    A box whose west lies east of its east crosses the 180th meridian.
    """

    box: Box | None = None
    period: tuple[datetime, datetime] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Listing:
    """A public head. `inputs` are all that it read, with their versions, so a listing itself is private.

    `changed_at` is the slot's last change when this was made, and `described_at` its last change that
    brought a publication or another `about`.
    """

    slot: Slot
    changed_at: float
    described_at: float
    sequence: int
    at: datetime
    key: str
    checksum: str
    sha256: str
    size: int
    media_type: str
    public_key: str
    about: About
    sovereignty: tuple[str, ...]
    extent: Extent
    inputs: tuple[tuple[Slot, str], ...]


def collection_key(dataset: str) -> str:
    return f"stac/{path_segment(dataset)}/collection.json"


def distributions_key(dataset: str) -> str:
    """It lies beside `dcat.ttl`, so that a relative link means the same in both."""
    return f"dcat-{path_segment(dataset)}.ttl"


def item_key(slot: Slot) -> str:
    return f"stac/{path_segment(slot.dataset)}/{item_in_collection(slot)}"


def item_in_collection(slot: Slot) -> str:
    return f"items/{path_segment(slot.partition) if slot.partition else '_'}.json"


def latest_about(listings: Sequence[Listing]) -> About:
    """A dataset's partitions may have run under different declarations. The latest speaks for it."""
    return max(listings, key=lambda each: each.described_at).about


def union(extents: Iterable[Extent]) -> Extent:
    found = list(extents)
    boxes = [each.box for each in found if each.box]
    periods = [each.period for each in found if each.period]
    period = (min(start for start, _ in periods), max(end for _, end in periods)) if periods else None
    return Extent(_around(boxes) if boxes else None, period)


def _around(boxes: Sequence[Box]) -> Box:
    parts = sorted(part for box in boxes for part in halves(box))
    reach = list(accumulate((part[2] for part in parts), max))
    west, east = parts[0][0], reach[-1]
    gaps = ((part[0] - before, part[0], before) for part, before in zip(parts[1:], reach, strict=False))
    width, after, before = max(gaps, default=(0, 0, 0))
    if width >= WIDE_GAP and width > 360 - (east - west):
        west, east = -180.0 if after == 180 else after, 180.0 if before == -180 else before
    return west, min(part[1] for part in parts), east, max(part[3] for part in parts)


def halves(box: Box) -> list[Box]:
    """The box, cut in two if it crosses the 180th meridian."""
    west, south, east, north = box
    return [box] if west <= east else [(west, south, 180.0, north), (-180.0, south, east, north)]


def corners(box: Box) -> list[list[float]]:
    """The box as a closed ring, anticlockwise."""
    west, south, east, north = box
    return [[west, south], [east, south], [east, north], [west, north], [west, south]]


def spdx_id(license: str | None) -> str | None:
    """The licence's id on the SPDX list. An expression or a licence of one's own has none."""
    found = _expression(license)
    return found if spdx_ids(license) == [found] else None


def spdx_ids(license: str | None) -> list[str]:
    """The licences and exceptions of the SPDX list that an expression names."""
    words = dict.fromkeys(re.findall(r"[\w.-]+", _expression(license)))
    return [each for each in words if not re.fullmatch(r"AND|OR|WITH|LicenseRef-.*", each)]


@cache
def _expression(license: str | None) -> str:
    from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

    try:
        return canonicalize_license_expression(license or "")
    except InvalidLicenseExpression:
        return ""
