"""Importing the package leaves Python's garbage collector as it was."""

import gc

import pytest

import kfm_dagster as kfm


@pytest.mark.parametrize("collects", [True, False])
def test_the_collector_is_paused_only_during_an_import(monkeypatch, collects):
    seen, frozen = [], gc.get_freeze_count()

    def broken(_):
        seen.append(gc.isenabled())
        raise ImportError

    monkeypatch.setattr(kfm, "import_module", broken)
    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(ImportError):
            kfm.__getattr__("asset")
        assert (seen, gc.isenabled(), bool(gc.get_freeze_count())) == ([False], collects, bool(frozen))
    finally:
        gc.enable()
