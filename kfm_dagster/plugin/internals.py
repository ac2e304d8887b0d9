"""All that we use of Dagster beyond its public API. If any of it is gone, importing this file fails."""

import copy
import traceback
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import MISSING, dataclass
from types import SimpleNamespace
from typing import Any

import dagster as dg

_UNSUPPORTED = (
    f"kfm_dagster needs %s, which Dagster {dg.__version__} does not have. "
    "Upgrade kfm_dagster, or install the Dagster in its constraints.txt."
)
try:
    from dagster._check import CheckError
    from dagster._config import process_config
    from dagster._core.definitions.asset_checks.asset_check_evaluation import (
        AssetCheckEvaluationTargetMaterializationData,
    )
    from dagster._core.definitions.assets.graph.asset_graph import AssetGraph, AssetNode
    from dagster._core.definitions.assets.job.asset_layer import AssetLayer
    from dagster._core.definitions.decorators.op_decorator import DecoratedOpFunction
    from dagster._core.definitions.materialize import EPHEMERAL_JOB_NAME
    from dagster._core.definitions.partitions.context import partition_loading_context
    from dagster._core.definitions.resource_requirement import OutputManagerRequirement
    from dagster._core.definitions.utils import NoValueSentinel
    from dagster._core.events import DagsterEventBatchMetadata
    from dagster._core.execution.build_resources import wrap_resource_for_execution
    from dagster._core.execution.context.compute import current_execution_context
    from dagster._core.execution.context.invocation import BaseDirectExecutionContext
    from dagster._core.execution.context.metadata_logging import (
        AssetMetadataHandle,
        OutputMetadataAccumulator,
    )
    from dagster._core.execution.context.system import PlanData, StepExecutionContext
    from dagster._core.execution.context_creation_job import execution_context_event_generator
    from dagster._core.execution.plan.compute_generator import construct_config_from_context
    from dagster._core.instance.config import dagster_instance_config as instance_settings
    from dagster._core.instance.ref import InstanceRef
    from dagster._core.instance.types import CachingDynamicPartitionsLoader
    from dagster._core.storage.db_io_manager import DbIOManager
    from dagster._core.storage.event_log.base import EventLogStorage
    from dagster._core.storage.partition_status_cache import AssetPartitionStatus
except ImportError as error:
    raise ImportError(_UNSUPPORTED % f"a private name ({error.msg})") from error

__all__ = ["InstanceRef", "NoValueSentinel", "OutputManagerRequirement", "instance_settings"]

RANGE_START, RANGE_END = "dagster/asset_partition_range_start", "dagster/asset_partition_range_end"

# Members that Dagster does not mark as public. Those without an underscore are also used in other files.
_MEMBERS: dict[Any, str] = {
    AssetGraph: "assets_def_for_key from_assets has get toposorted_asset_keys",
    AssetNode: "check_keys io_manager_key is_executable is_materializable to_asset_spec",
    AssetLayer: "executable_asset_keys get_assets_def_for_node",
    DbIOManager: "_get_table_slice",
    DecoratedOpFunction: "decorated_fn",
    PlanData: "dagster_run",
    StepExecutionContext: (
        "dagster_run for_type instance job_def node_handle op_retry_policy resolved_run_config run_tags step"
    ),
    dg.AssetExecutionContext: "get_step_execution_context set_data_version",
    dg.AssetsDefinition: (
        "get_attributes_dict get_io_manager_key_for_asset_key get_partition_mapping_for_dep hook_defs "
        "get_resource_requirements infer_partition_mapping node_def node_keys_by_input_name "
        "node_keys_by_output_name"
    ),
    dg.DagsterInstance: (
        "add_event_listener event_log_storage get_latest_planned_materialization_info get_ref "
        "run_storage _get_event_batch_size"
    ),
    dg.DagsterEvent: "asset_materialization",
    dg.MultiPartitionsDefinition: "get_partition_key_from_str",
    dg.PartitionsDefinition: "has_partition_key",
    EventLogStorage: "get_latest_asset_check_execution_by_key",
    dg.InputContext: "step_context",
    dg.JobDefinition: "asset_layer get_subset",
    dg.OpDefinition: "compute_fn config_field",
    dg.OutputContext: "step_context",
    dg.ResourceDefinition: "apply_config_mapping config_field get_required_resource_keys resource_fn",
}
# These are set on instances, so only the code that reads them can show that they are there.
_FIELDS: list[tuple[Any, str]] = [
    (DbIOManager.load_input, "_db_client"),
    (dg.OutputContext.has_asset_key, "_asset_key"),
    (StepExecutionContext.plan_data, "_plan_data"),
    (StepExecutionContext.get_asset_metadata, "_metadata_accumulator"),
]


