"""Mask a body's value, and turn it into bytes."""

from dataclasses import dataclass
from typing import Any

from kfm_dagster.engine.plan import Plan
from kfm_dagster.engine.work import Definition
from kfm_dagster.engine.writer import Writer
from kfm_dagster.model.errors import MaskRefused, NotStorable
from kfm_dagster.store.staged import Staged
from kfm_dagster.telemetry import tracing


@dataclass(frozen=True, slots=True)
class Encoded:
    """`metadata` is what the mask has to say."""

    staged: Staged
    metadata: dict[str, Any]


def encode(writer: Writer, definition: Definition, plan: Plan, value: Any) -> Encoded:
    """Call it while the body is still watched: a lazy value, or a user's codec, does its reading only now."""
    metadata = {}
    with tracing.span("kfm.encode"):
        try:
            if definition.mask:
                value, metadata["kfm/mask"] = definition.mask.apply(value)
            staged = writer.cleanup.enter_context(writer.engine.store.stage(value, _known(plan)))
        except (MaskRefused, NotStorable) as error:
            raise type(error)(f"{plan.slot} was not published. {error}") from None
    return Encoded(staged, metadata)


def _known(plan: Plan) -> set[str]:
    """The checksums under which the slot may know this value, in a form that is no longer chosen."""
    state = plan.state
    operations = (plan.head, plan.operation, state.waiting.operation if state.waiting else None)
    stored = {
        each.artifact.checksum for each in operations if each and each.artifact.codec in ("tagged", "pickle")
    }
    purged = {each.subject for each in state.standing if each.action == "purge" and each.subject}
    return {*stored, *state.revoked, *purged}
