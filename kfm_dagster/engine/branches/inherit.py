"""Copy production's new journal entries into a branch's journal, where the whole engine can read them.

A slot follows production while both have the same head. Once it has a head of its own, it only learns
production's results and decisions.
"""

import heapq
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime

from kfm_dagster.engine import previous
from kfm_dagster.engine.branches import own
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.writer import close_interrupted
from kfm_dagster.ledger import following, history, journal, slots
from kfm_dagster.ledger.following import Cursor
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.journal import (
    CONTROLS,
    Began,
    Copied,
    Decided,
    Declared,
    Entry,
    Event,
    Protected,
    Received,
    Run,
    Sealed,
    Settled,
    Staged,
)
from kfm_dagster.model.labels import Label, Protection, combined
from kfm_dagster.model.records import About, Input, Operation, Outcome, Publication, Slot
from kfm_dagster.model.state import SlotState

# A fix is tried on a branch just when production is frozen.
_NOT_INHERITED = ("freeze", "unfreeze", "override")
_OPEN = Protection(Label.PUBLIC)


class Rewound(Exception):
    """Production's journal no longer has an entry that the branch has followed."""


@dataclass(slots=True)
class News:
    """What production has decided since the branch last looked. `protected` are versions of production's."""

    purged: set[str] = field(default_factory=set)
    rolled_back: dict[Slot, set[str]] = field(default_factory=dict)
    takedowns: list[Decided] = field(default_factory=list)
    protected: list[tuple[Publication, Protection]] = field(default_factory=list)
    # The incremental slots that have a new head.
    merged: set[Slot] = field(default_factory=set)
    # Whether any rule or envelope came.
    declared: bool = False


