"""Codecs turn values into bytes and back. Each is a module, imported only when it is used."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module
from io import RawIOBase
from pathlib import Path
from typing import Any, Protocol, cast, runtime_checkable

from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.extras import require
from kfm_dagster.model.records import Profile

Out = RawIOBase


class ValueCodec(Protocol):
    def write(self, value: Any, out: Out) -> Profile | None:
        """Write bytes that depend only on what can be seen in the value, or raise NotStorable."""

    def read(self, data: bytes) -> Any: ...


@runtime_checkable
class PathCodec(Protocol):
    def write(self, value: Any, out: Out) -> Profile | None: ...

    def unpack(self, chunks: Iterable[bytes], destination: Path) -> None:
        """Use up all the chunks, since damage shows only after the last one."""


@dataclass(frozen=True, slots=True)
class Format:
    """`classes` are the table types of the library that the codec is named after."""

    module: str
    suffix: str
    classes: tuple[str, ...] = ()
    extra: str = ""


# These names are stored in the ledger.
FORMATS = {
    "geopandas": Format("geo", ".parquet", ("GeoDataFrame", "GeoSeries"), "geo"),
    "pandas": Format("pandas_frame", ".parquet", ("DataFrame", "Series")),
    "polars": Format("polars_frame", ".parquet", ("DataFrame", "Series"), "polars"),
    "pyarrow": Format("arrow", ".parquet", ("Table", "RecordBatch")),
    "bytes": Format("raw", ".bin"),
    "file": Format("file", ""),
    "directory": Format("directory", ".tar"),
    "json": Format("plain", ".json"),
    "tagged": Format("tagged", ".json"),
    "pickle": Format("pickled", ".pickle"),
}


def codec_named(name: str) -> ValueCodec | PathCodec:
    if name not in FORMATS:
        raise UsageError(f"This release has no codec named {name!r}. Upgrade kfm_dagster to read it.")
    if FORMATS[name].extra:
        require(name, FORMATS[name].extra)
    return cast(ValueCodec | PathCodec, import_module(f"{__name__}.{FORMATS[name].module}"))


def table_library(value: Any) -> str | None:
    """The library that the table comes from. One that was never imported cannot have made it."""
    for name, each in FORMATS.items():
        if any(type(value) is getattr(sys.modules.get(name), kind, None) for kind in each.classes):
            return name
    return None


def choose(value: Any) -> str:
    from kfm_dagster.store.codecs import plain

    if library := table_library(value):
        return library
    if type(value) is bytes:
        return "bytes"
    if isinstance(value, Path):
        return "directory" if value.is_dir() else "file"
    return "json" if plain.is_json(value) else "tagged"
