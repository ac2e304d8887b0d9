"""Whether what is published may be promoted to production."""

from collections.abc import Iterator, Sequence

from kfm_dagster.engine import promotion_checks as checks
from kfm_dagster.engine.admin.approvals import check_head
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.engine.plan import Action, Plan
from kfm_dagster.engine.promotion_checks import Cause
from kfm_dagster.model.errors import KfmError
from kfm_dagster.model.journal import CONTROLS, Run


def causes(
    engine: Engine,
    planned: Sequence[tuple[Definition, Sequence[Plan]]],
    only: str | None,
    *,
    require_telemetry: bool = False,
) -> list[Cause]:
    """All that blocks promotion. `only` is the dataset that was asked for, if one was."""
    with engine.session() as session:
        found = list(checks.stopped(engine, session, [definition for definition, _ in planned]))
    # A job that looks at the wrong ledger must not pass.
    if not any(plan.state.head for _, plans in planned for plan in plans):
        found.append(Cause("unpublished", f"{only or 'The ledger'} has no published version.", only))
    for fault in verify(engine, dataset=only):
        message = f"{fault.problem} To repair it: {fault.repair}"
        found.append(Cause.at(fault.slot or CONTROLS, "lineage", message))
    for definition, plans in planned:
        found += (cause for plan in plans for cause in _of_slot(engine, definition, plan))
    return found + (checks.telemetry() if require_telemetry else [])


def _of_slot(engine: Engine, definition: Definition, plan: Plan) -> Iterator[Cause]:
    slot, state = plan.slot, plan.state
    yield from checks.refused_result(slot, state)
    if state.head is None or (plan.action is Action.CURRENT and not plan.after):
        return
    try:
        yield from checks.refused_head(slot, state, check_head(engine, definition, slot, Run()))
    except KfmError as error:
        yield checks.unchecked(slot, error)
