import gc
import io
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb
import geopandas as gpd
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal
from shapely import Point

from kfm_dagster.model.errors import NotStorable, UsageError
from kfm_dagster.store import copies
from kfm_dagster.store.codecs import batches
from kfm_dagster.store.tables import as_pandas, collected

MANY_TYPES = pl.DataFrame(
    {
        "whole": [2**60 + 1, None],
        "^odd*$": pl.Series([1, 2], dtype=pl.UInt8),
        "real": [float("nan"), None],
        "text": ["a", None],
        "bytes": [b"a", None],
        "kind": pl.Series(["b", "a"], dtype=pl.Categorical),
        "rank": pl.Series(["b", None], dtype=pl.Enum(["c", "b", "a"])),
        "money": [Decimal("1.50"), None],
        "day": [date(2020, 1, 1), None],
        "clock": [time(1), None],
        "span": [timedelta(1), None],
        "moment": pl.Series([datetime(2020, 1, 1, tzinfo=UTC)] * 2).dt.convert_time_zone("America/Chicago"),
        "list": [["a", None], None],
        "array": pl.Series([[1, 2], [3, 4]], dtype=pl.Array(pl.Int8, 2)),
        "struct": [{"a": 1.5}, None],
        "null": [None, None],
    }
)
SQL_TYPES = """
    select sum(i) total, '00000000-0000-0000-0000-000000000001'::uuid u, 'b'::enum('b', 'secret') e,
        '2020-01-01 00:00+02'::timestamptz "a ""b", '{}'::json j, [1, 2]::int[2] a, map{'a': 1} m, null z,
        {'x': 1::hugeint, 't': ['2020-01-01 00:00+02'::timestamptz]} s, '1:00'::time t, 1.50 d, 'a'::blob b,
        '2020-01-01'::timestamp_s whole, '2020-01-01'::timestamp_ns nanos, 1::utinyint "x.y"
    from range(3) r(i)
"""
SMALL = pa.table({"n": [2**60 + 1, None], "t": ["a", "b"]})
KINDS = {
    pd.DataFrame: lambda: SMALL.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get).set_axis([4, 7]),
    pl.DataFrame: lambda: pl.DataFrame(SMALL),
    pa.Table: lambda: SMALL,
    pl.LazyFrame: lambda: pl.DataFrame(SMALL).lazy(),
    pa.RecordBatchReader: SMALL.to_reader,
    duckdb.DuckDBPyRelation: lambda: duckdb.from_arrow(SMALL),
}


def through(store, value, annotation=None):
    with store.stage(value) as staged:
        return staged.load(annotation)


def checksum(store, value):
    with store.stage(value) as staged:
        return staged.artifact.checksum


@pytest.mark.parametrize("rows", [0, 2])
def test_a_lazy_frame_returns_lazy_with_its_types(local, rows):
    with local.stage(MANY_TYPES[:rows].lazy()) as staged:
        assert_frame_equal(staged.load().collect(), MANY_TYPES[:rows])
        assert_frame_equal(staged.load(pl.DataFrame), MANY_TYPES[:rows])
    assert (staged.profile.rows, staged.profile.columns[0]) == (rows, ("whole", "Int64"))
    assert_frame_equal(through(local, MANY_TYPES[:rows], pl.LazyFrame).collect(), MANY_TYPES[:rows])


@pytest.mark.parametrize("rows", [0, 2])
def test_a_reader_returns_as_a_reader_with_its_schema(local, rows):
    table = pa.table(
        {
            "view": pa.array(["a", None], pa.string_view()),
            "coded": pa.array(["b", "a"]).dictionary_encode(),
            "seconds": pa.array([1, 2], pa.timestamp("s")),
            "map": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8())),
        },
        metadata={"a": "b"},
    )[:rows]
    back = through(local, table.to_reader()).read_all()
    assert (back.schema, back.schema.metadata) == (table.schema, {b"a": b"b"})
    assert back.to_pylist() == table.to_pylist()


@pytest.mark.parametrize("rows", [0, 1])
def test_a_relation_returns_with_duckdbs_own_types_on_any_machine(local, rows):
    def made(zone):
        connection = duckdb.connect()
        connection.sql(f"set TimeZone = '{zone}'")
        return connection.sql(SQL_TYPES).limit(rows)

    with local.stage(made("Asia/Tokyo")) as staged:
        back, original = staged.load(), duckdb.sql(SQL_TYPES).limit(rows)
    assert (back.columns, back.types) == (original.columns, original.types)
    assert back.select("columns(*)::varchar").fetchall() == original.select("columns(*)::varchar").fetchall()
    assert "secret" not in str(staged.profile)
    assert staged.artifact.checksum == checksum(local, made("America/Chicago")) == checksum(local, back)


