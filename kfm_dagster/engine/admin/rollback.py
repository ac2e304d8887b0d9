"""Roll back: every head that a request reaches moves, or none does."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache

from kfm_dagster.engine.admin import rollback_plan
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.admin.rollback_plan import Move, Plan
from kfm_dagster.engine.commit import Change, commit, decision
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.evaluate import evaluate
from kfm_dagster.engine.inputs import origin_today
from kfm_dagster.engine.terms import Terms
from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.reader import Reader
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.model.labels import combined
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Operation, Outcome, Publication, Slot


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
    # Effects, which cannot go back.
    again: list[Slot]
    # Assets on other IO managers that read what is taken back, and all that is built from them.
    out_of_reach: list[str]
    # They go back with an input, and so lack what has come since from elsewhere.
    outdated: list[Slot]
    # Their `copy_to` resources follow only in a run.
    copied: list[Slot]

    def lines(self) -> list[str]:
        found = [f"{'Would roll' if self.dry_run else 'Rolled'} back {each}." for each in self.moved]
        found += [f"{slot} has moved on since that run, and is left alone." for slot in self.left]
        found += [f"{slot} returns nothing, and is left to run again: kfm materialize" for slot in self.again]
        if self.out_of_reach:
            names = ", ".join(self.out_of_reach)
            found.append(
                f"Stored elsewhere, or built from what is, and so left stale: {names}. Run kfm materialize."
            )
        if self.copied:
            found.append(
                f"The copies of {listed(self.copied)} keep what is taken back until you run kfm materialize."
            )
        if self.outdated:
            names = ", ".join(map(str, self.outdated))
            found.append(f"Taken back past other changes, and so left stale: {names}. Run kfm materialize.")
        if self.stale:
            names = ", ".join(map(str, self.stale))
            advice = "Add --downstream to take them back too" if self.dry_run else "Run kfm materialize"
            found.append(f"Built from what is taken back, and so left stale: {names}. {advice}.")
        return found


def rollback(
    engine: Engine,
    definitions: Callable[[str], Definition],
    asked: Asked,
    *,
    slot: Slot | None = None,
    to: int | None = None,
    run_id: str | None = None,
    downstream: bool = False,
    dry_run: bool = False,
    beyond: Callable[[Collection[str]], list[str]] = lambda _: [],
) -> RolledBack:
    """It waits for no slot's lock: the commit raises the fences, so that runs under way start again."""
    if bool(slot) == bool(run_id) or (run_id and to is not None):
        raise UsageError("Name either a dataset, with a version to go to if you like, or a run.")
    declared = cache(definitions)
    with engine.session() as session:
        named = (
            rollback_plan.of_slot(session, slot, to) if slot else rollback_plan.of_run(session, run_id or "")
        )
        if not (named.moves or named.again):
            raise Refused(f"All that run {run_id} published has been replaced since. Nothing was done.")
        whole = rollback_plan.with_downstream(session, named)
        left = () if downstream else whole.moves.keys() - named.moves.keys()
        if keeping := rollback_plan.incremental(session, left):
            raise Refused(
                f"What would be taken back has been merged into {listed(keeping)}, and no run would take "
                "it out again. Nothing was done. Add --downstream."
            )
        # Gates can be slow, so they run before any commit has to wait. Their verdicts are then known.
        changes = _changes(engine, session, whole if downstream else named, declared, asked, {})
        outdated = rollback_plan.outdated(session, whole) if downstream else []
        if not dry_run:
            with session.transaction(exclusive=True):
                _refuse_if_moved(session, named)
                whole = rollback_plan.with_downstream(session, named)
                changes = _changes(engine, session, whole if downstream else named, declared, asked, changes)
                commit(engine, session, list(changes.values()))
                for each in sorted((whole if downstream else named).again):
                    undone = replace(asked.to("invalidate"), target=named.first)
                    engine.append(session, each, slots.raise_fence(session, each)[1], undone)
                failpoints.reached("rollback.before_commit")
            failpoints.reached("rollback.committed")
            engine.dispatch(session, [*changes, *whole.again])
    moves = (whole.moves[each] for each in changes)
    moved = [
        Moved(each.slot, each.state.sequence, each.target.sequence if each.target else None, each.checksum)
        for each in moves
    ]
    again = (whole if downstream else named).again
    stale = [each for each in (*whole.moves, *whole.again) if each not in changes and each not in again]
    return RolledBack(
        dry_run,
        moved,
        named.left,
        stale,
        again,
        beyond({each.dataset for each in (*whole.moves, *whole.again)}),
        outdated,
        [each for each in changes if declared(each.dataset).copy_to],
    )


