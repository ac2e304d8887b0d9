"""Which files a pattern finds, and for which partitions."""

import glob
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import dagster as dg
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kfm_dagster as kfm
from kfm_dagster.model.errors import SourceError, UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.model.snapshots import each_file
from kfm_dagster.plugin.dimensions import source_for
from tests.sources.test_source import folder, put  # noqa: F401

DAYS = dg.DailyPartitionsDefinition(start_date="2024-01-30", end_date="2024-02-02")
STATES = dg.MultiPartitionsDefinition(
    {"state": dg.StaticPartitionsDefinition(["ks", "ks_west"]), "day": DAYS}
)
SITES = dg.MultiPartitionsDefinition({"site": dg.DynamicPartitionsDefinition(name="sites"), "day": DAYS})


def found(source, keys, partitions=None, **options):
    by_key = {}
    for each in source_for(source, partitions).scan("d", keys, None, **options):
        by_key.setdefault(each.slot.partition, []).extend(one.uri for one in each_file(each))
    return by_key


def names(pattern):
    source = kfm.Files(pattern)
    return [each.name for each in source.checked(Slot("d"), source.scan("d", [""], None)).files]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("in/*.csv", ["a.csv", "b b.csv"]),
        ("in/**/*.csv", ["a.csv", "b b.csv", "x/c.csv", "x/y/d.csv"]),
        ("in/x/**", ["c.csv", "y/d.csv"]),
        ("in/*/y/d.csv", ["x/y/d.csv"]),
        ("in/a.{csv,prj}", ["a.csv", "a.prj"]),
        ("in/[!b].???", ["a.csv", "a.prj"]),
        ("in/.*.csv", ["._a.csv"]),
        ("in/x/c.csv", ["c.csv"]),
    ],
)
def test_files_have_their_names_from_the_first_wildcards_level_on(pattern, expected):
    put("in/a.csv", "in/a.prj", "in/b b.csv", "in/x/c.csv", "in/x/y/d.csv", "in/a.csv.part")
    put("in/._a.csv", "in/~$a.csv", "in/.git/e.csv", "in/folder.csv/f.txt")
    assert names(pattern) == expected


LEVEL = st.sampled_from(["*", "a*", "*b", "?", "[ab]", "[!a]*", "a", "**", ".*", "*.*"])
NAME = st.sampled_from(["a", "b", "ab", ".a", "a.b", "[", "é"])


@given(st.lists(LEVEL, min_size=1, max_size=3), st.lists(st.lists(NAME, min_size=1, max_size=3), max_size=12))
def test_a_glob_finds_what_the_standard_librarys_finds(levels, paths):
    with TemporaryDirectory() as top:
        for path in sorted(paths, key=len, reverse=True):
            if not Path(top, *path).exists():
                put(Path(top, *path))
        pattern = "/".join([top, *levels])
        expected = {each for each in glob.glob(pattern, recursive=True) if Path(each).is_file()}  # noqa: PTH207
        assert found(kfm.Files(pattern), [""]).get("", []) == sorted(expected)


def test_links_are_followed_but_not_in_circles_and_one_to_nothing_is_named():
    put("in/a/1.csv", "disk/2.csv")
    Path("in/b").symlink_to("../disk")
    Path("disk/back").symlink_to("../in")
    os.mkfifo("in/pipe.csv")
    assert names("in/**/*.csv") == ["a/1.csv", "b/2.csv"]
    Path("in/3.csv").symlink_to("/not/mounted/3.csv")
    with pytest.raises(SourceError, match=r"d needs in/3\.csv, which is a link to nothing"):
        names("in/**/*.csv")


def test_a_name_that_is_not_utf_8_blocks_only_its_own_partition():
    put("in/a/1.csv", os.fsdecode(b"in/b/caf\xe9.csv"))
    source = kfm.Files("in/{partition}/*.csv")
    good, bad = source.scan("d", ["a", "b"], None)
    assert source.checked(good.slot, [good]) == good
    with pytest.raises(SourceError, match="is not UTF-8"):
        source.checked(bad.slot, [bad])


def test_a_time_format_may_span_folders_and_serve_several_partitions():
    put("in/2024/01/31/a.csv", "in/2024/02/01/b.csv", "in/2024/02/09/c.csv", "in/Jan-24_3.csv")
    keys = DAYS.get_partition_keys()
    assert found(kfm.Files("in/{partition:%Y/%m/%d}/*.csv"), keys, DAYS) == {
        "2024-01-31": ["in/2024/01/31/a.csv"],
        "2024-02-01": ["in/2024/02/01/b.csv"],
    }
    monthly = kfm.Source("in/{partition:%b-%y}_{revision}.csv")
    assert found(monthly, keys, DAYS) == {key: ["in/Jan-24_3.csv"] for key in keys[:2]}