class Inheritance:
    """Use it inside an exclusive transaction of the branch's, with a snapshot of `production`."""

    def __init__(self, engine: Engine, session: Session, production: Session) -> None:
        self._engine, self._session, self.production = engine, session, production
        self._cursors = following.cursors(session)
        self.touched = set(following.touched(session, self._cursors))
        self._renumbered = following.renumbered(session, self._cursors)
        self._states: dict[Slot, SlotState] = {}
        self._unfenced: set[Slot] = set()
        self._began: dict[Slot, Began] = {}
        self._news = News()

    def run(self) -> News:
        tips = following.tips(self.production)
        for slot, cursor in self._cursors.items():
            position, digest = tips.get(slot, (0, ""))
            if position < cursor.position or (position == cursor.position and digest != cursor.hash):
                raise Rewound
        moved = {slot: at for slot, (last, _) in tips.items() if last > (at := self._cursor(slot).position)}
        for sealed in self._in_order(moved):
            entry, cursor = sealed.entry, self._cursor(sealed.entry.slot)
            if entry.previous != cursor.hash:
                raise Rewound
            self._cursors[entry.slot] = replace(cursor, position=entry.position, hash=sealed.hash)
            self._take(entry)
        for slot in (
            slot for slot, began in self._began.items() if began.effect and not self.has_own_head(slot)
        ):
            # What the effect has written is in doubt until its ending comes.
            reason = "Its body is running in production."
            self._write(
                slot,
                Decided(action="invalidate", who="production", reason=reason, at=clock.now(), target=slot),
            )
        following.copy_revisions(self.production, self._session, moved)
        following.advance(self._session, {slot: self._cursor(slot) for slot in moved})
        self._states.clear()
        return self._news

    def has_own_head(self, slot: Slot) -> bool:
        latest = self._state(slot).latest
        return latest is not None and latest.key != self._cursor(slot).key

    def give_way(self, slot: Slot, reason: str) -> None:
        """Drop the slot's own head, so that it has production's and follows it again."""
        theirs = slots.state(self.production, slot)
        self._move(slot, theirs.latest, theirs, reason)

    def rejoin(self, slot: Slot, reason: str) -> None:
        """Give way, so that a reader in turn gets the versions that production has had, and none of ours."""
        ours, theirs = history.of_slot(self._session, slot), slots.state(self.production, slot)
        shared = ours[: len(ours) - len(own.lead(self._session, slot))]
        versions = [each for each in history.of_slot(self.production, slot) if each.artifact]
        places = {each.key: at for at, each in enumerate(versions)}
        last = places.get(shared[-1].key) if shared else None
        if last is None:
            self._move(slot, None, theirs, reason)
        for each in versions[last:]:
            assert each.artifact
            checksum = each.artifact.checksum
            is_gone = checksum in theirs.revoked or theirs.decisions("purge", checksum) or each.rejected
            if each.sequence != theirs.sequence and not is_gone:
                self._move(slot, each, theirs, reason)
        if theirs.artifact or last is not None:
            self._move(slot, theirs.latest, theirs, reason)

    def _move(self, slot: Slot, version: Publication | None, theirs: SlotState, reason: str) -> None:
        self._states.pop(slot, None)
        ours = self._state(slot).latest
        assert ours
        latest = version or replace(ours, key=None, artifact=None, public=False, sha256=None)
        protection = combined([latest.protection, theirs.marked((version or theirs).sequence)])
        event = Settled(
            attempt=str(uuid.uuid4()),
            run=Run(),
            outcome=Outcome.ROLLED_BACK,
            reason=reason,
            key=latest.key,
            protection=protection,
            operation=history.operation(self.production, latest.key),
            publication=replace(latest, at=clock.now(), outcome=Outcome.ROLLED_BACK, protection=protection),
            checks=theirs.checks if latest.artifact else (),
            about=theirs.about or About(),
        )
        self._interrupt(slot)
        self._write(slot, self._as_ours(slot, event))
        following.advance(self._session, {slot: self._cursor(slot)})

    def _in_order(self, moved: Mapping[Slot, int]) -> Iterator[Sealed]:
        """Versions that get other numbers come first, so that their readers can be told those."""
        first = (
            following.entries_after(self.production, {slot: moved[slot]})
            for slot in self._renumbered & moved.keys()
        )
        yield from heapq.merge(*first, key=lambda each: each.entry.at)
        rest = {slot: position for slot, position in moved.items() if slot not in self._renumbered}
        yield from following.entries_after(self.production, rest)

    def _take(self, entry: Entry) -> None:
        slot, event = entry.slot, entry.event
        match event:
            case Began():
                self._began[slot] = event
            case Settled():
                self._settle(entry, event)
            case Decided():
                self._decide(entry, event)
            case Protected():
                self._protect(entry, event)
            case Declared():
                # The branch's own declaration stays unless production's rules have changed.
                if slot not in self.touched or event.before or entry.position == 1:
                    self._news.declared = True
                    self._copy(entry, replace(event, places=(), left=()))
            case Received() | Copied() | Staged():
                self._news.declared |= isinstance(event, Received)
                self._copy(entry, event)

    def _settle(self, entry: Entry, event: Settled) -> None:
        slot, new = entry.slot, event.publication
        state, began = self._state(slot), self._began.pop(slot, None) if event.began else None
        follows = not self.has_own_head(slot) and (new is not None or state.running is None)
        if new:
            same = state.latest is not None and state.latest.key == new.key
            restored = new.artifact is not None and event.moved and new.artifact.checksum in state.revoked
            follows = follows or same or restored or self._is_overtaken(slot, new)
            if self.touched and follows and event.operation and previous.is_used_by(event.operation):
                self._news.merged.add(slot)
            if self.touched and new.artifact and not _OPEN.covers(new.protection):
                self._news.protected.append((new, new.protection))
        if follows:
            if new:
                self._interrupt(slot)
            if event.began:
                self._copy(entry, began or following.beginning_of(self.production, entry))
            self._copy(entry, self._as_ours(slot, event))
        elif event.operation and history.operation(self._session, event.operation.key) is None:
            known = Settled(
                attempt=event.attempt,
                run=event.run,
                outcome=Outcome.SUPERSEDED,
                reason="Production made this result. The branch's own version stays.",
                key=event.operation.key,
                protection=event.protection,
                operation=self._with_our_numbers(event.operation),
            )
            self._copy(entry, known)
        if new:
            cursor = self._cursor(slot)
            aligned = follows and slot not in self._renumbered
            self._cursors[slot] = replace(
                cursor, key=new.key, aligned=new.sequence if aligned else cursor.aligned
            )

    def _is_overtaken(self, slot: Slot, new: Publication) -> bool:
        """An incremental head of the branch's would never get the batch that production has merged."""
        latest = self._state(slot).latest
        ours = latest and new.key != self._cursor(slot).key and history.operation(self._session, latest.key)
        return bool(ours and previous.is_used_by(ours))

    def _decide(self, entry: Entry, event: Decided) -> None:
        slot, news, waiting = entry.slot, self._news, self._state(entry.slot).waiting
        if event.action in _NOT_INHERITED:
            return
        # A rejection turns down whatever waits, which may be a result of the branch's.
        if event.action == "reject" and waiting and waiting.operation.identity != event.subject:
            return
        if slot == CONTROLS and event.action == "purge" and event.subject:
            news.purged.add(event.subject)
        elif event.action == "takedown":
            news.takedowns.append(event)
        elif event.action == "rollback" and event.subject:
            news.rolled_back.setdefault(slot, set()).add(event.subject)
        self._interrupt(slot)
        self._copy(entry, event)

    def _protect(self, entry: Entry, event: Protected) -> None:
        slot, mark = entry.slot, event.mark
        if self.touched:
            every = (each for each in history.of_slot(self.production, slot) if each.artifact)
            marked = [
                each
                for each in every
                if mark.has(each.sequence) or (each.artifact and each.artifact.checksum in mark.checksums)
            ]
            self._news.protected += [(each, mark.protection) for each in marked]
            if slot in self._renumbered:
                keys = {each.key for each in marked if mark.has(each.sequence)}
                ours = (each.sequence for each in history.of_slot(self._session, slot) if each.key in keys)
                mark = replace(mark, spans=tuple((each, each) for each in ours))
        self._interrupt(slot)
        self._copy(entry, replace(event, mark=mark))

    def _as_ours(self, slot: Slot, event: Settled) -> Settled:
        """The event with the branch's numbers for the versions that it names."""
        if not self._renumbered:
            return event
        state, new, waiting = self._state(slot), event.publication, event.waiting
        if new and slot in self._renumbered:
            moved = not new.artifact.same_content(state.artifact) if new.artifact else state.head is not None
            event = replace(event, publication=replace(new, sequence=state.sequence + 1), moved=moved)
        return replace(
            event,
            operation=event.operation and self._with_our_numbers(event.operation),
            waiting=waiting and replace(waiting, operation=self._with_our_numbers(waiting.operation)),
        )

    def _with_our_numbers(self, operation: Operation) -> Operation:
        recipe = operation.recipe
        if not any(each.slot in self._renumbered for each in recipe.all_inputs):
            return operation
        renumbered = replace(
            recipe,
            inputs=self._numbered(recipe.inputs),
            loaded=self._numbered(recipe.loaded),
            previous=recipe.previous and self._numbered([recipe.previous])[0],
        )
        return replace(operation, recipe=renumbered)

    def _numbered(self, inputs: Iterable[Input]) -> tuple[Input, ...]:
        def number(read: Input) -> int:
            """A version that the branch never had comes after all that it has."""
            versions = history.of_slot(self._session, read.slot)
            return max((each.sequence for each in versions if each.key == read.key), default=len(versions))

        return tuple(
            replace(each, sequence=number(each)) if each.sequence and each.slot in self._renumbered else each
            for each in inputs
        )

    def _interrupt(self, slot: Slot) -> None:
        """A step that has planned the slot on the branch starts again."""
        self._state(slot)
        if slot in self._unfenced:
            self._unfenced.discard(slot)
            state = slots.raise_fence(self._session, slot)[1]
            self._states[slot] = close_interrupted(self._engine, self._session, slot, state)

    def _copy(self, entry: Entry, event: Event) -> None:
        self._write(entry.slot, event, entry.at, entry.pipeline)

    def _write(self, slot: Slot, event: Event, at: datetime | None = None, pipeline: str = "") -> None:
        state, cursor = self._state(slot), self._cursor(slot)
        entry = Entry(
            slot=slot,
            position=state.position + 1,
            previous=state.hash,
            at=at or clock.now(),
            pipeline=pipeline or state.pipeline,
            event=event,
        )
        self._states[slot] = journal.write(self._session, state, Sealed.of(entry), ())
        self._cursors[slot] = replace(cursor, copied=cursor.copied + 1)

    def _state(self, slot: Slot) -> SlotState:
        if slot not in self._states:
            self._states[slot] = slots.for_update(self._session, slot)
            self._unfenced.add(slot)
        return self._states[slot]

    def _cursor(self, slot: Slot) -> Cursor:
        return self._cursors.get(slot) or Cursor()
