import io
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import geopandas as gpd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from geopandas.testing import assert_geodataframe_equal, assert_geoseries_equal
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal as assert_polars_equal
from shapely import GeometryCollection, LinearRing, LineString, Point

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.model.records import Profile
from kfm_dagster.store.tables import as_pandas

ODD_NAN = np.array([0xFFF8000000000123], "u8").view("f8")[0]
DAYS = pd.date_range("2020-03-07", periods=3)


def through(store, value):
    with store.stage(value) as staged:
        back = staged.load()
        assert type(back) is type(value)
        assert checksum(store, back) == staged.artifact.checksum
    return back


def checksum(store, value):
    with store.stage(value) as staged:
        return staged.artifact.checksum


def assert_returns(store, frame):
    back = through(store, frame)
    pd.testing.assert_frame_equal(
        back, frame, check_exact=True, check_index_type=True, check_column_type=True
    )
    assert repr(back.to_numpy(object).tolist()) == repr(frame.to_numpy(object).tolist())
    assert back.attrs == frame.attrs
    return back


def objects(*cells):
    return pd.Series(cells, dtype=object)


COLUMNS = {
    "uint64": np.array([0, 1, 2**64 - 1], "u8"),
    "int64": [-(2**63), 2**63 - 1, 0],
    "int8": np.array([-128, 0, 127], "i1"),
    "float": [-0.0, np.nan, np.inf],
    "float16": np.array([1, np.nan, 2], "f2"),
    "bool": [True, False, True],
    "str": ["a", None, "é"],
    "string": pd.array(["a", None, ""], "string[python]"),
    "Int64": pd.array([2**62 + 1, None, 3]),
    "Float64": pd.arrays.FloatingArray(np.array([1.0, np.nan, 2]), np.array([False, False, True])),
    "boolean": pd.array([True, None, False]),
    "seconds": np.array(["2020-01-01", "NaT", "1066-01-01"], "M8[s]"),
    "nanoseconds": DAYS.as_unit("ns") + pd.Timedelta(1),
    "zoned": DAYS.tz_localize("America/Chicago"),
    "utc": DAYS.tz_localize(UTC),
    "offset": DAYS.tz_localize(timezone(timedelta(hours=-6))),
    "span": pd.to_timedelta([1, None, 3], unit="s"),
    "period": DAYS.to_period("M"),
    "interval": pd.interval_range(0, 3),
    "category": pd.Categorical(["b", None, "a"], ["z", "b", "a"], ordered=True),
    "numbered category": pd.Categorical([3, 1, None], [3, 2, 1]),
    "empty category": pd.Categorical([None] * 3),
    "bins": pd.cut([1, 5, 9], 2),
    "arrow": pd.array([1, None, 3], "int32[pyarrow]"),
    "arrow list": pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
    "all None": objects(None, None, None),
    "all NaN": objects(np.nan, np.nan, np.nan),
    "text and NaN": objects("a", np.nan, "b"),
    "flags and NaN": objects(True, np.nan, False),
    "two kinds of gap": objects("a", None, np.nan),
    "mixed": objects(1, "1", 1.0),
    "huge": objects(2**80, 1, None),
    "dates": objects(date(2020, 1, 1), None, date(1, 1, 1)),
    "times": objects(time(1), None, time(2, 3)),
    "datetimes": objects(datetime(2020, 1, 1, tzinfo=UTC), pd.NaT, DAYS[0]),
    "decimals": objects(Decimal("1.10"), Decimal("2.5"), None),
    "lists": objects([1, 2], [], None),
    "ragged dicts": objects({"a": 1}, {"b": 2.0}, {}),
    "arrays": objects(np.arange(2), np.arange(3), None),
    "bytes": objects(b"\0", b"", None),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_returns_equal_and_writable_whether_full_or_empty(local, name):
    frame = pd.DataFrame({name: COLUMNS[name]})
    if name == "offset" and pd.__version__.startswith("2."):
        # Beside pandas 2, Arrow gives the offset back as another type.
        with pytest.raises(NotStorable, match="column 'offset'"):
            local.stage(frame)
        return
    back = assert_returns(local, frame)
    assert_returns(local, frame.iloc[:0])
    back.iloc[[0]] = frame.iloc[[0]]
    assert checksum(local, back) == checksum(local, frame)


INDEXES = {
    "stepped": pd.RangeIndex(10, 4, -2, name="n"),
    "filtered": pd.Index([7, 2, 2]),
    "named like a column": pd.Index(["x", "y", None], name="a"),
    "objects": pd.Index(["a", "b", "c"], dtype=object),
    "mixed": pd.Index([1, "1", (1, 2)], tupleize_cols=False),
    "daily": pd.date_range("2020-03-07", periods=3, tz="America/Chicago"),
    "months": pd.period_range("2020-01", periods=3, freq="M"),
    "categories": pd.CategoricalIndex(["b", "a", "b"], ["b", "a", "c"]),
    "multi": pd.MultiIndex.from_arrays([["a", "a", "b"], [1, 2, 1]], names=["k", None]),
}


@pytest.mark.parametrize("name", INDEXES)
def test_an_index_returns_equal_on_either_axis(local, name):
    frame = pd.DataFrame({"a": [1, 2, 3]}, index=INDEXES[name])
    assert_returns(local, frame)
    assert_returns(local, frame.T)
    assert_returns(local, frame[[]])


def test_attrs_series_and_bare_frames_return_equal(local):
    frame = pd.DataFrame(np.eye(2))
    frame.attrs = {"units": ("m", "s"), "day": date(2020, 1, 1)}
    assert_returns(local, frame)
    assert_returns(local, pd.DataFrame())
    assert_returns(local, pd.DataFrame(columns=["a", "b"]))
    for name in (None, "a", 3, ("a", 1)):
        series = pd.Series([1.5, None], index=["x", "y"], name=name)
        pd.testing.assert_series_equal(through(local, series), series)


@pytest.mark.filterwarnings("ignore::pandas.errors.DtypeWarning")
def test_every_real_storm_file_returns_equal(local, shared):
    files = sorted((shared / "data/storm_events").iterdir())
    assert len(files) > 20
    for file in files:
        frame = pd.read_csv(file)
        for each in (frame, frame[frame.STATE == "KANSAS"]):
            with local.stage(each) as staged:
                pd.testing.assert_frame_equal(staged.load(), each, check_exact=True, check_index_type=True)


def test_other_tools_read_a_stored_frame(local):
    names = ["uint64", "float", "str", "Int64", "zoned", "category", "dates"]
    frame = pd.DataFrame({name: COLUMNS[name] for name in names}).set_axis(pd.Index([4, 8, 9], name="id"))
    with local.stage(frame) as staged:
        pd.testing.assert_frame_equal(pd.read_parquet(io.BytesIO(staged.data)), frame)
        assert pl.read_parquet(staged.data).height == 3


@pytest.mark.parametrize(
    "column",
    [[1j, 2j], objects(object(), "secret"), pd.arrays.SparseArray([1, 0])],
    ids=["complex", "object", "sparse"],
)
def test_a_column_that_would_change_is_refused_by_name(local, column):
    with pytest.raises(NotStorable, match=r"column 'odd'.*Convert") as refusal:
        local.stage(pd.DataFrame({"odd": column}))
    assert "secret" not in str(refusal.value)


def test_the_profile_gives_the_shape_and_no_category(local):
    with local.stage(pd.DataFrame({"a": pd.Categorical(["secret"]), 2: [1]})) as staged:
        assert staged.profile == Profile(1, (("a", "category"), ("2", "int64")))
    with local.stage(pl.Series("a", ["secret"], pl.Enum(["secret"]))) as staged:
        assert staged.profile == Profile(1, (("a", "Enum"),))


ROWS = st.lists(st.tuples(st.none() | st.floats(), st.none() | st.text(max_size=3)), min_size=1, max_size=12)


@given(ROWS, st.integers(0, 12))
def test_chunks_slices_and_nan_payloads_leave_the_checksum_alone(local, rows, cut):
    def table(rows, nan):
        numbers = [nan if number != number else number for number, _ in rows]
        return pa.table(
            {
                "n": pa.array(numbers, pa.float64()),
                "t": pa.array([text for _, text in rows], pa.string()),
                "l": pa.array([[n] for n in numbers], pa.list_(pa.float64())),
                "s": pa.array([{"n": n} for n in numbers], pa.struct({"n": pa.float64()})),
            }
        )

    plain = table(rows, np.nan)
    pieces = pa.concat_tables([table([(1.0, "x"), *rows[:cut]], ODD_NAN)[1:], table(rows[cut:], ODD_NAN)])
    for convert in (lambda t: t, pl.from_arrow, lambda t: t.select(["n", "t"]).to_pandas()):
        assert checksum(local, convert(plain)) == checksum(local, convert(pieces))
    assert repr(through(local, pieces).to_pylist()) == repr(plain.to_pylist())


def test_chunks_of_a_table_with_many_pages_leave_the_checksum_alone(local):
    numbers = np.random.default_rng(0).random(200_000)
    table = pa.table({"n": numbers, "t": pa.array(numbers).cast(pa.string())})
    pieces = pa.Table.from_batches(table.to_batches(777))
    assert checksum(local, table) == checksum(local, pieces)
    assert checksum(local, table.to_pandas()) == checksum(local, pieces.to_pandas())


@given(st.lists(st.tuples(st.integers(-9, 9), st.booleans()), max_size=9))
def test_values_hidden_under_nulls_leave_the_checksum_alone(local, cells):
    numbers, hidden = np.array([n for n, _ in cells], "i8"), np.array([h for _, h in cells], bool)
    for kind, dtype in ((pd.arrays.IntegerArray, "i8"), (pd.arrays.FloatingArray, "f8")):
        a, b = (pd.Series(kind(each.astype(dtype), hidden)) for each in (numbers, numbers * ~hidden))
        assert checksum(local, a) == checksum(local, b)


ARROW = {
    "seconds": pa.array([1, None], pa.timestamp("s", "UTC")),
    "decimal": pa.array([Decimal("1.50"), None]),
    "date64": pa.array([date(2020, 1, 1), None], pa.date64()),
    "time": pa.array([1, None], pa.time32("s")),
    "dictionary": pa.array(["b", "a"]).dictionary_encode(),
    "numbered dictionary": pa.array([5, 3]).dictionary_encode(),
    "map": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8())),
    "fixed list": pa.array([[1.0, np.nan], [2, 3]], pa.list_(pa.float32(), 2)),
    "view": pa.array(["a", None], pa.string_view()),
    "null": pa.nulls(2),
}


