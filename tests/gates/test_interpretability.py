import math
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import kfm_dagster as kfm
from kfm_dagster.gates.base import GateError
from kfm_dagster.gates.interpretability import Interpretability
from kfm_dagster.model.errors import UsageError
from tests.gates.candidates import judge

KINDS = {
    "arrow": lambda table: table,
    "pandas": lambda table: table.to_pandas(),
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "lazy": lambda table: pl.from_arrow(table).lazy(),
    "duckdb": lambda table: duckdb.connect().from_arrow(table),
}
# Two good rows, and then one for each fault.
ROWS = [
    (1.5, 1.0, [0.25, 0.25]),
    (-7.0, 1.0, [-8.0, 0.009]),
    (4242.0, 1.0, [4241.0, 0.011]),
    (None, 1.0, [0.0, 0.0]),
    (math.inf, 1.0, [math.inf, 0.0]),
    (1.0, 1.0, None),
    (1.0, 1.0, [0.0, None]),
    (1.0, 1.0, [math.nan, 0.0]),
    (1.0, 1.0, [math.inf, -math.inf]),
    (1.0, None, [1.0, 0.0]),
]


def explained():
    score, base, parts = zip(*ROWS, strict=True)
    named = [each and dict(zip(("rain", "soil"), each, strict=True)) for each in parts]
    columns = {name: [each and each[name] for each in named] for name in ("rain", "soil")}
    entries = pa.array([each and list(each.items()) for each in named], pa.map_(pa.string(), pa.float64()))
    return pa.table({"score": score, "base": base, "list": parts, "struct": named, "map": entries, **columns})


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("attributions", [["rain", "soil"], "list", "struct", "map"], ids=str)
def test_each_form_of_explanation_gets_the_same_verdict_in_each_kind_of_table(kind, attributions):
    gate = Interpretability("score", attributions=attributions, base="base", tolerance=0.01)
    assert judge(gate, kind(explained()[:2])).passed
    assert judge(gate, kind(explained()), public=True) == kfm.Verdict(
        False,
        "2 of 10 rows have no finite number in score; "
        "4 of 10 rows have an explanation that is missing, empty or not all finite numbers; "
        "1 of 10 rows have no finite number in base; "
        "1 of 10 rows have attributions that do not add up to score within 0.01",
        failed_rows=8,
    )
    assert judge(gate, kind(explained()[:0])).message == "the table has no rows to check"


@pytest.mark.parametrize(
    ("cell", "passes"),
    [
        *(
            (each, True)
            for each in ({"a": 0.1, "b": 0.2}, (0.3,), np.array([0.1, 0.2]), [Decimal("0.3")], 0.3)
        ),
        *((each, False) for each in ([0.3001], {"a": "0.3"}, "0.3", [[0.1, 0.2]], [1e308, 1e308], pd.NA)),
    ],
    ids=repr,
)
def test_a_cell_holds_numbers_and_binary_fractions_are_no_difference(cell, passes):
    frame = pd.DataFrame({"p": [0.3], "why": pd.Series([cell], dtype=object)})
    assert judge(Interpretability("p", attributions="why", tolerance=0), frame).passed is passes


@pytest.mark.parametrize("nothing", [{}, [], b"\0", ""], ids=repr)
def test_an_empty_explanation_is_none_even_where_the_base_is_the_prediction(nothing):
    frame = pd.DataFrame({"p": [2, 2], "why": [nothing, [0]]})
    assert judge(Interpretability("p", attributions="why", base=2), frame).failed_rows == 1


def test_a_declaration_or_a_table_that_cannot_be_judged_says_why():
    for wrong in (
        *({"attributions": each} for each in ([], None, [1], ["p"], ["a", "a"])),
        *({"base": each} for each in ("a", math.nan, [1])),
        *({"tolerance": each} for each in (-1, math.nan, math.inf, "1")),
    ):
        with pytest.raises(UsageError, match="Interpretability"):
            Interpretability("p", **{"attributions": "a", **wrong})
    gate = Interpretability("p", attributions="a")
    assert judge(gate, pd.DataFrame({"p": [1]})).message == "the table has no column a"
    for value in ({"p": 1}, pd.DataFrame([[1, 1, 1]], columns=["p", "a", "a"])):
        with pytest.raises(GateError):
            judge(gate, value)


def test_a_linear_model_is_published_with_its_explanations_and_judged_again_under_a_new_tolerance(lab):
    random = np.random.default_rng(0)
    features, weights = random.normal(size=(500, 3)), np.array([2.0, -1.0, 0.5])
    centre = features.mean(axis=0)
    frame = pd.DataFrame(
        {"yield": features @ weights, "shap": list(((features - centre) * weights).round(5))}
    )

    def scores(**options):
        gate = Interpretability("yield", attributions="shap", base=centre @ weights, **options)
        rules = kfm.Governance(
            care_label="public",
            license="MIT",
            steward="Us",
            ai_generated=True,
            ai_model="linear",
            ethics=gate,
        )
        return kfm.asset(
            name="scores", description="Synthetic.", governance=rules, volatile=False, code_version="1"
        )(lambda: frame)

    lab.run(scores())
    assert len(lab.public()) == 1
    ran = lab.run(scores(tolerance=1e-7), ok=False)
    assert "do not add up to yield within 1e-07" in ran.checks["ethics"].description
    assert (ran.attempts[0].body_ran, lab.public()) == (False, [])


def test_large_attributions_that_cancel_do_not_hide_a_small_one():
    table = pd.DataFrame({"score": [0.0, 5.0], "a": 1e17, "b": 5.0, "c": -1e17})
    gate = Interpretability("score", attributions=["a", "b", "c"])
    assert [judge(gate, table[row : row + 1]).passed for row in (0, 1)] == [False, True]
