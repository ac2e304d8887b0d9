"""Rules of the layout that import-linter cannot hold."""

import re
import subprocess
import sys

import pytest

from tests.servers import ROOT

SOURCES = {
    str(each.relative_to(ROOT / "kfm_dagster")): each.read_text()
    for each in (ROOT / "kfm_dagster").rglob("*.py")
}


def files_with(pattern):
    return sorted(name for name, text in SOURCES.items() if re.search(pattern, text))


def test_one_function_moves_heads():
    assert files_with(r"\bPublication\(|[ (]publication=new,\n") == ["engine/commit.py"]


def test_nothing_above_the_engine_opens_the_ledger():
    assert {each.partition("/")[0] for each in files_with(r"\.session\(\)")} == {"engine", "ledger"}


def test_dagsters_private_names_are_in_one_file():
    private = r"[ (]dagster\._|step_context|get_step_execution_context|asset_layer|compute_fn"
    assert files_with(private) == ["plugin/internals.py"]


@pytest.mark.parametrize(
    "removal",
    ["del dagster._check.CheckError", "del dagster.JobDefinition.asset_layer"],
    ids=["name", "member"],
)
def test_a_private_name_that_has_gone_fails_the_import(removal):
    program = f"import dagster, kfm_dagster; {removal}; kfm_dagster.asset"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert re.search(
        r"ImportError: kfm_dagster needs .*(CheckError|asset_layer).* does not have", done.stderr
    )