def test_the_checksum_does_not_depend_on_how_the_rows_were_batched(local, monkeypatch):
    monkeypatch.setattr(batches, "_GROUP_BYTES", 5000)
    texts = [None if n % 7 == 0 else "x" * (n % 50) for n in range(1000)]
    table = pa.table({"n": range(1000), "text": texts, "lists": [[each] for each in texts]})

    def reader(size):
        coded = [
            each.append_column("coded", each["text"].dictionary_encode()) for each in table.to_batches(size)
        ]
        return pa.RecordBatchReader.from_batches(coded[0].schema, [coded[0][:0], *coded])

    with local.stage(reader(1000)) as staged:
        assert pq.ParquetFile(io.BytesIO(staged.data)).num_row_groups > 10
        assert staged.load().read_all().to_pydict() == table.to_pydict() | {"coded": texts}
    assert {checksum(local, reader(size)) for size in (3, 49, 333)} == {staged.artifact.checksum}


def closed():
    with duckdb.connect() as connection:
        return connection.sql("select 1")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: pl.LazyFrame({"odd": pl.Series([object()], dtype=pl.Object)}), "column 'odd'"),
        (lambda: duckdb.sql("select interval 1 month odd"), "column 'odd'"),
        (lambda: duckdb.sql("select ['1:00+02'::timetz] odd"), "column 'odd'"),
        (lambda: duckdb.sql("select 1 a, 2 A"), "both named"),
        (closed, "connection was closed"),
        (pl.LazyFrame, "no columns"),
    ],
)
def test_a_lazy_table_that_would_come_back_changed_is_refused(local, make, words):
    with pytest.raises(NotStorable, match=words):
        local.stage(make())


def test_a_write_that_fails_leaves_the_connection_free(local):
    with pytest.raises(Exception, match="too far") as failure:
        local.stage(duckdb.sql("select if(i < 200000, i, error('too far')) from range(300000) r(i)"))
    assert (duckdb.sql("select 1").fetchall(), bool(failure.tb)) == ([(1,)], True)


def test_a_reader_that_was_used_up_is_not_stored_as_an_empty_table(local):
    reader = SMALL.to_reader()
    local.stage(reader)
    with pytest.raises(NotStorable, match="read already"):
        local.stage(reader)


@pytest.mark.parametrize("stored", KINDS)
def test_any_table_loads_as_its_annotation_says(local, stored):
    with local.stage(KINDS[stored]()) as staged:
        assert isinstance(staged.load(), stored)
        for kind in KINDS:
            for annotation in (kind, kind | None, dict[str, kind]):
                found = staged.load(annotation)
                assert isinstance(found, kind)
            frame = collected(found)
            table = pa.table(frame.reset_index(drop=True) if kind is pd.DataFrame else frame)
            assert table.to_pydict() == SMALL.to_pydict()
        assert pq.read_table(staged.load(Path), columns=["n", "t"]).to_pydict() == SMALL.to_pydict()


@pytest.mark.parametrize("kind", [pl.DataFrame, pl.LazyFrame, pa.RecordBatchReader, duckdb.DuckDBPyRelation])
def test_an_index_that_means_something_becomes_a_column_and_mixed_cells_are_refused(local, kind):
    frame = pd.DataFrame({"id": [7], "kind": pd.Categorical(["a"])}).set_index("id")
    assert as_pandas(through(local, frame, kind)).to_dict("list") == {"kind": ["a"], "id": [7]}
    with pytest.raises(UsageError, match="column 'odd' holds objects"):
        through(local, pd.DataFrame({"odd": [1, "a"]}), kind)


def test_an_annotation_changes_nothing_but_a_table(local):
    assert through(local, "a/b", Path) == "a/b"
    shapes = gpd.GeoDataFrame(geometry=[Point(1, 2)], crs=4326)
    assert type(through(local, shapes, pd.DataFrame)) is gpd.GeoDataFrame


def test_a_query_on_a_lazy_frame_keeps_its_file(local, monkeypatch):
    monkeypatch.setattr(copies, "SPARE_BYTES", 0)
    queries = [through(local, pl.LazyFrame({"n": [n, -1]})).filter(pl.col("n") >= 0) for n in range(4)]
    relation = through(local, duckdb.sql("select 1"))
    gc.collect()
    for _ in range(3):
        through(local, SMALL, Path)
    assert pl.concat(queries).collect()["n"].to_list() == [0, 1, 2, 3]
    assert relation.fetchall() == [(1,)]
