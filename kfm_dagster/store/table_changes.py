"""What changed between two tables. Each cell is reduced to a code, which equal cells of both share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from kfm_dagster.model.errors import NotStorable, UsageError
from kfm_dagster.model.names import counted
from kfm_dagster.store.codecs import table_library, tagged
from kfm_dagster.store.tables import as_pandas

_MAX_NAMES = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class TableDiff:
    """`added`, `removed` and `changed` hold the rows' keys, which are data. They are empty without a key."""

    columns_added: tuple[str, ...]
    columns_removed: tuple[str, ...]
    # The column, its old type and its new type.
    columns_retyped: tuple[tuple[str, str, str], ...]
    old_rows: int
    new_rows: int
    added: tuple[tuple[Any, ...], ...] = ()
    removed: tuple[tuple[Any, ...], ...] = ()
    changed: tuple[tuple[Any, ...], ...] = ()
    # The column, and the number of rows in which it changed.
    changed_columns: tuple[tuple[str, int], ...] = ()


def table_diff(old: Any, new: Any, key: list[str]) -> TableDiff:
    import numpy as np
    import pandas as pd

    before, after = plain_frame(old), plain_frame(new)
    shape = _shape(before, after)
    if not key:
        return shape
    keys = [
        [_key_column(frame, name, which) for name in key]
        for which, frame in (("old", before), ("new", after))
    ]
    old_ids, new_ids = map(pd.Index, row_codes([cell_codes(*pair) for pair in zip(*keys, strict=True)]))
    for which, ids in (("old", old_ids), ("new", new_ids)):
        if repeats := int(ids.duplicated().sum()):
            raise UsageError(
                f"The key ({_names(key)}) repeats in {counted(repeats, 'row')} of the {which} version. "
                "Choose columns that together tell every row apart."
            )
    matches = old_ids.get_indexer(new_ids)
    kept = np.flatnonzero(matches >= 0)
    changed, counts = np.zeros(len(kept), bool), []
    for name in before.columns.intersection(after.columns, sort=False):
        was, now = cell_codes(before[name], after[name])
        if (differs := was[matches[kept]] != now[kept]).any():
            changed |= differs
            counts.append((name, int(differs.sum())))
    return replace(
        shape,
        added=_keys(keys[1], matches < 0),
        removed=_keys(keys[0], ~old_ids.isin(new_ids)),
        changed=_keys(keys[1], kept[changed]),
        changed_columns=tuple(counts),
    )


def table_differences(old: Any, new: Any) -> Iterator[str]:
    before, after = plain_frame(old), plain_frame(new)
    shape = _shape(before, after)
    if shape.columns_added:
        yield f"Columns added: {_names(shape.columns_added)}."
    if shape.columns_removed:
        yield f"Columns removed: {_names(shape.columns_removed)}."
    if shape.columns_retyped:
        yield f"Types changed: {_names([f'{n} from {a} to {b}' for n, a, b in shape.columns_retyped])}."
    shared = [name for name in before.columns if name in after.columns]
    if shared != [name for name in after.columns if name in before.columns]:
        yield "The order of the columns differs."
    if len(before) != len(after):
        yield f"The number of rows changed from {len(before):,} to {len(after):,}."
        return
    codes = {name: cell_codes(before[name], after[name]) for name in shared}
    counts = {name: count for name, (was, now) in codes.items() if (count := int((was != now).sum()))}
    if counts:
        was, now = row_codes(list(codes.values()))
        if sorted(was.tolist()) == sorted(now.tolist()):
            yield "The rows are the same, in another order."
            return
        columns = _names([f"{name} ({counted(count, 'row')})" for name, count in counts.items()])
        yield f"Values differ in {int((was != now).sum()):,} of {counted(len(before), 'row')}: {columns}."
    if not before.index.identical(after.index):
        yield "The index differs."


def plain_frame(table: Any) -> Any:
    """With a distinct text name for each column, and with whole numbers kept exact beside their gaps."""
    import pandas as pd

    from kfm_dagster.store.codecs.pandas_frame import distinct

    if table_library(table) == "polars":
        table = (table if hasattr(table, "columns") else table.to_frame()).to_arrow()
    if table_library(table) == "pyarrow":
        table = table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    frame = pd.DataFrame(as_pandas(table))
    return frame.set_axis(distinct([str(name) for name in frame.columns]), axis="columns")


def _shape(before: Any, after: Any) -> TableDiff:
    was, now = ({n: str(t).removesuffix("[pyarrow]") for n, t in f.dtypes.items()} for f in (before, after))
    return TableDiff(
        columns_added=tuple(name for name in now if name not in was),
        columns_removed=tuple(name for name in was if name not in now),
        columns_retyped=tuple(
            (name, kind, now[name]) for name, kind in was.items() if now.get(name, kind) != kind
        ),
        old_rows=len(before),
        new_rows=len(after),
    )


def _key_column(frame: Any, name: str, which: str) -> Any:
    if name in frame.columns:
        return frame[name]
    if name in frame.index.names:
        return frame.index.get_level_values(name).to_series()
    raise UsageError(
        f"The {which} version has no column {name!r} for a key. It has: {_names(frame.columns)}."
    )


def _keys(columns: list[Any], rows: Any) -> tuple[tuple[Any, ...], ...]:
    return tuple(zip(*(column.iloc[rows].tolist() for column in columns), strict=True))


def cell_codes(old: Any, new: Any) -> tuple[Any, Any]:
    import pandas as pd

    pair = [old, new] if old.dtype == new.dtype else [old.astype(object), new.astype(object)]
    both = pd.concat(pair, ignore_index=True)
    try:
        codes = pd.factorize(both)[0]
    except (TypeError, NotImplementedError):
        codes = pd.factorize(pd.Series([_text(cell) for cell in both.tolist()], dtype=object))[0]
    return codes[: len(old)], codes[len(old) :]


def _text(cell: Any) -> str:
    """A stand-in for a cell that cannot be hashed, such as a list."""
    try:
        return tagged.dumps(cell)
    except NotStorable:
        return repr(cell)


def row_codes(columns: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    import numpy as np
    import pandas as pd

    rows: Any = 0
    for pair in columns:
        codes = np.concatenate(pair) + 1
        rows = pd.factorize(rows * (len(codes) + 1) + codes)[0]
    return rows[: len(columns[0][0])], rows[len(columns[0][0]) :]


def _names(names: Any) -> str:
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more
