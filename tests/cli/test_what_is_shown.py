"""An operator is shown all that an answer publishes, and all that is served though it should not be."""

from pathlib import Path

import pytest

from tests.cli.shell import FOOTER, HEADER, define, name, run
from tests.outputs.test_copy_to import rows
from tests.outputs.test_multi_asset import SPLIT

NESTS = """
@kfm.asset(
    source=kfm.Source("in.txt", quiet_seconds=0),
    gates=[lambda n: kfm.Verdict(0 < n < 100, "out of range", "hold" if n > 0 else "reject")],
    governance=kfm.Governance(care_label="{label}", license="CC0-1.0", steward="Bird office"),
)
def nests(step: kfm.Step):
    "Nests."
    return int(step.source.read_text())
"""
WAREHOUSE = """
from dagster_duckdb_pandas import DuckDBPandasIOManager

@kfm.asset(source=kfm.Source("in.txt", quiet_seconds=0))
def raw(step: kfm.Step):
    return int(step.source.read_text())

@kfm.asset(copy_to="duckdb", gates=[lambda table: kfm.Verdict(table.n[0] < 100, "too large", "hold")])
def counts(raw):
    return pd.DataFrame({"n": [raw]})
"""


@pytest.fixture(autouse=True)
def _fresh_definitions(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)


@pytest.fixture
def warehouse(lab):
    footer = FOOTER.replace('"other": other', '"duckdb": DuckDBPandasIOManager(database="w.duckdb")')
    Path("definitions.py").write_text(HEADER + WAREHOUSE + footer)
    lab.write("in.txt", "1")
    run("materialize")


def told(words):
    assert words in run("status")
    [item] = [each for each in run("status --json")["attention"] if words in each["detail"]]
    return item["command"].removeprefix("kfm ")


@pytest.mark.parametrize("trouble", ["bad", "-1", "500"])
def test_no_other_trouble_hides_that_a_head_is_public_against_its_declaration(lab, trouble):
    define(NESTS.format(label="public"))
    lab.write("in.txt", "1")
    run("materialize")
    lab.write("in.txt", trouble)
    run("materialize", code=1)
    define(NESTS.format(label="restricted"))
    run(told("It is still public"), code=1)
    assert not lab.public()
    assert "still public" not in run("status")


@pytest.mark.parametrize(
    ("decision", "code", "left"),
    [("rollback raw --downstream", 0, [(1,)]), ("takedown raw --erase --yes", 1, [])],
)
def test_a_warehouse_that_has_what_was_taken_back_needs_attention(lab, warehouse, decision, code, left):
    lab.write("in.txt", "2")
    run("materialize")
    run(f"{decision} --reason bad")
    run(told("still has what was taken back"), code=code)
    assert rows() == left
    assert "taken back" not in run("status")


def test_a_warehouse_follows_a_rollback_though_the_input_fails(lab, warehouse):
    lab.write("in.txt", "2")
    run("materialize")
    run("rollback raw --downstream --reason bad")
    lab.write("in.txt", "bad")
    run("materialize", code=1)
    assert rows() == [(1,)]


def test_an_approval_says_that_the_warehouse_waits_and_the_run_that_it_was_filled(lab, warehouse):
    lab.write("in.txt", "500")
    run("materialize", code=1)
    assert "Its copy in duckdb is behind" in run("approve counts --reason fine --yes")
    for filled in (True, False):
        reasons = {name(each): each["reason"] for each in run("materialize --json")}
        assert ("Its copy in duckdb was brought up to date" in reasons["counts"]) is filled
    assert rows() == [(500,)]


def test_an_approval_shows_every_output_and_publishes_no_other_bytes(lab, monkeypatch):
    def replaced_meanwhile(*_, **__):
        lab.write("in.txt", "900 3")
        run("materialize", code=1)
        return True

    define(SPLIT)
    lab.write("in.txt", "200 3")
    run("materialize", code=1)
    monkeypatch.setattr("click.confirm", replaced_meanwhile)
    assert "A newer result" in run("approve right --reason fine", code=1)
    assert lab.state("left").head is None
    said = run("approve right --reason fine --yes")
    assert f"left is held: {lab.state('left').artifact.checksum}" in said
    assert "left is now at version 1" in said
