"""What an earlier push made on a branch is no batch: production will never merge it."""

from collections.abc import Collection

from kfm_dagster.engine import previous
from kfm_dagster.engine.admin.erasure import Bytes
from kfm_dagster.engine.branches import consequences, own
from kfm_dagster.engine.branches.engine import BranchEngine
from kfm_dagster.engine.branches.inherit import Inheritance
from kfm_dagster.engine.branches.results import with_ancestors
from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.records import Operation, Slot


def take_back(engine: Engine, outputs: Collection[Slot]) -> None:
    """Call it before an incremental body runs. A head that has merged a draft gives way to production's."""
    if not isinstance(engine, BranchEngine):
        return
    with engine.session() as session:
        if not _with_drafts(session, outputs):
            return
        with session.transaction(exclusive=True), engine.production_session() as production:
            inheritance, reason = Inheritance(engine, session, production), "The branch's code has changed."
            consequences.take_back(engine, session, inheritance, _with_drafts(session, outputs), reason)


def catch_up(engine: Engine, outputs: Collection[Slot]) -> None:
    """Call it before a body that feeds an incremental one. The batches that production has had since the
    branch's head was made get no second turn, so that head gives way to production's.
    """
    if not isinstance(engine, BranchEngine):
        return
    with engine.session() as session:
        with engine.production_session() as production:
            if not _overtaken(session, production, outputs):
                return
        with session.transaction(exclusive=True), engine.production_session() as production:
            inheritance = Inheritance(engine, session, production)
            for slot in filter(inheritance.has_own_head, _overtaken(session, production, outputs)):
                inheritance.give_way(slot, "Production has taken later batches.")


def _overtaken(session: Session, production: Session, outputs: Collection[Slot]) -> list[Slot]:
    ours, theirs = history.latest(session, outputs), history.latest(production, outputs)
    return [
        slot
        for slot in sorted(ours.keys() & theirs.keys())
        if ours[slot].key != theirs[slot].key and ours[slot].at < theirs[slot].at
    ]


def _with_drafts(session: Session, outputs: Collection[Slot]) -> Bytes:
    """The drafts among the outputs' inputs, and the outputs' own results if they have merged one."""
    found: dict[Slot, set[str]] = {}
    for slot, head in history.head_operations(session, outputs).items():
        if not previous.is_used_by(head):
            continue
        read = {each.slot for each in head.recipe.inputs if each.argument and each.artifact}
        drafts = {each: some for each in read if (some := _drafts(session, each))}
        ours = own.results_of(session, slot) if drafts else []
        if any(each.version in drafts.get(each.slot, ()) for one in ours for each in one.recipe.inputs):
            found[slot] = {each.artifact.checksum for each in ours}
        found |= drafts
    return found


def _drafts(session: Session, slot: Slot) -> set[str]:
    """The checksums of its own results that came from code or config that its head has not."""
    state = slots.state(session, slot)
    earlier = [
        each
        for each in own.results_of(session, slot)
        if each.artifact.checksum not in state.revoked and not each.artifact.same_content(state.artifact)
    ]
    if not (earlier and (head := history.head_operations(session, [slot]).get(slot))):
        return set()
    now = _made_by(session, head)
    return {each.artifact.checksum for each in earlier if not _made_by(session, each) <= now}


def _made_by(session: Session, operation: Operation) -> set[object]:
    recipes = (each.recipe for each in with_ancestors(session, {operation.key: operation}).values())
    return {(each.slot.dataset, each.code_version, *sorted(each.config.items())) for each in recipes}
