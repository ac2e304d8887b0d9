"""The example's assets, sensors, jobs and resource."""

from importlib.util import find_spec
from pathlib import Path

import dagster as dg

import kfm_dagster as kfm
from kfm_dagster.example import heritage, sample, storms


def build(*, home: str | Path, source: str | Path | None = None) -> dg.Definitions:
    """`source` is a folder of NOAA's files. Without one, a synthetic sample is written under `home`."""
    synthetic = Path(home, "synthetic").expanduser()
    if source:
        # The sensor and `kfm materialize` add a partition for each year that has a file.
        assets = storms.assets(Path(source).expanduser(), dg.DynamicPartitionsDefinition(name="storm_years"))
    else:
        assets = storms.assets(sample.storm_files(synthetic), dg.StaticPartitionsDefinition(sample.YEARS))
    # The mask needs the `geo` extra.
    if find_spec("h3"):
        assets += heritage.assets(sample.sites_file(synthetic))
    return dg.Definitions(
        assets=assets,
        sensors=kfm.sensors(assets),
        jobs=kfm.jobs(),
        resources={"io_manager": kfm.IdempotentIOManager(home=home, publisher=storms.OPEN_DATA.steward)},
    )
