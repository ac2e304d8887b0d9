"""Records as JSON text."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

Record = TypeVar("Record")


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _of(record: Any) -> TypeAdapter[Any]:
    return _adapter(record.__class__)


def to_text(record: object) -> str:
    return _of(record).dump_json(record).decode()


def to_stored(record: object, name: Callable[[Any], str | None] | None = None, without: str = "") -> str:
    """The record without the fields that have their defaults. `name` may name its `Shared` lists."""
    exclude = {without} if without else None
    return (
        _of(record).serializer.to_json(record, exclude=exclude, exclude_defaults=True, context=name).decode()
    )


def to_data(record: object) -> Any:
    """The record as JSON-ready dictionaries and lists."""
    return _of(record).dump_python(record, mode="json")


def from_text(kind: type[Record], text: str | bytes, find: Callable[[str], Any] | None = None) -> Record:
    """`find` gives the `Shared` list that a name stands for."""
    record: Record = _adapter(kind).validate_json(text, context=find)  # type: ignore[arg-type]
    return record


def is_unicode(text: str) -> bool:
    """False for a file name or an argument whose bytes were not UTF-8."""
    return text.encode(errors="replace").decode() == text
