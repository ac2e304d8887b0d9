import pandas as pd
import polars as pl
import pytest

from kfm_dagster.store.row_changes import row_changes

OLD = {"state": ["KS", "KS", "NE"], "id": [1, 2, 3], "n": [5, 5, 7]}


def counts(found):
    return found.key, found.added, found.removed, found.changed, dict(found.columns)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (OLD, {"state": ["NE", "KS", "IA"], "id": [3, 2, 9], "n": [7, 6, 1]}, (("id",), 1, 1, 1, {"n": 1})),
        (OLD, {name: cells[::-1] for name, cells in OLD.items()}, (("id",), 0, 0, 0, {})),
        (OLD, {**OLD, "more": [1, 2, 3]}, (("id",), 0, 0, 0, {})),
        # A column that tells the rows apart is no key if it is what changed.
        (OLD, {**OLD, "id": [1, 2, 30]}, ((), 0, 0, 1, {"id": 1})),
        (OLD, {**OLD, "id": [10, 20, 30]}, ((), 0, 0, 3, {"id": 3})),
        ({"a": [1, 1, 2], "b": [0, 0, 0]}, {"a": [2, 1, 1, 1], "b": [0] * 4}, ((), 1, 0, 0, {})),
        ({"a": [1, 1, 2], "b": [0, 0, 0]}, {"a": [1, 1, 3], "b": [0, 0, 9]}, ((), 1, 1, 0, {})),
        ({"a": [1.5, None]}, {"a": [None, 2.5]}, ((), 0, 0, 1, {"a": 1})),
        ({"a": [1]}, {"b": [1, 2]}, ((), 2, 1, 0, {})),
    ],
)
def test_rows_are_matched_with_no_key_given(table, old, new, expected):
    assert counts(row_changes(table(old), table(new))) == expected


def test_a_named_index_is_data_and_a_table_may_be_empty():
    old = pd.DataFrame(OLD).set_index("id")
    assert counts(row_changes(old, old.rename(index={3: 4}))) == ((), 0, 0, 1, {"id": 1})
    assert counts(row_changes(old, old.iloc[:0])) == ((), 0, 3, 0, {})
    assert counts(row_changes(old.iloc[:0], old.iloc[:0].assign(more=1))) == ((), 0, 0, 0, {})
    assert counts(row_changes(old, old.assign(n=5), ["state", "id"])) == (("state", "id"), 0, 0, 1, {"n": 1})
