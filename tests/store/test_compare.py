from fractions import Fraction

import geopandas as gpd
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from shapely import Point

from kfm_dagster.model.errors import UsageError
from kfm_dagster.store.compare import TableDiff, diff, differences, same_value

OLD = pd.DataFrame({"id": [1, 2, 3], "site": ["secret", None, "c"], "depth": [1.5, float("nan"), 2.0]})
LIBRARIES = pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, pl.from_pandas])


@pytest.mark.parametrize(
    ("a", "b"),
    [(1, 1.0), (1, True), (0.0, -0.0), (b"1", 1), ([1], (1,)), ({"a": 1, "b": 2}, {"b": 2, "a": 1})],
)
def test_values_that_only_look_alike_are_not_the_same(a, b):
    assert not same_value(a, b)
    assert differences(a, b)


def test_other_objects_are_compared_by_their_pickles():
    assert same_value(Fraction(1, 3), Fraction(1, 3))
    assert not same_value(Fraction(1, 3), Fraction(2, 3))


@LIBRARIES
def test_equal_tables_with_gaps_have_no_differences(convert):
    assert same_value(convert(OLD), convert(OLD.copy()))
    assert differences(convert(OLD), convert(OLD.copy())) == ()


@pytest.mark.parametrize(
    ("new", "sentence"),
    [
        (OLD.assign(site=["hidden", None, "c"]), "Values differ in 1 of 3 rows: site (1 row)."),
        (OLD[::-1].reset_index(drop=True), "The rows are the same, in another order."),
        (OLD[["site", "id", "depth"]], "The order of the columns differs."),
        (OLD[:2], "The number of rows changed from 3 to 2."),
        (OLD.astype({"id": "int8"}), "Types changed: id from int64 to int8."),
        (OLD.assign(stamp=1), "Columns added: stamp."),
        (OLD.drop(columns="site"), "Columns removed: site."),
    ],
)
@LIBRARIES
def test_a_change_to_a_table_is_put_in_words(convert, new, sentence):
    assert differences(convert(OLD), convert(new)) == (sentence,)


def test_changes_to_index_lists_and_geometry_are_found():
    assert differences(OLD, OLD.set_axis([4, 5, 6])) == ("The index differs.",)
    for make in (
        lambda n: pd.DataFrame({"a": [[1], [n]]}),
        lambda n: pl.DataFrame({"a": [[1], [n]]}),
        lambda n: gpd.GeoDataFrame({"a": [Point(0, 0), Point(1, n)]}, geometry="a"),
    ):
        assert differences(make(1), make(2)) == ("Values differ in 1 of 2 rows: a (1 row).",)


def test_changes_to_plain_data_give_neither_keys_nor_values():
    old = {"secret": "secret", "order": [1, 2], "type": 1, "gone": 0}
    new = {"secret": "hidden", "order": [2, 1], "type": 1.0}
    assert set(differences(old, new)) == {
        "An entry was removed in 1 place.",
        "A value of type str differs in 1 place.",
        "Only the order of a list's items differs in 1 place.",
        "The type changed from int to float in 1 place.",
    }


def test_files_and_directories_are_compared_by_content(tmp_path):
    for name, text in (("a", "one"), ("b", "one"), ("c", "three")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "f").write_text(text)
    assert same_value(tmp_path / "a", tmp_path / "b")
    assert differences(tmp_path / "a/f", tmp_path / "c/f") == ("The size changed from 3 to 5 bytes.",)
    assert differences(tmp_path / "a", tmp_path / "c") == (
        "The directory has 0 files added, 0 removed and 1 changed.",
    )


@LIBRARIES
def test_rows_are_matched_by_key(convert):
    new = pd.DataFrame({"id": [4, 3, 2], "depth": [0, 9.0, float("nan")], "extra": 0})
    assert diff(convert(OLD), convert(new), ["id"]) == TableDiff(
        columns_added=("extra",),
        columns_removed=("site",),
        columns_retyped=(),
        old_rows=3,
        new_rows=3,
        added=((4,),),
        removed=((1,),),
        changed=((3,),),
        changed_columns=(("depth", 1),),
    )
    assert diff(convert(OLD[:0]), convert(OLD), ["id", "depth"]).added[0] == (1, 1.5)


def test_a_key_that_is_missing_or_repeats_is_refused():
    with pytest.raises(UsageError, match=r"no column 'ID'.*id, site, depth"):
        diff(OLD, OLD, ["ID"])
    with pytest.raises(UsageError, match="repeats in 2 rows of the new version"):
        diff(OLD, OLD.assign(id=7), ["id"])
    with pytest.raises(UsageError, match="Only tables"):
        diff(OLD, [], ["id"])


def test_the_real_1965_revision_moves_one_kansas_event(shared):
    old, new = (pd.read_csv(file) for file in sorted(shared.glob("data/storm_events/*_d1965_*")))
    found = diff(old[old.STATE == "KANSAS"], new[new.STATE == "KANSAS"], ["EVENT_ID"])
    assert (len(found.changed), found.added, found.removed) == (1, (), ())
    assert "BEGIN_DAY" in dict(found.changed_columns)