def _missing() -> Iterator[str]:
    for owner, names in _MEMBERS.items():
        yield from (f"{owner.__name__}.{name}" for name in names.split() if not hasattr(owner, name))
    yield from (
        name for reader, name in _FIELDS if name not in getattr(reader, "fget", reader).__code__.co_names
    )


if _gone := ", ".join(_missing()):
    raise ImportError(_UNSUPPORTED % _gone)


def graphs_of_job(job: dg.JobDefinition) -> tuple[Any, Any]:
    """The whole asset graph, and the job's own, which stops at the parents of what it selects."""
    graph = job.asset_layer.asset_graph
    return getattr(graph, "source_asset_graph", graph), graph


def graph_of_assets(assets: Sequence[dg.AssetsDefinition]) -> Any:
    return AssetGraph.from_assets(assets)


def graph_of_location(context: dg.OpExecutionContext) -> Any:
    """None in `execute_in_process`, where a job knows no code location."""
    try:
        return context.repository_def.asset_graph
    except CheckError:
        return None


def is_materialize_call(job: dg.JobDefinition) -> bool:
    """Whether `dg.materialize` or `dg.materialize_to_memory` made the job."""
    return job.name == EPHEMERAL_JOB_NAME


def is_built_context(value: object) -> bool:
    """Whether it comes from `build_asset_context` or its like."""
    return isinstance(value, BaseDirectExecutionContext)


def asset_keys_of(job: dg.JobDefinition) -> set[dg.AssetKey]:
    return set(job.asset_layer.executable_asset_keys)


def function_of(definition: dg.AssetsDefinition | dg.OpDefinition) -> Any:
    """The function behind an op or an asset's op, or None."""
    node: Any = definition
    if isinstance(definition, dg.AssetsDefinition):
        node = definition.node_def if definition.is_executable else None
    return getattr(getattr(node, "compute_fn", None), "decorated_fn", None)


@dataclass(frozen=True, slots=True)
class StepInfo:
    """The step that a context belongs to."""

    key: str
    run: dg.DagsterRun
    job: dg.JobDefinition
    instance: dg.DagsterInstance
    assets: dg.AssetsDefinition | None
    partitioned: bool
    retried: bool
    # The run config with what the job adds to it, and with each EnvVar still as its name.
    config: Mapping[str, Any]


def step_of(context: dg.InputContext | dg.OutputContext | dg.AssetExecutionContext) -> StepInfo | None:
    """None for a context that a test has built."""
    try:
        whole = isinstance(context, dg.AssetExecutionContext)
        step = context.get_step_execution_context() if whole else context.step_context  # type: ignore[union-attr]
    except dg.DagsterInvariantViolationError:
        return None
    return StepInfo(
        step.step.key,
        step.dagster_run,
        step.job_def,
        step.instance,
        step.job_def.asset_layer.get_assets_def_for_node(step.node_handle),
        step.has_partition_key or step.has_partitions,
        step.op_retry_policy is not None,
        step.resolved_run_config.original_config_dict,
    )


