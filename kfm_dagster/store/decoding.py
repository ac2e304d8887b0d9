"""Turn stored bytes into the value that a reader asks for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, cast, get_args, get_origin

from kfm_dagster.model.records import Artifact
from kfm_dagster.store.codecs import (
    FORMATS,
    FileCodec,
    PathCodec,
    RecordCodec,
    Unreadable,
    classes_of,
    codec_named,
    file,
)
from kfm_dagster.store.codecs.own import PREFIX, OwnCodecs
from kfm_dagster.store.copies import make_copy

# The codecs whose first class an annotation can ask for.
_FORMS = ("pandas", "polars", "pyarrow", "polars.lazy", "pyarrow.reader", "duckdb")


@dataclass(frozen=True, slots=True)
class Decoder:
    scratch: Path
    codecs: OwnCodecs

    def decode(self, artifact: Artifact, chunks: Callable[..., Iterable[bytes]], annotation: Any) -> Any:
        """`chunks` gives the verified bytes, and with `whole` may give them in one piece."""
        try:
            return self._decode(artifact, chunks, list(_classes_in(annotation)))
        except Unreadable as error:
            raise Unreadable(f"Artifact {artifact.checksum} cannot be loaded: {error}") from None

    def _decode(self, artifact: Artifact, chunks: Callable[..., Iterable[bytes]], named: list[type]) -> Any:
        def copy() -> Path:
            name = artifact.name or f"data{FORMATS[stored].suffix}"
            return make_copy(self.scratch, replace(artifact, name=name), partial(file.unpack, chunks()))

        stored, as_path = artifact.codec, set(named) == {Path}
        if stored.startswith(PREFIX):
            return copy() if as_path else self.codecs.reading(stored).load(copy())
        if stored in FORMATS and FORMATS[stored].kind in ("table", "lazy"):
            if as_path:
                return copy()
            if form := _other_form(stored, named):
                from kfm_dagster.store.forms import table_as

                return table_as(form, stored, copy, lambda: b"".join(chunks(whole=True)))
        if as_path and stored in ("xarray", "numpy"):
            return copy()
        codec = codec_named(stored)
        if isinstance(codec, PathCodec):
            return make_copy(self.scratch, artifact, partial(codec.unpack, chunks()))
        if isinstance(codec, FileCodec):
            return codec.load(copy())
        data = b"".join(chunks(whole=True))
        return (
            cast(RecordCodec, codec).read(data, named)
            if FORMATS[stored].kind == "records"
            else codec.read(data)
        )


def _other_form(stored: str, named: list[type]) -> str | None:
    """The kind of table that is asked for, unless what was returned will do."""
    asked = [form for kind in named for form in _FORMS if (kind,) == classes_of(form)[:1]]
    will_do = stored in asked or (stored == "geopandas" and "pandas" in asked)
    return None if will_do else next(iter(asked), None)


def _classes_in(annotation: Any) -> Iterator[type]:
    """Without None, and without a mapping's keys, so that an optional input or a fan-in asks as one does."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        inner = inner[:1]
    elif isinstance(origin, type) and issubclass(origin, Mapping) and inner[:1] in ((str,), (Any,)):
        inner = inner[1:]
    elif isinstance(kind := origin or annotation, type) and kind not in (Any, NoneType, UnionType):
        yield kind
    for each in inner:
        yield from _classes_in(each)
