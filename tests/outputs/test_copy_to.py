"""`copy_to`, on dagster-duckdb's IO managers."""

import dagster as dg
import duckdb
import pandas as pd
import polars as pl
import pytest
from dagster_duckdb_pandas import DuckDBPandasIOManager
from dagster_duckdb_polars import DuckDBPolarsIOManager

import kfm_dagster as kfm
from kfm_dagster.model import failpoints
from kfm_dagster.store.casts import changed_columns
from tests.cli.shell import FOOTER, HEADER, name, outcomes, run

PROJECT = """
from dagster_duckdb_{library} import DuckDB{title}IOManager
import {library} as tables

def positive(table):
    least = min(table["n"])
    return kfm.Verdict(least > 0, "n must be positive", "hold" if least == 0 else "reject")

@kfm.asset(
    source=kfm.Source("in/{{partition}}.csv"),
    partitions_def=dg.StaticPartitionsDefinition(["a", "b"]),
    metadata={{"partition_expr": "place"}},
    gates=[positive],
    copy_to="duckdb",
)
def counts(step: kfm.Step):
    return tables.read_csv(step.source)

@kfm.asset(deps=[counts], volatile=False)
def total():
    import duckdb
    with duckdb.connect("w.duckdb") as connection:
        return connection.sql("select coalesce(sum(n), 0)::int from public.counts").fetchall()[0][0]
"""


def rows(table="counts", file="w.duckdb"):
    with duckdb.connect(file) as connection:
        return sorted(connection.sql(f"select * from public.{table}").fetchall())


@pytest.fixture
def copies(monkeypatch):
    points = []
    monkeypatch.setattr(failpoints, "observers", [points.append])
    return lambda: points.count("copy.began")


def planned():
    return {name(each): (each["action"], each["blocked_by"]) for each in run("plan --json")["slots"]}


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_the_warehouse_follows_the_heads(lab, copies, library):
    def define(file):
        footer = FOOTER.replace(
            '"other": other', f'"duckdb": DuckDB{library.title()}IOManager(database="{file}")'
        )
        lab.write("definitions.py", HEADER + PROJECT.format(library=library, title=library.title()) + footer)

    def deliver(place, n):
        lab.write(f"in/{place}.csv", f"place,n\n{place},{n}\n")

    define("w.duckdb")
    deliver("a", 1)
    deliver("b", 2)
    run("materialize")
    assert (rows(), lab.io.load("total"), copies()) == ([("a", 1), ("b", 2)], 3, 2)
    assert set(outcomes("materialize").values()) == {"duplicate"}
    deliver("a", -1)
    run("materialize", code=1)
    assert (rows(), copies()) == ([("a", 1), ("b", 2)], 2)

    deliver("a", 0)
    run("materialize counts", code=1)
    run("approve counts --partition a --reason fine --yes")
    assert planned()["counts[a]"] == ("check", None)
    run("materialize")
    assert (rows(), lab.io.load("total")) == ([("a", 0), ("b", 2)], 2)

    for partition in "ab":
        run(f"rollback counts --partition {partition} --reason bad")
    assert planned()["counts[a]"][0] == planned()["counts[b]"][0] == "check"
    run("materialize")
    assert (rows(), lab.io.load("total")) == ([("a", 1)], 1)
    assert planned()["counts[a]"] == ("reuse", "rollback")

    define("another.duckdb")
    run("materialize counts")
    assert rows(file="another.duckdb") == [("a", 1)]
    run("verify")


class Refusing(dg.IOManager):
    def __init__(self):
        self.refuses, self.given = True, []

    def handle_output(self, context, obj):
        if self.refuses:
            raise ValueError("no room")
        self.given.append(obj)

    def load_input(self, context): ...


def test_a_target_that_refuses_fails_the_step_and_readers_wait_for_the_next(lab):
    target = Refusing()
    table = kfm.asset(name="table", copy_to="target", volatile=False)(lambda: [1])
    reader = kfm.asset(name="reader", deps=[table])(lambda: 1)
    options = {"resources": {"target": target}}
    error = lab.run(table, reader, ok=False, **options).error
    assert "The copy of table to target failed" in error
    assert "kfm materialize table" in error
    assert lab.run(table, reader, selection=[reader], ok=False, **options).outcomes == {"reader": "blocked"}
    target.refuses = False
    assert lab.run(table, reader, **options).outcomes == {"table": "duplicate", "reader": "published"}
    lab.run(table, **options)
    assert target.given == [[1]]
    lab.run(table, tags={"kfm/force": "true"}, **options)
    lab.run(table, tags={"kfm/replay": "true"}, **options)
    assert target.given == [[1], [1]]


@pytest.mark.parametrize("point", ["committed", "copy.began", "copy.written"])
def test_a_copy_that_is_cut_off_is_made_again(lab, monkeypatch, point):
    def cut_off(reached):
        if reached == point:
            raise SystemExit

    table = kfm.asset(name="counts", copy_to="duckdb", volatile=False)(lambda: pd.DataFrame({"n": [1]}))
    resources = {"duckdb": DuckDBPandasIOManager(database="w.duckdb")}
    with monkeypatch.context() as patch:
        patch.setattr(failpoints, "observers", [cut_off])
        lab.run(table, resources=resources, ok=False)
    assert lab.state("counts").copy_is_behind("duckdb")
    assert lab.run(table, resources=resources).outcomes == {"counts": "duplicate"}
    assert (rows(), lab.state("counts").copy_is_behind("duckdb")) == ([(1,)], False)


