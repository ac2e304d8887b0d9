"""A pandas table keeps its meaning in other libraries."""

from datetime import timedelta

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from kfm_dagster.store.codecs import Unreadable
from tests.cli.shell import define, run


def stored(lab, table):
    with lab.engine.store.stage(table) as staged:
        lab.engine.store.keep(staged)
        return staged.artifact


def test_a_named_range_durations_and_ordered_categories_arrive(lab):
    size = pd.Categorical(["lo", "hi"], ["lo", "mid", "hi"], ordered=True)
    table = pd.DataFrame(
        {"size": size, "took": pd.to_timedelta([90, 1], "s")}, pd.RangeIndex(2001, 2003, name="year")
    )
    artifact, expected = stored(lab, table), ("hi", timedelta(seconds=90), 2002)
    assert lab.engine.load(artifact, duckdb.DuckDBPyRelation).aggregate(
        "max(size), max(took), max(year)"
    ).fetchall() == [expected]
    for kind in (pl.DataFrame, pl.LazyFrame):
        assert lab.engine.load(artifact, kind).lazy().max().collect().row(0) == expected
    assert lab.engine.load(artifact, pa.RecordBatchReader).read_all()["year"].to_pylist() == [2001, 2002]


def test_periods_load_only_in_pandas(lab):
    artifact = stored(lab, pd.DataFrame({"month": pd.period_range("2020-01", periods=2, freq="M")}))
    with pytest.raises(Unreadable, match="only pandas"):
        lab.engine.load(artifact, pl.DataFrame)


def test_a_checkout_has_the_index_and_only_the_partitions_that_are_defined(lab):
    source = """
    @kfm.asset(partitions_def=dg.StaticPartitionsDefinition(list("{}")), volatile=False)
    def rain():
        return pd.DataFrame(dict(mm=[1]), pd.RangeIndex(2001, 2002, name="year"))
    """
    define(source.format("ab"))
    run("materialize")
    define(source.format("a"))
    run("checkout rain --output out")
    assert duckdb.connect().sql("select partition, year from 'out/rain/*/*.parquet'").fetchall() == [
        ("a", 2001)
    ]
