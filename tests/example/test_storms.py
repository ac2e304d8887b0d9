import gzip
import math
import shutil
from pathlib import Path

import dagster as dg
import pandas as pd
import pytest

from kfm_dagster.example import sample, storms
from tests.cli.shell import outcomes, run

DEFINITIONS = """
from kfm_dagster.example.definitions import build
defs = build(home="home", source="in")
"""
REVISIONS = ("d1956_c20170717", "d1965_c20190301")


@pytest.fixture
def deliver(lab, shared):
    lab.write("definitions.py", DEFINITIONS)
    Path("in").mkdir()

    def deliver(*parts, but=()):
        for path in (shared / "data/storm_events").iterdir():
            if any(part in path.name for part in parts) and not any(part in path.name for part in but):
                shutil.copyfile(path, Path("in", path.name))

    return deliver


def changed(line="materialize", code=0):
    return {slot: outcome for slot, outcome in outcomes(line, code=code).items() if outcome != "duplicate"}


def test_every_real_year_runs_once_and_a_revision_reaches_only_what_it_changes(lab, deliver):
    deliver("StormEvents", but=(*REVISIONS, "d1965"))
    deliver("d1965_c20170619")
    assert set(outcomes("materialize").values()) == {"published"}
    assert lab.io.load("storm_summary").year.unique().tolist() == [*range(1950, 1969), 2017]
    assert not any(each["body_ran"] for each in run("materialize --json"))

    deliver(*REVISIONS)
    assert changed() == {
        **{"storms[1956]": "published", "kansas[1956]": "unchanged"},
        **dict.fromkeys(["storms[1965]", "kansas[1965]", "kansas_clean[1965]"], "published"),
        "storm_summary": "unchanged",
    }
    assert run("diff kansas_clean --partition 1965 --key event_id --json")["keys"]["changed"] == [
        ["10025925"]
    ]
    assert "3 of 264 rows lie outside Kansas" in run("status kansas")


def test_the_older_file_arriving_late_changes_nothing(deliver):
    deliver("d1965_c20190301")
    run("materialize")
    deliver("d1965_c20170619")
    assert changed() == {}


def test_a_rolled_back_revision_stays_back_until_a_newer_one_comes(lab, deliver):
    def day():
        return lab.io.load("kansas_clean", "1965").set_index("event_id").begin[10025925].day

    for revision in ("d1965_c20170619", "d1965_c20190301"):
        deliver(revision)
        run("materialize")
    assert day() == 27
    run("rollback storms --partition 1965 --reason doubtful")
    endings = run("materialize --json")
    assert not any(each["body_ran"] for each in endings)
    assert [each["outcome"] for each in endings if each["partition"]] == ["revoked", "reused", "reused"]
    assert day() == 21

    newer = lab.io.load("storms", "1965")
    newer.loc[newer.EVENT_ID == "10025925", "BEGIN_DAY"] = "28"
    newer.to_csv(Path("in", storms.FILES.format(partition="1965", revision="20200101")), index=False)
    assert changed()["kansas_clean[1965]"] == "published"
    assert day() == 28


def keeping_positions(events, clean=storms.clean):
    return clean(events).assign(
        latitude=events.BEGIN_LAT.astype(float), longitude=events.BEGIN_LON.astype(float)
    )


def trusting_two_digits(events, clean=storms.clean):
    return clean(events).assign(begin=pd.to_datetime(events.BEGIN_DATE_TIME, format="%d-%b-%y %H:%M:%S"))


@pytest.mark.parametrize(
    ("year", "mistake", "message"),
    [
        ("1964", keeping_positions, "within: 3 of 264 rows fail"),
        ("1950", trusting_two_digits, "33 of 33 rows begin in another year"),
    ],
)
def test_gates_stop_a_mistake_and_later_runs_load_the_last_good_version(
    lab, deliver, monkeypatch, year, mistake, message
):
    deliver(f"d{year}")
    run("materialize")
    good = lab.io.load("kansas_clean", year)
    monkeypatch.setattr(storms, "clean", mistake)
    assert message in run("materialize kansas_clean --force", code=1)
    assert not pd.read_parquet(run(f"get kansas_clean --partition {year} --rejected --json")["path"]).equals(
        good
    )

    @dg.asset
    def reader(kansas_clean: dict):
        return kansas_clean[year]

    upstream = dg.AssetSpec("kansas_clean", partitions_def=dg.StaticPartitionsDefinition([year]))
    lab.run(reader, upstream)
    pd.testing.assert_frame_equal(lab.io.load("reader"), good)


def test_damage_is_in_dollars():
    assert [storms.dollars(each) for each in ("2.5K", ".25K", ".01M", "500", "1b")] == [
        2500,
        250,
        1e4,
        500,
        1e9,
    ]
    assert math.isnan(storms.dollars("K"))


SAME = {
    "bom": lambda text: f"\ufeff{text}",
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "spaces": lambda text: text.replace(",", " , "),
    "empty rows": lambda text: f"\n{text}\n,,,,,,,,,,,,\n",
    "lower case": str.lower,
}
REFUSED = {
    "between commas": lambda text: text.replace(",", ";").encode(),
    "STATE is not a name": lambda text: text.replace("KANSAS", "KANSAS.", 1).encode(),
    "BEGIN_LON is not decimal": lambda text: text.replace(",-", ",\u2212").encode(),
    "has 0 rows": lambda text: text.splitlines()[0].encode(),
    "UTF-8": lambda text: text.encode("utf-16"),
}


def test_a_file_saved_another_way_gives_the_same_table_or_names_the_cause(lab):
    lab.write("definitions.py", DEFINITIONS)
    text = gzip.decompress(min(sample.storm_files(Path("sample")).iterdir()).read_bytes()).decode()
    files = {"plain": text.encode(), **{name: save(text).encode() for name, save in SAME.items()}}
    files |= {cause: save(text) for cause, save in REFUSED.items()}
    for name, content in files.items():
        lab.write(Path("in", storms.FILES.format(partition=name, revision=1)), gzip.compress(content))
    endings = run("materialize storms kansas kansas_clean --json", code=1)
    checksums = {e["partition"]: e["checksum"] for e in endings if e["dataset"] == "kansas_clean" and e["ok"]}
    assert checksums == dict.fromkeys(["plain", *SAME], checksums["plain"])
    said = {e["partition"]: f"{e['reason']} {e['error']}" for e in endings if e["dataset"] == "storms"}
    assert all(cause in said[cause] for cause in REFUSED)
