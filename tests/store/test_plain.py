import json
from collections import Counter, OrderedDict, defaultdict
from datetime import UTC, datetime, timedelta, timezone
from fractions import Fraction
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kfm_dagster.model.errors import NotStorable, UsageError
from kfm_dagster.store.store import Store

JSON_LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
JSON = st.recursive(
    JSON_LEAVES | st.text(), lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=9
)
ZONES = st.sampled_from([None, UTC, ZoneInfo("America/Chicago"), timezone(timedelta(hours=2), "X")])
KEYS = st.integers() | st.text() | st.binary() | st.dates() | st.uuids() | st.timedeltas()
LEAVES = KEYS | st.floats() | st.decimals() | st.datetimes(timezones=ZONES) | st.times(timezones=ZONES)
DATA = st.recursive(LEAVES, lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(KEYS, v), max_leaves=9)


def through(store, value):
    with store.stage(value) as staged:
        return staged.load()


@given(JSON)
def test_a_json_document_is_stored_as_ordinary_json(local, value):
    with local.stage(value) as staged:
        assert repr(json.loads(staged.data)) == repr(staged.load()) == repr(value)


@given(DATA)
def test_plain_data_returns_with_its_types_and_order(local, value):
    assert repr(through(local, value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        [1.0, -0.0, float("nan"), float("-inf"), True, 1j],
        ["tuple", ("tuple",)],
        ["\ud83d\ude00"],
        [{1, 2}, frozenset({(3,)}), range(3), bytearray(b"x")],
        [Counter("aab"), OrderedDict(b=1, a=2)],
        [np.float32(1.5), np.float64("nan"), np.int8(1), np.True_, np.str_("a"), np.datetime64("2020-01")],
        [np.eye(2).T, np.array(3), np.empty((0, 2)), np.array(["a", "bc"]), np.array([1, [2]], object)],
        [
            pd.Timestamp("2020-11-01 06:30Z").tz_convert(ZoneInfo("America/Chicago")),
            pd.Timedelta(1),
            pd.NA,
            pd.NaT,
        ],
        datetime(2020, 11, 1, 1, 30, fold=1, tzinfo=ZoneInfo("America/Chicago")),
    ],
    ids=lambda _: "value",
)
def test_what_json_would_change_returns_equal(local, value):
    assert repr(through(local, value)) == repr(value)


def test_the_stored_form_of_plain_data_is_fixed(local):
    assert local.stage({"b": [1, 1.0], "é": None}).data == '{"b":[1,1.0],"é":null}'.encode()
    assert local.stage({1: ({2}, b"x")}).data == b'["dict",[1,["tuple",["set",2],["bytes","eA=="]]]]'


def test_an_integer_of_any_size_returns_equal(local):
    assert through(local, [-(10**5000)]) == [-(10**5000)]


@pytest.mark.parametrize("odd", [Fraction(1, 3), defaultdict(list), Path("x"), np.ma.array([1])])
def test_other_objects_are_refused_by_type_and_place(local, odd):
    with pytest.raises(NotStorable, match=f"item 2 of item 1 of the result.*{type(odd).__name__}") as refusal:
        local.stage({"secret": [0, odd]})
    assert "allow_pickle" in str(refusal.value)
    assert "secret" not in str(refusal.value)


def test_a_value_that_holds_itself_is_refused(local):
    loop = []
    loop += [loop, loop]
    with pytest.raises(NotStorable, match="holds itself"):
        local.stage(loop)


def test_pickle_is_used_only_on_request_and_only_when_needed(tmp_path):
    trusting, wary = (
        Store(str(tmp_path), None, scratch=tmp_path, s3_client=None, allow_pickle=allow)
        for allow in (True, False)
    )
    assert trusting.stage((1,)).artifact.codec == "tagged"
    with trusting.stage([Fraction(1, 3)]) as staged:
        trusting.keep(staged)
    assert trusting.load(staged.artifact) == [Fraction(1, 3)]
    with pytest.raises(UsageError, match="allow_pickle"):
        wary.load(staged.artifact)
    assert trusting.stage(pd.Series([1j])).load().tolist() == [1j]
    with pytest.raises(NotStorable, match="cannot be pickled"):
        trusting.stage(lambda: None)
