"""File names with `{partition}` and `{revision}` in them."""

import re
from collections.abc import Callable, Collection
from functools import lru_cache

PARTITION, REVISION = "{partition}", "{revision}"
PLACEHOLDER = re.compile(r"(\{partition\}|\{revision\})")


def fill(pattern: str, partition: str) -> str | None:
    """The pattern for one partition, or None if its key would lead to another folder."""
    if PARTITION not in pattern:
        return pattern
    segments = [part.replace(PARTITION, partition) for part in pattern.split("/") if PARTITION in part]
    if not partition or "/" in partition or "\0" in partition or {".", ".."} & set(segments):
        return None
    return pattern.replace(PARTITION, partition)


def splitter(pattern: str, partitions: Collection[str] | None) -> Callable[[str], tuple[str, str] | None]:
    """A function from a name to its partition and revision, or to None if it does not fit.

    Where a name can be split in several ways, the longest partition wins, of those given if any are.
    """
    keys = None if partitions is None or PARTITION not in pattern else set(partitions)
    lengths = [None] if keys is None else sorted({len(key) for key in keys if key}, reverse=True)
    expressions = [_expression(pattern, length) for length in lengths]

    def split(name: str) -> tuple[str, str] | None:
        for expression in expressions:
            if match := expression.fullmatch(name):
                found = match.groupdict()
                if keys is None or (found["partition"] in keys and fill(pattern, found["partition"])):
                    return found.get("partition", ""), found.get("revision", "")
        return None

    return split


@lru_cache(maxsize=1024)
def _expression(pattern: str, length: int | None) -> re.Pattern[str]:
    shapes = {PARTITION: f"[^/]{{{length}}}" if length else "[^/]+", REVISION: "[^/]+?"}
    expression = ""
    for piece in PLACEHOLDER.split(pattern):
        if piece not in shapes:
            expression += re.escape(piece)
        elif f"(?P<{piece[1:-1]}>" in expression:
            expression += f"(?P={piece[1:-1]})"
        else:
            # Copying tools and office programs keep their work files under names that start so.
            visible = expression[-1:] in ("", "/") and not (piece == PARTITION and length)
            expression += (r"(?!\.|~\$)" if visible else "") + f"(?P<{piece[1:-1]}>{shapes[piece]})"
    return re.compile(expression)
