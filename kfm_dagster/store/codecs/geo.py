"""GeoPandas frames and series, as GeoParquet."""

import json
from typing import Any

import geopandas as gpd
import pandas as pd

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.model.records import Profile
from kfm_dagster.store.codecs import Out, pandas_frame, parquet, tagged


def write(value: Any, out: Out) -> Profile:
    table = pandas_frame.to_table(value)
    active = value.active_geometry_name if value.ndim == 2 else None
    notes = tagged.read(table.schema.metadata[b"kfm"])["notes"]
    columns = {
        name: {"encoding": "WKB", "geometry_types": [], "crs": json.loads(note["crs"] or "null")}
        for name, note in zip(table.column_names, notes, strict=True)
        if note["kind"] == "geometry"
    }
    if not columns:
        raise NotStorable("Cannot store a GeoDataFrame that has no geometry. Return pd.DataFrame(frame).")
    primary = str(active) if str(active) in columns else next(iter(columns))
    footer = {
        **table.schema.metadata,
        b"geo": json.dumps({"version": "1.1.0", "primary_column": primary, "columns": columns}),
        b"kfm.geometry": tagged.dumps(active),
    }
    parquet.write(table.replace_schema_metadata(footer), out)
    return pandas_frame.profile(value)


def read(data: bytes) -> Any:
    table = parquet.read(data)
    plain = pandas_frame.from_table(table)
    if isinstance(plain, pd.Series):
        value = gpd.GeoSeries(plain)
    else:
        value = gpd.GeoDataFrame(plain)
        # The public way to choose the geometry cannot choose none.
        value._geometry_column_name = tagged.read(table.schema.metadata[b"kfm.geometry"])
    value.attrs = plain.attrs
    value.flags.allows_duplicate_labels = plain.flags.allows_duplicate_labels
    return value
