"""What the catalogues say of a public head, and where they keep it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache

from kfm_dagster.model.names import path_segment
from kfm_dagster.model.records import About, Slot

TITLE = "Public datasets"
DESCRIPTION = "The datasets of this project that are declared public and have passed their gates."
CATALOG_KEY = "stac/catalog.json"
DCAT_KEY = "dcat.ttl"


@dataclass(frozen=True, slots=True)
class Extent:
    """`box` is west, south, east and north, in degrees of WGS 84. `period` is in UTC."""

    box: tuple[float, float, float, float] | None = None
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
    box = None
    if boxes:
        west, south, east, north = zip(*boxes, strict=True)
        box = (min(west), min(south), max(east), max(north))
    period = (min(start for start, _ in periods), max(end for _, end in periods)) if periods else None
    return Extent(box, period)


def corners(box: tuple[float, float, float, float]) -> list[list[float]]:
    """The box as a closed ring, anticlockwise."""
    west, south, east, north = box
    return [[west, south], [east, south], [east, north], [west, north], [west, south]]


@cache
def spdx_id(license: str | None) -> str | None:
    """The licence's id on the SPDX list. An expression or a licence of one's own has none."""
    from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

    try:
        found = canonicalize_license_expression(license or "")
    except InvalidLicenseExpression:
        return None
    return found if re.fullmatch(r"(?!LicenseRef-)[\w.-]+", found) else None
