"""Mask a body's values, and turn them into bytes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from kfm_dagster.engine.outputs import Output
from kfm_dagster.engine.plan import Plan
from kfm_dagster.engine.work import Produced
from kfm_dagster.model.errors import MaskRefused, NotStorable
from kfm_dagster.telemetry import tracing

_running: ContextVar[Mapping[str, Output]] = ContextVar("outputs")


def encode(outputs: Sequence[Output], produced: Produced) -> Produced:
    """The result with each value `staged`.

    Call it while the body is still watched: a lazy value, or a user's codec, does its reading only now.
    """
    if (given := produced.outputs) is None:
        return _staged(outputs[0], produced)
    named = {each.plan.slot.dataset: each for each in outputs}
    return replace(
        produced, outputs={name: _staged(named[name], given[name]) for name in named if name in given}
    )


@contextmanager
def at_once(outputs: Sequence[Output]) -> Iterator[None]:
    """Inside this, a body's adapter can `seal` a value before the body goes on."""
    token = _running.set({each.plan.slot.dataset: each for each in outputs})
    try:
        yield
    finally:
        _running.reset(token)


def seal(dataset: str, value: Any) -> Produced:
    """The value as it is now. A body that has yielded it may go on to change it, or its file."""
    output = _running.get().get(dataset)
    return _staged(output, Produced(value=value)) if output else Produced(value=value)


def _staged(output: Output, produced: Produced) -> Produced:
    if produced.staged:
        return produced
    writer, mask = output.writer, output.work.definition.mask
    value, metadata = produced.value, dict(produced.metadata)
    with tracing.span("kfm.encode"):
        try:
            if mask:
                value, metadata["kfm/mask"] = mask.apply(value)
            staged = writer.cleanup.enter_context(writer.engine.store.stage(value, _known(output.plan)))
        except (MaskRefused, NotStorable) as error:
            raise type(error)(f"{output.plan.slot} was not published. {error}") from None
    return replace(produced, metadata=metadata, staged=staged)


def _known(plan: Plan) -> set[str]:
    """The checksums under which the slot may know this value, in a form that is no longer chosen."""
    state = plan.state
    operations = (plan.head, plan.operation, state.waiting.operation if state.waiting else None)
    stored = {
        each.artifact.checksum for each in operations if each and each.artifact.codec in ("tagged", "pickle")
    }
    purged = {each.subject for each in state.standing if each.action == "purge" and each.subject}
    return {*stored, *state.revoked, *purged}
