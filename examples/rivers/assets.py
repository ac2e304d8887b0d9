"""Synthetic river gauges: download, clean, model with dbt, then chart and report."""

import os
import sys
from html import escape
from pathlib import Path

import dagster as dg
import pandas as pd
from dagster_dbt import DbtCliResource, DbtProject, dbt_assets
from dagster_duckdb import DuckDBResource

HERE = Path(__file__).parent
SERVER = os.environ.get("RIVERS_SERVER", "http://127.0.0.1:8765")
REPORTS = Path(os.environ.get("RIVERS_REPORTS", HERE / "reports"))

project = DbtProject(HERE / "warehouse")
project.prepare_if_dev()


@dg.asset(io_manager_key="warehouse")
def stations() -> pd.DataFrame:
    return pd.read_csv(f"{SERVER}/stations.csv")


@dg.asset
def raw_readings() -> pd.DataFrame:
    return pd.read_csv(f"{SERVER}/readings.csv")


class Limits(dg.Config):
    lowest_flow: float = 0.0


@dg.multi_asset(
    outs={
        "readings": dg.AssetOut(io_manager_key="warehouse"),
        "faults": dg.AssetOut(io_manager_key="warehouse"),
    },
)
def sort_readings(
    context: dg.AssetExecutionContext, config: Limits, raw_readings: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    sound = raw_readings.flow >= config.lowest_flow
    context.add_output_metadata({"sound_share": float(sound.mean())}, output_name="readings")
    return raw_readings[sound], raw_readings[~sound]


@dg.asset_check(asset="readings", blocking=True)
def one_reading_a_day(readings: pd.DataFrame) -> dg.AssetCheckResult:
    repeats = int(readings.duplicated(["station", "day"]).sum())
    return dg.AssetCheckResult(passed=repeats == 0, description=f"{repeats} readings repeat a day")


@dbt_assets(manifest=project.manifest_path, project=project)
def models(context: dg.AssetExecutionContext, dbt: DbtCliResource):
    yield from dbt.cli(["build"], context=context).stream()


@dg.asset(deps=["monthly_flow"])
def flow_chart(duckdb: DuckDBResource) -> Path:
    with duckdb.get_connection() as connection:
        rows = connection.execute("select * from public.monthly_flow order by all").fetchall()
    bars = "".join(
        f'<text y="{20 * at + 14}">{escape(river)} {escape(month)}</text>'
        f'<rect x="120" y="{20 * at}" width="{10 * flow:g}" height="16" fill="steelblue"/>'
        for at, (river, month, flow) in enumerate(rows)
    )
    REPORTS.mkdir(exist_ok=True)
    chart = REPORTS / "flow.svg"
    chart.write_text(f'<svg xmlns="http://www.w3.org/2000/svg">{bars}</svg>')
    return chart


@dg.asset(deps=["fault_counts"])
def fault_report(
    context: dg.AssetExecutionContext, pipes: dg.PipesSubprocessClient, duckdb: DuckDBResource
) -> dg.MaterializeResult:
    return pipes.run(
        command=[sys.executable, str(HERE / "scripts" / "fault_report.py")],
        extras={"database": duckdb.database, "report": str(REPORTS / "faults.md")},
        context=context,
    ).get_materialize_result()
