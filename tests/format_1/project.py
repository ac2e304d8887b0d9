"""The synthetic project whose home is kept beside this file. Neither may change: releases must open it."""

import dagster as dg
import pandas as pd

import kfm_dagster as kfm

YEARS = dg.StaticPartitionsDefinition(["1950", "1951"])
TERMS = {"license": "CC0-1.0", "steward": "Data office"}


class Scale(dg.Config):
    factor: float = 1.0


@kfm.asset(source=kfm.Source("incoming/{partition}_v{revision}.csv"), partitions_def=YEARS, code_version="1")
def raw(step: kfm.Step):
    return step.source


@kfm.asset(partitions_def=YEARS, code_version="1", governance=kfm.Governance(care_label="sensitive", **TERMS))
def sites(raw, config: Scale, step: kfm.Step):
    """Synthetic sites."""
    step.emit("sites_read", {"year": step.partition})
    return pd.read_csv(raw).assign(scale=config.factor)


@kfm.asset(
    partitions_def=YEARS,
    code_version="1",
    governance=kfm.Governance(care_label="public", mask=kfm.H3Mask(6, keep=["kind"]), **TERMS),
)
def cells(sites):
    """Synthetic sites by cell."""
    return sites


@kfm.asset(code_version="1", governance=kfm.Governance(care_label="public", **TERMS))
def counts(sites):
    """Sites in each year. It is public by an approval."""
    return {year: len(table) for year, table in sites.items()}


@kfm.asset(source=kfm.EventSource(allow=["incoming"]), code_version="1")
def note(step: kfm.Step):
    return (step.source.read_bytes(), {step.parameters["n"]})


defs = dg.Definitions(
    [raw, sites, cells, counts, note], resources={"io_manager": kfm.IdempotentIOManager(home="home")}
)
