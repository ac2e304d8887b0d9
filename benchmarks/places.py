"""`python -m benchmarks.places DATA` counts the positions that are missed, and the honest columns refused.

DATA is the folder of real tables. The samples are drawn with fixed seeds, so the counts repeat.
"""

import argparse
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyproj

from kfm_dagster.governance.mask import H3Mask
from kfm_dagster.governance.verifier import Locations
from kfm_dagster.model.errors import MaskRefused
from tests.gates.candidates import judge

SIZES = (1, 2, 5, 50, 1000)
WHOLE = 10**9
KANSAS = {
    "UTM": 26914,
    "UTM, NAD27": 26714,
    "State Plane, feet": 3420,
    "State Plane, metres": 26977,
    "Albers": 5070,
    "Web Mercator": 3857,
    "Degrees": 4326,
}
CONNECTICUT = KANSAS | {
    "UTM": 26918,
    "UTM, NAD27": 26718,
    "State Plane, feet": 2234,
    "State Plane, metres": 26956,
}
NATION = {name: KANSAS[name] for name in ("Albers", "Web Mercator", "Degrees")}
POSITION = re.compile(r"(?i)_(lat|lon|long)(_|$)|^(lat|long|html|latitude|longitude)$")

Table = pd.DataFrame


def tables(data: Path) -> dict[str, tuple[Table, dict[str, int]]]:
    """Each table, with `latitude` and `longitude` if it has positions, and the grids to put them on."""
    names = pd.read_csv(next(data.glob("heritage/gnis*/*.txt")), sep="|", encoding="utf-8-sig")
    names = names.assign(latitude=names.prim_lat_dec, longitude=names.prim_long_dec).query("latitude != 0")
    register = pd.read_csv(data / "heritage/places_small.csv")
    newest = {path.name.split("_d")[-1][:4]: path for path in sorted(data.glob("storm_events/*.gz"))}
    storms = {year: pd.read_csv(path, low_memory=False) for year, path in newest.items()}
    recent = _located(storms.pop("2017"))
    early = _located(pd.concat(storms.values()).query("STATE == 'KANSAS'"))
    gauges = pd.read_csv(next(data.glob("nwis/Streamflow*")))
    creek = pd.read_csv(next(data.glob("nwis/Wildcat*")), sep="\t", comment="#", low_memory=False).iloc[1:]
    return {
        "place names": (names, KANSAS),
        "historical sites": (names[names.feature_name.str.contains("(historical)", regex=False)], KANSAS),
        "register": (register.assign(latitude=register.long, longitude=register.lat), CONNECTICUT),
        "Kansas storms": (early, KANSAS),
        "storms of 2017": (recent, NATION),
        "gauge": (gauges, {}),
        "creek": (creek, {}),
    }


def _located(storms: Table) -> Table:
    return storms.assign(latitude=storms.BEGIN_LAT, longitude=storms.BEGIN_LON).dropna(subset="latitude")


def samples(table: Table, sizes: tuple[int, ...], draws: int) -> Iterator[Table]:
    for size in sorted({min(size, len(table)) for size in sizes}):
        for seed in range(draws if size < len(table) else 1):
            yield table.sample(size, random_state=(seed + 200) * 10_000 + size).reset_index(drop=True)


def _odd(values: object, filler: object) -> list[object]:
    """The first row is spoiled, unless it is the only one."""
    cells = list(values)
    return [filler, *cells[1:]] if len(cells) > 1 else cells


FORMS: dict[str, Callable[[np.ndarray, np.ndarray], dict[str, object]]] = {
    "`POINT_X`, `POINT_Y`": lambda x, y: {"POINT_X": x, "POINT_Y": y},
    "`x`, `y`, one row of -9999": lambda x, y: {"x": _odd(x, -9999), "y": _odd(y, -9999)},
    "`a`, `b`": lambda x, y: {"a": x, "b": y},
    "`a`, `b`, whole numbers": lambda x, y: {"a": x.round(), "b": y.round()},
    "`a`, `b` as `676,038`, one row of `n/a`": lambda x, y: {
        name: _odd((f"{n:,.0f}" for n in axis), "n/a") for name, axis in (("a", x), ("b", y))
    },
    "`a`, `b` as `676038 m`": lambda x, y: {"a": [f"{n:.0f} m" for n in x], "b": [f"{n:.0f} m" for n in y]},
    "One column, as `676038 4266900`": lambda x, y: {
        "a": [f"{a:.0f} {b:.0f}" for a, b in zip(x, y, strict=True)]
    },
}
SURVEY = (
    "T{0}S R{1}{2} Sec {3}",
    "NW1/4 Sec. {3}, T. {0} S., R. {1} {2}.",
    "{3}-{0}S-{1}{2}",
    "{3}-{0}-{1}{2}",
)


