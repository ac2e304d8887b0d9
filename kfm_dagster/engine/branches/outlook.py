"""Which of a branch's results production will reuse, and why it will not reuse the others."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from kfm_dagster.engine.branches.staging import Handed
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.plan import Action, Block, Plan
from kfm_dagster.engine.reads import Reads, unwatched
from kfm_dagster.ledger.reader import Reader
from kfm_dagster.model.changes import changes
from kfm_dagster.model.errors import KfmError, Outage, describe
from kfm_dagster.model.names import counted, listed
from kfm_dagster.model.records import Operation, Slot

_MOST_LINES = 40


@dataclass(frozen=True, slots=True, kw_only=True)
class Prospect:
    """One result. It is `staged` if this call staged it, and `reuse` is true if it spares a body."""

    dataset: str
    partition: str | None
    key: str
    checksum: str
    staged: bool
    reuse: bool
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Outlook:
    """With `other_code`, the definitions that were asked are not those that the branch ran."""

    branch: str
    results: list[Prospect]
    other_code: bool

    def lines(self) -> list[str]:
        if not self.results:
            return [f"The branch {self.branch} has computed nothing, so nothing was staged."]
        staged, reused = (sum(getattr(each, name) for each in self.results) for name in ("staged", "reuse"))
        found = [
            f"Staged {counted(staged, 'new result')} from the branch {self.branch}. No head has moved.",
            f"With these definitions, production will reuse {reused:,} of {len(self.results):,}.",
        ]
        groups: dict[tuple[bool, str, tuple[str, ...]], list[Slot]] = {}
        for each in (each for each in self.results if each.reasons):
            slot = Slot(each.dataset, each.partition or "")
            groups.setdefault((each.reuse, each.dataset, each.reasons), []).append(slot)
        found += [
            f"{'Waits' if reuse else 'Not reused'}: {listed(some, 3)}. {' '.join(reasons)}"
            for (reuse, _, reasons), some in list(groups.items())[:_MOST_LINES]
        ]
        if len(groups) > _MOST_LINES:
            found.append(f"There are {len(groups) - _MOST_LINES:,} more reasons, which --json lists.")
        if self.other_code:
            found.append("This code is not the branch's. Once that is deployed here, check with: kfm plan")
        elif reused:
            found.append("To publish: kfm materialize")
        return found


def outlook(
    engine: Engine,
    name: str,
    handed: Sequence[Handed],
    plan_of: Callable[[Collection[str]], Iterable[Plan]],
    definitions: Mapping[str, Definition],
) -> Outlook:
    """`plan_of` plans some of production's datasets."""
    datasets = {each.operation.recipe.slot.dataset for each in handed} & definitions.keys()
    plans = plan_of(datasets) if datasets else ()
    planned = {each.slot: each for each in plans if each.action is not Action.ORPHAN}
    found, other_code = [], False
    with engine.session() as session, ExitStack() as resources:
        latest = Reader(session, planned).latest
        for each in sorted(handed, key=lambda each: each.operation.recipe.slot):
            made, slot = each.operation, each.operation.recipe.slot
            plan, definition = planned.get(slot), definitions.get(slot.dataset)
            other_code |= definition is None or definition.stable_code != made.stable_code
            if each.left_out:
                reuse, reasons = False, [each.left_out]
            elif plan is None or definition is None:
                reuse, reasons = (
                    False,
                    [f"These definitions have no such {'partition' if definition else 'dataset'}."],
                )
            elif plan.operation and plan.operation.key == made.key:
                reuse = not plan.runs_body and plan.blocked_by not in (Block.ROLLBACK, Block.PURGE)
                reasons = list(plan.reasons[-1:]) if plan.blocked_by or not reuse else []
            else:
                reads = Reads(
                    engine=engine,
                    definition=definition,
                    latest=latest,
                    resources=resources,
                    config=plan.config,
                )
                reuse, reasons = False, _why_not(reads, made, plan)
            found.append(
                Prospect(
                    dataset=slot.dataset,
                    partition=slot.partition or None,
                    key=made.key,
                    checksum=made.artifact.checksum,
                    staged=each.new,
                    reuse=reuse,
                    reasons=tuple(reasons),
                )
            )
    return Outlook(branch=name, results=found, other_code=other_code)


def _why_not(reads: Reads, made: Operation, plan: Plan) -> list[str]:
    if plan.recipe is None:
        return list(plan.reasons)
    try:
        comparison = reads.compare(made, plan.recipe)
    except Outage:
        raise
    except KfmError as error:
        return [describe(error)]
    causes = [
        *changes(made, plan.recipe, reads.definition.code_parts),
        *reads.in_words(made, comparison.changed),
    ]
    if comparison.doubts:
        return [f"{unwatched(comparison.doubts)}, so every step runs it."]
    if reads.lasts_until_next_body(made):
        return ["It may stand for work that is done elsewhere. If it only reads, add read_only=True."]
    if not causes:
        return list(plan.reasons)
    found = [f"From the branch to production, {listed(list(dict.fromkeys(causes)))}."]
    if plan.action is Action.MAYBE and plan.after:
        found.append("It is reused after all if its inputs come out as they did on the branch.")
    return found
