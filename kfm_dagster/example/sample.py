"""A small synthetic sample, so that the example needs no download. Nothing in it is real."""

import gzip
import random
import uuid
from pathlib import Path

import pandas as pd

from kfm_dagster.example.storms import FILES

YEARS = ["1950", "1951", "1952"]


def storm_files(folder: Path) -> Path:
    """A file for each year. 1951 has a revision outside Kansas, and 1952 one inside."""
    corrected = {"1951": "NEBRASKA", "1952": "KANSAS"}
    for year in YEARS:
        for revision, state in {"20200101": None, "20210101": corrected.get(year)}.items():
            path = folder / FILES.format(partition=year, revision=revision)
            if (state or revision == "20200101") and not path.exists():
                _write(path, gzip.compress(_storms(int(year), state).to_csv(index=False).encode(), mtime=0))
    return folder


def sites_file(folder: Path) -> Path:
    path = folder / "synthetic_sites.txt"
    if not path.exists():
        _write(path, _sites().to_csv(sep="|", index=False).encode())
    return path


def _storms(year: int, corrected_state: str | None) -> pd.DataFrame:
    draw = random.Random(year)
    events = pd.DataFrame(
        {
            "BEGIN_YEARMONTH": year * 100 + draw.randint(3, 9),
            "BEGIN_DAY": draw.randint(1, 28),
            "BEGIN_TIME": draw.randint(0, 23) * 100 + draw.randint(0, 59),
            "EVENT_ID": year * 1000 + number,
            "STATE": state,
            "YEAR": year,
            "EVENT_TYPE": draw.choice(["Hail", "Thunderstorm Wind", "Tornado"]),
            "CZ_NAME": f"SYNTHETIC COUNTY {draw.randint(1, 9)}",
            "INJURIES_DIRECT": draw.choice([0, 0, 0, 2]),
            "DEATHS_DIRECT": 0,
            "DAMAGE_PROPERTY": draw.choice(["0", "500", ".25K", "2.5K", ".01M"]),
            "BEGIN_LAT": round(south + draw.uniform(0, 2), 2),
            "BEGIN_LON": round(draw.uniform(-101, -96), 2),
        }
        for number, (state, south) in enumerate([("KANSAS", 37.5), ("NEBRASKA", 40.5)] * 20)
    )
    if corrected_state:
        events.loc[events.STATE.eq(corrected_state).idxmax(), "DAMAGE_PROPERTY"] = "250K"
    return events


def _sites() -> pd.DataFrame:
    draw = random.Random(0)
    clusters = [(draw.uniform(37.5, 39.5), draw.uniform(-101, -96)) for _ in range(8)]
    return pd.DataFrame(
        {
            "feature_name": f"Synthetic site {number}",
            "feature_class": draw.choice(["Camp", "Mound", "Village"]),
            "state_name": "Kansas",
            "prim_lat_dec": round(latitude + draw.uniform(-0.01, 0.01), 7),
            "prim_long_dec": round(longitude + draw.uniform(-0.01, 0.01), 7),
        }
        for number, (latitude, longitude) in enumerate(clusters * 6)
    )


def _write(path: Path, content: bytes) -> None:
    # Several processes may load the definitions at once, and none may see half a file.
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}")
    partial.write_bytes(content)
    partial.replace(path)
