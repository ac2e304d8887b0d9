"""The example. Set KFM_EXAMPLE_SOURCE to a folder of NOAA Storm Events files, or it uses synthetic ones."""

import os

from kfm_dagster.example.definitions import build

defs = build(home=os.environ.get("KFM_HOME") or ".kfm", source=os.environ.get("KFM_EXAMPLE_SOURCE"))
