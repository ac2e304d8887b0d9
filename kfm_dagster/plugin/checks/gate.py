"""An asset check as a gate. Dagster runs it, in a run that nobody sees, on the result that waits."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import dagster as dg
from pydantic_core import to_jsonable_python

from kfm_dagster.engine.beside import CandidateAmongOthers
from kfm_dagster.engine.reads import head_name
from kfm_dagster.gates.base import GateError
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import digest
from kfm_dagster.model.reads import Kind
from kfm_dagster.model.records import Slot, Verdict
from kfm_dagster.model.secrets import without_secrets
from kfm_dagster.plugin import internals
from kfm_dagster.plugin.checks.given import AssetCheck
from kfm_dagster.plugin.checks.inputs import CheckInputs
from kfm_dagster.plugin.declaration import own_function
from kfm_dagster.plugin.resources import resources_of
from kfm_dagster.versioning import code_version
from kfm_dagster.versioning.reads.reach import Reach, reach
from kfm_dagster.versioning.reads.watch import current

if TYPE_CHECKING:
    from kfm_dagster.plugin.graph import Graph

_INPUTS = "kfm_check_inputs"
_QUIET = {"console": {"config": {"log_level": "CRITICAL"}}}


@dataclass(frozen=True, kw_only=True)
class CheckGate:
    """`key` is the asset that it guards. It is `listed` if that names it in `gates=`.

    `step` is None outside a run, where a check gets its default config.
    """

    asked: AssetCheck
    key: dg.AssetKey
    listed: bool
    graph: "Graph"
    step: internals.StepInfo | None
    # What it last said of each partition, in Dagster's terms.
    evaluations: dict[str, dg.AssetCheckEvaluation] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.asked.spec.name

    @cached_property
    def arguments(self) -> set[dg.AssetKey]:
        """The assets whose values it is handed by their IO managers."""
        check = self.asked.definition
        given = (
            each
            for each in check.op.input_defs
            if not (each.dagster_type.is_nothing or each.input_manager_key)
        )
        return {check.node_keys_by_input_name[each.name] for each in given}

    @property
    def takes_value(self) -> bool:
        return self.asked.spec.asset_key in self.arguments

    @property
    def others(self) -> set[dg.AssetKey]:
        """The other assets that it reads."""
        declared = {each.asset_key for each in self.asked.spec.additional_deps or ()}
        return (self.arguments | declared) - {self.asked.spec.asset_key}

    def fingerprint(self) -> str:
        check = self.asked.definition
        inputs = {name: key.to_user_string() for name, key in check.node_keys_by_input_name.items()}
        return digest([code_version(internals.function_of(check)), inputs, _digest(self._config({}))])

    def reach(self) -> Reach:
        """Its code and its resources. Like a run's tags, its config is compared only in a step."""
        check, function = self._bound(self._resources), internals.function_of(self.asked.definition)
        found = reach(function, own_function)
        names = set(check.op.required_resource_keys)
        for name, each in resources_of(check, names, function, self._given("resources"), None).items():
            found.include(each.reach)
            found.reads[Kind.CODE, f"the resource {name}"] = each.reach.digest
            if each.settings is not None:
                found.reads[Kind.RESOURCE, name] = _digest(each.settings)
        if self.step:
            found.reads[Kind.RESOURCE, "config"] = _digest(self._config(self._own_config))
        elsewhere = {each.to_user_string() for each in self.others if not self._is_ours(each)}
        unseen = elsewhere | (set() if self.takes_value else names)
        found.reads |= {(Kind.OPAQUE, each): "" for each in unseen}
        return found

    def check(self, candidate: Candidate) -> Verdict:
        assert isinstance(candidate, CandidateAmongOthers)
        if watch := current():
            watch.stand_ins[head_name(Slot(candidate.dataset, candidate.partition or ""))] = lambda: (
                candidate.value
            )
        datasets = {each: self.graph.dataset(each) for each in self.others if self._is_ours(each)}
        names = {each.name for each in self.asked.definition.check_specs}
        inputs = CheckInputs(
            candidate, self.asked.spec.asset_key, datasets, names, self.asked.spec.partitions_def is not None
        )
        said = self.evaluations[candidate.partition or ""] = inputs.judged_by(self._run)
        message = said.description or ("" if said.passed else "the check failed")
        return Verdict(
            said.passed, message, "warn" if said.severity is dg.AssetCheckSeverity.WARN else "reject"
        )

    def _run(self, inputs: CheckInputs) -> dg.AssetCheckEvaluation:
        check, partition = self.asked.definition, inputs.candidate.partition
        if internals.op_config(check, self._own_config)[1]:
            raise GateError(
                f"The check {self.name} needs config. Run the asset with config for {check.op.name}, "
                "or give that config defaults."
            )
        partitions = self.graph.spec(self.key).partitions_def
        if isinstance(partitions, dg.DynamicPartitionsDefinition) and partitions.name and partition:
            self._instance.add_dynamic_partitions(partitions.name, [*inputs.partitions(), partition])
        self._inputs[:] = [inputs]
        try:
            result = self._job.execute_in_process(
                run_config={
                    "loggers": _QUIET,
                    "ops": {check.op.name: self._own_config},
                    "resources": {
                        k: v for k, v in self._given("resources").items() if k in self._job.resource_defs
                    },
                },
                tags={
                    **{k: v for k, v in (self.step.run.tags if self.step else {}).items() if _is_users(k)},
                    **(partitions.get_tags_for_partition_key(partition) if partitions and partition else {}),
                },
                instance=self._instance,
                raise_on_error=False,
            )
        finally:
            self._inputs.clear()
        for each in result.get_asset_check_evaluations():
            if each.asset_check_key == self.asked.spec.key:
                return each
        raise inputs.errors[0] if inputs.errors else GateError(f"The check {self.name} {_fault(result)}.")

    @cached_property
    def _inputs(self) -> list[CheckInputs]:
        """Those of the run that is under way."""
        return []

    @cached_property
    def _job(self) -> dg.JobDefinition:
        check, spec, under_way = self._bound({}), self.asked.spec, self._inputs
        specs = []
        for key in set(check.node_keys_by_input_name.values()):
            own = self.graph.spec(self.key if key == spec.asset_key else key)
            manager = (
                _INPUTS if key == spec.asset_key or self._is_ours(key) else self.graph.io_manager_key(key)
            )
            bare = dg.AssetSpec(key, metadata=own.metadata, partitions_def=own.partitions_def)
            specs.append(bare.with_io_manager_key(manager or "io_manager"))
        chosen = dg.AssetSelection.checks(*([spec.key] if check.can_subset else check.check_keys))
        with warnings.catch_warnings(action="ignore"):
            return dg.Definitions(
                assets=[*specs, check],
                jobs=[dg.define_asset_job("kfm_gate", chosen)],
                resources={**self._resources, _INPUTS: _Loader(lambda context: under_way[0].load(context))},
            ).resolve_job_def("kfm_gate")

    @cached_property
    def _instance(self) -> dg.DagsterInstance:
        """It keeps no run. Dagster's default IO manager finds its files by the instance's folder."""
        home = self.step.instance.root_directory if self.step else os.environ.get("DAGSTER_HOME")
        return dg.DagsterInstance.ephemeral(home, settings={"telemetry": {"enabled": False}})

    @cached_property
    def _resources(self) -> dict[str, dg.ResourceDefinition]:
        """A job has only those of the steps that it selects."""
        near = [self.graph.assets(each) for each in (*sorted(self.others), self.key) if self.graph.has(each)]
        found = {k: v for each in (*near, self.asked.definition) for k, v in each.resource_defs.items()}
        return {**found, **(self.step.job.resource_defs if self.step else {})}

    def _bound(self, resources: Mapping[str, dg.ResourceDefinition]) -> dg.AssetsDefinition:
        check = self.asked.definition
        with warnings.catch_warnings(action="ignore"):
            return type(check)(**{**check.get_attributes_dict(), "resource_defs": resources})

    def _is_ours(self, key: dg.AssetKey) -> bool:
        return self.graph.io_manager_key(key) == self.graph.io_manager_key(self.key)

    def _given(self, part: str) -> Mapping[str, Any]:
        return (self.step.config.get(part) if self.step else None) or {}

    @property
    def _own_config(self) -> Mapping[str, Any]:
        return self._given("ops").get(self.asked.definition.op.name) or {}

    def _config(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        found = internals.op_config(self.asked.definition, given)[0]
        return found if isinstance(found, Mapping) else {"config": found}


class _Loader(dg.IOManager):
    def __init__(self, load: Callable[[dg.InputContext], Any]) -> None:
        self._load = load

    def load_input(self, context: dg.InputContext) -> Any:
        return self._load(context)

    def handle_output(self, context: dg.OutputContext, obj: Any) -> None:
        raise GateError("A check stores nothing.")


def _is_users(tag: str) -> bool:
    return not tag.startswith(("dagster/", "kfm/", "."))


def _digest(settings: Mapping[str, Any]) -> str:
    plain = to_jsonable_python(settings, fallback=lambda each: type(each).__name__)
    return digest(repr(sorted((name, without_secrets(name, each)) for name, each in plain.items())))


def _fault(result: dg.ExecuteInProcessResult) -> str:
    """An error's message may quote the data, so only its class is named."""
    failures = (each for each in result.all_events if each.is_step_failure or each.is_resource_init_failure)
    error = next((getattr(each.event_specific_data, "error", None) for each in failures), None)
    while error and error.cause and error.cls_name.startswith(("Dagster", "RetryRequested")):
        error = error.cause
    return f"raised {error.cls_name}" if error else "gave no result"
