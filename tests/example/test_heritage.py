import re

import h3
import pandas as pd

from kfm_dagster.example import heritage

_NUMBER = re.compile(r"\d{2,3}\.\d{4,}")


def spellings(text, sites):
    """The sites' positions in the text: as decimals of four places or more, or in degrees and minutes."""
    numbers = {float(each) for each in _NUMBER.findall(text)}
    found = []
    for site in sites.itertuples():
        pair = (site.prim_lat_dec, -site.prim_long_dec)
        if all(any(round(each, places) in numbers for places in range(4, 8)) for each in pair):
            found.append(pair)
    digits = set(re.findall(r"\d{6,7}[NW]", re.sub(r"""[°'" :]""", "", text)))
    return found + sorted(digits & {*sites.prim_lat_dms, *sites.prim_long_dms})


def test_no_exact_position_of_the_real_places_gets_out(lab, shared):
    file = shared / "data/heritage/gnis_2025-02-17/DomesticNames_KS.txt"
    ran = lab.run(*heritage.assets(file))
    sites, cells = lab.io.load("heritage_sites"), lab.io.load("heritage_cells")
    sites = sites[sites.prim_lat_dec != 0]
    assert len(cells) > 100
    assert cells.h3_cell.value_counts().min() >= 3
    assert list(cells.columns) == ["feature_class", "prim_lat_dec", "prim_long_dec", "h3_cell"]
    assert {h3.get_resolution(cell) for cell in cells.h3_cell} == {6}

    store = lab.engine.home / "store"
    # Only the artifacts and their working copies may hold positions. Even the ledger is searched.
    private = (store / "private/artifacts", lab.engine.home / "scratch")
    files = [p for p in lab.engine.home.rglob("*") if p.is_file() and not any(map(p.is_relative_to, private))]
    tables = [path for path in files if path.suffix == ".parquet"]
    assert [path.is_relative_to(store / "public") for path in tables] == [True]
    texts = [pd.read_parquet(path).to_csv() for path in tables]
    texts += [path.read_text(errors="replace") for path in files]
    texts += [repr(entry) for entry in lab.instance.all_logs(ran.result.run_id)]
    written = "\n".join(texts)
    marks = ("artifact_published", "openlineage", "AssetCheckEvaluation")
    assert [mark for mark in marks if mark not in written] == []
    assert spellings(written, sites) == []

    one = sites.iloc[7]
    assert spellings(f"{one.prim_lat_dec:.5f} {one.prim_long_dec:.5f}", sites)
    assert spellings(one.prim_lat_dms, sites)