def starting_steps() -> tuple[dg.JobDefinition, list[dg.AssetsDefinition]] | None:
    """The job whose resources are being made, and the assets that this process will run."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is execution_context_event_generator.__code__:
            job, plan = frame.f_locals["job_def"], frame.f_locals["execution_plan"]
            handles = (plan.get_step_by_key(each).node_handle for each in plan.step_keys_to_execute)
            return job, [
                found for each in handles if (found := job.asset_layer.get_assets_def_for_node(each))
            ]
    return None


def has_type(context: dg.AssetExecutionContext, kind: dg.DagsterType, value: Any) -> bool:
    return kind.type_check(context.get_step_execution_context().for_type(kind), value).success


def narrowed_step(whole: dg.OpExecutionContext, partition: str | None, as_tags: Callable[[Any], Any]) -> Any:
    """The step's own context. Every partition accessor reads the run's tags, so those name one partition."""
    step, partitions = whole.get_step_execution_context(), whole.assets_def.partitions_def
    tags = step.run_tags
    if partition is not None and partitions is not None:
        tags = {name: value for name, value in tags.items() if name not in (RANGE_START, RANGE_END)}
        tags = {**tags, **partitions.get_tags_for_partition_key(partition)}
    run = step.dagster_run.with_tags(as_tags(tags))
    step = copy.copy(step)
    step._plan_data = step._plan_data._replace(dagster_run=run)
    return step


@contextmanager
def as_current(context: dg.AssetExecutionContext) -> Iterator[None]:
    """Inside this, `AssetExecutionContext.get()` gives this context."""
    token = current_execution_context.set(context)
    try:
        yield
    finally:
        current_execution_context.reset(token)


def without_materialization(context: dg.OutputContext) -> None:
    """Let an output start the steps that follow, without Dagster marking its whole range as materialized."""
    context._asset_key = None


def in_one_batch(
    context: dg.AssetExecutionContext, events: Sequence[dg.AssetMaterialization]
) -> Iterator[dg.DagsterEvent]:
    """Log a step's materializations as Dagster logs those of a range, which an instance may write at once."""
    step, batch = context.get_step_execution_context(), str(uuid.uuid4())
    for number, event in enumerate(events, 1):
        yield dg.DagsterEvent.asset_materialization(
            step, event, DagsterEventBatchMetadata(batch, number == len(events))
        )


def add_partition_metadata(context: dg.OutputContext, shown: Mapping[str, Mapping[str, Any]]) -> None:
    """Dagster's own method lists the whole range again for each partition."""
    step = context.step_context
    known = dict(step._metadata_accumulator.per_output_metadata)
    for partition, ours in shown.items():
        handle = AssetMetadataHandle(asset_key=context.asset_key, partition_key=partition)
        theirs = known.get(handle, {})
        known[handle] = {**ours, **theirs, **{k: v for k, v in ours.items() if k.startswith("kfm/")}}
    step._metadata_accumulator = OutputMetadataAccumulator(per_output_metadata=known)


def check_target(materialization: dg.EventLogRecord) -> Any:
    return AssetCheckEvaluationTargetMaterializationData(
        storage_id=materialization.storage_id,
        run_id=materialization.run_id,
        timestamp=materialization.timestamp,
    )


@dataclass(frozen=True, slots=True)
class LastCheck:
    """The execution of a check that its asset's page goes by. Its run may have given no evaluation."""

    run_id: str
    at: float
    evaluation: dg.AssetCheckEvaluation | None
    running: bool


def last_checks(
    instance: dg.DagsterInstance, key: dg.AssetKey, names: Collection[str]
) -> dict[str, LastCheck]:
    keys = [dg.AssetCheckKey(key, name) for name in names]
    found = {}
    for check, record in instance.event_log_storage.get_latest_asset_check_execution_by_key(keys).items():
        done = record.evaluation if isinstance(record.evaluation, dg.AssetCheckEvaluation) else None
        run = None if done else instance.get_run_by_id(record.run_id)
        at = record.event.timestamp if record.event else record.create_timestamp
        found[check.name] = LastCheck(record.run_id, at, done, run is not None and not run.is_finished)
    return found


def failed_partitions(instance: dg.DagsterInstance, spec: dg.AssetSpec, among: Sequence[str]) -> set[str]:
    """Those whose last run failed and left no materialization. An asset without partitions has ""."""
    if spec.partitions_def is not None:
        with partitions_of(instance):
            statuses = instance.get_status_by_partition(spec.key, among, spec.partitions_def) or {}
        return {each for each, status in statuses.items() if status is AssetPartitionStatus.FAILED}
    planned = instance.get_latest_planned_materialization_info(spec.key)
    made = instance.fetch_materializations(spec.key, limit=1).records
    if planned is None or (made and made[0].storage_id > planned.storage_id):
        return set()
    run = instance.get_run_by_id(planned.run_id)
    return set(among) if run and run.status is dg.DagsterRunStatus.FAILURE else set()


def op_config(assets: dg.AssetsDefinition, given: Mapping[str, Any]) -> tuple[Any, Sequence[Any]]:
    """An op's config as its step would get it, and the errors in `given`, its part of the run config."""
    field = assets.op.config_field
    done = process_config(
        {"config": field} if field else {}, {k: v for k, v in given.items() if k == "config"}
    )
    return (done.value or {}).get("config"), done.errors or ()


