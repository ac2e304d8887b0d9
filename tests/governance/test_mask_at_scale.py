"""The mask looks at each distinct value once, and gives what looking at each row would."""

from decimal import Decimal

import h3
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kfm_dagster.governance import repeats
from kfm_dagster.governance.distinct import distinct_rows
from kfm_dagster.governance.mask import H3Mask
from kfm_dagster.governance.masking import SAME
from kfm_dagster.model.errors import MaskRefused
from tests.governance.sites import dms, sites

TEXTS = ["a", "it's", "a b", "a\0b", "a\0c", "é", "\U0001f600", "\uffff", "", None]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        *((TEXTS, dtype) for dtype in ("string[python]", "string[pyarrow]")),
        ([*TEXTS, 1], object),
        (["b", "a", None], "category"),
        ([0.0, -0.0, np.nan, 10.0, 9.0, 1e300], float),
        ([0, 9, 10, None, 2**53, 2**53 + 1], "Int64"),
        ([1, 1.0, True, "1", Decimal("1.0"), Decimal("1.00"), None], object),
        (["2020-01-02", "1999-05-06", None], "datetime64[ns, UTC]"),
    ],
)
def test_rows_are_in_the_order_of_their_cells_and_the_repr_of_their_values(values, dtype):
    draw = np.random.default_rng(0)
    column = pd.Series(values, dtype=dtype).iloc[draw.integers(0, len(values), 200)].reset_index(drop=True)
    frame = sites(200).assign(first=column, second=draw.integers(8, 12, 200))

    def shown(table, cells):
        return list(
            zip(cells, *(map(repr, table[name].tolist()) for name in ("first", "second")), strict=True)
        )

    result, _ = H3Mask(2, keep=["first", "second"]).apply(frame)
    cells = [h3.latlng_to_cell(*point, 2) for point in zip(frame.latitude, frame.longitude, strict=True)]
    assert shown(result, result.h3_cell) == sorted(shown(frame, cells))


@given(st.lists(st.tuples(*[st.sampled_from([-1.0, -0.0, 0.0, 2.5])] * 3), max_size=30))
def test_distinct_rows_are_those_of_numpy(rows):
    table = np.array(rows).reshape(-1, 3)
    assert table[distinct_rows(*table.T)].tolist() == np.unique(table, axis=0).tolist()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=12), st.integers(2, 5))
def test_positions_within_a_metre_count_once(steps, least):
    points = [(38.5 + north * 5e-6, -98.5 + east * 5e-6) for north, east in steps]
    apart = []
    for y, x in sorted(points):
        apart += [(y, x)] * all(max(abs(y - a), abs(x - b)) > SAME for a, b in apart)
    result, _ = H3Mask(min_count=least).apply(pd.DataFrame(points, columns=["latitude", "longitude"]))
    assert len(result) == len(points) * (len(apart) >= least)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (lambda y, x: f"at {x + 0.0004:.3f}", "decimal degrees"),
        (lambda y, x: f"{y + 0.49:.2f} and {x - 0.49:.2f}", "decimal degrees"),
        (
            lambda y, x: dms(y + 0.019, "{} deg {} north and then ") + dms(x, "{} deg {}"),
            "degrees and minutes",
        ),
        (lambda y, x: "see " + repeats._geohash(y, x).upper() + "0", "a geohash"),
    ],
)
def test_a_text_that_many_rows_share_is_refused_if_it_gives_away_one_of_them(text, said):
    frame = sites(500).assign(
        latitude=lambda table: table.latitude - 10, longitude=lambda table: table.longitude + 10
    )
    for y, x in sites(5).to_numpy()[:, :2]:
        frame["note"] = ["camp", text(y, x)] * 250
        frame.loc[400, ["latitude", "longitude"]] = y, x
        H3Mask(keep=["note"]).apply(frame.drop(index=401))
        frame.loc[401, ["latitude", "longitude"]] = y, x
        with pytest.raises(MaskRefused, match=said):
            H3Mask(keep=["note"]).apply(frame)


def test_the_cells_that_are_read_do_not_grow_with_the_rows(monkeypatch):
    read, counts = repeats._read, []
    monkeypatch.setattr(repeats, "_read", lambda cells, name: counts.append(len(cells)) or read(cells, name))
    for rows in (100, 1000):
        frame = sites(rows).assign(kind=["camp", "type 2"] * (rows // 2), depth=np.arange(rows) / rows)
        H3Mask(keep=["kind", "depth"]).apply(frame)
    assert counts == [2, 2]
