"""The revisions of its source that an incremental body has yet to be given."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from kfm_dagster.engine import previous, unseen
from kfm_dagster.ledger import history, revisions, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import NoSource
from kfm_dagster.model.keys import revision_id
from kfm_dagster.model.records import Operation, Revision, Slot
from kfm_dagster.model.snapshots import joined, parts
from kfm_dagster.sources.base import SourceKind
from kfm_dagster.sources.files import Files
from kfm_dagster.sources.named import AnySource, parts_of
from kfm_dagster.sources.order import natural, shape


def at_next(
    session: Session,
    outputs: Collection[Slot],
    source: AnySource,
    latest: Revision,
    *,
    given: Sequence[Revision] = (),
    from_first: bool = False,
    feeds: bool = False,
) -> Revision:
    """Each part of the source at the first revision that the body has not had.

    `given` are those that this step has given it. With no head, it starts at the first one if `from_first`.
    A body that `feeds` an incremental one takes turns as that does. A rejected revision has another turn.
    """
    heads = history.head_operations(session, outputs).values()
    if not (feeds or (any(map(previous.is_used_by, heads)) if heads else from_first)):
        return latest
    made = [*heads, *(each for slot in outputs for each in _turned_down(session, slot))]
    had = [part for each in (*given, *(one.recipe.source for one in made)) for part in parts(each)]
    refused = filter(None, (unseen.rejected(session, slot) for slot in outputs))
    tried = [part for each in refused for part in parts(each.recipe.source)]
    on_record = [each.revision for each in revisions.of_slot(session, latest.slot) if not each.withdrawn]
    return joined(
        {
            name: part
            if isinstance(kind, Files)
            else _first(kind, part, _of(name, had), _of(name, tried), on_record)
            for (name, kind), part in zip(parts_of(source).items(), parts(latest), strict=True)
        }
    )


def named(found: Revision, latest: Revision) -> str:
    """What a step is given first, and how to pass that over."""
    part = next(each for each, last in zip(parts(found), parts(latest), strict=True) if each != last)
    return (
        f"It has yet to add revision {part.revision} of its source, which comes before the latest. If that "
        f"can never be added, take it off the record: kfm events withdraw {revision_id(part)} --reason REASON"
    )


def _turned_down(session: Session, slot: Slot) -> Iterator[Operation]:
    """Results that were rolled back. Their revisions have had their turn."""
    state = slots.state(session, slot)
    for each in history.of_slot(session, slot) if state.revoked else ():
        if each.artifact and each.artifact.checksum in state.revoked:
            yield from filter(None, [history.operation(session, each.key)])


def _of(name: str, found: Sequence[Revision]) -> list[Revision]:
    return [each for each in found if each.name == name]


def _first(
    kind: SourceKind,
    latest: Revision,
    had: Sequence[Revision],
    tried: Sequence[Revision],
    on_record: Sequence[Revision],
) -> Revision:
    form, last = shape(latest.revision), natural(latest.revision)
    floor = max((natural(each.revision) for each in had if shape(each.revision) == form), default=None)
    between = [
        each
        for each in on_record
        if (order := natural(each.revision)) < last and (floor is None or floor < order)
        if shape(each.revision) == form
        if all(natural(one.revision) <= order for one in tried if shape(one.revision) == form)
    ]
    between.sort(key=lambda each: natural(each.revision))
    for _, alike in groupby(between, key=lambda each: each.revision):
        found = list(alike)
        # They may all belong to another part of the source.
        with suppress(NoSource):
            return kind.choose(latest.slot, found, {each.uri for each in found})
    return latest
