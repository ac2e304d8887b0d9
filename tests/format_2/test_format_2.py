"""A home of format 2 opens whole, its keys still hit, and its decisions still stand."""

import shutil
from pathlib import Path

import pytest

from tests.cli.shell import outcomes, run
from tests.lab import Lab


@pytest.fixture
def old(tmp_path, monkeypatch, text_as_in_pandas_3):
    shutil.copytree(Path(__file__).parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "project.py").rename(tmp_path / "definitions.py")
    monkeypatch.chdir(tmp_path)
    return Lab(tmp_path)


@pytest.mark.parametrize("restored", [False, True], ids=["from its ledger", "from its WAL"])
def test_it_opens_whole_and_no_body_runs(old, restored):
    if restored:
        Path("home/ledger.db").unlink()
        run("restore")
    assert old.io.load("raw", "1951", sequence=2).kind.tolist() == ["wrong"]
    assert old.io.load("sites", "1951").scale.tolist() == [2.0]
    assert old.io.load("counts") == {"1950": 1, "1951": 1}
    assert old.io.load("grid").tolist() == [17] * 4
    assert old.io.load("log") == ["a", "b"]
    assert "Kept still" in run("status")
    run("verify --deep")

    run("unfreeze log --reason upgrade")
    ended = run("materialize --json")
    assert not any(each["body_ran"] for each in ended)
    found = {(each["dataset"], each["outcome"]) for each in ended if each["outcome"] != "duplicate"}
    assert (found, len(ended)) == ({("raw", "revoked"), ("notes", "reused")}, 29)
    assert old.io.load("notes") == ["A synthetic note.", "Another.", ""]
    # The other partition of `cells` was taken down.
    assert [each.split("/")[1] for each in old.public()] == ["cells", "counts"]
    assert old.public()[0].startswith("data/cells/1951/")
    assert outcomes("replay summary")["summary"] == "replayed"

    Path("incoming/depth.txt").write_text("2")
    assert outcomes("materialize wells --partition w1") == {"wells[w1]": "published"}
