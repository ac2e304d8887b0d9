"""Reads a file of YAML or JSON, after checking that it is not too large once its aliases are written out."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.keys import MAX_DEPTH

MAX_BYTES = 4 << 20
MAX_VALUES = 250_000
# A field of config lies under `ops`, an op's name, `config` and its own name.
_ABOVE_A_FIELD = 4
# Reading a number takes the square of its length, and YAML has numbers such as 1:30:00.
_LONG_NUMBER = re.compile(r"[-+]?[\d_:]{4301}")


@dataclass(frozen=True, slots=True)
class _Size:
    values: int = 0
    characters: int = 0
    depth: int = 0


def read_yaml(file: Path) -> Any:
    with file.open("rb") as opened:
        data = opened.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise _too_large(file, f"is larger than {MAX_BYTES >> 20} MiB")
    try:
        _check(data, file)
        return yaml.load(data, yaml.CSafeLoader)
    except UsageError:
        raise
    # A scalar that does not fit its type, such as the date 2024-13-01, raises whatever its conversion does.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        # The parser's message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        raise UsageError(f"{file} is not valid YAML{f' at line {mark.line + 1}' if mark else ''}.") from None


def _check(data: bytes, file: Path) -> None:
    """Adds up the parser's events, so nothing is built and no alias is followed."""
    values = characters = 0
    anchors: dict[str | None, _Size] = {}
    # Each collection that has not ended: its anchor, the totals before it, and the depth of what it holds.
    opened: list[tuple[str | None, int, int]] = []
    depths = [0]
    for event in yaml.parse(data, yaml.CSafeLoader):
        line, size = event.start_mark.line + 1, _Size()
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            anchors[anchor] = _Size(values - values_before, characters - characters_before, depths.pop())
            depths[-1] = max(depths[-1], anchors[anchor].depth + 1)
            continue
        if isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in opened):
                raise UsageError(f"{file} has an alias inside its own anchor, at line {line}. Remove it.")
            size = anchors.get(event.anchor, size)
        elif isinstance(event, yaml.ScalarEvent):
            if (event.tag or not event.style) and _LONG_NUMBER.match(event.value):
                raise UsageError(f"{file} has a number with too many digits, at line {line}. Quote it.")
            size = anchors[event.anchor] = _Size(1, len(event.value))
        elif isinstance(event, yaml.CollectionStartEvent):
            size = _Size(1)
        if len(opened) + size.depth > MAX_DEPTH + _ABOVE_A_FIELD:
            raise UsageError(
                f"{file} nests config deeper than {MAX_DEPTH} levels, at line {line}. Flatten it."
            )
        depths[-1] = max(depths[-1], size.depth + 1)
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            depths.append(0)
        values, characters = values + size.values, characters + size.characters
        if values > MAX_VALUES or characters > MAX_BYTES:
            most = (
                f"{MAX_VALUES:,} keys and values" if values > MAX_VALUES else f"{MAX_BYTES >> 20} MiB of text"
            )
            raise _too_large(file, f"has more than {most} by line {line}, with its aliases written out")


def _too_large(file: Path, how: str) -> UsageError:
    return UsageError(
        f"{file} {how}. Put large data in a file that the asset reads, and its path in the config."
    )
