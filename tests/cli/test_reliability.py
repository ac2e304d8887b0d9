import json
import re

import pytest
from click.testing import CliRunner
from playwright.sync_api import sync_playwright

from kfm_dagster.cli.main import main
from tests.conftest import needs
from tests.lab import write_definitions
from tests.servers import program
from tests.telemetry.collector import collecting

MARKUP = '<script>alert(1)</script><img src="x"> {{ 1 + 1 }}'
DEFINITIONS = """
    import dagster as dg, kfm_dagster as kfm

    def says(value):
        word = value
        return kfm.Verdict(False, "it says so", word) if word in ("reject", "hold") else True

    keys = [*"abcd", '"><i>', *(f"p{{number:05}}" for number in range({more}))]

    @kfm.asset(
        source=kfm.Source("in/{{partition}}.txt"),
        partitions_def=dg.StaticPartitionsDefinition(keys),
        gates=[says],
        code_version="1",
    )
    def data(step: kfm.Step):
        return step.source.read_text()

    class Down:
        name = "down"

        def send(self, entry):
            raise ValueError

    io = kfm.IdempotentIOManager(home="home", objectives=[kfm.Objectives({objectives})], sinks={sinks})
    defs = dg.Definitions(assets=[data], resources={{"io_manager": io}})
"""


class Shell:
    def __init__(self, lab):
        self.lab = lab
        self.define()

    def define(self, objectives="", more=0, sinks=None):
        write_definitions(self.lab.folder, DEFINITIONS.format(objectives=objectives, more=more, sinks=sinks))

    def __call__(self, *arguments, code=0):
        done = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert done.exit_code == code, done.output
        return json.loads(done.stdout) if "--json" in arguments else done.output

    def run(self, partition, value, code=0):
        self.lab.write(f"in/{partition}.txt", value)
        self("materialize", "data", "--partition", partition, code=code)

    def causes(self, *arguments):
        return [each["kind"] for each in self("gate", *arguments, "--json", code=1)["causes"]]