@pytest.mark.parametrize("name", ARROW)
def test_an_arrow_table_returns_equal(local, name):
    table = pa.table({name: ARROW[name]}, metadata={"about": "this"})
    for value in (table, table.to_batches()[0]):
        back = through(local, value)
        assert back.schema.equals(value.schema, check_metadata=True)
        assert repr(back.to_pylist()) == repr(value.to_pylist())


def test_columns_that_share_a_name_return_in_their_places(local):
    table = pa.Table.from_arrays([pa.array([1, 2]), pa.array([0.5, 1.5]), pa.array(["x", "x"])], ["a"] * 3)
    for each in (table, table.select([0, 1]), pa.table({"a.b": [1], "a": [{"b": "x"}]})):
        assert through(local, each).equals(each)


def test_big_endian_numbers_return_equal(local):
    numbers = pd.Series(np.array([1, 256], ">i4"))
    back = through(local, numbers)
    assert (back.dtype, back.tolist()) == (numbers.dtype, [1, 256])


def test_what_parquet_cannot_hold_is_refused_in_arrow_and_polars(local):
    with pytest.raises(NotStorable, match="column 'odd'"):
        local.stage(pa.table({"odd": [{}]}))
    with pytest.raises(NotStorable, match="column 'odd'"):
        local.stage(pl.Series("odd", [object()]))


