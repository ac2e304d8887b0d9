"""How two loaded values differ. The sentences give names of columns, types and counts, and never data."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blake3 import blake3

from kfm_dagster.model.errors import NotStorable, UsageError
from kfm_dagster.model.names import counted, listed
from kfm_dagster.store.codecs import Out, choose, codec_named, lazy_codec, table_library
from kfm_dagster.store.field_changes import At, Walk, type_name
from kfm_dagster.store.table_changes import TableDiff, table_diff
from kfm_dagster.store.tables import as_pandas, collected

__all__ = ["Comparison", "TableDiff", "compare", "diff", "differences", "is_storable", "same_value"]

_MAX_SENTENCES = 10


@dataclass(frozen=True, slots=True)
class Comparison:
    """`ignored` are the patterns that left a field out."""

    differences: tuple[str, ...]
    ignored: tuple[str, ...] = ()


class _Digest(Out):
    def __init__(self) -> None:
        self.hash, self._size = blake3(), 0

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        self.hash.update(view)
        self._size += len(view)
        return len(view)


def same_value(a: Any, b: Any) -> bool:
    """Whether today's libraries would store both as the same bytes, so types and order count."""
    chosen = choose(a), choose(b)
    if "xarray" in chosen:
        return not any(Walk(same_value).changes(a, b, At()))
    for codecs in (chosen, ("pickle", "pickle")):
        with suppress(NotStorable):
            return codecs[0] == codecs[1] and _digest(codecs[0], a) == _digest(codecs[1], b)
    return False


def is_storable(value: Any) -> bool:
    """Whether our own codecs can tell all that the value holds."""
    with suppress(NotStorable):
        return (codec := choose(value)) == "xarray" or bool(lazy_codec(value) or _digest(codec, value))
    return False


def _digest(codec: str, value: Any) -> bytes:
    out = _Digest()
    codec_named(codec).write(value, out)
    return out.hash.digest()


def differences(old: Any, new: Any) -> tuple[str, ...]:
    """Empty only if the values are the same."""
    return compare(old, new).differences


def compare(old: Any, new: Any, ignore: Sequence[str] = ()) -> Comparison:
    """`ignore` has patterns for the dotted paths of attributes, keys and columns that do not count."""
    if type(old) is not type(new) and not (isinstance(old, Path) and isinstance(new, Path)):
        return Comparison((f"The type changed from {_type_name(old)} to {_type_name(new)}.",))
    old, new, walk = collected(old), collected(new), Walk(same_value, ignore)
    if same_value(old, new):
        return Comparison(())
    if isinstance(old, Path):
        found = list(_path_differences(old, new))
    elif isinstance(old, bytes):
        found = [_size_difference(len(old), len(new))]
    elif table_library(old):
        found = walk.of_tables(old, new, At())
    else:
        found = _field_differences(walk, old, new)
    return Comparison(tuple(found), tuple(sorted(walk.ignored)))


def _field_differences(walk: Walk, old: Any, new: Any) -> list[str]:
    places: dict[str, list[str]] = {}
    try:
        for what, at in walk.changes(old, new, At()):
            places.setdefault(what, []).append(str(at))
    except RecursionError:
        return ["The values differ, and nest too deeply to say where."]
    sentences = []
    for what, found in sorted(places.items(), key=lambda each: -len(each[1]))[:_MAX_SENTENCES]:
        named = listed(list(dict.fromkeys(filter(None, found))))
        sentences.append(f"{what} in {counted(len(found), 'place')}{': ' * bool(named)}{named}.")
    return sentences


def diff(old: Any, new: Any, key: Sequence[str]) -> TableDiff:
    """Compare two tables. Rows are matched by the columns or index levels in `key`, if it names any."""
    old, new = collected(old), collected(new)
    for which, value in (("old", old), ("new", new)):
        if not table_library(value) and as_pandas(value) is None:
            raise UsageError(
                f"Only tables have rows to compare; the {which} version is a {_type_name(value)}."
            )
    return table_diff(old, new, [key] if isinstance(key, str) else list(key))


def _type_name(value: Any) -> str:
    if isinstance(value, Path):
        return "directory" if value.is_dir() else "file"
    return type_name(value)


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
