"""Code versions, masks, areas and approvals that the format 1 release stored still stand."""

import json
import shutil
from pathlib import Path

import pytest

from kfm_dagster.versioning import code_version
from tests.cli.shell import outcomes, run
from tests.lab import Lab
from tests.released.reached import reached

HERE = Path(__file__).parent
PUBLISHED = ["sites", "cells", "size", "theirs", "shared", "reviewed"]
LEFT = {"waiting": "held", "overruled": "rejected", "rain": "revoked"}


@pytest.fixture(params=["from its ledger", "from its WAL"])
def old(tmp_path, monkeypatch, request, text_as_in_pandas_3):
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
    public, sent = old.public(), old.events(None)
    assert outcomes("replay cells") == {"cells": "replayed"}
    for outcome in ("unchanged", "duplicate"):
        assert outcomes("materialize", code=1) == {**dict.fromkeys(PUBLISHED, outcome), **LEFT}
    assert (old.public(), len(public), old.events(None)) == (public, 3, sent)
    run("verify --deep")


def test_results_that_waited_are_approved_at_the_first_try(old):
    run("approve waiting --reason checked --yes")
    run("approve overruled --reason checked --yes")
    assert (old.io.load("waiting"), len(old.public())) == ({"sum": 6}, 4)
    assert set(outcomes("materialize waiting overruled").values()) == {"unchanged"}


def test_after_accept_nothing_that_was_published_runs(old):
    assert run("plan sites --json")["slots"][0]["action"] == "run"
    sent = old.events(None)
    run("accept --reason upgrade")
    ended = run("materialize --json", code=1)
    assert {each["dataset"]: each["outcome"] for each in ended} == {
        **dict.fromkeys(PUBLISHED, "duplicate"),
        **LEFT,
    }
    assert {each["dataset"] for each in ended if each["body_ran"]} <= {"waiting", "overruled"}
    assert (len(old.public()), old.events(None)) == (3, sent)
    run("verify --deep")


def test_a_change_of_code_is_not_named(old):
    path = Path("definitions.py")
    path.write_text(path.read_text().replace("[1, 2, 3]", "[1, 2, 3, 4]"))
    assert run("plan theirs --json")["slots"][0]["reasons"][0] == "The code changed."


@pytest.fixture
def loaders(tmp_path, monkeypatch):
    shutil.copytree(HERE / "loaders", tmp_path, dirs_exist_ok=True)
    (tmp_path / "project.py").rename(tmp_path / "definitions.py")
    monkeypatch.chdir(tmp_path)
    run("restore")
    return lambda: [
        Path(f"{each}.table").read_text().split()[::2] for each in ("steady", "flapped", "barred")
    ]


def test_an_effect_runs_only_if_its_inputs_differ_from_its_last_runs(loaders):
    ended = outcomes("materialize", code=1)
    assert [ended[each] for each in ("steady", "flapped", "barred")] == ["blocked", "published", "blocked"]
    assert loaders() == [["1"], ["1", "2", "1"], ["1", "2"]]
    Path("barred.txt").write_text("3")
    assert outcomes("materialize barred_data barred")["barred"] == "published"


def test_an_accepted_effect_counts_the_files_that_its_code_names_and_not_its_table(loaders):
    refused = run("accept --reason upgrade --json", code=1)["refused"]
    assert [each["slot"]["dataset"] for each in refused] == ["flapped"]
    assert [each["dataset"] for each in run("materialize --json") if each["body_ran"]] == ["flapped"]
    Path("steady.table").write_text("")
    assert outcomes("materialize steady") == {"steady": "duplicate"}
    Path("unit.txt").write_text(" cm\n")
    assert outcomes("materialize steady") == {"steady": "published"}
