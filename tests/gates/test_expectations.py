import json
import os
import subprocess
import sys

import great_expectations as gx
import great_expectations.expectations as gxe
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from great_expectations.data_context.data_context.context_factory import project_manager
from great_expectations.expectations.row_conditions import Column

from kfm_dagster.gates.base import GateError
from kfm_dagster.gates.expectations import Expectations
from kfm_dagster.model.errors import UsageError
from tests.gates.candidates import judge


def between(column="depth", **options):
    return gxe.ExpectColumnValuesToBeBetween(column=column, min_value=0, max_value=10, **options)


def saved(path, *expectations):
    path.write_text(json.dumps(gx.ExpectationSuite("suite", list(expectations)).to_json_dict()))
    return path


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_failure_gives_the_rule_and_counts_and_no_value(kind, capfd, caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gate = Expectations([between(), gxe.ExpectColumnMaxToBeBetween(column="depth", max_value=50)])
    verdict = judge(gate, kind({"depth": [1, 2, 7777]}))
    assert verdict.message == (
        "1 of 3 rows fail depth between 0.0 and 10.0; the table of 3 rows fails depth max at most 50.0"
    )
    assert (verdict.passed, verdict.action, verdict.failed_rows) == (False, "reject", 1)
    assert judge(gate, kind({"depth": [1, 2]})).passed
    assert (*capfd.readouterr(), caplog.text, list(tmp_path.iterdir())) == ("", "", "", [])


@pytest.mark.parametrize("severity", ["warning", "info"])
def test_a_mild_severity_warns_unless_a_critical_rule_fails_too(severity, tmp_path):
    frame = pd.DataFrame({"depth": [11], "width": [11]})
    assert judge(Expectations(saved(tmp_path / "s.json", between(severity=severity))), frame).action == "warn"
    assert judge(Expectations([between(severity=severity), between("width")]), frame).action == "reject"


@pytest.mark.parametrize(
    ("columns", "said"),
    [({"depth": []}, "no rows"), ({"depth": [None, None]}, "are null"), ({"DEPTH": [1]}, "no column depth")],
)
def test_nothing_to_check_is_not_a_pass(columns, said):
    verdict = judge(Expectations([between()]), pd.DataFrame(columns))
    assert not verdict.passed
    assert said in verdict.message


def test_a_suite_can_allow_an_empty_table_or_a_null_column():
    gate = Expectations([between(), gxe.ExpectTableRowCountToBeBetween(min_value=0, max_value=9)])
    assert judge(gate, pd.DataFrame({"depth": []})).passed
    assert judge(
        Expectations([gxe.ExpectColumnValuesToBeNull(column="a")]), pd.DataFrame({"a": [None]})
    ).passed


def test_an_empty_suite_is_refused(tmp_path):
    with pytest.raises(UsageError, match="at least one"):
        Expectations(gx.ExpectationSuite("empty"))
    with pytest.raises(UsageError, match="at least one"):
        Expectations(saved(tmp_path / "s.json")).fingerprint()


def test_the_named_column_is_checked_when_another_differs_only_by_case():
    frame = pd.DataFrame({"YEAR": [5], "year": [50]})
    assert not judge(Expectations([between("year")]), frame).passed
    assert judge(Expectations([between("YEAR")]), frame).passed
    with pytest.raises(GateError, match="only by case"):
        judge(Expectations([gxe.ExpectColumnPairValuesToBeEqual(column_A="year", column_B="YEAR")]), frame)


def test_row_conditions_and_suite_parameters_apply():
    frame = pd.DataFrame({"depth": [5, 50], "wet": [1, 0]})
    assert judge(Expectations([between(row_condition=Column("wet") == 1)]), frame).passed
    assert not judge(Expectations([between(row_condition=Column("wet") == 0)]), frame).passed
    rule = gxe.ExpectColumnValuesToBeBetween(column="depth", max_value={"$PARAMETER": "top"})
    assert judge(
        Expectations(gx.ExpectationSuite("s", [rule], suite_parameters={"top": 9})), frame
    ).failed_rows


def test_a_fault_in_the_validator_is_an_error_that_quotes_nothing(caplog):
    with pytest.raises(GateError, match="could not check depth") as caught:
        judge(Expectations([between(severity="warning")]), pd.DataFrame({"depth": ["Hidden Spring"]}))
    assert "Hidden" not in str(caught.value) + caplog.text
    with pytest.raises(GateError, match="given a dict"):
        judge(Expectations([between()]), {})


def test_the_users_context_and_expectations_are_left_alone():
    context, rule = gx.get_context(mode="ephemeral"), between()
    before = Expectations([rule]).fingerprint()
    assert judge(Expectations([rule]), pd.DataFrame({"depth": [1]})).passed
    assert project_manager._project is context
    assert (rule, context.data_sources.all()) == (between(), {})
    assert Expectations(context.suites.add(gx.ExpectationSuite("s", [rule]))).fingerprint() == before


def test_the_fingerprint_follows_the_rules_and_not_their_order_in_a_set(tmp_path):
    def of(*values):
        rule = gxe.ExpectColumnValuesToBeInSet(column="kind", value_set=list(values))
        return Expectations(saved(tmp_path / "s.json", rule)).fingerprint()

    assert of("a", "b") == of("b", "a") != of("a")


def test_a_saved_suite_is_fingerprinted_without_heavy_imports(tmp_path):
    path = saved(tmp_path / "s.json", between())
    script = (
        "import sys; from kfm_dagster.gates import bias, bounds, continuity, drift, json_schema, shacl;"
        "from kfm_dagster.gates.expectations import Expectations;"
        "from kfm_dagster.governance.policy import Governance, H3Mask;"
        "[gate.fingerprint() for gate in Governance(mask=H3Mask()).gates('a', 'b')];"
        "print(Expectations(sys.argv[1]).fingerprint(), "
        "*{'great_expectations', 'pandas', 'numpy', 'h3', 'rdflib', 'jsonschema'} & set(sys.modules))"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script, path], text=True, env=environment)
    assert printed.split() == [Expectations(path).fingerprint()]