@pytest.fixture
def kfm(lab, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.setenv("KFM_ACTOR", "operator")
    return Shell(lab)


def test_a_freeze_stops_runs_and_promotion_until_it_is_lifted(kfm, monkeypatch):
    assert kfm.causes() == ["unpublished"]
    kfm.run("a", "fine")
    assert kfm("gate", "--json") == {"passed": True, "causes": []}
    kfm("freeze", "data", code=2)
    kfm("freeze", "", "--reason", "a blank variable", code=2)
    assert "kfm unfreeze data" in kfm("freeze", "data", "--reason", "bad feed")
    kfm.run("b", "fine", code=1)
    assert "operator froze it (bad feed)" in kfm("gate", "data", code=1)
    assert "Frozen now: data" in kfm("unfreeze", "--reason", "fixed", code=1)
    kfm("freeze", "--reason", "all of it")
    assert kfm("unfreeze", "data", "--reason", "fixed", "--json")["still_frozen"] == ["everything"]
    kfm("unfreeze", "--reason", "fixed")
    kfm("gate")
    monkeypatch.setenv("KFM_KILL_SWITCH_ETL", "1")
    assert kfm.causes() == ["freeze"]


def test_gates_approvals_and_a_broken_chain_block_promotion(kfm, lab, monkeypatch):
    kfm.run("a", "fine")
    kfm.run("b", "reject", code=1)
    kfm.run("c", "hold", code=1)
    assert kfm.causes() == ["gate", "approval"]
    kfm.run("b", "good")
    kfm.run("c", "better")
    kfm("gate")
    path = lab.folder / "definitions.py"
    path.write_text(path.read_text().replace("word = value", 'word = "reject"'))
    assert kfm("gate", code=1).count("fails today's gates") == 3
    kfm.define()
    kfm("gate")
    with lab.engine.session() as session:
        session.connection.exec_driver_sql("DROP TRIGGER kfm_journal_no_delete")
        session.connection.exec_driver_sql("DELETE FROM kfm_journal WHERE partition = 'a' AND position = 1")
    assert set(kfm.causes()) == {"lineage"}


def test_a_red_budget_blocks_only_if_enforced_and_not_overridden(kfm):
    kfm.run("a", "fine")
    kfm("materialize", "data", "--partition", "b", code=1)
    success = kfm("slo", "--json")[0]["objectives"][0]
    assert (success["events"], success["bad"], success["band"], success["enforced"]) == (2, 1, "red", False)
    assert (success["remaining"], success["burn_rate"]) == (1 - 0.5 / 0.001, 0.5 / 0.001)
    kfm("gate")
    kfm.define("enforce_after=2, p95_seconds=60, schedule='@yearly'")
    assert kfm.causes() == ["budget"]
    assert re.search(r"success +99.9% +50% +2 +1 +0% +500.0x +red +yes", kfm("slo"))
    for wrong in (["nonesuch", "--hours", "1"], ["default", "--hours", "nan"], ["default"]):
        kfm("override", *wrong, "--reason", "a fix", code=2)
    kfm("override", "default", "--hours", "1", "--reason", "a fix")
    assert "operator overrode default" in kfm("slo")
    kfm("gate")
    kfm.define("'misspelt'")
    assert "no such asset group" in kfm("gate", code=2)


def test_promotion_can_require_that_telemetry_arrives(kfm, monkeypatch):
    kfm.run("a", "fine")
    assert kfm.causes("--require-telemetry") == ["telemetry"]
    with collecting() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{collector.url}/v1/traces")
        kfm("gate", "--require-telemetry")
        collector.status = 400
        assert kfm.causes("--require-telemetry") == ["telemetry"]


def test_the_report_of_an_empty_ledger_says_that_all_is_calm(kfm, lab):
    assert kfm("report", "--json") == {"output": "kfm-report.html", "attention": []}
    assert "Nothing is frozen" in (lab.folder / "kfm-report.html").read_text()
    kfm("report", "--output", "new/folder/page.html")
    assert "Error: new/folder/page.html: File exists." in kfm(
        "report", "--output", "new/folder/page.html/below.html", code=1
    )


def test_the_report_puts_trouble_first_stays_small_and_keeps_text_as_text(kfm, lab):
    needs("chromium")
    kfm.define(more=10_000, sinks="[Down()]")
    kfm.run("a", "fine")
    kfm.run("a", "fine")
    kfm.run('"><i>', "hold", code=1)
    kfm.run("p05000", "reject", code=1)
    kfm("freeze", "--reason", MARKUP)
    kfm("report", "--output", "page.html")
    assert (lab.folder / "page.html").stat().st_size < 100_000
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=program("chromium")).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((lab.folder / "page.html").as_uri())
        assert page.locator(".items h3").all_inner_texts() == [
            "Everything is frozen",
            "data[p05000] was rejected by a gate",
            'data["><i>] waits for approval',
            "Deliveries to down are failing",
        ]
        assert page.inner_text("body").count(MARKUP) == 2
        assert (page.locator("script, img, i").count(), len(requests)) == (0, 1)
        assert "".join(page.locator(".strip .cell").all_inner_texts()) == "?!"
        assert page.locator(".totals b").all_inner_texts()[0] == "1 of 10,005"
        assert [each.split()[0] for each in page.locator(".totals b").all_inner_texts()[1:]] == [
            "1",
            "1",
            "1",
        ]
        signs = page.locator(".legend .cell").all_inner_texts()
        assert len(set(signs)) == len(signs)

        page.set_viewport_size({"width": 375, "height": 700})
        edges = page.locator("main *").evaluate_all("all => all.map(e => e.getBoundingClientRect().right)")
        assert max(edges) <= 375
        assert min(page.locator("td").evaluate_all("all => all.map(e => e.offsetWidth)")) > 300
        tops = page.locator(".line .cell").evaluate_all("all => all.map(e => e.offsetTop)")
        assert tops.count(tops[0]) == 20
