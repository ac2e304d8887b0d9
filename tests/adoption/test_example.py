"""A stock Dagster project adopts us with a short patch, which the manual shows."""

import json
import shutil
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.lab import kfm_command
from tests.servers import ROOT

EXAMPLE, PATCH = ROOT / "examples/rivers", ROOT / "examples/rivers.patch"
OURS = {"stations", "raw_readings", "readings", "faults", "flow_chart", "fault_report"}
# One run of all the assets, as "Materialize all" starts it. It prints those of ours whose bodies ran.
RUN = """
import json, sys
import dagster as dg
from definitions import defs
from kfm_dagster.engine.queries import versions
from kfm_dagster.plugin.io_manager import engine_of

result = defs.resolve_implicit_global_asset_job_def().execute_in_process(instance=dg.DagsterInstance.get())
ended = versions.attempts_of_run(engine_of(defs.resources["io_manager"]), result.run_id)
json.dump({slot.dataset: attempt.body_ran for slot, (attempt, _) in ended.items()}, open("../ran.json", "w"))
"""


def succeed(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def rivers(tmp_path, dbt):
    left_out = shutil.ignore_patterns("target", "logs", "reports", "*.duckdb", ".kfm", "__pycache__")
    return shutil.copytree(EXAMPLE, tmp_path / "rivers", ignore=left_out)


def test_the_patch_is_short_leaves_the_tests_alone_and_is_in_the_manual():
    rows = [line.split() for line in succeed(ROOT, "git", "apply", "--numstat", PATCH).splitlines()]
    assert {name for _, _, name in rows} == {"assets.py", "definitions.py"}
    assert sum(int(added) + int(removed) for added, removed, _ in rows) < 40

    def changed(text):
        return [
            each for each in text.splitlines() if each[:1] in ("+", "-") and each[:3] not in ("+++", "---")
        ]

    shown = (ROOT / "docs/adopting.md").read_text().partition("```diff\n")[2].partition("```")[0]
    assert changed(shown) == changed(PATCH.read_text())


def test_its_own_tests_pass_before_and_after(rivers):
    assert "kfm" not in "".join(each.read_text() for each in rivers.rglob("*.py"))
    before = succeed(rivers, sys.executable, "-m", "pytest", "-q")
    succeed(rivers, "git", "apply", PATCH)
    after = succeed(rivers, sys.executable, "-m", "pytest", "-q")
    assert "8 passed" in before
    assert "8 passed" in after


def test_a_second_run_executes_no_body_and_an_edit_runs_only_what_it_reaches(rivers, monkeypatch, request):
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=rivers / "downloads")
    )
    Thread(target=server.serve_forever, daemon=True).start()
    request.addfinalizer(server.shutdown)
    (home := rivers.parent / "dagster").mkdir()
    monkeypatch.setenv("DAGSTER_HOME", str(home))
    monkeypatch.setenv("RIVERS_SERVER", f"http://127.0.0.1:{server.server_port}")
    succeed(rivers, "git", "apply", PATCH)
    succeed(rivers / "warehouse", "dbt", "parse")

    def bodies():
        succeed(rivers, sys.executable, "-c", RUN)
        ran = json.loads((rivers.parent / "ran.json").read_text())
        assert ran.keys() == OURS
        return {name for name in ran if ran[name]}

    def edit(name, old, new):
        (rivers / name).write_text((rivers / name).read_text().replace(old, new))

    assert bodies() == OURS
    assert bodies() == set()
    edit("warehouse/models/monthly_flow.sql", "avg(flow)", "max(flow)")
    assert bodies() == {"flow_chart"}
    assert 'width="145"' in (rivers / "reports/flow.svg").read_text()
    edit("scripts/layout.py", '"---"', '":--"')
    endings = json.loads(kfm_command(rivers, "materialize", "fault_report", "flow_chart", "--json"))
    assert [each["dataset"] for each in endings if each["body_ran"]] == ["fault_report"]
    assert ":--" in (rivers / "reports/faults.md").read_text()
