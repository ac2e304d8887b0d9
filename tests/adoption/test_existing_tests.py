"""What a project's tests do with `@dg.asset`, they can do with ours."""

import asyncio
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import Mock

import dagster as dg
import pandas as pd
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine.core import Engine
from tests.governance.sites import sites as synthetic_sites
from tests.lab import SILENT, write_definitions

pytestmark = pytest.mark.usefixtures("lab")
both = pytest.mark.parametrize("library", [dg, kfm], ids=["stock", "ours"])


class Scale(dg.Config):
    by: int = 2


class Rate(dg.ConfigurableResource):
    value: int


def settled(library):
    return {"volatile": False} if library is kfm else {}


def test_a_result_gives_values_and_loads_only_those_that_are_asked_for(lab, monkeypatch):
    @kfm.asset(volatile=False)
    def one(config: Scale):
        return [config.by]

    @kfm.multi_asset(outs={"low": dg.AssetOut(), "high": dg.AssetOut(key="top")})
    def pair(one):
        return one[0], one[0] * 10

    first = lab.run(one, pair).result
    loads, load = [], Engine.load
    monkeypatch.setattr(Engine, "load", lambda *given: loads.append(given) or load(*given))
    again = lab.run(one, pair)
    assert (set(again.outcomes.values()), loads) == ({"duplicate"}, [])
    assert (again.result.output_for_node("one"), len(loads)) == ([2], 1)
    later = lab.run(one, pair, config={"one": {"by": 3}}).result
    assert [each.asset_value("top") for each in (first, again.result, later)] == [20, 20, 30]
    assert later.output_for_node("pair", "low") == 3


def test_a_range_gives_its_values_by_partition_and_a_hook_gets_the_value(lab):
    heard = []

    @dg.success_hook
    def hear(context):
        heard.append(context.op_output_values["result"])

    @kfm.asset(partitions_def=dg.StaticPartitionsDefinition(["a", "b"]), hooks={hear})
    def letters(step: kfm.Step):
        return step.partition * 2

    assert lab.run(letters, span=("a", "b")).result.asset_value("letters") == {"a": "aa", "b": "bb"}
    assert lab.run(letters, partition="b").result.asset_value("letters") == "bb"
    assert heard == [{"a": "aa", "b": "bb"}, "bb"]


@both
def test_a_direct_call_gets_resources_config_and_metadata_from_its_context(library):
    @library.asset(**settled(library))
    def scaled(context: dg.AssetExecutionContext, number: int, config: Scale, rate: Rate) -> int:
        context.add_output_metadata({"by": config.by})
        return number * config.by * rate.value

    context = dg.build_asset_context(resources={"rate": Rate(value=10)})
    assert (scaled(context, 1), context.get_output_metadata("result")) == (20, {"by": 2})
    assert scaled(dg.build_asset_context(asset_config={"by": 3}), number=1, rate=Rate(value=1)) == 3
    assert scaled(dg.build_asset_context(), 1, Scale(by=5), Rate(value=1)) == 5
    assert dg.with_resources([scaled], {"rate": Rate(value=7)})[0](dg.build_asset_context(), 1) == 14
    with pytest.raises(dg.DagsterInvalidInvocationError):
        scaled(number=1, rate=Rate(value=1))


@both
def test_a_direct_call_checks_types_and_takes_a_context_that_the_body_does_not(library):
    @library.asset
    def wrong(config: Scale) -> str:
        return config.by if config.by == 2 else "fine"

    assert wrong(dg.build_asset_context(asset_config={"by": 1})) == "fine"
    with pytest.raises(dg.DagsterTypeCheckDidNotPass):
        wrong()


@both
def test_generators_coroutines_and_several_outputs_can_be_called(library):
    @library.asset
    async def later(number):
        return number

    @library.multi_asset(specs=[dg.AssetSpec("a"), dg.AssetSpec("b")])
    def yielded(context, config: Scale) -> Iterator[dg.MaterializeResult]:
        for key in sorted(context.selected_asset_keys):
            yield dg.MaterializeResult(asset_key=key, metadata={"by": config.by})

    @library.multi_asset(outs={"a": dg.AssetOut(), "b": dg.AssetOut()})
    def returned(number) -> tuple[int, str]:
        return 1, number

    assert asyncio.run(later(4)) == 4
    assert [each.metadata for each in yielded(dg.build_asset_context())] == [{"by": 2}] * 2
    assert returned("x") == (1, "x")
    with pytest.raises(dg.DagsterTypeCheckDidNotPass):
        returned(2)


def test_a_direct_call_takes_a_step_anywhere_and_a_mock_for_a_context():
    @kfm.asset
    def it(number, step: kfm.Step, context):
        return number, step.partition, context.partition_key

    step = kfm.Step(partition="a")
    assert it(1, step, dg.build_asset_context(partition_key="b")) == (1, "a", "b")
    assert it(context=dg.build_asset_context(partition_key="b"), step=step, number=1) == (1, "a", "b")
    assert it(1, step, Mock(partition_key="c")) == (1, "a", "c")


