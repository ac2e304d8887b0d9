"""A step in a test that has no IO manager of ours. It gets a ledger that lasts for its run."""

import inspect
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.step import Step
from kfm_dagster.engine.work import Produced, Result, Work
from kfm_dagster.model.records import Input, Slot
from kfm_dagster.plugin import internals
from kfm_dagster.plugin.io_manager import IdempotentIOManager
from kfm_dagster.store.codecs import lazy_codec


@dataclass(frozen=True)
class Trial:
    engine: Engine
    _returned: dict[Slot, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, context: dg.AssetExecutionContext, io_manager_key: str) -> "Trial | None":
        """None unless the run is a test's, with another IO manager in the place of ours."""
        manager = getattr(context.resources, io_manager_key, None)
        if isinstance(manager, dg.InMemoryIOManager):
            is_test = internals.graph_of_location(context.op_execution_context) is None
        else:
            is_test = io_manager_key == "io_manager" and internals.is_materialize_call(context.job_def)
        if isinstance(manager, IdempotentIOManager) or not is_test:
            return None
        context.log.warning("This run has no kfm.IdempotentIOManager, so nothing is skipped or published.")
        return cls(_engine(context.run.run_id))

    def keeping(self, work: Work) -> Work:
        """The same work, whose body also leaves its values here."""

        def body(step: Step, inputs: Sequence[Input], recorded: Mapping[str, Any] | None) -> Produced:
            produced = work.body(step, inputs, recorded)
            for dataset, each in (produced.outputs or {work.slot.dataset: produced}).items():
                self._returned[Slot(dataset, work.partition)] = each.value
            return produced

        return replace(work, body=body, others=[replace(each, body=body) for each in work.others])

    def value(self, definition: Definition, result: Result) -> Any:
        """The very object that the body gave, unless that was masked, used up or removed."""
        value = self._returned.get(result.attempt.slot)
        # A body that yields may have changed the object since.
        function = definition.function
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            value = None
        gone = value is None or lazy_codec(value) or (isinstance(value, Path) and not value.exists())
        if (gone or definition.mask) and result.head and result.head.artifact:
            return self.engine.load(result.head.artifact)
        return value


def temporary_home() -> Path:
    """It is removed when the process ends."""
    return Path(mkdtemp(dir=_folder().name))


@cache
def _folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="kfm-test-", ignore_cleanup_errors=True)


@lru_cache(maxsize=1)
def _engine(_run_id: str) -> Engine:
    return Engine(home=temporary_home(), codecs=[_InMemory()], sinks=(), isolated=True)


class _InMemory:
    """A codec for what none of ours can store, since the test does not say how the project stores it."""

    __kfm_opaque__ = True
    name, suffix, version = "in_memory", ".id", "1"

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def accepts(self, value: Any) -> bool:
        from kfm_dagster.store.compare import is_storable

        return not is_storable(value)

    def write(self, value: Any, path: Path) -> None:
        self._values[name := uuid.uuid4().hex] = value
        path.write_text(name)

    def read(self, path: Path) -> Any:
        return self._values[path.read_text()]