def test_two_digit_years_read_as_2050_are_caught(shared):
    storms = pd.read_csv(next((shared / "data/storm_events").glob("*_d1950_*")))
    storms["year"] = pd.to_datetime(storms.BEGIN_DATE_TIME, format="%d-%b-%y %H:%M:%S").dt.year
    gate = Expectations([gxe.ExpectColumnValuesToBeBetween(column="year", min_value=1950, max_value=2026)])
    assert judge(gate, storms).failed_rows == len(storms)
    assert judge(gate, storms.assign(year=storms.year - 100)).passed


def test_a_subclass_with_its_own_defaults_and_a_later_addition_both_count():
    class ExpectShallow(gxe.ExpectColumnValuesToBeBetween):
        column: str = "depth"
        max_value: float = 10

    rules = [ExpectShallow()]
    gate = Expectations(rules)
    assert "1 of 1 rows fail depth" in judge(gate, pd.DataFrame({"depth": [11]})).message
    assert "are null" in judge(gate, pd.DataFrame({"depth": [None]})).message
    before = gate.fingerprint()
    rules.append(between("width"))
    assert gate.fingerprint() != before


@pytest.mark.parametrize("kind", [pl.DataFrame, pa.table, lambda data: pl.Series("id", data["id"])])
def test_large_integers_stay_distinct_beside_a_null(kind):
    ids = [2**53, 2**53 + 1, None]
    unique = gxe.ExpectColumnValuesToBeUnique(column="id")
    typed = gxe.ExpectColumnValuesToBeOfType(column="id", type_="int64")
    assert judge(Expectations([unique, typed]), kind({"id": ids})).passed
    assert judge(Expectations([unique]), kind({"id": [*ids, 2**53]})).failed_rows == 2
    for rule in (
        gxe.ExpectColumnValuesToBeInSet(column="id", value_set=[2**53]),
        gxe.ExpectColumnValuesToNotBeNull(column="id"),
    ):
        assert judge(Expectations([rule]), kind({"id": ids})).failed_rows == 1
    assert judge(Expectations([between("id")]), kind({"id": [1, 11, None]})).failed_rows == 1


def test_a_suite_from_version_0_is_named_as_such(tmp_path):
    entry = {"expectation_type": "expect_column_values_to_be_unique", "kwargs": {"column": "id"}}
    (tmp_path / "suite.json").write_text(json.dumps({"expectations": [entry]}))
    with pytest.raises(UsageError, match=r"format of Great Expectations 0\.x"):
        Expectations(tmp_path / "suite.json").fingerprint()
