"""Any other object, for those who opt in. Equal objects need not give equal pickles."""

import pickle
from typing import Any

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.store.codecs import Out


def write(value: Any, out: Out) -> None:
    try:
        pickle.dump(value, out, protocol=5)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise NotStorable(
            f"The {type(value).__name__} cannot be pickled ({type(error).__name__}). "
            "Return plain data, a table, bytes or a Path instead."
        ) from None


def read(data: bytes) -> Any:
    return pickle.loads(data)
