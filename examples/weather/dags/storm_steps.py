"""NOAA Storm Events in Kansas, as plain functions that know no orchestrator."""

from pathlib import Path

import pandas as pd

import kfm_dagster as kfm

INCOMING = Path(__file__).parent.with_name("incoming")
# NOAA puts the year after `d`, and the date of the revision after `c`.
FILES = kfm.Source(INCOMING / "StormEvents_details-ftp_v1.0_d{partition}_c{revision}.csv.gz")
OPEN_DATA = kfm.Governance(care_label="public", license="CC0-1.0", steward="Example data office")


def storms(step: kfm.Step) -> pd.DataFrame:
    """One year of storm events, as text, from the newest revision of its file."""
    return pd.read_csv(step.source, dtype=str)


def kansas(storms: pd.DataFrame) -> pd.DataFrame:
    """The storm events in Kansas, with their deaths and injuries."""
    events = storms[storms.STATE == "KANSAS"].rename(columns=str.lower).reset_index(drop=True)
    numbers = ["event_id", "year", "deaths_direct", "injuries_direct"]
    return events[[*numbers, "event_type", "cz_name", "damage_property"]].astype(dict.fromkeys(numbers, int))


def casualties(kansas: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Deaths and injuries in Kansas, by year."""
    events = pd.concat(kansas.values())
    return events.groupby("year", as_index=False)[["deaths_direct", "injuries_direct"]].sum()


def each_event_once(events: pd.DataFrame) -> kfm.Verdict:
    repeats = int(events.event_id.duplicated().sum())
    return kfm.Verdict(repeats == 0, f"{repeats} of {len(events)} rows repeat an event")


def plausible(years: pd.DataFrame) -> kfm.Verdict:
    count = int((years.deaths_direct > 500).sum())
    return kfm.Verdict(count == 0, f"{count} years have more than 500 deaths", "hold")
