"""A table that is written on several cores has the bytes, and so the checksum, that one core gives."""

import io
from datetime import UTC, date, datetime
from decimal import Decimal

import geopandas as gpd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kfm_dagster.store.codecs import choose, codec_named, parquet, parquet_threads

COLUMNS = [
    pa.array([1, None, -(2**63)]),
    pa.array([0.5, float("nan"), None]),
    pa.array(["", "é", None], pa.large_string()),
    pa.array(["a", "b", None]).dictionary_encode(),
    pa.array([True, False, None]),
    pa.nulls(3),
    pa.array([datetime(2020, 1, 1, tzinfo=UTC), None, datetime(1900, 1, 1, tzinfo=UTC)]),
    pa.array([date(2020, 1, 1), None, date.max]),
    pa.array([Decimal("1.50"), None, Decimal(-2)]),
    pa.array([[1, None], [], None]),
    pa.array([{"a": 1, "b": ["x"]}, None, {"a": None, "b": None}]),
    pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
    pa.ExtensionArray.from_storage(pa.uuid(), pa.array([b"0" * 16, None, b"1" * 16], pa.binary(16))),
]


def both_ways(write):
    """The bytes from one core and from three, and how many tables went to the threads."""
    assert parquet.threads_agree()
    found, threaded, real = [], [], parquet_threads.write
    for cores in (1, 3):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pa, "cpu_count", lambda cores=cores: cores)
            patch.setattr(parquet_threads, "write", lambda *given: threaded.append(real(*given)))
            write(out := io.BytesIO())
        found.append(out.getvalue())
    return found[0] == found[1], len(threaded)


@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "a.b", "b", ""]), st.sampled_from(COLUMNS)), min_size=2, max_size=18
    ),
    st.lists(st.integers(0, 2), min_size=1, max_size=40),
    st.sampled_from([2, 7, 100]),
)
def test_any_columns_in_any_row_groups_give_the_same_bytes(columns, rows, group):
    table = pa.table(
        [each.take(rows) for _, each in columns], [name for name, _ in columns], metadata={"k": "v"}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet, "_THREADED_ROWS", 1)
        patch.setattr(parquet, "_ROW_GROUP", group)
        assert both_ways(lambda out: parquet.write(table, out)) == (True, 1)


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        (pd.DataFrame, (1 << 20) + 5),
        (pl.from_pandas, 200_000),
        (pa.table, 200_000),
        (lambda frame: gpd.GeoDataFrame(frame, geometry=gpd.points_from_xy(frame.real, frame.id)), 100_000),
    ],
)
def test_a_large_table_of_each_kind_gives_the_same_bytes(kind, rows):
    numbers = np.arange(rows)
    # The last column outgrows its dictionary, after a start that repeats.
    columns = {"id": numbers, "real": np.sqrt(numbers), "late": np.maximum(numbers, 40_000) / 3}
    value = kind(pd.DataFrame(columns).assign(kind=pd.Categorical.from_codes(numbers % 2, ["a", "b"])))
    assert both_ways(lambda out: codec_named(choose(value)).write(value, out)) == (True, 1)


def test_an_arrow_whose_footer_has_other_offsets_is_noticed(monkeypatch):
    real = parquet.pq.ParquetWriter
    monkeypatch.setattr(parquet.pq, "ParquetWriter", lambda *a, **k: real(*a, **k, write_page_index=True))
    assert not parquet.threads_agree.__wrapped__()


def test_text_from_polars_has_the_bytes_that_polars_own_export_gives():
    text = pl.Series("a", ["", None, "é", "longer than a view of twelve bytes"] * 50)
    for column in (text, text[3:], text[:0], pl.concat([text[1:], text], rechunk=False), text.clear(3)):
        exported = column.to_frame().to_arrow(compat_level=pl.CompatLevel.oldest())
        codec_named(choose(column.to_frame())).write(column.to_frame(), ours := io.BytesIO())
        parquet.write(exported.combine_chunks(), theirs := io.BytesIO())
        assert ours.getvalue() == theirs.getvalue()


def test_the_reading_threads_get_no_memory_of_pythons(monkeypatch):
    """A thread that frees it while the interpreter exits aborts the process."""
    table, out, given, reader = pa.table({"n": [1, 2]}), io.BytesIO(), [], pa.BufferReader
    parquet.write(table, out)
    data = out.getvalue()
    monkeypatch.setattr(pa, "BufferReader", lambda source: given.append(source) or reader(source))
    assert parquet.read(data).equals(table)
    assert given[0].address != pa.py_buffer(data).address
