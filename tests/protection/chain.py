"""The chain sites, tidy, layer on synthetic points, run through the `kfm` command."""

import io
import shutil
import subprocess
import textwrap
from pathlib import Path

import pandas as pd

from tests.cli.shell import HEADER

AREA = {"type": "Polygon", "coordinates": [[[-99, 38], [-98, 38], [-98, 39], [-99, 39], [-99, 38]]]}
MASK = "mask=kfm.H3Mask({})".format
CHAIN = """
def governed(label="public", **more):
    return kfm.Governance(care_label=label, license="CC0-1.0", steward="Data office", **more)

@kfm.asset(source=kfm.Source("in/sites_{{revision}}.csv"), governance={sites}, gates=[{gate}])
def sites(step: kfm.Step):
    "Sites."
    return pd.read_csv(step.source)

{tidy}
def tidy(sites):
    return sites.assign(tidied="yes")

@kfm.asset(governance={layer})
def {name}(tidy):
    "A map's layer."
    return tidy.assign(drawn="yes")
"""
FOOTER = """
assets = [each for each in list(globals().values()) if isinstance(each, dg.AssetsDefinition)]
other = dg.FilesystemIOManager(base_dir="other")
resources = {{"io_manager": kfm.IdempotentIOManager(home="home", {}), "other": other}}
defs = dg.Definitions(assets=assets, resources=resources, sensors=kfm.sensors(assets))
"""


def write(source, settings="", file="definitions.py"):
    Path(file).write_text(HEADER + textwrap.dedent(source) + FOOTER.format(settings))


def chain(sites="", layer="", *, name="layer", tidy="@kfm.asset", gate="", settings="", more=""):
    """`sites` and `layer` are the arguments of their governance, or None for none."""
    sites, layer = ("None" if each is None else f"governed({each})" for each in (sites, layer))
    write(
        CHAIN.format(sites=sites, layer=layer, name=name, tidy=tidy, gate=gate) + textwrap.dedent(more),
        settings,
    )


def deliver(revision, *latitudes):
    Path("in").mkdir(exist_ok=True)
    rows = "".join(f"{each},-98.512345\n" for each in latitudes)
    Path(f"in/sites_{revision}.csv").write_text(f"latitude,longitude\n{rows}")


def public(folder="home/store/public"):
    """Each dataset's public versions, as their latitudes."""
    found = {}
    for path in sorted(Path(folder).rglob("*.parquet")):
        table = pd.read_parquet(io.BytesIO(path.read_bytes()))
        found.setdefault(path.parent.parent.name, []).append(list(table.latitude))
    return {name: sorted(each) for name, each in found.items()}


def key(name):
    """Make an approver's key, and give the public half."""
    command = [shutil.which("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-C", name, "-f", name]
    subprocess.run(command, check=True)
    return Path(f"{name}.pub").read_text()
