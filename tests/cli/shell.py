"""The `kfm` command in this process, on definitions in the working directory."""

import json
import textwrap
from pathlib import Path

from click.testing import CliRunner

from kfm_dagster.cli.main import main

HEADER = """
from pathlib import Path
import dagster as dg
import pandas as pd
import kfm_dagster as kfm
"""
FOOTER = """
assets = [each for each in list(globals().values()) if isinstance(each, dg.AssetsDefinition)]
other = dg.FilesystemIOManager(base_dir="other")
resources = {"io_manager": kfm.IdempotentIOManager(home="home"), "other": other}
defs = dg.Definitions(assets=assets, resources=resources, jobs=kfm.jobs(assets=assets))
"""
# Files `in/<year>_<revision>.csv`, a gated table for each, and a total.
PIPELINE = """
years = dg.DynamicPartitionsDefinition(name="years")

@kfm.asset(source=kfm.Source("in/{partition}_{revision}.csv"), partitions_def=years)
def raw(step: kfm.Step):
    return pd.read_csv(step.source)

def positive(table):
    return kfm.Verdict(bool((table.n > 0).all()), "n must be positive")

def modest(table):
    return kfm.Verdict(bool((table.n < 100).all()), "n must be under 100", "hold")

@kfm.asset(
    partitions_def=years,
    gates=[positive, modest],
    governance=kfm.Governance(care_label="public", license="CC0-1.0", steward="Data office"),
)
def counts(raw):
    "Counts by place."
    return raw

@kfm.asset(ins={"counts": dg.AssetIn(metadata={"allow_missing_partitions": True})})
def total(counts: dict):
    return sum(int(each.n.sum()) for each in counts.values())
"""


def define(source):
    Path("definitions.py").write_text(HEADER + textwrap.dedent(source) + FOOTER)


def deliver(name, n):
    Path("in").mkdir(exist_ok=True)
    Path("in", f"{name}.csv").write_text(f"place,n\nAbilene,1\nWichita,{n}\n")


def run(line, *, code=0, stdin=None):
    result = CliRunner().invoke(main, line.split(), input=stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


def name(slot):
    return f"{slot['dataset']}[{slot['partition']}]" if slot["partition"] else slot["dataset"]


def outcomes(line, *, code=0):
    return {name(each): each["outcome"] for each in run(f"{line} --json", code=code)}
