"""A pull request's branch over several pushes, beside tables and a production that moves on."""

from pathlib import Path

import duckdb
import pytest

import kfm_dagster as kfm
from tests.cli.shell import define, deliver, outcomes, run

pytestmark = pytest.mark.usefixtures("lab")

FINES = """
RATE = 1

@kfm.asset(source=kfm.Source("in/{revision}.csv"))
def loans(step: kfm.Step):
    return pd.read_csv(step.source)

@kfm.asset(gates=[lambda table: bool((table.n > 0).all())])
def fines(loans):
    return loans.assign(n=loans.n * RATE)
"""
TABLES = """
import sqlite3
import sqlalchemy as sa

def keep(connection, publication):
    connection.execute(sa.text("DROP TABLE IF EXISTS fines"))
    publication.load().to_sql("fines", connection)

def queried():
    with sqlite3.connect("home/ledger.db") as database:
        return database.execute("SELECT sum(n) FROM fines").fetchone()[0]

@kfm.asset
def most(fines):
    return int(fines.n.max())

@kfm.asset(deps=[most], volatile=False, read_only=True)
def owed():
    return queried()
"""
BOOK = """
@kfm.asset
def book(step: kfm.Step, fines):
    return [*(step.previous or []), int(fines.n.max())]

@kfm.asset
def total(book):
    return sum(book)
"""


def at(rate, code):
    define(code.replace("RATE = 1", f"RATE = {rate}"))


def load(dataset, branch=None):
    return kfm.IdempotentIOManager(home="home", branch=branch).load(dataset)


def changes():
    found = run("--branch x diff --json")["datasets"]
    return {each["dataset"]: " ".join(name for name, n in each["partitions"].items() if n) for each in found}


def test_no_reader_of_a_table_that_the_branch_has_not_filled_is_run_or_staged():
    code = FINES.replace("gates=", "on_publish=lambda *given: keep(*given), gates=") + TABLES
    deliver("1", 2)
    at(1, code)
    run("materialize")
    assert load("owed") == 3
    at(1, code.replace("return queried()", "return queried() + 0"))
    assert outcomes("--branch x materialize")["owed"] == "unchanged"
    at(10, code)
    assert outcomes("--branch x materialize")["owed"] == "blocked"
    assert "production's rows" in run("--branch x materialize owed", code=1)
    assert changes() == {"fines": "changed", "most": "changed", "owed": "untried"}
    run("branch stage x --reason merged")
    assert outcomes("materialize")["most"] == "reused"
    assert load("owed") == 30


def test_a_warehouse_is_not_read_on_a_branch_even_by_a_body_that_nobody_has_watched():
    code = FINES.replace("gates=", 'copy_to="other", gates=')
    reader = """
import duckdb

@kfm.asset(volatile=False)
def owed(fines):
    with duckdb.connect("".join(["ware", "house"]), read_only=True) as database:
        return database.execute("SELECT 1").fetchone()[0]

@kfm.asset(deps=[fines])
def after():
    return 1
"""
    duckdb.connect("warehouse").close()
    deliver("1", 2)
    at(1, code)
    run("materialize")
    at(10, code + reader)
    found = {each["dataset"]: each for each in run("--branch x materialize --json", code=1)}
    for each in (found["owed"], found["after"]):
        assert each["outcome"] == "blocked"
        assert "production's rows" in each["reason"]


def test_a_manager_that_a_body_makes_loads_from_the_branch_that_runs_it():
    code = f"""{FINES}
@kfm.asset(deps=[fines], volatile=False)
def owed():
    return int(kfm.IdempotentIOManager(home="home").load("fines").n.sum())
"""
    deliver("1", 2)
    at(1, code)
    run("materialize")
    at(10, code)
    file = Path("definitions.py")
    file.write_text(file.read_text().replace('(home="home"),', '(home="home", branch="x"),'))
    run("materialize")
    assert (load("owed"), load("owed", "x")) == (3, 30)


def test_an_incremental_asset_gets_the_batches_that_production_will_have_and_none_from_earlier_pushes():
    code = FINES + BOOK
    deliver("1", 2)
    at(1, code)
    run("materialize")
    for rate in (10, 7, 10):
        at(rate, code)
        run("--branch x materialize fines book")
        assert load("book", "x") == [2, 2 * rate]
    at(1, code)
    for revision in (3, 4):
        deliver(str(revision), revision)
        run("materialize")
    at(10, code)
    assert changes() == dict.fromkeys(("fines", "book"), "stale")
    run("--branch x materialize")
    assert changes() == dict.fromkeys(("fines", "book", "total"), "changed")
    tried = load("book", "x")
    run("branch stage x --reason merged")
    assert outcomes("materialize")["total"] == "reused"
    assert tried == load("book") == [2, 3, 4, 40]


def test_diff_tells_of_labels_removals_and_what_lies_behind_a_rejection():
    most = "\n@kfm.asset\ndef most(fines):\n    return int(fines.n.max())\n"
    deliver("1", 2)
    at(1, FINES + most)
    run("materialize")
    at(10, FINES + most + most.replace("most", "passing"))
    run("--branch x materialize")
    at(-1, FINES + most)
    run("--branch x materialize", code=1)
    assert changes() == {"fines": "changed", "most": "stale"}
    public = 'governance=kfm.Governance(care_label="public", license="CC0-1.0", steward="Office")'
    at(1, FINES.replace("gates=", f'{public}, description="Fines.", gates='))
    run("--branch x materialize")
    assert changes() == {"fines": "unchanged", "most": "removed"}
    assert "Its label goes from none to public." in run("--branch x diff")
    run("takedown loans --erase --yes --reason consent")
    assert "again: kfm takedown loans --lift" in run("--branch x materialize", code=1)