def _refuse_if_moved(session: Session, plan: Plan) -> None:
    """Whoever asked meant the versions that they saw."""
    latest = history.latest(session, plan.moves)
    for slot, move in plan.moves.items():
        if latest.get(slot) != move.state.latest:
            raise Refused(f"{slot} changed while the rollback was planned. Nothing was done; ask again.")


def _changes(
    engine: Engine,
    session: Session,
    plan: Plan,
    definitions: Callable[[str], Definition],
    asked: Asked,
    earlier: Mapping[Slot, Change],
) -> dict[Slot, Change]:
    changes: dict[Slot, Change] = {}
    heads: dict[Slot, Publication] = {}
    terms = cache(lambda dataset: Terms.read(engine, session, definitions(dataset)))
    for slot, move in plan.moves.items():
        changes[slot] = change = _change(terms(slot.dataset), move, heads, asked, earlier.get(slot))
        heads[slot] = change.publication(move.state)
    return changes


def _change(
    terms: Terms,
    move: Move,
    heads: Mapping[Slot, Publication],
    asked: Asked,
    earlier: Change | None,
) -> Change:
    engine, session, definition = terms.engine, terms.session, terms.definition
    slot, state, target = move.slot, move.state, move.target
    to = f"to version {target.sequence}" if target else "leaving no version"
    operation = history.operation(session, target.key) if target else None
    protection = combined([definition.protection, *([state.latest.protection] if state.latest else [])])
    reason = f"{asked.who} rolled it back, {to}: {asked.reason}"
    change = Change(
        slot=slot,
        event=replace(
            decision(asked.run, Outcome.ROLLED_BACK, reason, operation, protection), about=definition.about
        ),
        before=state,
        definition=definition,
        decisions=[
            replace(
                asked.to("rollback", move.revokes),
                target=move.behind,
                grounds=(move.bars,) if move.bars else (),
            )
        ],
    )
    if target is None or operation is None:
        return change
    _require(engine.store.intact(operation.artifact), move)
    _require_mask(definition, operation, move)
    # A looser label was declared for other bytes than these, so it needs an approval here.
    origin = origin_today(
        Reader(session, [slot]),
        definition,
        operation.recipe,
        at_least=[target.protection, state.marked(target.sequence)],
        instead_of=history.operation(session, state.latest.key) if state.latest else None,
        planned=heads,
    )
    revoked = tuple(each for each in (*state.revoked, move.revokes or "") if each != move.checksum)
    known = earlier.event.checks if earlier else ()
    today = evaluate(terms, replace(state, revoked=revoked, revoked_sets=()), operation, origin, known=known)
    if today.refusal is Outcome.REJECTED:
        raise Refused(
            f"{slot} cannot go back {to}, which fails today's gates: {today.failures}. Nothing was done."
        )
    # If it is held, the bad version must go all the same. The next run asks for the approval.
    protection = today.ruling.fallback if today.refusal else today.ruling.protection
    change = replace(change, event=replace(change.event, checks=today.checks, protection=protection))
    if today.refusal or not today.ruling.public:
        return change
    return replace(change, sha256=target.sha256 or engine.store.sha256(operation.artifact), areas=today.areas)


def _require(stored: bool, move: Move) -> None:
    if not stored and move.behind:
        raise Refused(
            f"{move.slot} would go back with {move.behind} to {move.checksum}, which was removed by kfm gc, "
            "or is missing or damaged. Nothing was done. Leave out --downstream, then run: kfm materialize"
        )
    if not stored:
        raise Refused(
            f"{move.slot} cannot go back to {move.checksum}, which is missing from the store or damaged. "
            f"Nothing was done. Choose another version with --to: {move.slot.command('history')}"
        )


def _require_mask(definition: Definition, operation: Operation, move: Move) -> None:
    used, wanted = operation.recipe.mask, definition.mask_settings
    if wanted and not (used and used.satisfies(wanted)):
        raise Refused(
            f"{move.slot} cannot go back to {move.checksum}, which shows more than today's mask allows."
        )
