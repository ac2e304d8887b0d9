"""Tables reach DuckDB whole, or leave it as it was."""

import datetime as dt
from decimal import Decimal

import dagster as dg
import duckdb
import pandas as pd
import polars as pl
import pytest
from dagster_duckdb_pandas import DuckDBPandasIOManager
from dagster_duckdb_polars import DuckDBPolarsIOManager

import kfm_dagster as kfm
from tests.cli.shell import FOOTER, HEADER, run
from tests.outputs.test_copy_to import rows

PLACES = dg.StaticPartitionsDefinition(["a", "b"])


def copy(lab, partition, table, *, partitions=PLACES, ok=True):
    @kfm.asset(partitions_def=partitions, metadata={"partition_expr": "p"}, copy_to="db", volatile=True)
    def counts():
        return table

    manager = DuckDBPolarsIOManager if isinstance(table, pl.DataFrame) else DuckDBPandasIOManager
    resources = {"db": manager(database="w.duckdb")}
    return lab.run(counts, span=(partition, partition), resources=resources, ok=ok)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_ordinary_types_arrive_by_name_whatever_the_first_partition_had(lab, library):
    moment = pd.Timestamp("2024-06-01 01:00", tz="America/Chicago")
    first = {"p": "a", "kind": "oak", "price": Decimal("1.5"), "note": None, "ok": True, "x": 1, "y": 2}
    second = {"p": "b", "kind": "elm", "price": Decimal("10.25"), "note": "dry", "ok": None, "x": 3, "y": 4}
    both = {"day": dt.date(2024, 1, 1), "at": moment, 'odd "name"': [1, 2]}
    for row in ({**first, **both}, dict(reversed({**second, **both}.items()))):
        table = pd.DataFrame([row]).astype({"kind": "category"})
        copy(lab, row["p"], table if library == "pandas" else pl.from_pandas(table))
    assert rows() == [(*first.values(), *both.values()), (*second.values(), *both.values())]


def test_a_table_that_does_not_fit_leaves_the_warehouse_as_it_was(lab):
    copy(lab, "a", pd.DataFrame({"p": ["a"], "n": [1.0]}).astype({"n": int}).groupby("p").sum())
    for columns, said in [
        ({"p": ["a"], "n": [1.5]}, "other values in n (DOUBLE into BIGINT)"),
        ({"p": ["a"], "n": [2], "more": [3]}, "the same columns: more"),
        ({"p": ["a", "b"], "n": [2, 3]}, "1 of its 2 rows are not in this partition"),
    ]:
        assert said in copy(lab, "a", pd.DataFrame(columns), ok=False).error
        assert rows() == [("a", 1)]


def test_days_as_text_are_refused_unless_the_table_makes_dates_of_them(lab):
    days, table = dg.DailyPartitionsDefinition("2024-01-01"), pd.DataFrame({"p": ["2024-01-02"]})
    assert "not text" in copy(lab, "2024-01-02", table, partitions=days, ok=False).error
    with duckdb.connect("w.duckdb") as connection:
        connection.sql("create schema public; create table public.counts (p date)")
    copy(lab, "2024-01-02", table, partitions=days)
    assert rows() == [(dt.date(2024, 1, 2),)]


def test_a_run_after_an_erasure_empties_the_copies_of_all_that_it_reached(lab):
    project = """
import pandas as pd
from dagster_duckdb_pandas import DuckDBPandasIOManager

@kfm.asset(source=kfm.Source("sites.csv"), copy_to="db")
def sites(step: kfm.Step):
    return pd.read_csv(step.source)

@kfm.asset(copy_to="db")
def doubled(sites):
    return sites * 2
"""
    footer = FOOTER.replace('"other": other', '"db": DuckDBPandasIOManager(database="w.duckdb")')
    lab.write("definitions.py", HEADER + project + footer)
    lab.write("sites.csv", "n\n1\n")
    run("materialize")
    run("takedown sites --erase --yes --reason consent")
    run("materialize", code=1)
    assert (rows("sites"), rows("doubled")) == ([], [])
