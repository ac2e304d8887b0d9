"""Thrift's compact protocol, as far as is needed to move the offsets in a Parquet footer."""

from io import BytesIO
from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)

# Each field's type and value, by its number. A list is the type of its items, and those.
Struct = dict[int, list[Any]]


def loads(data: bytes) -> Struct:
    found: Struct = _read(BytesIO(data), _STRUCT)
    return found


def dumps(struct: Struct) -> bytes:
    return _written(_STRUCT, struct)


def _read(source: BytesIO, kind: int) -> Any:
    if kind in (_I16, _I32, _I64):
        number = _read_varint(source)
        return (number >> 1) ^ -(number & 1)
    if kind in (_LIST, _SET):
        count, item = divmod(source.read(1)[0], 16)
        return item, [_read(source, item) for _ in range(count if count < 15 else _read_varint(source))]
    if kind == _STRUCT:
        fields, field = {}, 0
        while header := source.read(1)[0]:
            step, kind = divmod(header, 16)
            field = field + step if step else _read(source, _I16)
            # A field's truth is in its type.
            fields[field] = [kind, b"" if kind in (_TRUE, _FALSE) else _read(source, kind)]
        return fields
    if kind == _BINARY:
        return source.read(_read_varint(source))
    return source.read({_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}[kind])


def _written(kind: int, value: Any) -> bytes:
    if kind in (_I16, _I32, _I64):
        return _varint((value << 1) ^ (value >> 63))
    if kind in (_LIST, _SET):
        item, items = value
        header = bytes([min(len(items), 15) << 4 | item]) + (_varint(len(items)) if len(items) >= 15 else b"")
        return header + b"".join(_written(item, each) for each in items)
    if kind == _STRUCT:
        parts, last = [], 0
        for field, (kind, each) in value.items():
            near = 0 < field - last <= 15
            header = bytes([(field - last) << 4 | kind]) if near else bytes([kind]) + _written(_I16, field)
            parts += [header, _written(kind, each)]
            last = field
        return b"".join(parts) + b"\0"
    return bytes(_varint(len(value)) + value if kind == _BINARY else value)


def _read_varint(source: BytesIO) -> int:
    number = shift = 0
    while (byte := source.read(1)[0]) >= 128:
        number, shift = number | (byte - 128) << shift, shift + 7
    return number | byte << shift


def _varint(number: int) -> bytes:
    found = bytearray()
    while number >= 128:
        found.append(number & 127 | 128)
        number >>= 7
    return bytes([*found, number])
