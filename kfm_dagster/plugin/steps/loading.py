"""Loading an asset's published value for whoever takes it as an input."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_origin

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.watched import load_input, not_published
from kfm_dagster.model.records import Input, Slot
from kfm_dagster.plugin import windows
from kfm_dagster.plugin.declaration import LAZY, columns_in, dataset_id
from kfm_dagster.plugin.internals import partitions_of
from kfm_dagster.store.codecs import Unreadable
from kfm_dagster.store.tables import only_columns


@dataclass(frozen=True)
class PromisedInput:
    """An asset input that has not been read yet."""

    engine: Engine
    context: dg.InputContext
    fallback: dg.IOManager | None

    def heads(self) -> tuple[Input, ...]:
        """The input's slots as they are now."""
        context = self.context
        metadata = context.upstream_output.definition_metadata if context.upstream_output else None
        dataset = dataset_id(context.asset_key, metadata)
        partitions = context.asset_partition_keys if context.has_asset_partitions else [""]
        if len(partitions) > 1 and not isinstance(
            context.asset_partitions_def, dg.TimeWindowPartitionsDefinition
        ):
            with partitions_of(context.instance):
                partitions = windows.in_order(partitions, context.asset_partitions_def.get_partition_keys())
        return versions.as_inputs(self.engine, [Slot(dataset, str(key)) for key in partitions])

    def load(self, inputs: Sequence[Input], *, fans_in: bool) -> Any:
        """One partition's value, or a dict by partition if the input `fans_in` or is several."""
        lenient = (self.context.definition_metadata or {}).get("allow_missing_partitions")
        values = {
            self._key(each.slot.partition): self._load(each)
            for each in inputs
            if each.artifact or self.fallback or not lenient
        }
        if len(inputs) > 1 or fans_in or (not inputs and self._wants_mapping()):
            return values
        return next(iter(values.values()), None)

    def _wants_mapping(self) -> bool:
        kind = self.context.dagster_type.typing_type
        kind = get_origin(kind) or kind
        return isinstance(kind, type) and issubclass(kind, Mapping)

    def _load(self, read: Input) -> Any:
        # A head that was taken back must not let the value from before this IO manager show through.
        if read.artifact or read.rejected or read.sequence or self.fallback is None:
            value = load_input(self.engine, read, annotation_of(self.context))
            chosen = columns_in(self.context.definition_metadata)
            try:
                return only_columns(value, chosen) if chosen else value
            except Unreadable as error:
                raise Unreadable(f"{read.slot} cannot be read. {error}") from None
        try:
            return self.fallback.load_input(self._narrowed(read.slot.partition))
        except FileNotFoundError:
            raise not_published(read.slot) from None

    def _key(self, partition: str) -> str:
        return windows.typed_key(self.context.asset_partitions_def, partition) if partition else ""

    def _narrowed(self, partition: str) -> dg.InputContext:
        context = self.context
        if not partition or len(context.asset_partition_keys) == 1:
            return context
        return dg.build_input_context(
            asset_key=context.asset_key,
            partition_key=self._key(partition),
            asset_partitions_def=context.asset_partitions_def,
            upstream_output=context.upstream_output,
            instance=context.instance,
        )


def annotation_of(context: dg.InputContext) -> Any:
    """A context that a test has built may have no type."""
    with suppress(dg.DagsterInvariantViolationError):
        return context.dagster_type.typing_type
    return Any


def lazy_input(given: dg.AssetIn, key: dg.AssetKey, kind: dg.DagsterType) -> dg.AssetIn:
    """The input, marked so that our IO manager promises its value. Other IO managers still see its type."""
    if given.input_manager_key:
        return given

    def check(context: dg.TypeCheckContext, value: Any) -> Any:
        return isinstance(value, PromisedInput) or kind.type_check(context, value)

    lenient = dg.DagsterType(
        check,
        key=f"Lazy.{kind.key}",
        typing_type=kind.typing_type,
        required_resource_keys=set(kind.required_resource_keys),
    )
    return dg.AssetIn(
        key=key,
        metadata={**(given.metadata or {}), LAZY: True},
        partition_mapping=given.partition_mapping,
        dagster_type=kind if kind.is_any else lenient,
    )
