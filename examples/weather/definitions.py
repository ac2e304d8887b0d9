"""The same functions as Dagster assets. They have the same keys, so neither side repeats the other's work."""

import dagster as dg
from dags import storm_steps as steps

import kfm_dagster as kfm

years = dg.DynamicPartitionsDefinition(name="years")
assets = [
    kfm.asset(steps.storms, source=steps.FILES, partitions_def=years),
    kfm.asset(steps.kansas, gates=[steps.each_event_once], governance=steps.OPEN_DATA, partitions_def=years),
    kfm.asset(steps.casualties, gates=[steps.plausible], governance=steps.OPEN_DATA),
]
defs = dg.Definitions(
    assets=assets, sensors=kfm.sensors(assets), resources={"io_manager": kfm.IdempotentIOManager()}
)
