"""A project's asset checks judge before publication."""

import dagster as dg
import pandas as pd
import pytest

import kfm_dagster as kfm
from tests.lab import SILENT

LETTERS = dg.StaticPartitionsDefinition(["a", "b", "c"])
both = pytest.mark.parametrize("library", [dg, kfm], ids=["plain", "ours"])


class Limit(dg.Config):
    most: int = 10


class Floor(dg.ConfigurableResource):
    least: int


def from_file(lab, name, library=kfm, **options):
    def body(context):
        return int((lab.folder / (context.partition_key if options else name)).read_text())

    return library.asset(name=name, **options)(body)


def write(lab, **numbers):
    for name, number in numbers.items():
        lab.write(name, str(number))


def result(passed, **more):
    return dg.AssetCheckResult(passed=bool(passed), **more)


@both
def test_a_blocking_check_keeps_a_bad_result_from_everyone(lab, library):
    @dg.asset_check(asset="n", blocking=True)
    def small(context: dg.AssetCheckExecutionContext, n: int):
        context.log.info(f"In {context.run.run_id}")
        yield result(n < 10, description="it must be small", metadata={"limit": 10})

    n = from_file(lab, "n", library)
    write(lab, n=1)
    assert lab.run(n, small).checks["small"].passed
    write(lab, n=20)
    ran = lab.run(n, small, ok=False)
    assert (ran.outcomes, lab.io.load("n"), len(lab.events())) == ({"n": "rejected"}, 1, 1)
    assert "n was rejected: small: it must be small" in ran.error
    shown = lab.instance.event_log_storage.get_latest_asset_check_execution_by_key([small.check_key])
    said = shown[small.check_key].evaluation
    assert (said.check_name, said.passed, said.metadata["limit"].value) == ("small", False, 10)
    without = dg.AssetSelection.assets("n").without_checks()
    assert lab.run(n, small, ok=False, selection=without).outcomes == {"n": "rejected"}


def test_a_warning_or_a_check_that_does_not_block_stops_nothing_and_one_that_breaks_does(lab):
    warns = dg.asset_check(asset="n", name="warns", blocking=True)(
        lambda n: result(False, severity=dg.AssetCheckSeverity.WARN)
    )
    loose = dg.asset_check(asset="n", name="loose")(lambda n: result(False))
    breaks = dg.asset_check(asset="n", name="breaks", blocking=True)(lambda n: result({}[f"secret {n}"]))
    write(lab, n=1)
    n = from_file(lab, "n")
    assert lab.run(n, warns, loose).outcomes == {"n": "published"}
    write(lab, n=2)
    error = lab.run(n, breaks, ok=False).error
    assert ("The check breaks raised KeyError" in error, "secret" in error, lab.io.load("n")) == (
        True,
        False,
        1,
    )


def test_a_check_gets_its_resources_and_config_and_is_asked_again_when_they_change(lab):
    @dg.asset_check(asset="n", blocking=True)
    def within(n, config: Limit, floor: Floor):
        return result(floor.least <= n <= config.most)

    def run(least, ok, **config):
        ran = lab.run(n, within, ok=ok, resources={"floor": Floor(least=least)}, config={"n_within": config})
        return ran.outcomes["n"]

    n = kfm.asset(name="n", volatile=False)(lambda: 15)
    assert (run(0, False), run(0, True, most=20), run(0, True, most=20)) == (
        "rejected",
        "published",
        "duplicate",
    )
    assert (run(16, False, most=20), run(0, True, most=20), run(0, False)) == (
        "rejected",
        "relabelled",
        "rejected",
    )


