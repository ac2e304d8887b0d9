"""The digests of an area. Those of a large one are remembered for as long as it is known to be the same."""

import hashlib
import io
import os
import pickle
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from blake3 import blake3

from kfm_dagster.gates.area import outlines, vertices
from kfm_dagster.gates.layers import is_layered, statuses_of
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.extras import require
from kfm_dagster.model.keys import canonical, sha256
from kfm_dagster.model.stamps import is_settled, stamp_of

# A smaller area is read every time, which takes a few milliseconds.
_LARGE_BYTES, _LARGE_VERTICES = 32 << 10, 1000
_AT_ONCE = 10_000
_MOST_REMEMBERED = 1024
# Raise this when the same file comes to give other outlines.
_EDITION = 1

# By what the area was, and what was put around it.
_remembered: dict[tuple[str, bytes, bytes], str] = {}


class Area:
    """An area as it is now. Its outlines are read only if they are needed."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self._identity = _identity(given)
        self._digests: dict[tuple[bytes, bytes], str] = {}

    @cached_property
    def outlines(self) -> list[Any]:
        found = outlines(self._given)
        if self._identity and _identity(self._given) != self._identity:
            if self._digests:
                where = self._given if _is_file(self._given) else "The area"
                raise UsageError(f"{where} has changed since this run began. Run it again.")
            # It was replaced while it was read. These outlines count, but nothing of them is remembered.
            self._identity = None
        return found

    def digest(self, before: Sequence[Any] = (), after: Sequence[Any] = ()) -> str:
        """`keys.digest` of `[*before, outlines, *after]`, or with neither, of the outlines alone."""
        start = canonical(before)[:-1] + b"," if before or after else b""
        end = b"".join(b"," + canonical(each) for each in after) + b"]" if start else b""
        if (start, end) not in self._digests:
            self._digests[start, end] = self._recalled(start, end)
        return self._digests[start, end]

    def _recalled(self, start: bytes, end: bytes) -> str:
        if not self._identity:
            return self._computed(start, end)
        key = self._identity, start, end
        if (found := _remembered.get(key)) is None:
            found = self._noted(start, end) if _is_file(self._given) else self._computed(start, end)
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            if self._identity:
                _remembered[key] = found
        return found

    def _noted(self, start: bytes, end: bytes) -> str:
        """Steps and commands are new processes, so a file's digests are also kept in the user's cache."""
        folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
        path = Path(self._given).absolute()
        note = folder / "kfm_dagster" / "areas" / sha256(repr((str(path), start, end)))[-32:]
        basis = (_EDITION, self._identity, start, end, _readers() if is_layered(path) else ())
        with suppress(OSError):
            found, _, seal = note.read_text(errors="replace").partition(" ")
            if seal == sha256(repr((basis, found))):
                return found
        found = self._computed(start, end)
        if self._identity and folder.is_absolute():
            _leave(note, f"{found} {sha256(repr((basis, found)))}")
        return found

    def _computed(self, start: bytes, end: bytes) -> str:
        hasher = hashlib.sha256(start + b'["list"')
        for outline in self.outlines:
            hasher.update(b',{"coordinates":')
            for piece in _pieces(outline["coordinates"], 3 if outline["type"] == "MultiPolygon" else 2):
                hasher.update(piece)
            hasher.update(b',"type":' + canonical(outline["type"]) + b"}")
        hasher.update(b"]" + end)
        return f"sha256:{hasher.hexdigest()}"


def _pieces(node: Any, levels: int) -> Iterator[bytes]:
    """`keys.canonical` of what holds positions `levels` down, a piece at a time."""
    if type(node) not in (list, tuple):
        yield canonical(node, "The area")
        return
    yield b'["list"'
    if levels > 1:
        for each in node:
            yield b","
            yield from _pieces(each, levels - 1)
    else:
        for at in range(0, len(node), _AT_ONCE):
            yield "".join(map(_position, node[at : at + _AT_ONCE])).encode()
    yield b"]"


def _position(position: Any) -> str:
    if type(position) not in (list, tuple):
        return "," + canonical(position, "The area").decode()
    text = ',["list"'
    for each in position:
        text += (
            f',["float","{each.hex()}"]'
            if type(each) is float
            else "," + canonical(each, "The area").decode()
        )
    return text + "]"


def _is_file(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _identity(given: Any) -> str | None:
    """Text that is quick to find, and differs if the outlines do. None for a small or just written area."""
    if _is_file(given):
        now, statuses = time.time_ns(), statuses_of(Path(given))
        large = sum(each.st_size for each in statuses.values()) > _LARGE_BYTES
        settled = all(is_settled(each, now) for each in statuses.values())
        stamps = [(str(path), each.st_dev, stamp_of(each)) for path, each in statuses.items()]
        return repr(stamps) if large and settled else None
    shapely = sys.modules.get("shapely")
    if shapely and isinstance(given, shapely.Geometry):
        return _hashed(given) if shapely.get_num_coordinates(given) > _LARGE_VERTICES else None
    if type(given).__module__.startswith("geopandas.") and hasattr(given, "geometry"):
        shapes = list(given.geometry)
        large = require("shapely", "geo").get_num_coordinates(shapes).sum() > _LARGE_VERTICES
        return _hashed((given.crs and given.crs.to_wkt(), shapes)) if large else None
    found = outlines(given)
    return _hashed(found) if sum(map(vertices, found)) > _LARGE_VERTICES else None


def _hashed(value: Any) -> str | None:
    """An object can be changed in place, so all of it is looked at. Pickling is the quickest way to."""
    pickler = pickle.Pickler(out := io.BytesIO(), 5)
    pickler.fast = True
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError):
        return None
    return blake3(out.getvalue()).hexdigest()


@cache
def _readers() -> tuple[str, ...]:
    """The versions of the libraries that turn a layer into outlines. Importing them would take longer."""
    return tuple(
        each.version for name in ("pyogrio", "pyproj", "shapely") for each in distributions(name=name)
    )


def _leave(note: Path, text: str) -> None:
    temporary = note.with_suffix(f".{uuid.uuid4().hex}")
    # Without a cache, each process reads the area once.
    with suppress(OSError):
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary.write_text(text)
        temporary.replace(note)
