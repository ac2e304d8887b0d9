"""Write the report on faulty gauges. Dagster starts this through Pipes."""

from pathlib import Path

import duckdb
from dagster_pipes import open_dagster_pipes
from layout import markdown_table

with open_dagster_pipes() as pipes:
    with duckdb.connect(pipes.get_extra("database"), read_only=True) as connection:
        rows = connection.execute("select * from public.fault_counts order by station").fetchall()
    report = Path(pipes.get_extra("report"))
    report.parent.mkdir(exist_ok=True)
    report.write_text(markdown_table(["Station", "Faults"], rows))
    pipes.report_asset_materialization(metadata={"stations": len(rows)})
