"""What `@kfm.asset` and `@kfm.multi_asset` share: checking our arguments, and making the step of a body."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import dagster as dg

from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.replay import REPLAY
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.state import APPROVAL, OUTPUTS
from kfm_dagster.plugin import declaration as marks
from kfm_dagster.plugin import direct
from kfm_dagster.plugin.checks.given import checks_among
from kfm_dagster.plugin.dimensions import check_patterns
from kfm_dagster.plugin.execution import execute
from kfm_dagster.plugin.internals import OutputManagerRequirement
from kfm_dagster.plugin.signature import Signature
from kfm_dagster.plugin.steps.loading import lazy_input
from kfm_dagster.versioning import code_version, home_of
from kfm_dagster.versioning.reads import syntax


class Asset(dg.AssetsDefinition):
    __kfm_opaque__ = True

    def __call__(self, *args: object, **kwargs: object) -> Any:
        declared = marks.declaration_of(self)
        assert declared
        return direct.call(self, declared.function, declared.stock, args, kwargs)

    def get_resource_requirements(self) -> Iterator[Any]:
        """`materialize_to_memory` stands in for every IO manager that is required as one."""
        yield from super().get_resource_requirements()
        declared = marks.declaration_of(self)
        for name, output in declared.outputs.items() if declared else ():
            if target := output.definition.copy_to:
                yield OutputManagerRequirement(
                    key=target, node_description=f"{self.op.name}, in its copy_to,", output_name=name
                )

    @classmethod
    def of(cls, built: dg.AssetsDefinition) -> "Asset":
        with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
            return cls(**built.get_attributes_dict())


@dataclass(frozen=True)
class Parts:
    """The step of a body, and the arguments of `dg.multi_asset` that differ from those that the user gave."""

    declared: marks.Declaration
    step: Callable[..., Any]
    arguments: Mapping[str, Any]

    def marks(self, output: str) -> dict[str, str]:
        definition = self.declared.outputs[output].definition
        return {
            marks.DATASET_VERSION: definition.dataset_version,
            **({marks.DATASET_ID: definition.dataset} if definition.dataset else {}),
            **({marks.COPY_TO: definition.copy_to} if definition.copy_to else {}),
            **marks.protection_metadata(definition.protection),
        }


def parts(
    function: Callable[..., Any],
    signature: Signature,
    stock: dg.AssetsDefinition,
    definitions: Mapping[str, Definition],
    arguments: Mapping[str, Any],
) -> Parts:
    """`stock` is what Dagster makes of the arguments. It knows inputs, resources, keys and types."""
    op, keys, shared = stock.op, stock.node_keys_by_output_name, next(iter(definitions.values()))
    managers = {stock.get_io_manager_key_for_asset_key(key) for key in stock.keys}
    if len(managers) > 1:
        raise UsageError(
            f"The outputs of {function.__name__} commit together, so they need one IO manager. To put one "
            'somewhere else too, write copy_to={"OUTPUT": "RESOURCE KEY"}.'
        )
    targets = {each.copy_to for each in definitions.values() if each.copy_to}
    if targets & managers:
        raise UsageError(f"copy_to of {function.__name__} names the IO manager that stores it. Name another.")
    resources = set(op.required_resource_keys) - managers
    _check_resources(function, shared, resources)
    check_patterns(op.name, shared.source, stock.partitions_def)
    syntax.remember(home_of(function))
    own = arguments.get("check_specs") or ()
    outputs = {
        name: marks.Output(
            definition=_with_code(
                definition,
                function,
                stock.get_asset_spec(keys[name]).code_version,
                bool(resources),
                signature,
            ),
            kind=op.output_def_named(name).dagster_type,
            required=op.output_def_named(name).is_required,
            own_checks={each.name: each.blocking for each in own if each.asset_key == keys[name]},
        )
        for name, definition in definitions.items()
    }
    declared = marks.Declaration(
        function=function,
        stock=(dg.multi_asset if shared.output else dg.asset)(**arguments),
        outputs=outputs,
        io_manager_key=managers.pop(),
        context_argument=signature.context,
        wants_op_context=signature.wants_op_context,
        step_argument=signature.step,
        config_type=signature.config,
        input_types={
            each.name: each.dagster_type for each in op.input_defs if not each.dagster_type.is_nothing
        },
        resource_keys=resources,
    )

    def step(context: dg.AssetExecutionContext, **values: Any) -> Iterator[Any]:
        unasked = () if as_keys else extra
        yield from execute(
            declared, context, {name: each for name, each in values.items() if name not in unasked}
        )

    # The step needs what the Fetch and listed checks take, and what copies go to. The body takes none.
    listed = [check for each in definitions.values() for check in each.asset_checks if not check.keys]
    judging = {key for each in listed for key in each.required_resource_keys - each.resource_defs.keys()}
    extra = {
        *targets,
        *judging - {declared.io_manager_key},
        *(shared.fetch.resources if shared.fetch else ()),
    } - resources
    # Dagster takes resources either as arguments or as a set of keys.
    as_keys = not (resources & signature.names)
    signature.dress(step, resources=() if as_keys else sorted(extra))
    setattr(step, marks.ATTRIBUTE, declared)
    ins = dict(arguments.get("ins") or {})
    for name, kind in declared.input_types.items():
        ins[name] = lazy_input(ins.get(name, dg.AssetIn()), stock.keys_by_input_name[name], kind)
    checks = [spec for name, each in outputs.items() for spec in _check_specs(each, keys[name])]
    changed: dict[str, Any] = {"ins": ins, "check_specs": [*own, *checks]}
    if as_keys and extra:
        changed["required_resource_keys"] = {*(arguments.get("required_resource_keys") or ()), *extra}
    return Parts(declared, step, changed)


def _check_resources(function: Callable[..., Any], definition: Definition, resources: set[str]) -> None:
    for name, probe in definition.probes.items():
        if unknown := sorted(set(probe.resources) - resources):
            raise UsageError(
                f"The probe {name} takes {unknown[0]}, which is neither `step` "
                f"nor a resource of {function.__name__}."
            )
    if definition.volatile is None and resources and not definition.probes:
        raise UsageError(
            f"{function.__name__} takes the resource {', '.join(sorted(resources))}, and we cannot see "
            "what it reads there. Add depends_on=[a probe that changes when that does], volatile=True to "
            "run it every time, or volatile=False if its result depends on nothing that is there."
        )


def _with_code(
    definition: Definition,
    function: Callable[..., Any],
    stated: str | None,
    takes_resource: bool,
    signature: Signature,
) -> Definition:
    return replace(
        definition,
        find_code_version=lambda: stated or code_version(function),
        states_version=bool(stated),
        function=function,
        unwrap=marks.own_function,
        takes_resource=takes_resource,
        returns_nothing=signature.returns_nothing,
    )


def _check_specs(output: marks.Output, key: dg.AssetKey) -> list[dg.AssetCheckSpec]:
    definition = output.definition
    names = [gate.name for gate in definition.all_gates] + ([APPROVAL] if definition.governance else [])
    listed = [each.spec.name for each in checks_among(definition.asset_checks, key)]
    taken = [*names, *listed, *output.own_checks, REPLAY, OUTPUTS]
    if repeated := next((name for name in taken if taken.count(name) > 1), None):
        raise UsageError(f"Two checks of {key.to_user_string()} are named {repeated}. Rename one.")
    about = "A gate: it runs before the commit, and a result that it refuses is not published."
    return [dg.AssetCheckSpec(name, asset=key, description=about) for name in names]
