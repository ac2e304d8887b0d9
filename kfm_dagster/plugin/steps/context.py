"""The context that a body sees: one partition, even when its step walks a range.

Dagster has no public way to make such a context, so this file uses its private names.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import dagster as dg
from dagster._core.execution.context.compute import current_execution_context

_RANGE_TAGS = ("dagster/asset_partition_range_start", "dagster/asset_partition_range_end")


class _OpContext(dg.OpExecutionContext):
    def __init__(self, whole: dg.OpExecutionContext, partition: str | None, config: Any) -> None:
        step = whole.get_step_execution_context()
        if partition is not None:
            # Every partition accessor reads the run's tags, so the body is shown a run of one partition.
            partitions = whole.assets_def.partitions_def
            assert partitions
            tags = {name: value for name, value in step.run_tags.items() if name not in _RANGE_TAGS}
            run = step.dagster_run.with_tags({**tags, **partitions.get_tags_for_partition_key(partition)})
            step = copy.copy(step)
            step._plan_data = step._plan_data._replace(dagster_run=run)
        super().__init__(step)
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

    @contextmanager
    def current(self) -> Iterator[None]:
        """Inside this, `AssetExecutionContext.get()` gives this context."""
        token = current_execution_context.set(self)
        try:
            yield
        finally:
            current_execution_context.reset(token)
