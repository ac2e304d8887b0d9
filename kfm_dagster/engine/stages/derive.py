"""Running a body, and turning its value into an operation."""

import copy
import platform
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from typing import Any

from kfm_dagster.engine.stages.turn import Turn
from kfm_dagster.engine.step import Step
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.model import clock, faults, keys
from kfm_dagster.model.errors import ArtifactDamaged, MaskRefused, NotStorable
from kfm_dagster.model.records import Check, Operation, Recipe
from kfm_dagster.store.staged import Staged
from kfm_dagster.telemetry import tracing

# The libraries that write each kind of artifact. Their versions can change bytes without changing data.
_WRITERS = ("pandas", "pyarrow", "polars", "geopandas", "numpy")


@dataclass(frozen=True, slots=True)
class Derived:
    """An operation. `staged` holds its bytes unless the store has them already."""

    operation: Operation
    staged: Staged | None = None
    rebuilt: bool = False


def derive(
    turn: Turn, work: Work, recipe: Recipe, recorded_config: Mapping[str, Any] | None = None
) -> Derived:
    """Body, mask, encode."""
    started = time.perf_counter()
    with tracing.span("kfm.body"):
        step, produced = turn.retrying(lambda: _call(turn, work, recipe, recorded_config))
    seconds = time.perf_counter() - started
    faults.reached("body_ran")
    value, metadata = produced.value, dict(produced.metadata)
    with tracing.span("kfm.encode"):
        try:
            if mask := work.definition.mask:
                value, metadata["kfm/mask"] = mask.apply(value)
            staged = turn.cleanup.enter_context(turn.engine.store.stage(value))
        except (MaskRefused, NotStorable) as error:
            raise type(error)(f"{turn.slot} was not published. {error}") from None
    checksum = staged.artifact.checksum
    operation = Operation(
        key=keys.operation_key(recipe),
        event_key=keys.recipe_event_key(recipe),
        recipe=recipe,
        artifact=staged.artifact,
        at=clock.now(),
        seed=step.seed,
        seconds=seconds,
        tools=_tools(),
        profile=staged.profile,
        config=work.recorded_config,
        metadata=metadata,
        emitted=tuple(step.emitted),
        checks=tuple(
            Check(gate=name, checksum=checksum, verdict=each) for name, each in produced.verdicts.items()
        ),
        log_digest=produced.log_digest,
        replayable=not work.definition.plain,
    )
    return Derived(operation, staged)


def only_tools_differ(turn: Turn, derived: Derived, earlier: Operation) -> bool:
    """Whether other bytes hold the earlier operation's value, written by another release of a library."""
    new, old = derived.operation.artifact, earlier.artifact
    if not (derived.staged and new.codec == old.codec and new.checksum != old.checksum):
        return False
    tools = derived.operation.tools
    if any(tools.get(name, release) != release for name, release in earlier.tools.items()):
        from kfm_dagster.store.compare import same_value

        with suppress(ArtifactDamaged):
            return same_value(turn.engine.load(old), derived.staged.load())
    return False


def as_earlier_bytes(derived: Derived, earlier: Operation) -> Derived:
    """The operation with the earlier one's artifact, and the tools that wrote that."""
    checks = tuple(replace(check, checksum=earlier.artifact.checksum) for check in derived.operation.checks)
    return Derived(replace(derived.operation, artifact=earlier.artifact, tools=earlier.tools, checks=checks))


def _call(
    turn: Turn, work: Work, recipe: Recipe, recorded_config: Mapping[str, Any] | None
) -> tuple[Step, Produced]:
    step = Step(
        source_uri=recipe.source_uri,
        partition=recipe.slot.partition or None,
        parameters=copy.deepcopy(recipe.parameters),
        seed=keys.seed(recipe.slot),
    )
    if recipe.source and recipe.source.snapshot:
        step = replace(step, source=turn.engine.store.load(recipe.source.snapshot))
    turn.body_ran = True
    return step, work.body(step, recipe.inputs, recorded_config)


def _tools() -> dict[str, str]:
    loaded = {name: getattr(sys.modules[name], "__version__", "") for name in _WRITERS if name in sys.modules}
    return {"python": platform.python_version(), "kfm_dagster": _own_version(), **loaded}


@cache
def _own_version() -> str:
    return version("kfm-dagster")
