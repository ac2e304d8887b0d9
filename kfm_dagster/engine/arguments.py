"""Check a decorator's arguments, and make a `Definition` of them."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, get_type_hints

from kfm_dagster.engine.definition import Definition, Probe
from kfm_dagster.engine.step import Step
from kfm_dagster.gates.function import as_gate, named_apart
from kfm_dagster.governance.policy import Governance
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.gate import Gate
from kfm_dagster.model.keys import event_key
from kfm_dagster.model.retries import Retry
from kfm_dagster.sources import named
from kfm_dagster.sources.fetch import Fetch

Gates = Sequence[Gate | Callable[[Any], Any]]
DependsOn = Sequence[str | os.PathLike[str] | Callable[..., Any]]


def of_body(
    *,
    source: Any,
    depends_on: DependsOn,
    ignore_reads: Sequence[str],
    ignore_fields: Sequence[str],
    locks: Sequence[str],
    retry: Retry | None,
    **rest: Any,
) -> Definition:
    """The arguments that hold for all of a body's outputs."""
    _expect("retry", retry, Retry)
    _expect_lists(depends_on=depends_on, ignore_reads=ignore_reads, ignore_fields=ignore_fields)
    paths, probes = _dependencies(depends_on)
    return Definition(
        dataset="",
        source=None if isinstance(source, Fetch) else named.declared(source),
        fetch=_probe_of(source.function) if isinstance(source, Fetch) else None,
        paths=paths,
        probes=probes,
        ignore_reads=tuple(map(str, ignore_reads)),
        ignore_fields=tuple(ignore_fields),
        locks=(locks,) if isinstance(locks, str) else tuple(locks),
        retry=retry,
        **rest,
    )


def of_output(
    body: Definition,
    *,
    dataset_id: str | None,
    gates: Gates,
    governance: Governance | None,
    copy_to: str | None = None,
    is_check: Callable[[Any], bool] = lambda _: False,
) -> Definition:
    """The same, with those that each output has for itself. `is_check` tells an orchestrator's checks."""
    _expect("governance", governance, Governance)
    _expect_lists(gates=gates)
    if dataset_id is not None and (not dataset_id or dataset_id != dataset_id.strip()):
        raise UsageError(f"dataset_id {dataset_id!r} must not be empty, or begin or end with a space.")
    if not isinstance(copy_to, str | None):
        raise UsageError(f"copy_to= takes the resource key of an IO manager, not a {type(copy_to).__name__}.")
    event_key(dataset_id or "", body.dataset_version, "")
    return replace(
        body,
        dataset=dataset_id or "",
        gates=named_apart(as_gate(each) for each in gates if not is_check(each)),
        asset_checks=tuple(filter(is_check, gates)),
        governance=governance,
        copy_to=copy_to,
    )


def _expect(name: str, value: object, kind: Any) -> None:
    if value is not None and not isinstance(value, kind):
        raise UsageError(f"{name}= takes a kfm.{name.title()}(...), not a {type(value).__name__}.")


def _expect_lists(**given: object) -> None:
    for name, value in given.items():
        if not isinstance(value, Sequence) or isinstance(value, str):
            raise UsageError(f"{name}= takes a list. Write {name}=[...].")


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_type_hints(function, include_extras=True)
    except NameError as error:
        raise UsageError(
            f"An annotation of {function.__name__} cannot be resolved: {error}. Import it at module level."
        ) from None


def _dependencies(given: Sequence[Any]) -> tuple[list[str], dict[str, Probe]]:
    """The paths and the probes that `depends_on` lists."""
    paths, probes = [], dict[str, Probe]()
    for each in given:
        if isinstance(each, str | os.PathLike):
            paths.append(os.fspath(each))
            continue
        if not callable(each) or hasattr(each, "asset_deps"):
            raise UsageError(
                f"depends_on= takes paths and functions, not a {type(each).__name__}. Assets go in deps=."
            )
        name = getattr(getattr(each, "func", each), "__name__", type(each).__name__).strip("<>")
        name = f"{name} {len(probes) + 1}" if name in probes else name
        probes[name] = _probe_of(each)
    return paths, probes


def _probe_of(function: Callable[..., Any]) -> Probe:
    """A function that takes `step` and resources by name."""
    parameters = inspect.signature(function).parameters.values()
    needed = [one for one in parameters if one.default is one.empty and not str(one).startswith("*")]
    step = next((one.name for one in needed if one.name == "step" or one.annotation is Step), None)
    return Probe(function=function, step=step, resources=[one.name for one in needed if one.name != step])