@both
def test_assets_run_in_memory_every_time_and_hand_on_the_very_object(library):
    class Local:
        pass

    made = []

    @library.asset(**settled(library))
    def thing():
        made.append(Local())
        return made[-1]

    @library.multi_asset(outs={"same": dg.AssetOut(), "file": dg.AssetOut()})
    def pair(thing):
        Path("out.txt").write_text("x")
        return thing, Path("out.txt")

    for count in (1, 2):
        result = dg.materialize_to_memory([thing, pair], run_config=SILENT)
        assert (result.asset_value("thing"), len(made)) == (made[-1], count)
        assert isinstance(result.asset_value("same"), Local)
        assert result.output_for_node("pair", "file") == Path("out.txt")


@pytest.mark.parametrize("run", [dg.materialize, dg.materialize_to_memory])
def test_sources_gates_and_masks_apply_without_our_manager_and_nothing_is_left(lab, monkeypatch, run):
    monkeypatch.setenv("KFM_HOME", "production")
    monkeypatch.setenv("KFM_KILL_SWITCH_ETL", "1")
    lab.write("n.txt", "3")

    @kfm.asset(source=kfm.Source("n.txt", quiet_seconds=0), gates=[lambda number: number < 5])
    def number(step: kfm.Step):
        return int(step.source.read_text())

    @kfm.asset(
        governance=kfm.Governance(care_label="public", license="CC0-1.0", steward="Us", mask=kfm.H3Mask(4))
    )
    def sites():
        "Synthetic sites."
        return synthetic_sites()

    @kfm.asset
    def note(step: kfm.Step):
        (step.scratch / "note.txt").write_text("kept")
        return step.scratch / "note.txt"

    result = run([number, sites, note], run_config=SILENT)
    assert (result.asset_value("number"), result.asset_value("note").read_text()) == (3, "kept")
    assert not set(synthetic_sites().latitude) & set(result.asset_value("sites").select_dtypes(float).stack())
    lab.write("n.txt", "7")
    result = run([number], run_config=SILENT, raise_on_error=False)
    assert [each.passed for each in result.get_asset_check_evaluations()] == [False]
    assert (result.success, result.get_asset_materialization_events()) == (False, [])
    assert list(Path().iterdir()) == [Path("n.txt")]


def test_a_copy_goes_to_the_tests_warehouse_or_to_memory(lab):
    import duckdb
    from dagster_duckdb_pandas import DuckDBPandasIOManager

    @kfm.asset(copy_to="warehouse")
    def rows() -> pd.DataFrame:
        return pd.DataFrame({"n": [1, 2]})

    assert len(dg.materialize_to_memory([rows], run_config=SILENT).asset_value("rows")) == 2
    dg.materialize(
        [rows], resources={"warehouse": DuckDBPandasIOManager(database="w.duckdb")}, run_config=SILENT
    )
    with duckdb.connect("w.duckdb") as connection:
        assert connection.execute("select sum(n) from public.rows").fetchall() == [(3,)]


def test_a_code_location_without_our_manager_is_refused(lab):
    write_definitions(
        lab.folder,
        """
        import dagster as dg, kfm_dagster as kfm
        it = kfm.asset(name="it")(lambda: open("ran", "w").close())
        resources = {"io_manager": dg.mem_io_manager}
        defs = dg.Definitions([it], resources=resources, executor=dg.in_process_executor)
        """,
    )
    command = [
        sys.executable,
        "-m",
        "dagster",
        "asset",
        "materialize",
        "-f",
        "definitions.py",
        "--select",
        "it",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    assert "kfm.IdempotentIOManager()" in done.stderr
    assert not Path("ran").exists()


def test_the_testing_manager_ignores_the_shell(lab, monkeypatch):
    for name in ("KFM_HOME", "KFM_STORE_URL", "KFM_PUBLIC_URL", "KFM_WORKERS_SHARE", "KFM_KILL_SWITCH_ETL"):
        monkeypatch.setenv(name, "production")
    monkeypatch.setenv("KFM_LEDGER_URL", "sqlite:///production.db")
    monkeypatch.setenv("OPENLINEAGE__TRANSPORT__TYPE", "file")
    monkeypatch.setenv("OPENLINEAGE__TRANSPORT__LOG_FILE_PATH", "production.lineage")
    one = kfm.asset(name="one", volatile=False)(lambda: 1)
    outcomes = []
    mine, other = kfm.testing.io_manager(home="mine"), kfm.testing.io_manager()
    for manager in (mine, mine, other):
        result = dg.materialize([one], resources={"io_manager": manager}, run_config=SILENT)
        outcomes.append(result.asset_materializations_for_node("one")[0].metadata["kfm/outcome"].value)
    assert outcomes == ["published", "duplicate", "published"]
    assert (mine.load("one"), other.load("one"), list(Path().iterdir())) == (1, 1, [Path("mine")])
