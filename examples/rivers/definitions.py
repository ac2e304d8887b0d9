import os

import assets
import dagster as dg
from dagster_dbt import DbtCliResource
from dagster_duckdb import DuckDBResource
from dagster_duckdb_pandas import DuckDBPandasIOManager

DATABASE = os.environ.get("RIVERS_DATABASE", str(assets.HERE / "rivers.duckdb"))
RESOURCES = {
    "warehouse": DuckDBPandasIOManager(database=DATABASE),
    "duckdb": DuckDBResource(database=DATABASE),
    "dbt": DbtCliResource(assets.project),
    "pipes": dg.PipesSubprocessClient(),
}

defs = dg.Definitions(
    assets=dg.load_assets_from_modules([assets]),
    asset_checks=[assets.one_reading_a_day],
    resources=RESOURCES,
    # A DuckDB file takes one process at a time.
    executor=dg.in_process_executor,
)