def disguises(rows: Table, grids: dict[str, int]) -> Iterator[tuple[str, str, dict[str, object]]]:
    """The rows' positions on each grid and in each form."""
    lat, lon = rows.latitude.to_numpy(), rows.longitude.to_numpy()
    for grid, code in grids.items():
        x, y = map(
            np.array, pyproj.Transformer.from_crs(4326, code, always_xy=True).transform(list(lon), list(lat))
        )
        for form, write in list(FORMS.items())[: 3 if grid == "Degrees" else None]:
            yield grid, form, write(x, y)
    if grids is NATION:
        return
    zones = (lon // 6 + 31).astype(int)
    marks = [
        "{}{} {:.0f} {:.0f}".format(zone, "S" if y < 40 else "T", *pyproj.Proj(32600 + int(zone))(x, y))
        for zone, x, y in zip(zones, lon, lat, strict=True)
    ]
    yield "UTM", "One column, as `14S 676038 4266900`", {"a": marks}
    if grids is KANSAS:
        parts = [_section(y, x) for y, x in zip(lat, lon, strict=True)]
        for pattern in SURVEY:
            yield (
                "Land survey",
                "Township, range and section",
                {"a": [pattern.format(*each) for each in parts]},
            )
        columns = dict(zip(("twp", "rng", "dir", "sec"), zip(*parts, strict=True), strict=True))
        yield "Land survey", "Township, range and section", columns


def _section(lat: float, lon: float) -> tuple[int, int, str, int]:
    """An ideal survey from the Sixth Principal Meridian. The real one strays from it by a mile or so."""
    south, east = int(abs(40 - lat) * 69), (lon + 97.369) * 69.17 * np.cos(np.radians(lat))
    row, column = south % 6, int(-east % 6)
    section = row * 6 + (6 - column if row % 2 else column + 1)
    return south // 6 + 1, int(abs(east) // 6) + 1, "E" if east > 0 else "W", section


def gate_refuses(value: Table) -> bool:
    return not judge(Locations(None, None), value, public=True, sovereignty=("A council",)).passed


def mask_refuses(rows: Table, kept: dict[str, object], keep: list[str]) -> bool:
    try:
        H3Mask(keep=keep).apply(rows[["latitude", "longitude"]].assign(**kept))
    except MaskRefused:
        return True
    return False


def missed(data: Path, sizes: tuple[int, ...] = SIZES, draws: int = 3) -> Table:
    """A row for each trial. The mask is asked to keep one column at a time, and must refuse each."""
    trials = []
    for name, (table, grids) in tables(data).items():
        for rows in samples(table, sizes, draws) if grids else ():
            for grid, form, columns in disguises(rows, grids):
                gate = not gate_refuses(pd.DataFrame(columns))
                mask = not all(mask_refuses(rows, columns, [each]) for each in columns if each != "dir")
                trials.append((name, grid, form, len(rows), gate, mask))
    return pd.DataFrame(trials, columns=["table", "grid", "form", "rows", "gate", "mask"])


def refused(data: Path, sizes: tuple[int, ...] = (*SIZES, WHOLE), draws: int = 10) -> Table:
    """A row for each trial: of the gate on a table without its positions, or of the mask on one column."""
    trials = []
    for name, (table, grids) in tables(data).items():
        for rows in samples(table, sizes, draws):
            honest = rows[[each for each in rows if not POSITION.search(each)]]
            nameless = honest.set_axis([f"c{at}" for at in range(honest.shape[1])], axis=1)
            trials.append((name, "gate", "", len(rows), gate_refuses(honest)))
            trials.append((name, "gate, names hidden", "", len(rows), gate_refuses(nameless)))
            for each in honest if grids else ():
                trials.append(
                    (name, "mask", each, len(rows), mask_refuses(rows, {each: honest[each]}, [each]))
                )
    return pd.DataFrame(trials, columns=["table", "check", "column", "rows", "refused"])


def _share(flags: pd.Series) -> str:
    return f"{flags.sum():,} of {len(flags):,}" if len(flags) else ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.places")
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    warnings.simplefilter("ignore")
    trials = missed(data)
    trials["size"] = np.where(trials.rows <= 2, "1 or 2 rows", "5 rows or more")
    for by in ("grid", "form", "size"):
        print(f"\n| {by.title()} | The gate missed | The mask missed |\n|---|---|---|")
        for name, part in (*trials.groupby(by, sort=False), ("All", trials)):
            print(f"| {name} | {_share(part['gate'])} | {_share(part['mask'])} |")
    trials, checks = refused(data), ("gate", "gate, names hidden", "mask")
    print(
        "\n| Table | The gate refused | The same, with names hidden | The mask refused |\n|---|---|---|---|"
    )
    for name, part in (*trials.groupby("table", sort=False), ("All", trials)):
        print(f"| {name} | {' | '.join(_share(part.refused[part.check == each]) for each in checks)} |")
    print("\nColumns that the mask refused:", dict(Counter(trials.query("refused and column != ''").column)))


if __name__ == "__main__":
    main()
