"""A mask that moves each position to the centre of its H3 cell."""

from collections.abc import Sequence
from typing import Any

from kfm_dagster.gates.area import box
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import MaskSettings

FINEST_RESOLUTION = 9


class H3Mask:
    """Replaces coordinates with their cell's centre, and drops every column that is not in `keep`.

    Without `latitude` and `longitude` it reads a GeoDataFrame's geometry, or else the columns of those
    names. A line or polygon goes to the cell of one point on it. Cells with fewer than `min_count` distinct
    positions are suppressed. `bounds` is west, south, east, north.
    """

    def __init__(
        self,
        resolution: int = 7,
        *,
        latitude: str | None = None,
        longitude: str | None = None,
        keep: Sequence[str] = (),
        min_count: int = 1,
        bounds: Sequence[float] | None = None,
    ) -> None:
        if type(resolution) is not int or not 0 <= resolution <= FINEST_RESOLUTION:
            raise UsageError(
                f"H3Mask's resolution is a whole number from 0 to {FINEST_RESOLUTION}, the finest allowed."
            )
        if type(min_count) is not int or min_count < 1:
            raise UsageError("H3Mask's min_count is a whole number, 1 or more.")
        if (latitude is None) != (longitude is None) or (latitude is not None and latitude == longitude):
            raise UsageError("H3Mask needs two different columns as latitude and longitude, or neither.")
        if isinstance(keep, str | set | frozenset) or not all(isinstance(name, str) for name in keep):
            raise UsageError("H3Mask's keep is a list of column names.")
        self._settings = MaskSettings(
            resolution=resolution,
            latitude=latitude,
            longitude=longitude,
            keep=tuple(dict.fromkeys(keep)),
            min_count=min_count,
            bounds=None if bounds is None else box(bounds),
            distinct=min_count > 1,
        )

    @property
    def settings(self) -> MaskSettings:
        return self._settings

    def apply(self, value: Any) -> tuple[Any, str]:
        """The masked table, of the same kind, and a sentence that counts the rows left out."""
        from kfm_dagster.governance.masking import masked
        from kfm_dagster.store.tables import as_lazy_as, collected

        table, counts = masked(collected(value), self._settings)
        return as_lazy_as(value, table), counts
