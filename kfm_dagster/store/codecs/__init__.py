"""Codecs turn values into bytes and back. Each is a module, imported only when it is used."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from io import RawIOBase
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol, cast, runtime_checkable

from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.extras import require
from kfm_dagster.model.records import Profile

# An array of this many bytes is stored in binary form. That decides checksums, so it may not change.
LARGE_ARRAY = 1 << 20


class Unreadable(UsageError):
    """The bytes are sound, but today's code cannot make of them the value that was stored."""


class Out(RawIOBase):
    """Where a codec writes."""

    def writable(self) -> bool:
        return True

    def copy(self, file: BinaryIO) -> None:
        """Write all of a file that has just been opened."""
        shutil.copyfileobj(file, self)

    def room(self) -> AbstractContextManager[Path]:
        """An empty, private folder, for a library that writes only to files."""
        raise NotImplementedError


class ValueCodec(Protocol):
    def write(self, value: Any, out: Out) -> Profile | None:
        """Write bytes that depend only on what can be seen in the value, or raise NotStorable."""

    def read(self, data: bytes) -> Any: ...


class RecordCodec(Protocol):
    def read(self, data: bytes, annotated: Sequence[type]) -> Any:
        """`annotated` are the classes that the reader's annotation names."""


@runtime_checkable
class FileCodec(Protocol):
    def write(self, value: Any, out: Out) -> Profile | None: ...

    def load(self, path: Path) -> Any:
        """The value in a verified local copy, which lasts while its Path is held."""


class LazyCodec(Protocol):
    def load(self, path: Path, schema: Any = None) -> Any: ...

    def collected(self, value: Any) -> Any:
        """The whole table, in memory."""

    def deferred(self, table: Any) -> Any:
        """The opposite of `collected`."""


@runtime_checkable
class PathCodec(Protocol):
    def write(self, value: Any, out: Out) -> Profile | None: ...

    def unpack(self, chunks: Iterable[bytes], destination: Path) -> None:
        """Use up all the chunks, since damage shows only after the last one."""


@dataclass(frozen=True, slots=True)
class Format:
    """`classes` are the types that it stores, of the library with which the codec's name begins."""

    module: str
    suffix: str
    classes: tuple[str, ...] = ()
    extra: str = ""
    kind: Literal["table", "lazy", "records", "other"] = "other"


# These names are stored in the ledger.
FORMATS = {
    "geopandas": Format("geo", ".parquet", ("GeoDataFrame", "GeoSeries"), "geo", "table"),
    "pandas": Format("pandas_frame", ".parquet", ("DataFrame", "Series"), kind="table"),
    "polars": Format("polars_frame", ".parquet", ("DataFrame", "Series"), "polars", "table"),
    "pyarrow": Format("arrow", ".parquet", ("Table", "RecordBatch"), kind="table"),
    "polars.lazy": Format("polars_lazy", ".parquet", ("LazyFrame",), "polars", "lazy"),
    "pyarrow.reader": Format("arrow_reader", ".parquet", ("RecordBatchReader",), kind="lazy"),
    "duckdb": Format("duckdb_relation", ".parquet", ("DuckDBPyRelation",), "duckdb", "lazy"),
    "xarray": Format("netcdf", ".nc", ("Dataset", "DataArray"), "xarray"),
    "numpy": Format("npy", ".npy"),
    "bytes": Format("raw", ".bin"),
    "file": Format("file", ""),
    "directory": Format("directory", ".tar"),
    "json": Format("plain", ".json"),
    "tagged": Format("tagged", ".json", kind="records"),
    "bundle": Format("bundle", ".zip", kind="records"),
    "pickle": Format("pickled", ".pickle"),
}
_TABLES, _LAZY = ([name for name in FORMATS if FORMATS[name].kind == kind] for kind in ("table", "lazy"))


def codec_named(name: str) -> ValueCodec | FileCodec | PathCodec:
    if name not in FORMATS:
        raise UsageError(f"This release has no codec named {name!r}. Upgrade kfm_dagster to read it.")
    if FORMATS[name].extra:
        require(name.partition(".")[0], FORMATS[name].extra)
    return cast(ValueCodec | FileCodec | PathCodec, import_module(f"{__name__}.{FORMATS[name].module}"))


def classes_of(name: str) -> tuple[type, ...]:
    """A library that was never imported cannot have made a value, so it has none."""
    library = sys.modules.get(name.partition(".")[0])
    return tuple(found for each in FORMATS[name].classes if (found := getattr(library, each, None)))


def table_library(value: Any) -> str | None:
    """The library that the table comes from, if it is a table in memory."""
    return next((name for name in _TABLES if type(value) in classes_of(name)), None)


def lazy_codec(value: Any) -> str | None:
    """The codec of a table whose rows are still to be read or computed."""
    return next((name for name in _LAZY if isinstance(value, classes_of(name))), None)


def is_large_array(value: Any) -> bool:
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return is_array and value.nbytes >= LARGE_ARRAY and value.dtype.char not in "OVTgG"


def choose(value: Any) -> str:
    from kfm_dagster.store.codecs import plain

    if name := table_library(value) or lazy_codec(value):
        return name
    if type(value) is bytes:
        return "bytes"
    if isinstance(value, Path):
        return "directory" if value.is_dir() else "file"
    if plain.is_json(value):
        return "json"
    if type(value) in classes_of("xarray"):
        return "xarray"
    from kfm_dagster.store.codecs import bundle

    return "numpy" if is_large_array(value) else "bundle" if bundle.is_needed(value) else "tagged"
