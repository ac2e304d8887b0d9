"""The synthetic project whose home is kept beside this file. Neither may change: releases must open it."""

import dataclasses
import os
from pathlib import Path

import dagster as dg
import numpy as np
import pandas as pd

import kfm_dagster as kfm

YEARS = dg.StaticPartitionsDefinition(["1950", "1951"])
# Enough for a list of inputs to be stored apart.
WELLS = dg.StaticPartitionsDefinition([f"w{each}" for each in range(17)])
TERMS = {"license": "CC0-1.0", "steward": "Data office"}


class Scale(dg.Config):
    factor: float = 1.0


@dataclasses.dataclass
class Summary:
    wells: int
    depth: float


@kfm.asset(source=kfm.Source("incoming/{partition}_v{revision}.csv"), partitions_def=YEARS)
def raw(step: kfm.Step):
    return pd.read_csv(step.source)


@kfm.asset(partitions_def=YEARS, governance=kfm.Governance(care_label="sensitive", **TERMS))
def sites(raw, config: Scale):
    """Synthetic sites."""
    return raw.assign(scale=config.factor)


@kfm.asset(
    partitions_def=YEARS,
    governance=kfm.Governance(care_label="public", mask=kfm.H3Mask(6, keep=["kind"]), **TERMS),
)
def cells(sites):
    """Synthetic sites by cell."""
    return sites


@kfm.asset(governance=kfm.Governance(care_label="public", **TERMS))
def counts(sites):
    """Sites in each year. It is public by an approval."""
    return {year: len(table) for year, table in sites.items()}


@kfm.asset(partitions_def=WELLS, depends_on=["incoming/depth.txt"])
def wells(step: kfm.Step):
    return int(step.partition[1:]) * float(Path("incoming/depth.txt").read_text())


@kfm.multi_asset(outs={"summary": dg.AssetOut(), "grid": dg.AssetOut()})
def survey(wells):
    return Summary(len(wells), sum(wells.values())), np.full(4, len(wells))


@kfm.asset(source=kfm.Files("incoming/notes/*.txt"))
def notes(step: kfm.Step):
    return [each.read_text() for each in sorted(step.source.iterdir())] + [os.environ.get("SIGNED", "")]


@kfm.asset(source=kfm.Source("incoming/batch_{revision}.txt"))
def log(step: kfm.Step):
    return [*(step.previous or []), step.source.read_text()]


@kfm.asset(volatile=False)
def loaded(log) -> None:
    Path("loaded.txt").write_text("".join(log))


io_manager = kfm.IdempotentIOManager(home="home", project_id="format-2", ignore_reads=["library:*"])
defs = dg.Definitions(
    [raw, sites, cells, counts, wells, survey, notes, log, loaded], resources={"io_manager": io_manager}
)
