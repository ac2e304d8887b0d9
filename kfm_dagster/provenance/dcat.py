"""Listings as DCAT, in Turtle: a dataset for each of ours, and a distribution for each public head.

A dataset's file is written at each of its publications, so it is put together as text, in a small part
of the time that rdflib's serializer takes. Users' text enters only through `_text` and `quote`.
"""

import json
from collections.abc import Mapping, Sequence
from email.utils import parseaddr
from urllib.parse import quote

from kfm_dagster.model.names import path_segment
from kfm_dagster.provenance.listing import (
    DCAT_KEY,
    DESCRIPTION,
    MOST_INLINE,
    TITLE,
    Extent,
    Listing,
    corners,
    distributions_key,
    halves,
    latest_about,
    spdx_id,
    union,
)

_PREFIXES = {
    "dcat": "http://www.w3.org/ns/dcat#",
    "dcterms": "http://purl.org/dc/terms/",
    "foaf": "http://xmlns.com/foaf/0.1/",
    "gsp": "http://www.opengis.net/ont/geosparql#",
    "org": "http://www.w3.org/ns/org#",
    "rdfs": "http://www.w3.org/2000/01/rdf-schema#",
    "skos": "http://www.w3.org/2004/02/skos/core#",
    "spdx": "http://spdx.org/rdf/terms#",
    "vcard": "http://www.w3.org/2006/vcard/ns#",
    "xsd": "http://www.w3.org/2001/XMLSchema#",
}
# A JSON string is also a Turtle string.
_text = json.JSONEncoder(ensure_ascii=False).encode
_HEADER = "".join(f"@prefix {prefix}: <{iri}> .\n" for prefix, iri in _PREFIXES.items())


def catalog(publishers: Mapping[str, str | None], publisher: str | None, contact: str | None) -> str:
    """The start of `dcat.ttl`. `publishers` has each dataset's."""
    named = sorted({each for each in publishers.values() if each})
    own = publisher or (named[0] if len(named) == 1 else None)
    subject = _subject(
        "<#catalog> a dcat:Catalog",
        f"dcterms:title {_text(TITLE)}",
        f"dcterms:description {_text(DESCRIPTION)}",
        own and f"dcterms:publisher {_iri('publisher', own)}",
        _contact(contact),
        *(f"dcat:dataset {_iri('dataset', name)}" for name in publishers),
    )
    organizations = (_organization(each) for each in dict.fromkeys([own, *named]) if each)
    return "\n".join([_HEADER, subject, *organizations])


def dataset(listings: Sequence[Listing], publisher: str | None, contact: str | None) -> str:
    """A dataset's part of `dcat.ttl`: with its distributions, or with a link to the file that has them."""
    name, about = listings[0].slot.dataset, latest_about(listings)
    inline = listings if len(listings) <= MOST_INLINE else ()
    subject = _subject(
        f"{_iri('dataset', name)} a dcat:Dataset",
        f"dcterms:identifier {_text(name)}",
        f"dcterms:title {_text(name)}",
        f"dcterms:description {_text(about.description or name)}",
        f'dcterms:modified "{max(each.at for each in listings).isoformat()}"^^xsd:dateTime',
        publisher and f"dcterms:publisher {_iri('publisher', publisher)}",
        _contact(about.contact or contact),
        *(f"dcat:keyword {_text(each)}" for each in about.keywords),
        *_coverage(union(each.extent for each in listings)),
        *(map(_link, inline) if inline else [f"rdfs:seeAlso <{distributions_key(name)}>"]),
    )
    return "\n".join([subject, *map(_distribution, inline)])


def distributions(listings: Sequence[Listing]) -> str | None:
    """A dataset's own file, if it needs one."""
    if len(listings) <= MOST_INLINE:
        return None
    name = _iri("dataset", listings[0].slot.dataset).replace("<", f"<{DCAT_KEY}")
    subject = _subject(f"{name} a dcat:Dataset", *map(_link, listings))
    return "\n".join([_HEADER, subject, *map(_distribution, listings)])


def _link(listing: Listing) -> str:
    return f"dcat:distribution <{listing.public_key}#distribution>"


def _distribution(listing: Listing) -> str:
    digest = listing.sha256.removeprefix("sha256:")
    return _subject(
        f"<{listing.public_key}#distribution> a dcat:Distribution",
        f"dcterms:title {_text(str(listing.slot))}",
        f'dcterms:modified "{listing.at.isoformat()}"^^xsd:dateTime',
        _license(listing.about.license),
        f"dcat:accessURL <{listing.public_key}>",
        f"dcat:downloadURL <{listing.public_key}>",
        f"dcat:mediaType <https://www.iana.org/assignments/media-types/{listing.media_type}>",
        f'dcat:byteSize "{listing.size}"^^xsd:nonNegativeInteger',
        "spdx:checksum [ a spdx:Checksum ; spdx:algorithm spdx:checksumAlgorithm_sha256 ; "
        f'spdx:checksumValue "{digest}"^^xsd:hexBinary ]',
    )


def _organization(name: str) -> str:
    return _subject(
        f"{_iri('publisher', name)} a org:Organization",
        f"foaf:name {_text(name)}",
        f"skos:prefLabel {_text(name)}",
    )


def _contact(contact: str | None) -> str | None:
    if not contact:
        return None
    name, address = parseaddr(contact)
    if "@" not in address:
        # DCAT-US asks every vcard:Kind for an email address.
        return f"dcat:contactPoint [ vcard:fn {_text(contact)} ]"
    mail = f"<mailto:{quote(address, safe='@+')}>"
    return f"dcat:contactPoint [ a vcard:Kind ; vcard:fn {_text(name or address)} ; vcard:hasEmail {mail} ]"


def _license(license: str | None) -> str | None:
    if known := spdx_id(license):
        return f"dcterms:license <https://spdx.org/licenses/{known}>"
    return license and f"dcterms:license [ a dcterms:LicenseDocument ; rdfs:label {_text(license)} ]"


def _coverage(extent: Extent) -> list[str]:
    found = []
    if extent.box:
        rings = [", ".join(f"{x} {y}" for x, y in corners(each)) for each in halves(extent.box)]
        polygons = ", ".join(f"(({ring}))" for ring in rings)
        shape = f"MULTIPOLYGON({polygons})" if len(rings) > 1 else f"POLYGON{polygons}"
        found.append(f'dcterms:spatial [ a dcterms:Location ; dcat:bbox "{shape}"^^gsp:wktLiteral ]')
    if extent.period:
        start, end = (f'"{each.isoformat()}"^^xsd:dateTime' for each in extent.period)
        found.append(
            f"dcterms:temporal [ a dcterms:PeriodOfTime ; dcat:startDate {start} ; dcat:endDate {end} ]"
        )
    return found


def _iri(kind: str, name: str) -> str:
    return f"<#{kind}-{path_segment(name)}>"


def _subject(*statements: str | None) -> str:
    return " ;\n    ".join(filter(None, statements)) + " .\n"