def test_outputs_of_a_range_with_two_dimensions_are_copied_beside_a_resource(lab):
    days = dg.DailyPartitionsDefinition(start_date="2024-01-01", end_date="2024-01-03")
    partitions = dg.MultiPartitionsDefinition({"day": days, "place": dg.StaticPartitionsDefinition(["a"])})

    @kfm.multi_asset(
        outs={
            "counts": dg.AssetOut(metadata={"partition_expr": {"day": "day", "place": "place"}}),
            "n": dg.AssetOut(),
        },
        partitions_def=partitions,
        copy_to={"counts": "duckdb"},
        volatile=False,
        read_only=True,
    )
    def made(context, scale: dg.ResourceParam[int]):
        keys = context.partition_key.keys_by_dimension
        return pl.DataFrame(
            {"day": [pd.Timestamp(keys["day"]).date()], "place": [keys["place"]], "n": [scale]}
        ), 1

    for scale in (1, 2):
        resources = {"duckdb": DuckDBPolarsIOManager(database="w.duckdb"), "scale": scale}
        lab.run(made, span=("2024-01-01|a", "2024-01-02|a"), resources=resources)
    assert [(day.day, n) for day, _, n in rows()] == [(1, 2), (2, 2)]


def test_another_io_manager_key_is_pointed_to_copy_to(lab):
    table = kfm.asset(name="counts", io_manager_key="duckdb")(lambda: 1)
    error = lab.run(table, resources={"duckdb": DuckDBPandasIOManager(database="w.duckdb")}, ok=False).error
    assert 'copy_to="duckdb"' in error


def test_a_forced_copy_runs_its_readers_again(lab):
    table = kfm.asset(name="counts", copy_to="duckdb", volatile=False)(lambda: pd.DataFrame({"n": [1]}))
    reader = kfm.asset(name="reader", deps=[table], volatile=False)(lambda: 1)
    options = {"resources": {"duckdb": DuckDBPandasIOManager(database="w.duckdb")}}
    lab.run(table, reader, **options)
    lab.run(table, tags={"kfm/force": "true"}, **options)
    assert [lab.run(table, reader, **options).outcomes["reader"] for _ in "12"] == ["unchanged", "duplicate"]


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, duckdb.DuckDBPyRelation])
def test_an_input_gets_only_the_columns_that_it_asks_for(lab, kind):
    table = kfm.asset(name="table", volatile=False)(lambda: pd.DataFrame({"a b": [1], "secret": [2]}))

    def names(table: kind):
        return table.collect_schema().names() if kind is pl.LazyFrame else list(table.columns)

    for chosen in (["secret", "a b"], ["a b"]):
        lab.run(table, kfm.asset(ins={"table": dg.AssetIn(metadata={"columns": chosen})})(names))
        assert lab.io.load("names") == chosen


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_values_that_the_warehouse_casts_fail_the_copy_and_hold_its_readers_back(lab, library):
    manager = f'"duckdb": DuckDB{library.title()}IOManager(database="w.duckdb")'
    project = PROJECT.format(library=library, title=library.title())
    lab.write("definitions.py", HEADER + project + FOOTER.replace('"other": other', manager))
    lab.write("in/a.csv", "place,n\na,1\n")
    lab.write("in/b.csv", "place,n\nb,2.0\n")
    run("materialize")
    lab.write("in/b.csv", "place,n\nb,2.4\n")
    assert "other values in n" in " ".join(run("materialize", code=1).split())
    assert planned()["counts[b]"] == ("check", None)

    with duckdb.connect("w.duckdb") as connection:
        connection.sql("drop table public.counts")
        connection.sql("create table public.counts (place text, n double)")
    run("materialize counts --force")
    assert rows() == [("a", 1), ("b", 2.4)]


@pytest.mark.parametrize(
    ("columns", "given", "changed"),
    [
        ("n double, t text", {"n": [1, None], "t": [7, 8]}, []),
        (
            "N int, t timestamptz",
            {"n": [2.0], "t": [pd.Timestamp("2024-01-01 10:00:00.123456789-06:00")]},
            [],
        ),
        ("c text, l int[]", {"c": pd.Categorical(["b", "a"]), "l": [[1], [2, 3]]}, []),
        ("zip int, day date", {"zip": ["06701"], "day": [pd.Timestamp("2024-01-01 10:00")]}, ["zip", "day"]),
        ("lat double, lon double", {"lon": [-98.0], "lat": [38.0]}, ["lon", "lat"]),
        ("mm double", {"inches": [1.0]}, ["inches"]),
    ],
)
def test_only_a_cast_that_changes_a_value_counts(columns, given, changed):
    with duckdb.connect() as connection:
        connection.register("given", table := pd.DataFrame(given))
        connection.sql(f"create table kept ({columns}); insert into kept select * from given")
        assert changed_columns(table, connection.sql("from kept").df()) == changed
