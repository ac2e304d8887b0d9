"""An asset after a dbt model runs again if the model's rows may have changed, and only then."""

import shutil
import subprocess
from pathlib import Path

import dagster as dg
import pytest

from tests.lab import SILENT

TABLE = "{{ config(materialized='table') }}\n"
NUMBERS = "{{ source('ours', 'numbers') }}"
# The readers of these are skipped until something that is written here changes.
STEADY = {
    "total": f"{TABLE} with every as (select * from {NUMBERS}) select sum(n) as n from every",
    "live": f"select sum(n) as n from {NUMBERS}",
    "chained": TABLE + "select n from {{ ref('inlined') }}",
    "by_macro": TABLE + "select {{ factor() }} as n",
    "by_variable": TABLE + "select {{ env_var('DBT_N', '1') }} as n",
    "seeded": TABLE + "select n from {{ ref('rates') }}",
    "constant": TABLE + "select count(*) as n from generate_series(1, 3)",
}
# Every build of these counts.
UNSURE = {
    "timed": TABLE + "select (current_date > date '2020-01-01')::int as n",
    "after_timed": TABLE + "select n from {{ ref('timed') }}",
    "growing": "{{ config(materialized='incremental') }} select 1 as n",
    "hooked": "{{ config(materialized='table', post_hook='update {{ this }} set n = 2') }} select 1 as n",
    "from_file": TABLE + "select n from read_csv('seeds/rates.csv')",
    "unreferenced": TABLE + "select sum(n) as n from public.numbers",
    "from_outside": TABLE + "select sum(n) as n from {{ source('ours', 'outside') }}",
}
FILES = {
    "dbt/dbt_project.yml": "{name: p, profile: p, flags: {send_anonymous_usage_stats: false}}",
    "dbt/profiles.yml": "p: {target: t, outputs: {t: {type: duckdb, path: ../w.duckdb, schema: public}}}",
    "dbt/models/sources.yml": """
        sources:
          - name: ours
            schema: public
            tables: [{name: numbers}, {name: outside, identifier: numbers}]
    """,
    "dbt/macros/factor.sql": "{% macro factor() %}1{% endmacro %}",
    "dbt/seeds/rates.csv": "n\n1\n",
    "dbt/models/inlined.sql": "{{ config(materialized='ephemeral') }} select n from {{ ref('total') }}",
    **{f"dbt/models/{name}.sql": sql for name, sql in {**STEADY, **UNSURE}.items()},
}
DEFINITIONS = f"""
from dagster_dbt import DbtCliResource, dbt_assets
from dagster_duckdb import DuckDBResource
from dagster_duckdb_pandas import DuckDBPandasIOManager

RESOURCES = dict(
    dbt=DbtCliResource(project_dir="dbt"),
    duckdb=DuckDBResource(database="w.duckdb"),
    warehouse=DuckDBPandasIOManager(database="w.duckdb", schema="public"),
)

@kfm.asset(key_prefix="ours", copy_to="warehouse")
def numbers(seed) -> pd.DataFrame:
    return pd.DataFrame(dict(n=[seed]))

@dbt_assets(manifest=Path("dbt/target/manifest.json"))
def models(context, dbt: DbtCliResource):
    yield from dbt.cli(["build"], context=context).stream()

def reader(model):
    @kfm.asset(name=f"read_{{model}}", deps=[model], volatile=False, read_only=True)
    def read(duckdb: DuckDBResource):
        with duckdb.get_connection() as connection:
            return int(connection.execute(f"select sum(n) from public.{{model}}").fetchone()[0])
    return read

globals().update((f"read_{{each}}", reader(each)) for each in {[*STEADY, *UNSURE]})
"""


def run(project, *names):
    """The models whose readers' bodies ran."""
    from kfm_dagster.engine.queries import versions
    from kfm_dagster.plugin.io_manager import engine_of

    definitions = project.definitions()
    result = definitions.resolve_implicit_global_asset_job_def().execute_in_process(
        SILENT,
        project.instance,
        asset_selection=[dg.AssetKey.from_user_string(each) for each in names] or None,
    )
    ended = versions.attempts_of_run(engine_of(definitions.resources["io_manager"]), result.run_id)
    ran = {slot.dataset for slot, (attempt, _) in ended.items() if attempt.body_ran}
    return {each.removeprefix("read_") for each in ran if each.startswith("read_")}


@pytest.mark.usefixtures("dbt")
def test_what_counts_as_a_change_of_a_model(project, monkeypatch):
    project.write(FILES)
    project.define(DEFINITIONS)
    subprocess.run(["dbt", "parse", "--quiet"], cwd="dbt", check=True)
    run(project, "seed", "ours/numbers")
    readers = [f"read_{each}" for each in (*STEADY, *UNSURE)]
    assert run(project) == {*STEADY, *UNSURE}
    assert run(project) == set(UNSURE)

    # Dagster's manifest is not made again. Only what dbt built counts, and only once it has.
    project.write(
        {"dbt/macros/factor.sql": "{% macro factor() %}2{% endmacro %}", "dbt/seeds/rates.csv": "n\n3\n"}
    )
    monkeypatch.setenv("DBT_N", "4")
    project.write({"seed.txt": "20"})
    run(project, "seed", "ours/numbers")
    assert run(project, *readers) == {"live"}
    assert (project.value("read_live"), project.value("read_total")) == (20, 10)
    assert not run(project, *readers)
    assert run(project) == {*STEADY, *UNSURE} - {"live", "constant"}
    values = [
        project.value(f"read_{each}") for each in ("total", "chained", "by_macro", "seeded", "by_variable")
    ]
    assert values == [20, 20, 2, 3, 4]

    # The warehouse follows a rollback only at the next run, and a build before that has the old rows.
    project.kfm("rollback ours/numbers --reason Wrong")
    assert run(project, "total", "read_total") == set()
    run(project, "ours/numbers", "total", "constant", "read_total")
    assert project.value("read_total") == 10

    # What a step has learnt of a build outlasts dbt's files. Without either, the build counts as a change.
    for folder in Path("dbt/target").glob("models-*"):
        shutil.rmtree(folder)
    assert run(project, "read_total", "read_constant") == {"constant"}
