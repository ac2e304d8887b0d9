"""Records as JSON text."""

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


def to_data(record: object) -> Any:
    """The record as JSON-ready dictionaries and lists."""
    return _of(record).dump_python(record, mode="json")


def from_text(kind: type[Record], text: str | bytes) -> Record:
    record: Record = _adapter(kind).validate_json(text)  # type: ignore[arg-type]
    return record


def is_unicode(text: str) -> bool:
    """False for a file name or an argument whose bytes were not UTF-8."""
    return text.encode(errors="replace").decode() == text
