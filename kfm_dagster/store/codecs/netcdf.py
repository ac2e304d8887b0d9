"""xarray datasets and arrays: ordinary NetCDF, with a layout in one attribute that restores them exactly.

A value's `encoding` tells how some file held it, and not what it is, so it is not used and not kept.
"""

import math
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from unicodedata import is_normalized

import numpy as np
import xarray as xr

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.model.extras import require
from kfm_dagster.store.codecs import Out, file, tagged
from kfm_dagster.store.codecs.netcdf_arrays import decoded, encoded
from kfm_dagster.versioning.reads.deferred import for_the_body

require("netCDF4", "xarray")

_LAYOUT = "kfm_layout"
_UNNAMED = "__xarray_dataarray_variable__"
# xarray can move these attributes into the encoding. They name other variables, such as the CRS.
_LINKS = ("grid_mapping", "bounds")
_NAME = re.compile(r"\w([^/\x00-\x1f\x7f]{0,60}[^/\x00-\x20\x7f])?")
# This decides checksums, so it may not change.
_CHUNK_BYTES = 4 << 20


def write(value: Any, out: Out) -> None:
    dataset, layout = _layout(value)
    with out.room() as folder:
        with _opened(folder / "data.nc", "w") as (root, lock):
            with lock:
                for name, size in dataset.sizes.items():
                    root.createDimension(name, size)
            for name, variable in dataset.variables.items():
                # A lazy variable takes the same lock to read its own file.
                array, note, about = encoded(variable, for_the_body(variable.to_numpy), name)
                layout["variables"][name] |= note
                about = {**variable.attrs, **_links(variable), **_coordinates(dataset, name), **about}
                with lock:
                    _put(root, name, variable.dims, array, about)
            with lock:
                _describe(root, dataset.attrs)
                root.setncattr(_LAYOUT, tagged.dumps(layout, "the attrs"))
        file.write(folder / "data.nc", out)


def load(path: Path) -> Any:
    with _opened(path, "r") as (root, lock), lock:
        root.set_auto_maskandscale(False)
        layout = tagged.read(root.getncattr(_LAYOUT))
        variables = {
            name: xr.Variable(note["dims"], decoded(root[name][...], note), note["attrs"], note["links"])
            for name, note in layout["variables"].items()
        }
    dataset = xr.Dataset(variables, attrs=layout["attrs"]).set_coords(layout["coords"])
    dataset = dataset.drop_indexes([name for name in dataset.xindexes if name not in layout["indexes"]])
    for name in (each for each in layout["indexes"] if each not in dataset.xindexes):
        dataset = dataset.set_xindex(name)
    if "array" not in layout:
        return dataset
    array = dataset[layout["array"]]
    array.name = layout["name"]
    return array


def _layout(value: Any) -> tuple[Any, dict[str, Any]]:
    dataset, layout = value, {}
    if isinstance(value, xr.DataArray):
        usable = _is_name(value.name) and value.name not in (*value.coords, *value.dims)
        layout = {"array": value.name if usable else _UNNAMED, "name": value.name}
        dataset = value.to_dataset(name=layout["array"])
    for name in (*dataset.variables, *dataset.dims):
        if not _is_name(name):
            raise NotStorable(f"Cannot store {name!r}: NetCDF does not take that name. Rename it.")
    for name, index in dataset.xindexes.items():
        if type(index) is not xr.indexes.PandasIndex:
            raise NotStorable(
                f"Cannot store the {type(index).__name__} of {name!r}, which would not come back. "
                "Use unstack, reset_index or drop_indexes first."
            )
    variables = {
        name: {"dims": each.dims, "attrs": dict(each.attrs), "links": _links(each)}
        for name, each in dataset.variables.items()
    }
    names = {"coords": sorted(dataset.coords), "indexes": sorted(dataset.xindexes)}
    return dataset, layout | names | {"attrs": dict(dataset.attrs), "variables": variables}


def _is_name(name: object) -> bool:
    return (
        type(name) is str
        and bool(_NAME.fullmatch(name))
        and name.isprintable()
        and is_normalized("NFC", name)
    )


def _links(variable: Any) -> dict[str, Any]:
    return {name: variable.encoding[name] for name in _LINKS if name in variable.encoding}


def _coordinates(dataset: Any, name: str) -> dict[str, str]:
    """For other readers, the coordinates of a variable that are not dimensions."""
    others = sorted(set(dataset[name].coords) - set(dataset.dims)) if name in dataset.data_vars else []
    return {"coordinates": " ".join(others)} if others else {}


@contextmanager
def _opened(path: Path, mode: str) -> Iterator[tuple[Any, Any]]:
    """The file, and xarray's lock on the NetCDF library, which is not safe in threads."""
    backend: Any = xr.backends.NetCDF4DataStore
    with closing(backend.open(str(path), mode=mode)) as store:
        yield store.ds, store.lock


def _put(root: Any, name: str, dims: tuple[str, ...], array: Any, about: dict[str, Any]) -> None:
    text, fill = array.dtype.kind == "O", about.get("_FillValue")
    packed = {"zlib": True, "complevel": 1, "shuffle": True, "chunksizes": _chunks(array)}
    variable = root.createVariable(
        name,
        str if text else array.dtype,
        dims,
        fill_value=fill if getattr(fill, "dtype", None) == array.dtype and not text else None,
        **(packed if array.ndim and array.size and not text else {}),
    )
    variable.set_auto_maskandscale(False)
    if array.size:
        variable[...] = array
    _describe(variable, about)


def _chunks(array: Any) -> list[int]:
    shape = list(array.shape)
    for axis in range(array.ndim):
        below = math.prod(shape[axis + 1 :]) * array.itemsize
        shape[axis] = max(min(shape[axis], _CHUNK_BYTES // max(below, 1)), 1)
    return shape


def _describe(holder: Any, attrs: dict[Any, Any]) -> None:
    """Give other readers those attributes that NetCDF can hold. The layout has them all."""
    for name, item in attrs.items():
        if _is_name(name) and not name.startswith("_") and name != _LAYOUT:
            # NetCDF keeps some names for itself, and takes only text and numbers.
            with suppress(AttributeError, TypeError, ValueError, OverflowError):
                if isinstance(item, str) or np.asarray(item).dtype.kind in "iuf":
                    holder.setncattr(name, item)
