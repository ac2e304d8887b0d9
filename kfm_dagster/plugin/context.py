"""The context that a body sees: one partition, even when its step walks a range."""

from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg


class SlotContext(dg.AssetExecutionContext):
    """It keeps the metadata that the body adds, so that this is stored with the operation."""

    def __init__(self, step: dg.AssetExecutionContext, partition: str | None) -> None:
        """`partition` is given only if the step has several."""
        super().__init__(step.op_execution_context)
        self._one = partition
        self.added_metadata: dict[str, Any] = {}

    def add_output_metadata(
        self, metadata: Mapping[str, Any], output_name: str | None = None, mapping_key: str | None = None
    ) -> None:
        self.added_metadata.update(metadata)

    def add_asset_metadata(
        self, metadata: Mapping[str, Any], asset_key: Any = None, partition_key: str | None = None
    ) -> None:
        self.added_metadata.update(metadata)

    @property
    def has_partition_key(self) -> bool:
        return self._one is not None or super().has_partition_key

    @property
    def partition_key(self) -> str:
        return super().partition_key if self._one is None else self._one

    @property
    def multi_partition_key(self) -> dg.MultiPartitionKey:
        return self._one if isinstance(self._one, dg.MultiPartitionKey) else super().multi_partition_key

    @property
    def partition_keys(self) -> Sequence[str]:
        return super().partition_keys if self._one is None else [self._one]

    @property
    def partition_key_range(self) -> dg.PartitionKeyRange:
        return (
            super().partition_key_range if self._one is None else dg.PartitionKeyRange(self._one, self._one)
        )

    @property
    def partition_time_window(self) -> dg.TimeWindow:
        window_of = getattr(self.assets_def.partitions_def, "time_window_for_partition_key", None)
        window: dg.TimeWindow = (
            window_of(self._one) if self._one and window_of else super().partition_time_window
        )
        return window
