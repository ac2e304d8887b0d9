"""What a step can see of a slot without reading its source. Sensors compare it with what they see."""

from collections.abc import Sequence

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.work import Definition
from kfm_dagster.model.records import Input, Revision
from kfm_dagster.model.state import SlotState


def trigger(
    engine: Engine, definition: Definition, state: SlotState, chosen: Revision | None, inputs: Sequence[Input]
) -> str | None:
    return None
