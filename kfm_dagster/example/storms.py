"""NOAA Storm Events: each year's file, its Kansas rows, a cleaned table, and a summary of all years."""

import zlib
from pathlib import Path
from typing import Any

import dagster as dg
import pandas as pd

import kfm_dagster as kfm

# NOAA puts the year after `d`, and the date of the revision after `c`.
FILES = "StormEvents_details-ftp_v1.0_d{partition}_c{revision}.csv.gz"
KANSAS = WEST, SOUTH, EAST, NORTH = (-102.1, 36.9, -94.4, 40.1)
DOLLARS = {"": 1, "H": 100, "K": 1e3, "M": 1e6, "B": 1e9}
WHOLE, DEGREES = ("a whole number", r"[0-9]+"), ("decimal degrees", r"(-?[0-9]*\.?[0-9]+)?")
# The columns that are used, each with what its cells must be.
COLUMNS = {
    **dict.fromkeys(["EVENT_ID", "YEAR", "BEGIN_YEARMONTH", "BEGIN_DAY", "BEGIN_TIME"], WHOLE),
    **dict.fromkeys(["DEATHS_DIRECT", "INJURIES_DIRECT"], WHOLE),
    **dict.fromkeys(["BEGIN_LAT", "BEGIN_LON"], DEGREES),
    **dict.fromkeys(["EVENT_TYPE", "CZ_NAME"], ("text", r"(?s).*")),
    "STATE": ("a name in plain letters", r"[A-Za-z ]*"),
    "DAMAGE_PROPERTY": ("an amount such as 2.5K", r"[0-9]*\.?[0-9]*[HKMBhkmb]?"),
}
OPEN_DATA = kfm.Governance(care_label="public", license="CC0-1.0", steward="Example data office")


def assets(folder: Path, years: dg.PartitionsDefinition[str]) -> list[dg.AssetsDefinition]:
    yearly: dict[str, Any] = {"partitions_def": years, "backfill_policy": dg.BackfillPolicy.single_run()}

    @kfm.asset(source=kfm.Source(folder / FILES), gates=[in_noaa_format], group_name="storms", **yearly)
    def storms(step: kfm.Step) -> pd.DataFrame:
        """One year of NOAA Storm Events, as text, from the newest revision of its file."""
        try:
            events = pd.read_csv(step.source, dtype=str, index_col=False, skipinitialspace=True)
        except (ValueError, OSError, EOFError, zlib.error) as error:
            raise dg.Failure(f"{step.source.name} is not a gzipped CSV file in UTF-8: {error}") from None
        events = events.dropna(how="all").apply(lambda column: column.str.strip())
        return events.rename(columns=lambda name: name.strip().upper())

    @kfm.asset(gates=[located_in_kansas], group_name="storms", **yearly)
    def kansas(storms: pd.DataFrame) -> pd.DataFrame:
        """The events that NOAA lists under Kansas."""
        return storms[storms.STATE.str.upper() == "KANSAS"].reset_index(drop=True)

    @kfm.asset(
        gates=[
            kfm.Expectations(Path(__file__).with_name("kansas_clean.json")),
            kfm.Within(KANSAS),
            begins_in_its_year,
        ],
        governance=OPEN_DATA,
        group_name="storms",
        **yearly,
    )
    def kansas_clean(kansas: pd.DataFrame) -> pd.DataFrame:
        """Kansas storm events with local times, and damage in dollars. Impossible positions are blank."""
        return clean(kansas)

    @kfm.asset(
        ins={"kansas_clean": dg.AssetIn(metadata={"allow_missing_partitions": True})},
        governance=OPEN_DATA,
        group_name="storms",
    )
    def storm_summary(kansas_clean: dict[str, pd.DataFrame]) -> pd.DataFrame:
        """Events, deaths, injuries and damage in Kansas, by year and type of event."""
        if not kansas_clean:
            raise dg.Failure("No year of kansas_clean is published yet. Materialize one first.")
        events = pd.concat(kansas_clean.values()).assign(events=1)
        totals = ["events", "deaths", "injuries", "damage_usd"]
        return events.groupby(["year", "event_type"], as_index=False)[totals].sum()

    return [storms, kansas, kansas_clean, storm_summary]


def clean(events: pd.DataFrame) -> pd.DataFrame:
    # BEGIN_DATE_TIME has a two-digit year, which would read 1950 as 2050.
    begin = events.BEGIN_YEARMONTH + events.BEGIN_DAY.str.zfill(2) + events.BEGIN_TIME.str.zfill(4)
    misplaced = outside_kansas(events)
    return pd.DataFrame(
        {
            "event_id": events.EVENT_ID.astype("int64"),
            "year": events.YEAR.astype("int64"),
            "begin": pd.to_datetime(begin, format="%Y%m%d%H%M"),
            "event_type": events.EVENT_TYPE.str.title(),
            "county": events.CZ_NAME.str.upper(),
            "deaths": events.DEATHS_DIRECT.astype("int64"),
            "injuries": events.INJURIES_DIRECT.astype("int64"),
            "damage_usd": events.DAMAGE_PROPERTY.map(dollars, na_action="ignore").astype(float),
            "latitude": events.BEGIN_LAT.astype(float).mask(misplaced),
            "longitude": events.BEGIN_LON.astype(float).mask(misplaced),
        }
    )


def dollars(damage: str) -> float:
    """NOAA writes 500, 2.5K or .01M. A unit with no number is an unknown amount."""
    damage = damage.strip().upper()
    number = damage.rstrip("".join(DOLLARS))
    return round(float(number or "nan") * DOLLARS[damage.removeprefix(number)], 2)


def outside_kansas(events: pd.DataFrame) -> pd.Series:
    latitude, longitude = events.BEGIN_LAT.astype(float), events.BEGIN_LON.astype(float)
    return (latitude < SOUTH) | (latitude > NORTH) | (longitude < WEST) | (longitude > EAST)


def in_noaa_format(events: pd.DataFrame) -> kfm.Verdict:
    if missing := [name for name in COLUMNS if name not in events]:
        return kfm.Verdict(False, f"the first line must name, between commas, {', '.join(missing)}")
    for name, (kind, pattern) in COLUMNS.items():
        wrong = ~events[name].fillna("").str.fullmatch(pattern)
        if count := int(wrong.sum()):
            where = f"{count} of {len(events)} rows, the first being row {wrong.idxmax() + 1}"
            return kfm.Verdict(False, f"{name} is not {kind} in {where}", failed_rows=count)
    return kfm.Verdict(len(events) > 0, f"the file has {len(events)} rows")


def located_in_kansas(events: pd.DataFrame) -> kfm.Verdict:
    count = int(outside_kansas(events).sum())
    return kfm.Verdict(count == 0, f"{count} of {len(events)} rows lie outside Kansas", "warn", count)


def begins_in_its_year(events: pd.DataFrame) -> kfm.Verdict:
    count = int((events.begin.dt.year != events.year).sum())
    return kfm.Verdict(count == 0, f"{count} of {len(events)} rows begin in another year", "reject", count)