@pytest.mark.parametrize("loaded", [False, True])
def test_any_check_can_be_listed_as_a_gate(lab, loaded):
    @dg.asset_check(asset="n")
    def above(n, floor: Floor):
        return result(n >= floor.least)

    @kfm.asset(gates=[above])
    def n():
        return int((lab.folder / "n").read_text())

    @kfm.multi_asset(outs={"m": dg.AssetOut()}, gates={"m": [above]})
    def other(n):
        return n - 1

    assets, resources = [n, other, *[above] * loaded], {"floor": Floor(least=5)}
    write(lab, n=5)
    ran = lab.run(*assets, resources=resources, ok=False)
    assert ran.outcomes == {"n": "published", "m": "rejected"}
    said = [(each.asset_key.path[0], each.passed) for each in ran.result.get_asset_check_evaluations()]
    assert sorted(said) == [("m", False), ("n", True)]
    write(lab, n=4)
    assert lab.run(*assets, resources=resources, ok=False).outcomes == {"n": "rejected"}
    assert not dg.materialize_to_memory([n], SILENT, resources=resources, raise_on_error=False).success
    with pytest.raises(kfm.KfmError, match="An asset goes in deps="):
        kfm.asset(name="x", gates=[n])(lambda: 1)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_another_input_has_its_turn_first_and_is_then_watched(lab, elsewhere):
    @dg.asset_check(asset="a", blocking=True, additional_ins={"z": dg.AssetIn("z")})
    def below(a, z):
        return result(a < z)

    @dg.asset(io_manager_key="files" if elsewhere else None, op_tags={"dagster/priority": -1})
    def z():
        return int((lab.folder / "z").read_text())

    def run(ok, **numbers):
        write(lab, **numbers)
        ran = lab.run(a, z, below, ok=ok, resources={"files": dg.FilesystemIOManager(base_dir="files")})
        return ran.outcomes["a"], lab.io.load("a")

    a = from_file(lab, "a")
    assert run(True, a=1, z=2) == ("published", 1)
    assert run(True, a=5, z=6) == ("published", 5)
    assert run(False, a=9) == ("rejected", 5)


def test_one_function_may_check_two_assets_that_must_change_together(lab):
    specs = [dg.AssetCheckSpec("equal", asset=each, blocking=True) for each in "ab"]

    @dg.multi_asset_check(specs=specs, ins={"a": dg.AssetIn("a"), "b": dg.AssetIn("b")})
    def equal(a, b):
        for each in "ab":
            yield result(a == b, asset_key=each, check_name="equal")

    assets = from_file(lab, "a"), from_file(lab, "b"), equal
    for a, b, published in ((1, 1, 1), (2, 2, 2), (3, 4, 2)):
        write(lab, a=a, b=b)
        lab.run(*assets, ok=a == b)
        assert (lab.io.load("a"), lab.io.load("b")) == (published, published)


def test_a_check_of_one_output_sees_the_others_of_the_same_run(lab):
    @kfm.multi_asset(outs={"low": dg.AssetOut(), "high": dg.AssetOut()})
    def pair():
        return tuple(map(int, (lab.folder / "pair").read_text().split()))

    @dg.asset_check(asset="low", blocking=True, additional_ins={"high": dg.AssetIn("high")})
    def ordered(low, high):
        return result(low < high)

    for text, ok in (("1 2", True), ("5 6", True), ("5 4", False)):
        write(lab, pair=text)
        lab.run(pair, ordered, ok=ok)
    assert (lab.io.load("low"), lab.io.load("high")) == (5, 6)


def test_a_partitioned_check_judges_each_slot_of_a_range(lab):
    @dg.asset_check(asset="n", blocking=True, partitions_def=LETTERS)
    def small(context, n: int):
        return result(n < 10 or context.partition_key == "c")

    write(lab, a=1, b=20, c=30)
    ran = lab.run(from_file(lab, "n", partitions_def=LETTERS), small, span=("a", "c"), ok=False)
    assert ran.outcomes == {"n[a]": "published", "n[b]": "rejected", "n[c]": "published"}


