"""In a range, one slot's commit also journals that the next one's body begins, which saves a transaction.

No more is put together than that. Each result is committed before the next body runs, so a body reads all
that came before it, a kill repeats one body at most, a decision waits for one commit, and two locks are held.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from kfm_dagster.engine.budgets import binding_budget
from kfm_dagster.engine.execute import begin
from kfm_dagster.engine.outputs import Output
from kfm_dagster.engine.work import Work
from kfm_dagster.engine.writer import Writer, writer_for
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import Frozen, LockLost, Refused
from kfm_dagster.model.records import Operation, Slot
from kfm_dagster.model.snapshots import parts
from kfm_dagster.model.state import SlotState

# A result that took longer than this many seconds does not wait for the next slot's plan.
QUICK = 0.25

Planning = Callable[[Writer, SlotState, Work], Output]


@dataclass(frozen=True, slots=True)
class Begun:
    """A slot that is locked and planned, with its body's beginning on record. `held` releases it."""

    output: Output
    held: ExitStack

    @contextmanager
    def resumed(self) -> Iterator[Writer]:
        with self.held:
            yield self.output.writer


class Ahead:
    """What a step has done for the slot after the present one."""

    def __init__(self) -> None:
        self._next: tuple[Work, Planning] | None = None
        self._begun: Begun | None = None
        # The slots that a plan has relabelled, where that plan was then dropped.
        self.tightened: set[Slot] = set()

    def expect(self, work: Work | None, plan: Planning) -> None:
        """Name the work that comes after the present one, and how to plan it once it is locked."""
        self._next = (work, plan) if work else None

    def take(self, work: Work) -> Begun | None:
        if self._begun and self._begun.output.work.slot != work.slot:
            self.close()
        begun, self._begun = self._begun, None
        return begun

    def close(self) -> None:
        begun, self._begun = self._begun, None
        if begun:
            begun.held.close()

    @contextmanager
    def along_with(self, output: Output, operation: Operation) -> Iterator[Callable[[], None]]:
        """Surrounds the output's commit. It yields what that must call last, inside its transaction."""
        with ExitStack() as held:
            following, began = None, list[Output]()
            if self._next and _may_wait(output, operation, self._next[0]):
                # The next slot's own attempt meets the same trouble, and reports it.
                with suppress(Exception):
                    following = self._prepared(output.writer, *self._next, held)

            def also() -> None:
                if following:
                    with suppress(Frozen, Refused, LockLost):
                        begin(following)
                        began.append(replace(following, begun=True))
                    failpoints.reached("batch.before_commit")

            yield also
            if began:
                self._begun = Begun(began[0], held.pop_all())
                failpoints.reached("batch.committed")

    def _prepared(self, before: Writer, work: Work, planning: Planning, held: ExitStack) -> Output | None:
        """The slot before is not yet published, so only a plan that cannot rest on that is kept."""
        dataset = work.slot.dataset
        if any(each.slot.dataset == dataset for each in work.upstreams()):
            return None
        writer = held.enter_context(writer_for(before.engine, work, before.session))
        # Waiting with a lock in hand could deadlock.
        writer.cleanup.enter_context(writer.session.locked([str(work.slot)], 0))
        output = planning(*writer.fenced(), work)
        plan = output.plan
        if plan.tightens:
            self.tightened.add(work.slot)
        reads = (each.recipe.all_inputs for each in (plan, plan.head) if each and each.recipe)
        if any(each.slot.dataset == dataset for inputs in reads for each in inputs):
            return None
        return output if plan.runs_body and not (plan.blocked_by or plan.operation) else None


def _may_wait(output: Output, operation: Operation, following: Work) -> bool:
    """Whether the result was quick and safe to make again, and the next slot can be planned before it."""
    writer, work, recipe = output.writer, output.work, operation.recipe
    definition = work.definition
    return (
        output.plan.runs_body
        and writer.seconds < QUICK
        and bool(operation.repeatable)
        and not operation.effect
        # Whoever changes several slots takes their rows in this order.
        and work.slot < following.slot
        and not (work.others or work.force or definition.locks or definition.probes or definition.paths)
        and not (definition.fetch or definition.copy_to or definition.on_publish)
        and all("://" not in each.uri for each in parts(recipe.source))
        and all(each.slot.dataset != work.slot.dataset for each in recipe.all_inputs)
        and not output.plan.protection(definition).sovereignty
        and binding_budget(writer.engine, writer.session, definition) is None
    )
