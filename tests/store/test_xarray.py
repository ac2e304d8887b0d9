import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.store.compare import differences

GRID = xr.Dataset(
    {
        "rain": (("time", "x"), [[1.5, np.nan], [0, 2]], {"units": "mm", "range": (0, 9), "seen": None}),
        "wet": ("x", [True, False]),
        "count": ("x", np.array([255, 0], "u1")),
        "half": ("x", np.array([1, 2], ">f2")),
        "name": ("x", ["a", "bé"]),
        "object": ("x", np.array(["a", ""], object)),
        "crs": ((), np.bytes_(b"a")),
        "title": ((), "text"),
        "span": ("x", np.array([1, "NaT"], "m8[ms]")),
        "none": ("empty", np.zeros(0)),
    },
    {"time": pd.to_datetime(["2020-01-01 00:00:00.000000001", None]), "x": [1, 2], "lat": ("x", [1.0, 2.0])},
    {"history": "made", "flag": True, "NAME": "x", "_hidden": 1, "a/b": [1, "a"], "nul": "a\0b"},
)


def checksum(store, value):
    with store.stage(value) as staged:
        return staged.artifact.checksum


@pytest.mark.parametrize(
    "value",
    [
        GRID,
        GRID.isel(x=0),
        GRID.drop_indexes("x").set_xindex("lat"),
        GRID.rain,
        GRID.lat,
        GRID.rain.rename(("odd", 1)),
        xr.DataArray(1.5),
        xr.DataArray([1, 2], {"t": xr.date_range("2001-02-28", periods=2, calendar="noleap")}),
        pd.DataFrame({"site": ["a", "b"], "kind": ["c", "d"]}).set_index("site").to_xarray(),
        xr.Dataset(),
    ],
    ids=lambda _: "value",
)
def test_a_dataset_or_array_returns_identical(local, value):
    with local.stage(value) as staged:
        back = staged.load()
    xr.testing.assert_identical(back, value)
    assert differences(value, back) == ()
    assert (list(back.sizes), checksum(local, back)) == (list(value.sizes), staged.artifact.checksum)


def test_other_readers_get_ordinary_netcdf(local):
    with local.stage(GRID) as staged, xr.open_dataset(staged.load(Path)) as outside:
        assert local.suffix(staged.artifact) == ".nc"
        xr.testing.assert_equal(outside.rain, GRID.rain)
        assert (outside.rain.units, outside.history) == ("mm", "made")


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (GRID.rain * 1j, "variable 'rain'"),
        (xr.Dataset({"odd": ("x", np.array(["secret", None], object))}), "variable 'odd'"),
        (GRID.rain.stack(cell=("time", "x")), "unstack"),
        (GRID.rename(rain="a/b"), "Rename"),
        (GRID.rename(rain="e\u0301"), "Rename"),
        (GRID.assign_attrs(odd=object()), "attrs"),
    ],
)
def test_what_netcdf_would_change_is_refused(local, value, words):
    with pytest.raises(NotStorable, match=words) as refusal:
        local.stage(value)
    assert "secret" not in str(refusal.value)


def test_a_real_grid_has_one_checksum_however_it_was_opened(local, shared, tmp_path):
    prelim, scaled = sorted(shared.glob("data/netcdf/*.nc"))
    (tmp_path / "copy.nc").write_bytes(scaled.read_bytes())
    script = f"""if True:
        from pathlib import Path
        import xarray as xr
        from kfm_dagster.store.store import Store
        store = Store("{tmp_path}/store", None, scratch=Path("{tmp_path}"), s3_client=None)
        print(store.stage(xr.load_dataset("{tmp_path}/copy.nc").isel(time=slice(2)).drop_encoding()).artifact.checksum)
    """
    elsewhere = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    with xr.open_dataset(scaled) as grid, xr.open_dataset(prelim) as earlier:
        with local.stage(days := grid.isel(time=slice(2))) as staged:
            xr.testing.assert_identical(staged.load(), days)
        assert staged.artifact.checksum == elsewhere != checksum(local, earlier.isel(time=slice(2)))
    with xr.open_dataset(scaled, decode_cf=False) as raw, local.stage(days := raw.isel(time=[0])) as staged:
        xr.testing.assert_identical(staged.load(), days)
