"""A home that the first release wrote opens whole, and its keys still hit."""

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
def test_it_opens_whole_and_each_body_runs_once_more(old, restored):
    if restored:
        Path("home/ledger.db").unlink()
        run("restore")
    assert old.io.load("raw", "1951").name == "1951_v1.csv"
    assert old.io.load("sites", "1951", sequence=2).kind.tolist() == ["village"]
    assert old.io.load("cells", "1950").columns.tolist() == ["kind", "latitude", "longitude", "h3_cell"]
    assert old.io.load("counts") == {"1950": 1, "1951": 1}
    assert old.io.load("note") == (b"A synthetic note.\n", {1.5})
    assert "Kept still" in run("status")
    run("verify --deep")

    # A restore sends again what may not have arrived.
    sent = old.events(None)
    assert bool(sent) == restored
    run("unfreeze note --reason upgrade")
    for outcome in ("unchanged", "duplicate"):
        ended = outcomes("materialize")
        assert (ended.pop("raw[1951]"), set(ended.values()), len(ended)) == ("revoked", {outcome}, 7)
    assert (old.events(None), len(old.public())) == (sent, 3)
