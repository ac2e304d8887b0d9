"""Any other object, for those who opt in. Equal objects need not give equal pickles."""

import pickle
from typing import Any

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.store.codecs import Out

# These hold the way to data, and not the data. What they point at may change or go.
_POINTERS = {
    *("polars.LazyFrame", "pyarrow.FileSystemDataset", "pyarrow.UnionDataset", "pyarrow.Fragment"),
    *("dask.FrameBase", "dask.Array", "dask.Delayed", "ibis.Expr", "xarray.FileManager", "zarr.Array"),
    *("zarr.Group", "fsspec.OpenFile", "sqlalchemy.Engine"),
}


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        kinds = {f"{str(each.__module__).partition('.')[0]}.{each.__name__}" for each in type(obj).__mro__}
        if kinds & _POINTERS:
            raise NotStorable(
                f"A {type(obj).__name__} only points at data, so its reader would not get what the body "
                "saw. Return the data itself, as .collect(), .compute() or .to_table() gives it."
            )
        return NotImplemented


def write(value: Any, out: Out) -> None:
    try:
        _Pickler(out, protocol=5).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise NotStorable(
            f"The {type(value).__name__} cannot be pickled ({type(error).__name__}). "
            "Return plain data, a table, bytes or a Path instead."
        ) from None


def read(data: bytes) -> Any:
    return pickle.loads(data)
