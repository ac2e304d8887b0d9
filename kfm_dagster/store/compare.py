"""How two loaded values differ. The sentences give names of columns, types and counts, and never data."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from blake3 import blake3

from kfm_dagster.model.errors import NotStorable, UsageError
from kfm_dagster.model.names import counted
from kfm_dagster.store.codecs import choose, codec_named, table_library
from kfm_dagster.store.table_changes import TableDiff, table_diff, table_differences
from kfm_dagster.store.tables import as_pandas

__all__ = ["TableDiff", "diff", "differences", "same_value"]

_MAX_SENTENCES = 10


class _Digest(io.RawIOBase):
    def __init__(self) -> None:
        self.hash = blake3()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        self.hash.update(view)
        return len(view)


def same_value(a: Any, b: Any) -> bool:
    """Whether today's libraries would store both as the same bytes, so types and order count."""
    for codecs in ((choose(a), choose(b)), ("pickle", "pickle")):
        with suppress(NotStorable):
            return codecs[0] == codecs[1] and _digest(codecs[0], a) == _digest(codecs[1], b)
    return False


def _digest(codec: str, value: Any) -> bytes:
    out = _Digest()
    codec_named(codec).write(value, out)
    return out.hash.digest()


def differences(old: Any, new: Any) -> tuple[str, ...]:
    """Empty only if the values are the same."""
    if same_value(old, new):
        return ()
    if isinstance(old, Path) and isinstance(new, Path):
        return tuple(_path_differences(old, new))
    if type(old) is not type(new):
        return (f"The type changed from {_type_name(old)} to {_type_name(new)}.",)
    if table_library(old):
        return tuple(table_differences(old, new)) or ("The tables differ only in their labels or metadata.",)
    if isinstance(old, bytes):
        return (_size_difference(len(old), len(new)),)
    counts = Counter(_data_differences(old, new)) or Counter(["The values differ"])
    return tuple(
        f"{what} in {counted(count, 'place')}." for what, count in counts.most_common(_MAX_SENTENCES)
    )


def diff(old: Any, new: Any, key: Sequence[str]) -> TableDiff:
    """Compare two tables. Rows are matched by the columns or index levels in `key`, if it names any."""
    for which, value in (("old", old), ("new", new)):
        if not table_library(value) and as_pandas(value) is None:
            raise UsageError(
                f"Only tables have rows to compare; the {which} version is a {_type_name(value)}."
            )
    return table_diff(old, new, [key] if isinstance(key, str) else list(key))


def _type_name(value: Any) -> str:
    if isinstance(value, Path):
        return "directory" if value.is_dir() else "file"
    return f"{table_library(value) or ''} {type(value).__name__}".strip()


def _size_difference(old: int, new: int) -> str:
    if old == new:
        return f"The content differs, at the same size of {counted(old, 'byte')}."
    return f"The size changed from {old:,} to {counted(new, 'byte')}."


def _path_differences(old: Path, new: Path) -> Iterator[str]:
    if old.is_dir() != new.is_dir():
        yield f"The type changed from {_type_name(old)} to {_type_name(new)}."
    elif old.is_file():
        yield _size_difference(old.stat().st_size, new.stat().st_size)
    else:
        before, after = ({p.relative_to(top) for p in top.rglob("*") if p.is_file()} for top in (old, new))
        changed = sum(not same_value(old / name, new / name) for name in before & after)
        yield (
            f"The directory has {counted(len(after - before), 'file')} added, "
            f"{len(before - after):,} removed and {changed:,} changed."
        )


def _data_differences(old: Any, new: Any) -> Iterator[str]:
    if type(old) is not type(new):
        yield f"The type changed from {_type_name(old)} to {_type_name(new)}"
    elif isinstance(old, dict):
        yield from ("An entry was added" for key in new if key not in old)
        yield from ("An entry was removed" for key in old if key not in new)
        shared = [key for key in old if key in new]
        if shared != [key for key in new if key in old]:
            yield "The order of a mapping's entries differs"
        for key in shared:
            yield from _data_differences(old[key], new[key])
    elif isinstance(old, list | tuple):
        if len(old) != len(new):
            yield "The length of a list differs"
        elif (
            found := [each for pair in zip(old, new, strict=True) for each in _data_differences(*pair)]
        ) and (Counter(map(repr, old)) == Counter(map(repr, new))):
            yield "Only the order of a list's items differs"
        else:
            yield from found
    elif repr(old) != repr(new) if isinstance(old, str | float) else not same_value(old, new):
        yield f"A value of type {_type_name(old)} differs"