def config_object(kind: type[dg.Config], values: Any) -> dg.Config:
    return construct_config_from_context(kind, SimpleNamespace(op_config=values))  # type: ignore[arg-type]


def resource_parts(
    definition: dg.ResourceDefinition, given: Mapping[str, Any]
) -> tuple[Any, Any, dict[str, dg.ResourceDefinition]]:
    """What makes a resource, the config that a step would give it, and the resources inside it.

    The config is MISSING if it is not complete. `given` is the resource's part of the run config.
    """
    field = definition.config_field
    done = process_config({"config": field} if field else {}, dict(given))
    if done.success:
        done = definition.apply_config_mapping(done.value or {})
    maker: Any = getattr(definition, "configurable_resource_cls", definition.resource_fn)
    if "hardcoded_" in maker.__qualname__:
        maker = maker.__closure__[0].cell_contents
    nested = getattr(definition, "nested_resources", {})
    inside = {name: wrap_resource_for_execution(each) for name, each in nested.items() if each is not None}
    return maker, (done.value or {}).get("config") if done.success else MISSING, inside


def needed_by(definition: dg.ResourceDefinition, others: Mapping[str, dg.ResourceDefinition]) -> set[str]:
    return set(definition.get_required_resource_keys(others))


def set_event_batch_size(instance: dg.DagsterInstance, size: int | None) -> int | None:
    """In place of DAGSTER_EVENT_BATCH_SIZE, for this instance. Gives the size that was set before."""
    before = vars(instance).pop("_get_event_batch_size", None)
    if size is not None:
        vars(instance)["_get_event_batch_size"] = lambda: size
    return before() if before else None


def replace_engines(instance: dg.DagsterInstance, replace: Callable[[Any], Any]) -> None:
    """Those of its event log and its runs, where they are on Postgres."""
    for storage in (instance.event_log_storage, instance.run_storage):
        if type(storage).__module__.startswith("dagster_postgres."):
            vars(storage)["_engine"] = replace(vars(storage)["_engine"])


def on_event(instance: dg.DagsterInstance, run_id: str, listener: Callable[[dg.EventLogEntry], None]) -> None:
    """Call `listener` in this process, at each event of the run."""
    instance.add_event_listener(run_id, listener)


class AssumedPartitions(CachingDynamicPartitionsLoader):
    """An instance's dynamic partitions, and after them some that it has not been told of."""

    def __init__(self, instance: dg.DagsterInstance) -> None:
        super().__init__(instance)
        self._told = instance
        self._keys: dict[str, dict[str, None]] = {}

    def assume(self, name: str, keys: Sequence[str]) -> None:
        self._of(name).update(dict.fromkeys(keys))

    def _of(self, name: str) -> dict[str, None]:
        if name not in self._keys:
            self._keys[name] = dict.fromkeys(self._told.get_dynamic_partitions(name))
        return self._keys[name]

    def get_dynamic_partitions(self, partitions_def_name: str) -> Sequence[str]:
        return list(self._of(partitions_def_name))

    def has_dynamic_partition(self, partitions_def_name: str, partition_key: str) -> bool:
        return partition_key in self._of(partitions_def_name)

    def get_existing_dynamic_partitions(
        self, partitions_def_name: str, partition_keys: Collection[str]
    ) -> set[str]:
        return self._of(partitions_def_name).keys() & partition_keys


Partitions = dg.DagsterInstance | AssumedPartitions


def partitions_of(store: Partitions) -> AbstractContextManager[object]:
    """Inside this, dynamic partitions are looked up in the store."""
    return partition_loading_context(dynamic_partitions_store=store)


def location_of(context: dg.SensorEvaluationContext) -> str | None:
    """The name of the sensor's code location. A context that a test has built has none."""
    origin = context.code_location_origin
    return origin.location_name if origin else None


def database_of(manager: object, output: dg.OutputContext) -> tuple[Any, Callable[[], Any]] | None:
    """The client of an IO manager that fills tables, and what finds an output's slice of its table."""
    if not isinstance(manager, DbIOManager):
        return None
    return manager._db_client, lambda: manager._get_table_slice(output, output)