def test_a_time_is_the_windows_start_in_its_own_zone():
    hours = dg.HourlyPartitionsDefinition(start_date="2023-11-05-00:00", timezone="America/Chicago")
    put("01-0500", "01-0600")
    twice = ["2023-11-05-01:00", "2023-11-05-01:00-0600"]
    assert found(kfm.Source("{partition:%H%z}"), twice, hours) == {
        twice[0]: ["01-0500"],
        twice[1]: ["01-0600"],
    }


def test_dimensions_are_filled_by_name_and_the_longer_key_wins():
    put("in/0131/ks_1.csv", "in/0131/ks_west_1.csv", "in/0201/ks_2.csv")
    source, keys = kfm.Files("in/{day:%m%d}/{state}_*.csv"), STATES.get_partition_keys()
    assert found(source, keys, STATES) == {
        "2024-01-31|ks": ["in/0131/ks_1.csv"],
        "2024-01-31|ks_west": ["in/0131/ks_west_1.csv"],
        "2024-02-01|ks": ["in/0201/ks_2.csv"],
    }
    assert found(source, ["2024-01-31|ks"], STATES, known=keys) == {"2024-01-31|ks": ["in/0131/ks_1.csv"]}


def test_a_key_between_wildcards_is_found_wherever_it_stands():
    put("x_a_b_1.csv", "x_y_a_1.csv")
    assert found(kfm.Files("*_{partition}_*.csv"), ["a", "b", "c"]) == {
        "a": ["x_a_b_1.csv", "x_y_a_1.csv"],
        "b": ["x_a_b_1.csv"],
    }


def test_files_spell_new_keys():
    put("in/big_creek_2024_01_31.csv", "in/mill_1999_01_31.csv", "roads.shp", "roads.shp.xml")
    assert found(kfm.Source("in/{site}_{day:%Y_%m_%d}.csv"), None, SITES) == {
        "2024-01-31|big_creek": ["in/big_creek_2024_01_31.csv"]
    }
    assert found(kfm.Files("{partition}.*"), None) == {"roads": ["roads.shp", "roads.shp.xml"]}


def test_a_partition_key_is_never_a_wildcard_or_a_way_out():
    put("in/*/a.csv", "in/b/a.csv", "a.csv")
    source = kfm.Files("in/{partition}/*.csv")
    assert found(source, ["*"]) == found(source, ["*", "..", "b/..", "?"]) == {"*": ["in/*/a.csv"]}
    assert found(source, [".."]) == {}


def test_a_url_takes_times_as_they_are_and_quotes_keys():
    source = kfm.Source("https://example.org/{day:%Y/%m}?site={site}")
    assert found(source, ["2024-01-31|a&b"], SITES) == {
        "2024-01-31|a&b": ["https://example.org/2024/01?site=a%26b"]
    }


@pytest.mark.parametrize(
    ("pattern", "problem"),
    [
        ("https://example.org/*.csv", "HTTP cannot list"),
        ("in/{revision}/*", "picks one file"),
        ("in/", r"end with /\*\*"),
        ("in/*/../a", "after a wildcard"),
        ("s3://bucket*/a", "in its host or bucket"),
        ("gs://bucket/*.csv?token=hunter2", "holds credentials"),
        ("zip://in/*.csv::a.zip", "chains file systems"),
        (["a", "b"], "not a list"),
    ],
)
def test_a_bad_glob_is_refused(pattern, problem):
    with pytest.raises(UsageError, match=problem) as raised:
        kfm.Files(pattern)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("pattern", "partitions", "problem"),
    [
        ("{year}.csv", DAYS, r"\{year\}, which is no dimension"),
        ("{county}.csv", STATES, r"It may have \{partition\}, \{day\}, \{state\}"),
        ("{state:%Y}.csv", STATES, "needs time partitions"),
        ("{partition:%Y}.csv", None, "needs time partitions"),
    ],
)
def test_a_pattern_that_the_partitions_cannot_fill_is_refused_when_the_asset_is_defined(
    pattern, partitions, problem
):
    with pytest.raises(UsageError, match=f"raw: The source pattern .*{problem}"):
        kfm.asset(name="raw", source={"a": kfm.Source(pattern)}, partitions_def=partitions)(lambda: 1)
