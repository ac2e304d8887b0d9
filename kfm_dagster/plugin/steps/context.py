"""The context that a body sees: one partition, even when its step walks a range."""

from collections.abc import Mapping
from typing import Any

import dagster as dg

from kfm_dagster.plugin.internals import narrowed_step


class _OpContext(dg.OpExecutionContext):
    def __init__(self, whole: dg.OpExecutionContext, partition: str | None, config: Any) -> None:
        super().__init__(narrowed_step(whole, partition))
        self._whole, self._config = whole, config
        self.added_metadata: dict[str, Any] = {}

    @property
    def op_config(self) -> Any:
        return self._config

    def log_event(self, event: Any) -> None:
        self._whole.log_event(event)

    def add_output_metadata(
        self, metadata: Mapping[str, Any], output_name: str | None = None, mapping_key: str | None = None
    ) -> None:
        self.added_metadata.update(metadata)


class SlotContext(dg.AssetExecutionContext):
    """It keeps the metadata that the body adds, so that this is stored with the operation."""

    def __init__(self, step: dg.AssetExecutionContext, partition: str | None, config: Any) -> None:
        """`partition` is given only if the step has several."""
        super().__init__(op := _OpContext(step.op_execution_context, partition, config))
        self.added_metadata = op.added_metadata

    def add_asset_metadata(
        self, metadata: Mapping[str, Any], asset_key: Any = None, partition_key: str | None = None
    ) -> None:
        self.added_metadata.update(metadata)