def test_a_check_of_all_partitions_sees_them_all_and_lets_bad_ones_be_mended(lab):
    @dg.asset_check(asset="n", blocking=True)
    def distinct(n: dict):
        return result(len(set(n.values())) == len(n) and min(n.values(), default=0) >= 0)

    def run(partition, ok):
        only = dg.AssetSelection.assets("n").without_checks()
        return lab.run(n, distinct, partition=partition, ok=ok, selection=only).outcomes[f"n[{partition}]"]

    n = from_file(lab, "n", partitions_def=LETTERS)
    write(lab, a=-1, b=-2)
    lab.run(n, span=("a", "b"))
    write(lab, a=1, b=2, c=1)
    assert (run("a", True), run("b", True), run("c", False)) == ("published", "published", "rejected")


def test_a_check_without_arguments_judges_an_effect_or_loads_the_candidate(lab):
    @kfm.asset
    def filled():
        (lab.folder / "table").write_text((lab.folder / "n").read_text())

    @dg.asset_check(asset="filled", blocking=True)
    def small():
        return result(int((lab.folder / "table").read_text()) < 10)

    @dg.asset_check(asset="n", blocking=True)
    def loads(io_manager: dg.ResourceParam[kfm.IdempotentIOManager]):
        return result(io_manager.load("n") < 10)

    for number, outcome in ((1, "published"), (20, "rejected")):
        write(lab, n=number)
        ran = lab.run(filled, small, from_file(lab, "n"), loads, ok=number == 1)
        assert ran.outcomes == {"filled": outcome, "n": outcome}


def test_checks_that_need_the_published_result_are_left_to_dagster_with_a_warning(lab):
    from dagster_duckdb import DuckDBResource
    from dagster_duckdb_pandas import DuckDBPandasIOManager

    @kfm.asset(copy_to="warehouse")
    def rows() -> pd.DataFrame:
        return pd.DataFrame({"n": [1]})

    @dg.asset_check(asset=rows, blocking=True)
    def in_warehouse(duckdb: DuckDBResource):
        with duckdb.get_connection() as connection:
            return result(connection.execute("select * from public.rows").fetchall())

    @dg.asset_check(asset=rows, blocking=True)
    def logged(context):
        return result(context.instance.get_latest_materialization_event(dg.AssetKey("rows")))

    resources = {
        "warehouse": DuckDBPandasIOManager(database="w.duckdb"),
        "duckdb": DuckDBResource(database="w.duckdb"),
    }
    ran = lab.run(rows, in_warehouse, logged, resources=resources)
    log = " ".join(each.user_message for each in lab.instance.all_logs(ran.result.run_id))
    assert all(f"{each} judges rows only after it is published" in log for each in ("in_warehouse", "logged"))


@pytest.mark.parametrize(
    ("partitions", "key"),
    [
        (dg.DynamicPartitionsDefinition(name="files"), "x"),
        (dg.DailyPartitionsDefinition("2025-01-01", end_date="2025-01-03"), "2025-01-02"),
        (dg.MultiPartitionsDefinition({"p": LETTERS, "q": LETTERS}), "a|b"),
    ],
    ids=["dynamic", "daily", "two dimensions"],
)
def test_a_check_knows_the_partition_and_gets_the_table_that_it_asks_for(lab, partitions, key):
    import polars as pl

    @kfm.asset(partitions_def=partitions)
    def rows():
        return pd.DataFrame({"n": [1]})

    @dg.asset_check(asset=rows, blocking=True, partitions_def=partitions)
    def one(context, rows: pl.DataFrame):
        return result(False, description=f"{context.partition_key} has {rows.height}")

    @dg.asset_check(asset=rows, blocking=True)
    def every(context, rows: dict[str, pl.DataFrame]):
        return result(False, description=f"{context.partition_key} is in {list(rows)}")

    lab.instance.add_dynamic_partitions("files", ["x", "y"])
    ran = lab.run(rows, one, every, partition=key, ok=False)
    assert [each.verdict.message for each in lab.state("rows", key).waiting.checks] == [
        f"{key} is in ['{key}']",
        f"{key} has 1",
    ], ran.error
