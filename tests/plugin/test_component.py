"""A project from Dagster's own scaffold, with stock assets, that switches to our IO manager."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import dagster as dg
import pytest

import kfm_dagster as kfm
from tests import servers
from tests.cli import shell

STOCK = """
from dataclasses import dataclass
import dagster as dg
import pandas as pd

@dataclass
class Model:
    slope: float

@dg.asset(key_prefix="raw")
def customers() -> pd.DataFrame:
    return pd.DataFrame({"spend": [1.5, 2.5]})

@dg.asset(partitions_def=dg.DailyPartitionsDefinition(start_date="2024-01-01", end_date="2024-01-03"))
def orders(context: dg.AssetExecutionContext) -> list[int]:
    return [int(context.partition_key[-1])]

@dg.asset(ins={"customers": dg.AssetIn(key_prefix="raw")})
def revenue(customers: pd.DataFrame, orders: dict[str, list[int]]) -> dg.Output[float]:
    return dg.Output(float(customers.spend.sum()) * sum(map(sum, orders.values())))

@dg.asset_check(asset=revenue)
def positive(revenue: float) -> dg.AssetCheckResult:
    return dg.AssetCheckResult(passed=revenue > 0)

@dg.multi_asset(outs={"model": dg.AssetOut(), "error": dg.AssetOut()})
def fit(revenue: float):
    return Model(revenue / 2), 0.5

@dg.op
def slope(model):
    return model.slope

@dg.op
def double(number):
    return number * 2

@dg.graph_asset
def forecast(model):
    return double(slope(model))

@dg.asset(deps=[forecast])
def warehouse_table() -> None:
    pass

@dg.asset(deps=[warehouse_table])
def dashboard() -> dg.MaterializeResult:
    return dg.MaterializeResult(metadata={"tiles": 3})
"""
BEFORE = """
import dagster as dg
from shop.definitions import defs

job, instance = defs().resolve_implicit_global_asset_job_def(), dg.DagsterInstance.get()
for key, day in [("orders", "2024-01-01"), ("orders", "2024-01-02"), (["raw", "customers"], None)]:
    job.execute_in_process(instance=instance, asset_selection=[dg.AssetKey(key)], partition_key=day)
"""


def call(program, *arguments):
    done = subprocess.run(
        [Path(sys.executable).with_name(program), *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_scaffolded_project_switches_over_as_the_manual_says(tmp_path, monkeypatch):
    (tmp_path / "dagster.yaml").write_text("telemetry: {enabled: false}\n")
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "shop/src"), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    call("create-dagster", "project", "shop", "--no-uv-sync")
    monkeypatch.chdir("shop")
    Path("src/shop/defs/assets.py").write_text(STOCK)
    call("python", "-c", BEFORE)

    assert "kfm_dagster.KfmComponent" in call("dg", "list", "components", "--json")
    call("dg", "scaffold", "defs", "kfm_dagster.KfmComponent", "kfm")
    page = (servers.ROOT / "docs/adopting.md").read_text()
    for name in ("defs.yaml", "objects.py"):
        Path("src/shop/defs/kfm", name).write_text(page.split(f"# defs/kfm/{name}\n")[1].partition("```")[0])
    call("dg", "check", "defs")
    call("dg", "launch", "--assets", "revenue")
    assert kfm.IdempotentIOManager().load("revenue") == 12.0

    outcomes = {
        shell.name(each): each["outcome"] for each in json.loads(call("kfm", "materialize", "--json"))
    }
    assert (outcomes["revenue"], outcomes["model"]) == ("unchanged", "published")
    assert outcomes["warehouse_table"] == outcomes["dashboard"] == "materialized"
    assert kfm.IdempotentIOManager().load("forecast") == 12.0


@pytest.mark.usefixtures("lab")
def test_the_components_sensors_run_decorated_assets_and_never_plain_ones():
    @kfm.asset
    def ours():
        return 1

    @dg.asset
    def send_mail():
        pass

    defs = dg.Definitions.merge(
        dg.Definitions([ours, send_mail]),
        kfm.KfmComponent(home="h").build_defs(SimpleNamespace(project_root=Path.cwd())),
    )
    with (
        dg.instance_for_test() as instance,
        dg.build_sensor_context(instance, definitions=defs, resources=defs.resources) as context,
    ):
        requests = defs.resolve_sensor_def("kfm_sources").evaluate_tick(context).run_requests
    assert [each.asset_selection for each in requests] == [[ours.key]]
    assert Path("h/ledger.db").exists()
    assert "kfm_rollback" in {job.name for job in defs.jobs}
    bare = kfm.KfmComponent(sensors=False, jobs=False, io_manager_key="kept").build_defs(
        SimpleNamespace(project_root=Path.cwd())
    )
    assert (bare.sensors, bare.jobs, list(bare.resources)) == (None, None, ["kept"])


@pytest.mark.usefixtures("lab")
def test_a_plain_asset_that_returns_nothing_counts_as_changed_whenever_it_has_run():
    @dg.asset
    def load_table():
        Path("table").write_text(Path("input").read_text())

    @kfm.asset(deps=[load_table])
    def report():
        return Path("table").read_text()

    manager = kfm.IdempotentIOManager()

    def outcome(instance, *selection):
        resources = {"io_manager": manager}
        run = dg.materialize(
            [load_table, report], selection=selection, resources=resources, instance=instance
        )
        return run.asset_materializations_for_node("report")[0].metadata["kfm/outcome"].value

    with dg.instance_for_test() as instance:
        for text in ("old", "new"):
            Path("input").write_text(text)
            outcome(instance, load_table, report)
            assert manager.load("report") == text
        assert outcome(instance, report) == "duplicate"
