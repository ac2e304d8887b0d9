"""Count the rows that were added, removed and changed between two tables, with or without a key."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kfm_dagster.store.table_changes import TableDiff, cell_codes, plain_frame, row_codes, table_diff


@dataclass(frozen=True, slots=True, kw_only=True)
class RowChanges:
    """`key` names the columns that matched the rows. Only with one does `table` list the rows' keys."""

    table: TableDiff
    key: tuple[str, ...] = ()
    added: int
    removed: int
    changed: int
    # The column, and the number of rows in which it changed.
    columns: tuple[tuple[str, int], ...] = ()


def row_changes(old: Any, new: Any, key: Sequence[str] = ()) -> RowChanges:
    """Rows count as equal if the columns that both tables have are, wherever the rows stand.

    Without a `key`, they are matched by a column that tells all rows apart, or by their content,
    whichever shows fewer differences.
    """
    before, after = (_with_named_index(plain_frame(each)) for each in (old, new))
    if key:
        return _by_key(before, after, key)
    codes = {name: cell_codes(before[name], after[name]) for name in before.columns if name in after}
    likely = _best_key({name: each for name, each in codes.items() if before[name].dtype.kind != "f"})
    found = [_by_key(before, after, likely)] if likely else []
    found.append(_by_content(table_diff(before, after, []), codes))
    return min(found, key=lambda each: each.added + each.removed + each.changed)


def _by_key(before: Any, after: Any, key: Sequence[str]) -> RowChanges:
    table = table_diff(before, after, list(key))
    return RowChanges(
        table=table,
        key=tuple(key),
        added=len(table.added),
        removed=len(table.removed),
        changed=len(table.changed),
        columns=table.changed_columns,
    )


def _with_named_index(frame: Any) -> Any:
    """A named index holds data, as a column does."""
    named = [each for each in frame.index.names if each is not None and str(each) not in frame.columns]
    return plain_frame(frame.reset_index(named)) if named else frame


def _best_key(codes: dict[str, tuple[Any, Any]]) -> list[str]:
    import numpy as np

    matches = {
        name: int(np.isin(now, was).sum())
        for name, (was, now) in codes.items()
        if all(len(np.unique(each)) == len(each) and (each >= 0).all() for each in (was, now))
    }
    best = max(matches, key=matches.__getitem__, default=None)
    return [best] if best is not None and matches[best] else []


def _by_content(table: TableDiff, codes: dict[str, tuple[Any, Any]]) -> RowChanges:
    """Equal rows cancel out. If both tables have as many left, those are paired in their order."""
    import numpy as np

    if not codes:
        return RowChanges(table=table, added=table.new_rows, removed=table.old_rows, changed=0)
    was, now = row_codes(list(codes.values()))
    gone, come = np.flatnonzero(_unmatched(was, now)), np.flatnonzero(_unmatched(now, was))
    if len(gone) == len(come):
        differs = {name: old[gone] != new[come] for name, (old, new) in codes.items()}
        # Rows that differ in most of their cells are different rows.
        paired = np.sum(list(differs.values()), axis=0) <= max(len(codes) // 2, 1)
        counts = ((name, int((each & paired).sum())) for name, each in differs.items())
        others = int((~paired).sum())
        return RowChanges(
            table=table,
            added=others,
            removed=others,
            changed=len(gone) - others,
            columns=tuple(each for each in counts if each[1]),
        )
    return RowChanges(table=table, added=len(come), removed=len(gone), changed=0)


def _unmatched(rows: Any, others: Any) -> Any:
    """True for each row beyond the number of its like among the others."""
    import numpy as np
    import pandas as pd

    available = np.bincount(others, minlength=len(rows) + len(others))
    return pd.Series(rows).groupby(rows).cumcount().to_numpy() >= available[rows]
