import os
import shutil

from kfm_dagster.store.copies import erase_copies


def test_an_erasure_goes_on_when_a_folder_is_swept_away_under_it(tmp_path, monkeypatch):
    for process in ("ended", "running"):
        (tmp_path / "copies" / process / "abc.1").mkdir(parents=True)
    scandir = os.scandir

    def sweeping(path):
        if str(path).endswith("ended"):
            (tmp_path / "copies/ended").rename(tmp_path / "swept")
            shutil.rmtree(tmp_path / "swept")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", sweeping)
    erase_copies(tmp_path, "blake3:abc")
    assert [each.name for each in (tmp_path / "copies").rglob("*")] == ["running"]
