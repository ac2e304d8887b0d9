"""One view of all the table types, for code that inspects tables."""

import sys
from typing import Any

from kfm_dagster.store.codecs import table_library


def as_pandas(value: Any) -> Any:
    """The table as a pandas DataFrame, or None if it is no table. A pandas frame is returned uncopied."""
    library = table_library(value)
    if library in ("polars", "pyarrow"):
        value = value.to_pandas()
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.Series):
        return value.to_frame()
    return value if pandas and isinstance(value, pandas.DataFrame) else None
