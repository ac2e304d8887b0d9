"""A synthetic project, whose home beside this file was made by the format 1 release on Python 3.11.

Neither may change. Its bodies state no code version, and they reach our own classes and functions.
"""

from pathlib import Path

import dagster as dg
import pandas as pd

import kfm_dagster as kfm
from kfm_dagster import KfmError, Step, TransientError, event_key

TERMS = {"license": "CC0-1.0", "steward": "Data office"}
RING = [[-101, 37], [-100, 37], [-100, 38], [-101, 38], [-101, 37]]
AREA = {"type": "Polygon", "coordinates": [RING]}
MASK = kfm.H3Mask(6, latitude="lat", longitude="lon", keep=["kind"], min_count=1, bounds=(-104, 35, -93, 42))
NATIONS = {"first": "An example nation", "second": "A second nation and its council"}
IO = kfm.IdempotentIOManager(home="home")


class Busy(TransientError):
    pass


def governed(label, **more):
    return kfm.Governance(care_label=label, **TERMS, **more)


@kfm.asset(source=kfm.Source("incoming/sites_v{revision}.csv"), governance=governed("sensitive"))
def sites(step: Step) -> Path:
    """Synthetic sites."""
    if not event_key("sites", "v1", step.source_uri):
        raise Busy
    return step.source


@kfm.asset(governance=governed("public", mask=MASK, protected_areas=AREA))
def cells(sites, step: kfm.Step):
    """Masked, and checked against an area."""
    return pd.read_csv(sites)


@kfm.asset(governance=governed("public"))
def size(sites):
    """Looser than its input, so it is public by an approval."""
    return len(sites.read_text())


@kfm.asset(volatile=False, governance=governed("restricted", sovereignty=NATIONS["first"]))
def theirs():
    """Sovereign."""
    if IO.load is None:
        raise KfmError
    return [1, 2, 3]


@kfm.asset(governance=governed("public", sovereignty=NATIONS["second"]))
def shared(theirs):
    """Under two authorities, and public by an approval."""
    return {"count": len(theirs)}


def review(value):
    return kfm.Verdict(False, "someone must look at it.", "hold")


@kfm.asset(gates=[review])
def reviewed(size):
    """Held by a gate, and approved."""
    return size + 1


@kfm.asset(gates=[review], governance=governed("public", sovereignty=NATIONS["second"]))
def waiting(theirs):
    """Held by a gate and on both grounds, and not answered."""
    return {"sum": sum(theirs)}


@kfm.asset(gates=[review])
def overruled(size):
    """Held, and turned down."""
    return size + 2


@kfm.asset(source=kfm.Source("incoming/rain_{revision}.csv"))
def rain(step: Step):
    """A 3, then a 0 that was rolled back."""
    return int(step.source.read_text())


assets = [sites, cells, size, theirs, shared, reviewed, waiting, overruled, rain]
defs = dg.Definitions(assets, resources={"io_manager": IO})
