"""The context that a body sees: one partition, even when its step walks a range."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import dagster as dg

from kfm_dagster.model.reads import Kind
from kfm_dagster.plugin.internals import narrowed_step
from kfm_dagster.versioning.reads.watch import Role, current


class _Tags(dict[str, str]):
    """A run's tags, which tell the watch what the body asks for."""

    def _asked(self, name: str) -> None:
        watch, caller = current(), sys._getframe(2)
        by_name = caller.f_code.co_name in ("get_tag", "has_tag") and caller.f_back
        while (
            by_name
            and caller.f_code.co_name in ("get_tag", "has_tag", "wrapped_fn", "inner")
            and caller.f_back
        ):
            caller = caller.f_back
        # The partition is part of the key already.
        if watch and watch.role(caller) is Role.OWN and "partition" not in name.partition("dagster/")[2]:
            watch.note(Kind.TAG, name, None, caller)

    def __getitem__(self, name: str) -> str:
        self._asked(name)
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        self._asked(str(name))
        return super().__contains__(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        self._asked(name)
        return super().get(name, default)

    def __iter__(self) -> Iterator[str]:
        self._asked("*")
        return super().__iter__()

    def items(self) -> Any:
        self._asked("*")
        return super().items()


class _OpContext(dg.OpExecutionContext):
    def __init__(self, whole: dg.OpExecutionContext, partition: str | None, config: Any) -> None:
        super().__init__(narrowed_step(whole, partition, _Tags))
        self._whole, self._config = whole, config
        # By output name or asset key, or under None.
        self.added_metadata: dict[Any, dict[str, Any]] = defaultdict(dict)

    @property
    def op_config(self) -> Any:
        return self._config

    def log_event(self, event: Any) -> None:
        self._whole.log_event(event)

    def add_output_metadata(
        self, metadata: Mapping[str, Any], output_name: str | None = None, mapping_key: str | None = None
    ) -> None:
        self.added_metadata[output_name].update(metadata)


class SlotContext(dg.AssetExecutionContext):
    """It keeps the metadata that the body adds, so that this is stored with the operation."""

    def __init__(self, step: dg.AssetExecutionContext, partition: str | None, config: Any) -> None:
        """`partition` is given only if the step has several."""
        super().__init__(op := _OpContext(step.op_execution_context, partition, config))
        self.added_metadata = op.added_metadata

    def add_asset_metadata(
        self, metadata: Mapping[str, Any], asset_key: Any = None, partition_key: str | None = None
    ) -> None:
        self.added_metadata[asset_key and dg.AssetKey.from_coercible(asset_key)].update(metadata)
