"""Heritage sites: the exact positions stay private, and the public gets H3 cells."""

from pathlib import Path

import dagster as dg
import pandas as pd

import kfm_dagster as kfm

STEWARD = "Example heritage office"
# West, south, east and north: the state, with a margin for streams that end beyond its border.
AROUND_KANSAS = (-104, 35, -93, 42)


def assets(file: Path) -> list[dg.AssetsDefinition]:
    """`file` is laid out like the place names files of the US Geological Survey."""

    @kfm.asset(
        source=kfm.Source(file),
        governance=kfm.Governance(care_label="sensitive", license="CC0-1.0", steward=STEWARD),
        group_name="heritage",
    )
    def heritage_sites(step: kfm.Step) -> pd.DataFrame:
        """Sites with their exact positions. The example's own are synthetic."""
        sites = pd.read_csv(step.source, sep="|")
        return sites[sites.state_name == "Kansas"].reset_index(drop=True)

    @kfm.asset(
        governance=kfm.Governance(
            care_label="public",
            license="CC0-1.0",
            steward=STEWARD,
            mask=kfm.H3Mask(
                6,
                latitude="prim_lat_dec",
                longitude="prim_long_dec",
                keep=["feature_class"],
                min_count=3,
                bounds=AROUND_KANSAS,
            ),
        ),
        group_name="heritage",
    )
    def heritage_cells(heritage_sites: pd.DataFrame) -> pd.DataFrame:
        """The kinds of site in each H3 cell that holds three or more."""
        return heritage_sites

    return [heritage_sites, heritage_cells]
