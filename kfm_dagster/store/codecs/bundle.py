"""Data with tables or large arrays in it: a ZIP archive of a tagged document and a file for each of them."""

import io
import zipfile
from collections.abc import Sequence
from typing import IO, Any, cast

from kfm_dagster.store.codecs import (
    FORMATS,
    Out,
    ValueCodec,
    codec_named,
    is_large_array,
    records,
    table_library,
    tagged,
)

_DOCUMENT = "value.json"
_SCALARS = (str, int, float, bool, type(None))


def is_needed(value: Any) -> bool:
    # Holding each container keeps its id from being used again.
    waiting, seen = [value], dict[int, Any]()
    while waiting:
        if type(item := waiting.pop()) in _SCALARS or id(item) in seen:
            continue
        if _codec_of(item):
            return True
        if records.family(type(item)):
            waiting += records.fields(item).values()
        elif isinstance(item, dict | list | tuple):
            waiting += item.values() if isinstance(item, dict) else item
        else:
            continue
        seen[id(item)] = item
    return False


def write(value: Any, out: Out) -> None:
    members: list[tuple[str, str, Any]] = []

    def form(item: Any) -> tuple[Any, ...] | None:
        if (codec := _codec_of(item)) is None:
            return tagged.record_form(item)
        members.append((codec, f"{len(members)}{FORMATS[codec].suffix}", item))
        return "member", *members[-1][:2]

    document = tagged.dumps(value, other=form).encode()
    with zipfile.ZipFile(cast(IO[bytes], out), "w") as archive:
        archive.writestr(zipfile.ZipInfo(_DOCUMENT), document)
        for codec, name, item in members:
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as file:
                codec_named(codec).write(item, _Member(file))


def read(data: bytes, annotated: Sequence[type] = ()) -> Any:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:

        def member(codec: str, name: str) -> Any:
            return cast(ValueCodec, codec_named(_MEMBERS[codec])).read(archive.read(name))

        return tagged.read(archive.read(_DOCUMENT), annotated, member=member)


# A document cannot ask for any other codec, such as pickle.
_MEMBERS = {name: name for name in ("geopandas", "pandas", "polars", "pyarrow", "numpy")}


def _codec_of(item: Any) -> str | None:
    return "numpy" if is_large_array(item) else table_library(item)


class _Member(Out):
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, 0

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        self._size += (written := self._file.write(bytes(data)))
        return written
