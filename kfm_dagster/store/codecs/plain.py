"""A value that is an ordinary JSON document, stored as one."""

import json
import math
import re
from typing import Any

from kfm_dagster.store.codecs import Out

MAX_DEPTH = 100
SURROGATE = re.compile("[\ud800-\udfff]")
# Python can be set to refuse decimal numbers longer than this.
MAX_INT = 10**639


def is_json(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind is str:
        return value.isascii() or not SURROGATE.search(value)
    if kind is float:
        return math.isfinite(value)
    if kind is int:
        return bool(abs(value) < MAX_INT)
    if kind is list and depth < MAX_DEPTH:
        return all(is_json(item, depth + 1) for item in value)
    if kind is dict and depth < MAX_DEPTH:
        return all(type(key) is str and is_json(key) and is_json(v, depth + 1) for key, v in value.items())
    return value is None or kind is bool


def write(value: Any, out: Out) -> None:
    out.write(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode())


def read(data: bytes) -> Any:
    return json.loads(data)
