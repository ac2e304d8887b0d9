"""A response's Content-Encoding, which is either part of the file or was added for the transfer."""

import zlib
from collections.abc import Iterator
from itertools import chain

from kfm_dagster.sources.base import CHUNK

# The endings of files that are themselves in each encoding.
_ENDINGS = {
    "gzip": (".gz", ".gzip", ".tgz", ".svgz"),
    "br": (".br",),
    "zstd": (".zst", ".zstd"),
    "compress": (".z",),
}
COMPRESSIONS = (*_ENDINGS, "deflate")
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WINDOW = 16 + zlib.MAX_WBITS


def is_named_for(encoding: str, name: str) -> bool:
    return name.lower().endswith(_ENDINGS.get(encoding, ()))


def gzip_file(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """A `.gz` file from a gzip response. The server may have labelled the file, or compressed it again."""
    seen: list[bytes] = []

    def kept() -> Iterator[bytes]:
        for chunk in chunks:
            seen.append(chunk)
            yield chunk

    start = b""
    for piece in gunzip(kept()):
        if len(start := start + piece) >= len(_GZIP_MAGIC):
            break
    whole = chain(seen, chunks)
    yield from gunzip(whole) if start.startswith(_GZIP_MAGIC) else whole


def gunzip(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Raises EOFError for a stream that is cut short, which urllib3's own decoder takes for whole."""
    member = None
    for chunk in chunks:
        # Zeroes may pad a member.
        while data := chunk if member else chunk.lstrip(b"\0"):
            member = member or zlib.decompressobj(_GZIP_WINDOW)
            yield member.decompress(data, CHUNK)
            chunk = member.unused_data if member.eof else member.unconsumed_tail
            member = None if member.eof else member
    if member:
        raise EOFError
