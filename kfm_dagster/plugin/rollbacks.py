"""A rollback as an operator asks for it, by command or by job."""

from dataclasses import dataclass

import dagster as dg

from kfm_dagster.engine.operators import rollback_plan
from kfm_dagster.engine.operators.decisions import Asked
from kfm_dagster.engine.operators.rollback import rollback
from kfm_dagster.engine.work import Definition
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.sensing.unreported import report_heads


@dataclass(frozen=True, slots=True)
class Moved:
    """`to` and `checksum` are None if the slot is left with no published version."""

    slot: Slot
    was: int
    to: int | None
    checksum: str | None

    def __str__(self) -> str:
        target = "no published version" if self.to is None else f"version {self.to}"
        return f"{self.slot}: from version {self.was} to {target}"


@dataclass(frozen=True, slots=True)
class RolledBack:
    """`left` have moved on since the run in question. `stale` were built from what is taken back."""

    dry_run: bool
    moved: list[Moved]
    left: list[Slot]
    stale: list[Slot]

    def lines(self) -> list[str]:
        found = [f"{'Would roll' if self.dry_run else 'Rolled'} back {each}." for each in self.moved]
        found += [f"{slot} has moved on since that run, and is left alone." for slot in self.left]
        if self.stale:
            names = ", ".join(map(str, self.stale))
            advice = "Add --downstream to take them back too" if self.dry_run else "Run kfm materialize"
            found.append(f"Built from what is taken back, and so left stale: {names}. {advice}.")
        return found


def roll_back(
    project: Project,
    instance: dg.DagsterInstance,
    asked: Asked,
    *,
    slot: Slot | None,
    to: int | None,
    run_id: str | None,
    downstream: bool,
    dry_run: bool,
) -> RolledBack:
    with project.engine.session() as session:
        if slot and not run_id:
            plan = rollback_plan.of_slot(session, slot, to)
        elif run_id and slot is None and to is None:
            plan = rollback_plan.of_run(session, run_id)
        else:
            raise UsageError("Name either a dataset, with a version to go to if you like, or a run.")
        if not plan.moves:
            raise Refused(f"All that run {run_id} published has been replaced since. Nothing was done.")
        whole = rollback_plan.with_downstream(session, plan)
    plan = whole if downstream else plan

    def definition(dataset: str) -> Definition:
        """A dataset that has left the definitions goes back with no gate, and not into public."""
        return project.definition(dataset) if dataset in project.keys else Definition(dataset=dataset)

    rollback(project.engine, plan, definition, asked, dry_run=dry_run)
    if not dry_run:
        report_heads(project, instance, list(plan.moves))
    moved = [
        Moved(each.slot, each.state.sequence, each.target.sequence if each.target else None, each.checksum)
        for each in plan.moves.values()
    ]
    return RolledBack(dry_run, moved, plan.left, [each for each in whole.moves if each not in plan.moves])
