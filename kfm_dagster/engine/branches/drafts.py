"""What an earlier push made on a branch is no batch: production will never merge it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial

from kfm_dagster.engine import previous
from kfm_dagster.engine.admin.erasure import Bytes
from kfm_dagster.engine.branches import batches, consequences, own
from kfm_dagster.engine.branches.engine import BranchEngine
from kfm_dagster.engine.branches.inherit import Inheritance
from kfm_dagster.engine.branches.results import with_ancestors
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.reads import Reads
from kfm_dagster.engine.work import Work
from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import keys
from kfm_dagster.model.errors import KfmError
from kfm_dagster.model.reads import OF_CODE, Kind
from kfm_dagster.model.records import Operation, Slot

_PUSHED = "The branch's code has changed."


def prepare(engine: Engine, works: Sequence[Work]) -> None:
    """Call it before the works' bodies run."""
    if not isinstance(engine, BranchEngine):
        return
    outputs = {each.slot: each for work in works for each in work.outputs}
    feeds = any(each.definition.feeds for each in works[0].outputs)
    in_turn = feeds or works[0].definition.is_incremental
    with engine.session() as session:
        if feeds:
            _catch_up(engine, session, outputs)
        if _from_other_code(engine, session, outputs, in_turn):
            with _deciding(engine, session) as inheritance:
                changed = _from_other_code(engine, session, outputs, in_turn)
                batches.start_again(session, inheritance, changed, _PUSHED)
        if _with_drafts(session, outputs, in_turn):
            with _deciding(engine, session) as inheritance:
                doomed = _with_drafts(session, outputs, in_turn)
                consequences.take_back(engine, session, inheritance, doomed, _PUSHED)


@contextmanager
def _deciding(engine: BranchEngine, session: Session) -> Iterator[Inheritance]:
    with session.transaction(exclusive=True), engine.production_session() as production:
        yield Inheritance(engine, session, production)


def _from_other_code(
    engine: Engine, session: Session, outputs: Mapping[Slot, Work], in_turn: bool
) -> list[Slot]:
    """The slots that take batches in turn, and whose own heads an earlier push made."""
    heads = history.head_operations(session, outputs)
    return [
        slot
        for slot, head in heads.items()
        if in_turn or previous.is_used_by(head)
        if own.lead(session, slot) and _has_changed(engine, session, outputs[slot], head)
    ]


def _has_changed(engine: Engine, session: Session, work: Work, head: Operation) -> bool:
    """Whether its code, or any config or read that brings no batch, differs from the head's."""
    definition, then = replace(work.definition, probes={}), head.recipe
    if definition.code_version != then.code_version:
        return True
    # With no source and no inputs, its config and reads are its batches.
    fed, feed, config = bool(then.source or then.inputs), definition.feed, keys.config_digests(work.config)
    fields = (each for each in {*config, *then.config} if not feed.by_field(each))
    if fed and any(config.get(each) != then.config.get(each) for each in fields):
        return True
    # The step itself reports a read that cannot be made.
    with ExitStack() as resources, suppress(KfmError):
        latest = partial(history.latest, session)
        reads = Reads(
            engine=engine, definition=definition, latest=latest, resources=resources, tags=work.tags
        )
        return any(
            now.kind in OF_CODE or (fed and now.kind is not Kind.HEAD and not feed.by_read(now))
            for _, now in reads.compare(head, then).changed
        )
    return False


def _catch_up(engine: BranchEngine, session: Session, outputs: Collection[Slot]) -> None:
    """The batches that production has had since the branch's head was made get no second turn, so that head
    gives way to production's.
    """
    with engine.production_session() as production:
        if not _overtaken(session, production, outputs):
            return
    with _deciding(engine, session) as inheritance:
        behind = list(filter(inheritance.has_own_head, _overtaken(session, inheritance.production, outputs)))
        batches.start_again(session, inheritance, behind, "Production has taken later batches.")


def _overtaken(session: Session, production: Session, outputs: Collection[Slot]) -> list[Slot]:
    ours, theirs = history.latest(session, outputs), history.latest(production, outputs)
    return [
        slot
        for slot in sorted(ours.keys() & theirs.keys())
        if ours[slot].key != theirs[slot].key and ours[slot].at < theirs[slot].at
    ]


def _with_drafts(session: Session, outputs: Mapping[Slot, Work], in_turn: bool) -> Bytes:
    """The drafts among the outputs' inputs, and the outputs' own results if they have merged one."""
    found: dict[Slot, set[str]] = {}
    heads = history.head_operations(session, outputs)
    for slot, work in outputs.items():
        if (head := heads.get(slot)) and previous.is_used_by(head):
            read = {each.slot for each in head.recipe.inputs if each.argument and each.artifact}
        elif in_turn and not head:
            read = _inputs(work)
        else:
            continue
        drafts = {each: some for each in read if (some := _drafts(session, each))}
        ours = own.results_of(session, slot) if drafts else []
        if any(each.version in drafts.get(each.slot, ()) for one in ours for each in one.recipe.inputs):
            found[slot] = {each.artifact.checksum for each in ours}
        found |= drafts
    return found


def _inputs(work: Work) -> set[Slot]:
    # The step meets the same trouble, and reports it.
    with suppress(Exception):
        return {each.slot for each in work.upstreams() if each.argument and each.in_ledger}
    return set()


def _drafts(session: Session, slot: Slot) -> set[str]:
    """The checksums of its own results that came from code or config of the branch's that its head has not.

    They date from before the slot fed an incremental one, since it would otherwise have started again.
    """
    state = slots.state(session, slot)
    ours = cache(lambda slot: {each.key for each in own.lead(session, slot)})
    earlier = [
        each
        for each in own.results_of(session, slot)
        if each.key in ours(slot)
        if each.artifact.checksum not in state.revoked and not each.artifact.same_content(state.artifact)
    ]
    if not (earlier and (head := history.head_operations(session, [slot]).get(slot))):
        return set()
    now = set(map(_code, _behind(session, head)))
    return {
        each.artifact.checksum
        for each in earlier
        if any(_code(one) not in now and one.key in ours(one.recipe.slot) for one in _behind(session, each))
    }


def _behind(session: Session, operation: Operation) -> Collection[Operation]:
    return with_ancestors(session, {operation.key: operation}).values()


def _code(operation: Operation) -> object:
    recipe = operation.recipe
    return recipe.slot.dataset, recipe.code_version, *sorted(recipe.config.items())
