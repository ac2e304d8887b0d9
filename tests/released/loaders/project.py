"""Synthetic loaders, whose home beside this file was made by the format 1 release. Neither may change.

`steady` ran once. `flapped` got 1, 2 and 1, so its table was left with the 2. `barred` got 1, was
rolled back, and then 2, which ended as revoked.
"""

from pathlib import Path

import dagster as dg

import kfm_dagster as kfm


def chain(name):
    @kfm.asset(name=f"{name}_data", source=kfm.Source(f"{name}.txt"), code_version="1")
    def data(step: kfm.Step):
        return int(step.source.read_text())

    @kfm.asset(name=name, ins={"value": dg.AssetIn(f"{name}_data")}, code_version="1")
    def loader(value):
        with Path(f"{name}.table").open("a") as table:
            table.write(f"{value}{Path('unit.txt').read_text()}")

    return [data, loader]


@kfm.asset(deps=["steady"], code_version="1")
def report():
    return Path("steady.table").read_text()


assets = [*chain("steady"), *chain("flapped"), *chain("barred"), report]
defs = dg.Definitions(assets, resources={"io_manager": kfm.IdempotentIOManager(home="home")})
