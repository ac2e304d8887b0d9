"""Code versions, masks, areas and approvals that the format 1 release stored still stand."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from kfm_dagster.versioning import code_version
from tests.cli.shell import outcomes, run
from tests.lab import Lab
from tests.released.reached import reached

HERE = Path(__file__).parent
# A new minor version of Python runs each body once.
SAME = "duplicate" if sys.version_info[:2] == (3, 11) else "unchanged"


@pytest.fixture(params=["from its ledger", "from its WAL"])
def old(tmp_path, monkeypatch, request):
    shutil.copytree(HERE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "project.py").rename(tmp_path / "definitions.py")
    monkeypatch.chdir(tmp_path)
    if request.param == "from its WAL":
        Path("home/ledger.db").unlink()
        run("restore")
    return Lab(tmp_path)


def test_what_a_body_reaches_of_ours_has_the_version_that_it_had():
    found = {name: code_version(function) for name, function in reached().items()}
    assert found == json.loads((HERE / "code_versions.json").read_text())


def test_every_key_approval_and_public_copy_stands(old):
    public = old.public()
    assert outcomes("materialize", code=1) == {
        **dict.fromkeys(["sites", "cells", "size", "theirs", "shared", "reviewed"], SAME),
        **{"waiting": "held", "overruled": "rejected", "rain": "revoked"},
    }
    assert (old.public(), len(public), old.events(None)) == (public, 3, [])
    assert outcomes("replay cells") == {"cells": "replayed"}
    run("verify --deep")


def test_results_that_waited_are_approved_at_the_first_try(old):
    run("approve waiting --reason checked --yes")
    run("approve overruled --reason checked --yes")
    assert (old.io.load("waiting"), len(old.public())) == ({"sum": 6}, 4)
    assert set(outcomes("materialize waiting overruled").values()) == {SAME}


def test_it_plans_as_it_was_left_and_a_change_of_code_is_not_named(old):
    def plan():
        return {each["dataset"]: each for each in run("plan --json")["slots"]}

    blocked = {name: each["blocked_by"] for name, each in plan().items() if each["action"] != "current"}
    if SAME == "duplicate":
        assert blocked == {"waiting": "hold", "overruled": "rejection", "rain": "rollback"}
    path = Path("definitions.py")
    path.write_text(path.read_text().replace("[1, 2, 3]", "[1, 2, 3, 4]"))
    assert plan()["theirs"]["reasons"][0] == "The code changed."
