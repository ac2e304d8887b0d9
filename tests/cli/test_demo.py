import sys

from kfm_dagster.example import sample
from tests.cli.shell import name, run


def test_the_demo_says_what_ran_and_leaves_the_users_settings_alone(lab, monkeypatch):
    monkeypatch.setenv("KFM_LEDGER_URL", f"sqlite:///{lab.folder}/mine.db")
    monkeypatch.setenv("KFM_STORE_URL", str(lab.folder / "mine"))
    output = run("demo")
    assert "synthetic" in output.splitlines()[0]
    assert [line.split()[2] for line in output.splitlines() if "Bodies run" in line] == ["12", "0", "6"]
    assert list(lab.folder.iterdir()) == []


def test_the_demo_only_reads_its_source_and_needs_no_extra(lab, monkeypatch):
    for module in ("h3", "shapely", "geopandas", "polars"):
        monkeypatch.setitem(sys.modules, module, None)
    folder = sample.storm_files(lab.folder / "files")
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}
    report = run("demo --source files --json")
    assert {name(each): each["outcome"] for each in report["runs"][2] if each["body_ran"]} == {
        **dict.fromkeys(["storms[1951]", "storms[1952]", "kansas[1952]", "kansas_clean[1952]"], "published"),
        **{"kansas[1951]": "unchanged", "storm_summary": "published"},
    }
    assert not any(each["dataset"].startswith("heritage") for each in report["runs"][0])
    assert {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())} == before


def test_a_folder_without_storm_files_is_refused(lab):
    assert "is named like StormEvents" in run("demo --source .", code=2)
