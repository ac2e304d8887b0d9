"""Listings as the documents of a static STAC catalogue. Every link is relative."""

from collections.abc import Iterable, Sequence
from typing import Any

import pystac

from kfm_dagster.model.names import path_segment
from kfm_dagster.model.records import Operation, Slot
from kfm_dagster.provenance.listing import (
    DESCRIPTION,
    TITLE,
    Box,
    Listing,
    collection_key,
    corners,
    halves,
    item_in_collection,
    item_key,
    latest_about,
    spdx_id,
    spdx_ids,
    union,
)

Json = dict[str, Any]

_EXTENSIONS = [
    f"https://stac-extensions.github.io/{name}/schema.json"
    for name in ("file/v2.1.0", "version/v1.2.0", "processing/v1.2.0")
]
# A multihash starts with the function's code, here SHA-256, and the digest's length.
_MULTIHASH = "1220"
_WORLD = (-180.0, -90.0, 180.0, 90.0)
_ITEM = "application/geo+json"


def catalog(datasets: Iterable[str]) -> Json:
    children = [_link("child", "./" + collection_key(name).removeprefix("stac/")) for name in datasets]
    return _document(pystac.Catalog("public", DESCRIPTION, TITLE), _link("root", "./catalog.json"), *children)


def collection(listings: Sequence[Listing], publisher: str | None) -> Json:
    dataset, about = listings[0].slot.dataset, latest_about(listings)
    extent = union(each.extent for each in listings)
    parties = {"Steward": about.steward, "Publisher": about.publisher or publisher}
    made = pystac.Collection(
        id=path_segment(dataset),
        title=dataset,
        description=about.description or dataset,
        license=spdx_id(about.license) or "other",
        extra_fields={"kfm:license": about.license},
        keywords=list(about.keywords),
        providers=[pystac.Provider(name, description=role) for role, name in parties.items() if name],
        extent=pystac.Extent(
            pystac.SpatialExtent([list(extent.box or _WORLD)]),
            pystac.TemporalExtent([list(extent.period or (None, None))]),
        ),
    )
    return _document(
        made,
        *(_link(relation, "../catalog.json") for relation in ("root", "parent")),
        *_licenses(about.license),
        *(_link("item", f"./{item_in_collection(each.slot)}", _ITEM) for each in listings),
    )


def item(listing: Listing, operation: Operation, derived_from: Iterable[Slot]) -> Json:
    slot, box, period = listing.slot, listing.extent.box, listing.extent.period
    published = pystac.utils.datetime_to_str(listing.at)
    data = pystac.Asset(
        f"../../../{listing.public_key}",
        media_type=listing.media_type,
        roles=["data"],
        extra_fields={
            "file:checksum": _MULTIHASH + listing.sha256.removeprefix("sha256:"),
            "file:size": listing.size,
        },
    )
    made = pystac.Item(
        id=".".join(path_segment(part) for part in (slot.dataset, slot.partition) if part),
        geometry=_geometry(box) if box else None,
        bbox=list(box) if box else None,
        datetime=None if period else listing.at,
        start_datetime=period[0] if period else None,
        end_datetime=period[1] if period else None,
        stac_extensions=list(_EXTENSIONS),
        collection=path_segment(slot.dataset),
        assets={"data": data},
        properties={
            "title": str(slot),
            "license": spdx_id(listing.about.license) or "other",
            "updated": published,
            "version": str(listing.sequence),
            "processing:datetime": pystac.utils.datetime_to_str(operation.at),
            "processing:version": operation.recipe.dataset_version,
            "processing:software": dict(operation.tools),
            "kfm:checksum": listing.checksum,
            "kfm:license": listing.about.license,
            "kfm:sovereign": bool(listing.sovereignty),
            "kfm:sovereignty": list(listing.sovereignty),
        },
    )
    return _document(
        made,
        _link("root", "../../catalog.json"),
        *(_link(relation, "../collection.json") for relation in ("parent", "collection")),
        *_licenses(listing.about.license),
        *(
            _link("derived_from", "../../" + item_key(each).removeprefix("stac/"), _ITEM)
            for each in derived_from
        ),
    )


def _licenses(license: str | None) -> list[Json]:
    """STAC's schema has no room for an expression, and `other` with no link grants no right."""
    return [
        _link("license", f"https://spdx.org/licenses/{each}.html", "text/html") | {"title": license}
        for each in ([] if spdx_id(license) else spdx_ids(license))
    ]


def _geometry(box: Box) -> Json:
    west, south, east, north = box
    if west > east:
        parts = [_geometry(each) for each in halves(box)]
        return {"type": f"Multi{parts[0]['type']}", "coordinates": [each["coordinates"] for each in parts]}
    if (west, south) == (east, north):
        return {"type": "Point", "coordinates": [west, south]}
    if west == east or south == north:
        return {"type": "LineString", "coordinates": [[west, south], [east, north]]}
    return {"type": "Polygon", "coordinates": [corners(box)]}


def _link(relation: str, href: str, media_type: str = "application/json") -> Json:
    return {"rel": relation, "href": href, "type": media_type}


def _document(made: pystac.STACObject, *links: Json) -> Json:
    # The links are ours, because pystac's own need the whole catalogue in memory at a fixed address.
    return made.to_dict(include_self_link=False, transform_hrefs=False) | {"links": list(links)}
