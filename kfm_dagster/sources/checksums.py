"""Comparing a file with the checksums that its envelope gives."""

import base64
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from blake3 import blake3

from kfm_dagster.model.errors import SourceError
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Revision
from kfm_dagster.sources.base import Stage, Staged
from kfm_dagster.sources.web import shown

# By the length of their digests, in bytes.
_ALGORITHMS = {"md5": 16, "sha1": 20, "sha256": 32, "blake3": 32, "sha384": 48, "sha512": 64}
_MULTIHASH = re.compile(r"\A(d50110|1114|1220|1e20|1340)(?=.)")


def given(revision: Revision) -> list[str]:
    """Senders give one text, a list, or an object by file or by algorithm."""
    return list(_texts(revision.envelope.provenance.get("source_checksums"))) if revision.envelope else []


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)
    elif value is not None and str(value).strip():
        yield str(value).strip()


def _digests(text: str) -> Iterator[bytes]:
    """Each digest that the text may spell, in hexadecimal or Base64. Its length tells the algorithm."""
    for digits in re.findall(r"\b[0-9a-f]{32,}\b", text.lower()):
        spellings = {digits, _MULTIHASH.sub("", digits)}
        yield from (bytes.fromhex(each) for each in spellings if not len(each) % 2)
    for letters in re.findall(r"[A-Za-z0-9+/]{22,}", text):
        if len(letters) % 4 != 1:
            yield base64.b64decode(letters + "==")


def comparing(stage: Stage[Staged], revision: Revision) -> Stage[Staged]:
    """The same stage, which fails at the end of a file that has none of the envelope's checksums."""
    texts = given(revision)
    expected = {each for text in texts for each in _digests(text)}
    named = re.sub("[-_]", "", " ".join(texts).lower())
    names = [name for name, size in _ALGORITHMS.items() if size in map(len, expected)] or ["sha256"]

    def compared(chunks: Iterable[bytes]) -> Iterator[bytes]:
        hashers = {
            name: blake3() if name == "blake3" else hashlib.new(name, usedforsecurity=False) for name in names
        }
        for chunk in chunks:
            for each in hashers.values():
                each.update(chunk)
            yield chunk
        if expected.isdisjoint(each.digest() for each in hashers.values()):
            told = [name for name in names if name in named] or names
            found = ", ".join(f"{name}:{hashers[name].hexdigest()}" for name in told)
            raise SourceError(
                f"{revision.slot} was not built: {shown(revision.uri)} has the checksum {found}, but its "
                f"envelope gives {listed([each[:200] for each in texts])}. Deliver the right file, or send a "
                f"greater version with its checksum, in one of {', '.join(_ALGORITHMS)}."
            )

    return lambda chunks, name: stage(compared(chunks), name)