def test_a_polars_frame_returns_equal(local):
    frame = pl.DataFrame(
        {
            "text": ["a", None],
            "float": [np.nan, None],
            "category": pl.Series(["b", "a"], dtype=pl.Categorical),
            "enum": pl.Series(["b", None], dtype=pl.Enum(["z", "b"])),
            "zoned": pl.Series(DAYS[:2].tz_localize("America/Chicago")),
            "time": [time(1), None],
            "decimal": [Decimal("1.5"), None],
            "list": [[1.0], None],
            "struct": [{"a": 1}, None],
            "null": [None, None],
        }
    )
    for each in (frame, frame.clear(), frame[1:], pl.DataFrame()):
        assert_polars_equal(through(local, each), each, check_exact=True)
    assert through(local, pl.Series([1, 2])).equals(pl.Series([1, 2]), check_names=True)


def test_categories_that_polars_saw_elsewhere_leave_the_checksum_alone(local):
    wide = pl.Series("c", ["q", "p", "r"], pl.Categorical)
    assert checksum(local, wide[1:]) == checksum(local, pl.Series("c", ["p", "r"], pl.Categorical))


def test_a_geodataframe_returns_equal_and_is_geoparquet(local):
    shapes = gpd.GeoSeries([Point(-98, 38, 5), None, LineString([(0, 0), (1, 1)])], crs=4326)
    frame = gpd.GeoDataFrame(
        {"n": [1, 2, 3], "other": shapes.to_crs(3857), "place": shapes}, geometry="place"
    )
    frame = frame.set_axis([5, 6, 9])
    assert_geodataframe_equal(through(local, frame), frame)
    assert_geoseries_equal(through(local, shapes), shapes)
    with local.stage(frame) as staged:
        assert_geodataframe_equal(gpd.read_parquet(io.BytesIO(staged.data)), frame)


def test_every_table_type_can_be_seen_as_pandas():
    frame = pd.DataFrame({"a": [1, 2]})
    for table in (frame, frame.a, pa.table(frame), pl.from_pandas(frame), pl.Series("a", [1, 2])):
        pd.testing.assert_frame_equal(as_pandas(table), frame)
    assert as_pandas({"a": [1, 2]}) is None


def test_a_linear_ring_comes_back_as_a_ring(local):
    points = [(0, 0, 1), (1, 1, 1), (1, 0, 1), (0, 0, 1)]
    ring, line = LinearRing(points), LineString(points)
    nested = GeometryCollection([line, GeometryCollection([Point(1, 2, 3), ring])])
    shapes = gpd.GeoSeries([ring, line, None, nested, LinearRing()], crs=4326)
    for value in (gpd.GeoDataFrame({"at": shapes}, geometry="at"), pd.DataFrame({"at": shapes})):
        assert [each and each.wkt for each in through(local, value)["at"]] == [
            each and each.wkt for each in shapes
        ]
    assert checksum(local, shapes[:1]) != checksum(local, gpd.GeoSeries([line], crs=4326))
