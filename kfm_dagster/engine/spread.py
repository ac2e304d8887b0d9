"""Carry stricter protection from some versions to all that was built from them, in one commit."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from kfm_dagster.engine.commit import Change, commit, decision
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.derivations import Derivations, Flows
from kfm_dagster.engine.writer import head_operation
from kfm_dagster.governance.flow import reached
from kfm_dagster.ledger import slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock, failpoints
from kfm_dagster.model.journal import Decided, Event, Protected, Run, declarations
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.records import Outcome, Publication, Slot
from kfm_dagster.model.rules import Mark, versions_by_bytes
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.public import reconcile


@dataclass(frozen=True, slots=True)
class Reached:
    """What a published version must come under, and whether it stays `public`."""

    version: Publication
    protection: Protection
    public: bool

    def moves(self, state: SlotState) -> bool:
        """Whether the version, which is the head, must be published anew."""
        version, wanted = self.version, self.protection
        # A private head that is merely labelled `public` from now on waits for its own run.
        if not wanted.guarded and wanted.label is not version.protection.label:
            wanted = replace(wanted, label=version.protection.label)
        newly_rejected = state.fails_gates and not version.rejected
        return (wanted, self.public) != (version.protection, version.public) or newly_rejected

    def hides(self, state: SlotState) -> bool:
        """Whether it needs a mark that it does not have."""
        version = self.version
        had = combined([version.protection, state.marked(version.sequence)])
        stricter = self.protection.guarded and not had.told.covers(self.protection.told)
        exposed = replace(state, retired=False).exposes(version)
        return (
            stricter
            or (exposed and not self.public)
            or not set(self.protection.takedowns) <= set(had.takedowns)
        )


class Spread:
    """Work it out and apply it in one exclusive transaction. Without `apply`, it writes nothing."""

    def __init__(self, engine: Engine, session: Session, definitions: Iterable[Definition] = ()) -> None:
        self._engine, self._session = engine, session
        self._definitions = {each.dataset: each for each in definitions}
        self.derivations = Derivations(
            session, {name: each.beyond for name, each in self._definitions.items()}
        )
        self._flows, self._fresh = Flows(), set[Slot]()
        self._states: dict[Slot, SlotState] = {}
        self._labelled: dict[str, bool] = {}
        self._in_force = {
            each.subject for each in slots.controls(session).standing if each.action == "takedown"
        }
        self.reached: dict[Slot, dict[int, Reached]] = defaultdict(dict)

    def state(self, slot: Slot) -> SlotState:
        if slot not in self._states:
            self._states[slot] = slots.state(self._session, slot)
        return self._states[slot]

    def versions(self, slot: Slot) -> list[Publication]:
        return [each for each in self.derivations.past(slot).publications if each.artifact]

    def start(self, found: Collection[Reached]) -> None:
        """Take these versions of one slot to be under this protection."""
        for each in found:
            slot, sequence = each.version.slot, each.version.sequence
            known = self.reached[slot].get(sequence, each)
            protection = combined([known.protection, each.protection])
            self.reached[slot][sequence] = Reached(each.version, protection, known.public and each.public)
        for slot in {each.version.slot for each in found}:
            # Bytes that have come again from other inputs are what their latest publication says.
            for checksum, last in versions_by_bytes(self.versions(slot)).items():
                now = self.reached[slot].get(last.sequence)
                if now and self._flows.add(slot, checksum, self._flowing(now)):
                    self._fresh.add(slot)

    def _flowing(self, found: Reached) -> Protection:
        """Without the lifted takedowns that the version was published under."""
        had = found.version.protection.takedowns
        new = tuple(each for each in found.protection.takedowns if each not in had or each in self._in_force)
        return replace(found.protection, takedowns=new)

    def _read_states(self, wanted: Collection[Slot]) -> None:
        self._states |= slots.states_of(self._session, [each for each in wanted if each not in self._states])

    def follow(self, before: Callable[[Collection[Slot]], None] = lambda _: None) -> None:
        """Find all that was built from what has been reached. `before` is given the slots at each remove."""
        while self._fresh:
            fresh, self._fresh = self._fresh, set()
            before(readers := self.derivations.readers(fresh))
            for slot in readers:
                self.start(list(self._inherit(slot)))

    def _is_labelled(self, dataset: str) -> bool:
        if dataset not in self._labelled:
            record = slots.state(self._session, declarations(dataset)).declared
            self._labelled[dataset] = bool(record and record.rules.label)
        return self._labelled[dataset]

    def _inherit(self, slot: Slot) -> Iterator[Reached]:
        operations = self.derivations.past(slot).operations
        for version in self.versions(slot):
            if flows := self._flows.into(self.derivations.sources(operations[version.key])):
                labelled = version.public or self._is_labelled(slot.dataset)
                yield Reached(
                    version, *reached(self.state(slot), version, Protection(), flows, labelled=labelled)
                )

    def exposed(self) -> list[Publication]:
        """The versions that are public and may not be."""
        self._read_states(self.reached)
        self.follow(self._read_states)
        return [
            each.version
            for slot, found in sorted(self.reached.items())
            for each in found.values()
            if not each.public and self.state(slot).exposes(each.version)
        ]

    def apply(
        self,
        run: Run,
        cause: str,
        *,
        fences: Mapping[Slot, int | None] | None = None,
    ) -> list[Slot]:
        """Gives the slots that it changed."""
        self.follow()
        changed, changes = [], []
        for slot, found in sorted(self.reached.items()):
            state, fence = self.state(slot), (fences or {}).get(slot)
            hidden = [each for _, each in sorted(found.items()) if each.hides(state)]
            events = [
                *_revocations(state, hidden, run, cause),
                *_marks(hidden, run, cause),
            ]
            head = found.get(state.sequence)
            if head and head.moves(state):
                change = relabel(
                    self._session,
                    slot,
                    state,
                    head.protection,
                    run,
                    public=head.public and not state.fails_gates,
                )
                reason = f"{cause} {change.event.reason}"
                changes.append(
                    replace(change, event=replace(change.event, reason=reason), decisions=events, fence=fence)
                )
            elif events:
                state = slots.raise_fence(self._session, slot)[1] if fence is None else state
                for event in events:
                    state = self._engine.append(self._session, slot, state, event)
            else:
                continue
            changed.append(slot)
        commit(self._engine, self._session, changes)
        return changed


def _marks(hidden: list[Reached], run: Run, cause: str) -> Iterator[Event]:
    groups = defaultdict(list)
    for each in hidden:
        groups[each.protection].append(each.version)
    for protection, versions in groups.items():
        spans: list[tuple[int, int]] = []
        for sequence in (each.sequence for each in versions):
            first = spans.pop()[0] if spans and spans[-1][1] == sequence - 1 else sequence
            spans.append((first, sequence))
        yield Protected(run=run, reason=cause, mark=Mark(protection=protection, spans=tuple(spans)))


def _revocations(state: SlotState, hidden: list[Reached], run: Run, cause: str) -> Iterator[Event]:
    """An approval does not outlast the label that it was given under."""
    stricter = [each.version for each in hidden if each.protection.told != each.version.protection.told]
    for checksum in versions_by_bytes(stricter):
        if state.decisions("approve", checksum):
            yield Decided(action="revoke", who=run.actor, reason=cause, at=clock.now(), subject=checksum)


def relabel(
    session: Session, slot: Slot, state: SlotState, protection: Protection, run: Run, *, public: bool = False
) -> Change:
    """The change that keeps the head's bytes under this protection, by default out of public view."""
    assert state.head
    rejected = state.fails_gates
    now = "fails today's gates" if rejected else f"is now {protection.label or 'unlabelled'}"
    now = "is taken down" if protection.takedowns else now
    reason = f"The published version {now}, and {'stays public' if public else 'has no public copy'}."
    event = decision(run, Outcome.RELABELLED, reason, head_operation(session, state), protection)
    change = Change(slot=slot, event=event, before=state, rejected=rejected)
    return replace(change, sha256=state.head.sha256, areas=state.head.areas) if public else change


def withdraw(engine: Engine, session: Session, changed: Collection[Slot]) -> None:
    """After the commit, remove the copies. One that cannot be removed raises an error."""
    if not changed:
        return
    failpoints.reached("tightened")
    # The catalogues and the WAL must not wait for a body that may take hours.
    engine.dispatch(session, changed)
    for slot in (each for each in changed if each.dataset):
        reconcile(session, engine.store, slot)
