"""A large NumPy array, as a `.npy` file."""

import io
from typing import Any

import numpy as np

from kfm_dagster.store.codecs import Out

_PIECE = 4 << 20


def write(value: Any, out: Out) -> None:
    header = {"descr": value.dtype.str, "fortran_order": False, "shape": value.shape}
    np.lib.format.write_array_header_1_0(out, header)
    size = max(_PIECE // value.itemsize, 1)
    for piece in np.nditer(value, ["external_loop", "buffered"], order="C", buffersize=size):
        out.write(canonical(piece).tobytes())


def read(data: bytes) -> Any:
    return np.load(io.BytesIO(data), allow_pickle=False)


def canonical(array: Any) -> Any:
    """A flat copy in which all NaNs have the same bits."""
    flat = np.array(array, order="C").reshape(-1)
    if flat.dtype.kind in "fc":
        numbers = flat.view(flat.real.dtype)
        numbers[np.isnan(numbers)] = np.nan
    return flat
