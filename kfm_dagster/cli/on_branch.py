"""What the commands do differently on a branch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from kfm_dagster.engine.branches import blocks
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.plan import Block, Plan
from kfm_dagster.model.commands import FOR_PRODUCTION
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Outcome, Slot

if TYPE_CHECKING:
    import dagster as dg

    from kfm_dagster.cli.slot_runs import Ending
    from kfm_dagster.plugin.project import Project


def check_command(engine: Engine, context: click.Context) -> None:
    """Call it once the definitions have given their engine."""
    root = context.find_root()
    if (named := root.params.get("branch")) not in (None, engine.branch):
        stated = f"the branch {engine.branch}" if engine.branch else "no branch"
        raise UsageError(f"--branch names {named}, but the definitions' manager insists on {stated}.")
    if root.invoked_subcommand in FOR_PRODUCTION:
        engine.require_production(f"`{root.invoked_subcommand}`")


def not_launched(
    project: "Project", key: "dg.AssetKey", plans: Sequence[Plan], *, named: bool
) -> dict[Slot, "Ending"]:
    """The endings of an asset's slots that are blocked on the branch.

    Unless it was asked for, one fails the command only if the change reaches it and others are built on it.
    """
    from kfm_dagster.cli.slot_runs import SKIPPED, Ending

    graph, branch, found = project.graph, project.engine.branch, {}
    outputs = graph.inseparable(key)
    is_read = any(not graph.parents(each).isdisjoint(outputs) for each in graph.materializable())
    for plan in plans:
        if plan.blocked_by is Block.BRANCH or not graph.is_decorated(key):
            reason = plan.reasons[-1] if plan.blocked_by is Block.BRANCH else blocks.plain(branch)
            ok = not named and (plan.stands_in or not is_read)
            for slot in (Slot(graph.dataset(each), plan.slot.partition) for each in outputs):
                found[slot] = Ending(
                    dataset=slot.dataset,
                    partition=slot.partition,
                    outcome=SKIPPED if ok and plan.stands_in else Outcome.BLOCKED,
                    reason=f"{reason} Production's version stands in." if ok and plan.stands_in else reason,
                    ok=ok,
                )
    return found
