"""Taking consent back: a dataset, and all that was built from it, leaves public view or is erased."""

import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from kfm_dagster.engine import checkout, places
from kfm_dagster.engine.admin import purge
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.admin.erasure import Bytes, Holdings, checksums_in, merged
from kfm_dagster.engine.admin.signing import Request, Signing, gather
from kfm_dagster.engine.branches import registry
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.derivations import Derivations
from kfm_dagster.engine.maintenance.gc import erase_leftovers, erase_outputs
from kfm_dagster.engine.spread import Reached, Spread, withdraw
from kfm_dagster.engine.terms import Terms
from kfm_dagster.ledger import slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import NotPublished, Refused
from kfm_dagster.model.journal import CONTROLS, Decided, Protected, Run, declarations
from kfm_dagster.model.labels import Protection, combined, union
from kfm_dagster.model.names import counted, listed
from kfm_dagster.model.records import Slot
from kfm_dagster.model.rules import Mark
from kfm_dagster.outbox.public import error_key
from kfm_dagster.outbox.sinks.export import ExportSink
from kfm_dagster.outbox.sinks.heads import HeadSink
from kfm_dagster.outbox.sinks.registry import KeyRegistry


@dataclass(frozen=True, slots=True, kw_only=True)
class TakenDown:
    """`reached` have versions that it applies to, and `copies` counts those of them that were public.

    `kept` are derived bytes that are not erased, each with the unrelated slots that have them too. `running`
    are slots whose bodies are under way, and may yet store what they have read.
    """

    dry_run: bool
    reached: list[Slot]
    copies: int
    erased: list[str]
    kept: dict[str, list[Slot]]
    out_of_reach: list[str]
    running: list[Slot]

    def lines(self) -> list[str]:
        take, erase = ("Would take", "Would erase") if self.dry_run else ("Took", "Erased")
        found = [f"{take} down {counted(self.copies, 'public version')}."]
        found += [f"It reaches: {listed(self.reached, 40)}."] if self.reached else []
        found += [f"{erase} {counted(len(self.erased), 'artifact')}."] if self.erased else []
        found += [f"Keeps {each}, which {listed(others)} has too." for each, others in self.kept.items()]
        found += [f"Out of reach: {each}." for each in self.out_of_reach]
        if self.running:
            found.append(f"Still running: {listed(self.running)}. Repeat this when they have ended.")
        return found


@dataclass(frozen=True, slots=True)
class Takedown:
    """With an empty partition, `target` is the whole dataset. `definitions` are all the project's."""

    engine: Engine
    definitions: Mapping[str, Definition]
    target: Slot
    earlier: bool = False
    erase: bool = False
    # The assets on other IO managers that are built from some datasets.
    stored_elsewhere: Callable[[Collection[str]], Sequence[str]] = lambda _: ()

    def plan(self) -> TakenDown:
        with self.engine.session() as session:
            return self._work_out(session, self._id(session))[0]

    def carry_out(self, asked: Asked) -> TakenDown:
        """It is safe to repeat, and a repeat finishes what a killed one left."""
        self.engine.require_production("A takedown")
        try:
            done = self._in_production(asked)
        finally:
            missed = registry.catch_up_all(self.engine)
        return replace(done, out_of_reach=[*done.out_of_reach, *missed])

    def _in_production(self, asked: Asked) -> TakenDown:
        engine = self.engine
        if self.erase:
            erase_leftovers(engine)
        with engine.session() as session:
            with session.transaction(exclusive=True):
                controls, identifier = slots.for_update(session, CONTROLS), self._id(session)
                if not controls.decisions("takedown", identifier):
                    decision = replace(
                        asked.to("takedown", identifier), target=self.target, grounds=self._flags
                    )
                    engine.append(session, CONTROLS, controls, decision)
                told, spread, erasure = self._work_out(session, identifier)
                own = self._slots(session)
                for slot in own:
                    slots.raise_fence(session, slot)
                cause = f"{asked.who} took {self.target} down."
                changed = spread.apply(asked.run, cause)
                if self.earlier:
                    holdings = Holdings(session, spread.derivations)
                    changed += self._keep_down(session, holdings, [identifier], asked.run)
                if erasure:
                    self._erase_unrecorded(session, erasure, [*own, *told.reached])
                    changed += purge.record(
                        engine, session, self.target, erasure.erasures, self.definitions, asked
                    )
                failpoints.reached("takedown.before_commit")
            failpoints.reached("takedown.committed")
            engine.dispatch(session, [CONTROLS])
            withdraw(engine, session, {*changed, *told.reached})
            purge.require_mirrored(engine, session)
            if erasure:
                purge.finish(engine, session, {*changed, *told.reached}, erasure)
            places.catch_up(
                engine, session, {each.dataset for each in (self.target, *told.reached)}, asked.run
            )
            return replace(told, dry_run=False, out_of_reach=self._out_of_reach(session, spread))

    def _erase_unrecorded(self, session: Session, erasure: purge.Purge, reached: list[Slot]) -> None:
        """No journal entry owes these, so they go before the commit."""
        for slot in reached:
            self.engine.store.private.delete(error_key(slot))
        erase_outputs(self.engine, session, erasure.runs)

    def lift_request(self) -> Request:
        with self.engine.session() as session:
            return self._lift_request(session)

    def lift(self, asked: Asked, signing: Signing) -> str | None:
        """Let runs make public copies again. Gives the signatures that are still missing, if any."""
        engine = self.engine
        with engine.session() as session:
            with session.transaction(exclusive=True):
                controls, request = slots.for_update(session, CONTROLS), self._lift_request(session)
                signed = gather(
                    request, controls, signing, replace(asked.to("lift"), target=self.target), asked
                )
                lifts = [replace(signed.decision, subject=each.subject) for each in self._in_force(session)]
                for event in [signed.decision] if signed.missing else lifts:
                    controls = engine.append(session, CONTROLS, controls, event)
                marked, ids = [], [each.subject or "" for each in lifts]
                if not (signed.missing or self.earlier):
                    holdings = Holdings(session, Derivations(session, {}))
                    marked = self._keep_down(session, holdings, ids, asked.run)
            engine.dispatch(session, [*marked, CONTROLS])
        return signed.missing

    def _keep_down(self, session: Session, holdings: Holdings, ids: Sequence[str], run: Run) -> list[Slot]:
        """Mark the earlier bytes, so that no reuse makes them public again, in any partition."""
        earlier, current = self._earlier(session, holdings)
        common = set[str]().union(*current.values(), *map(holdings.empty, earlier))
        marks = {slot: found & holdings.results(slot) for slot, found in earlier.items()}
        marks[declarations(self.target.dataset)] = set(checksums_in(earlier)) - common
        taken, marked = Protection(takedowns=union([ids])), []
        for slot, found in marks.items():
            state = slots.raise_fence(session, slot)[1]
            had = (each.checksums for each in state.marks if each.protection == taken)
            if new := found.difference(*had):
                mark = Mark(protection=taken, spans=(), checksums=union([new]))
                event = Protected(run=run, reason="Its earlier versions stay down.", mark=mark)
                self.engine.append(session, slot, state, event)
                marked.append(slot)
        return marked

    def _earlier(self, session: Session, holdings: Holdings) -> tuple[Bytes, Mapping[str, set[str]]]:
        """The bytes from before each head, and by partition those of the heads under the latest name."""
        current: dict[str, set[str]] = {}
        for name in self._names(session):
            current |= {
                slot.partition: holdings.current(slot)
                for slot, state in slots.states(session, name).items()
                if state.latest or state.waiting
            }
        own = self._slots(session)
        return {slot: holdings.all(slot) - current.get(slot.partition, set()) for slot in own}, current

    def _lift_request(self, session: Session) -> Request:
        if not (found := self._in_force(session)):
            standing = (each for each in slots.controls(session).standing if each.action == "takedown")
            others = ", ".join(
                f"{each.target}{' --earlier' * ('earlier' in each.grounds)}" for each in standing
            )
            raise Refused(
                f"There is no such takedown of {self.target} to lift. In force: {others or 'none'}."
            )
        dataset = self.target.dataset
        terms = Terms.read(self.engine, session, self.definitions.get(dataset) or Definition(dataset=dataset))
        heads = (each.latest.protection for each in slots.states(session, dataset).values() if each.latest)
        asked = terms.live(combined([terms.in_force.protection(dataset), *heads])).approvers
        takedowns = [{"id": each.subject, "who": each.who, "reason": each.reason} for each in found]
        return Request.to("lift", self.target, [terms.quorum(each) for each in asked], takedowns=takedowns)

    @property
    def _flags(self) -> tuple[str, ...]:
        return ("earlier",) * self.earlier + ("erase",) * self.erase

    def _in_force(self, session: Session) -> list[Decided]:
        return [
            each
            for each in slots.controls(session).standing
            if (each.action, each.target, "earlier" in each.grounds)
            == ("takedown", self.target, self.earlier)
        ]

    def _id(self, session: Session) -> str:
        same = (each.subject for each in self._in_force(session) if each.grounds == self._flags)
        return next(filter(None, same), None) or uuid.uuid4().hex[:12]

    def _slots(self, session: Session) -> list[Slot]:
        known = [slot for name in self._names(session) for slot in slots.states(session, name, staged=True)]
        if self.target.partition not in ("", *(each.partition for each in known)):
            raise NotPublished(
                f"{self.target} has never run, so nothing was done. Check the partition's name."
            )
        return [each for each in known if self.target.partition in ("", each.partition)]

    def _work_out(self, session: Session, identifier: str) -> tuple[TakenDown, Spread, purge.Purge | None]:
        declared = [self.definitions[each] for each in self._names(session) if each in self.definitions]
        spread = Spread(self.engine, session, declared)
        holdings, taken = Holdings(session, spread.derivations), Protection(takedowns=(identifier,))
        if self.earlier:
            roots, _ = self._earlier(session, holdings)
        else:
            roots = {slot: holdings.all(slot) for slot in self._slots(session)}
        for slot in roots:
            spread.start(
                [
                    Reached(each, combined([each.protection, taken]), public=False)
                    for each in spread.versions(slot)
                    if each.artifact and each.artifact.checksum in roots[slot]
                ]
            )
        # Another name may be another dataset after all, so it is erased only when that is asked.
        named = {
            slot: found - holdings.current(slot) if self.earlier else found
            for slot, found in roots.items()
            if slot.dataset == self.target.dataset
        }
        copies, erasure = len(spread.exposed()), self._erasure(holdings, named) if self.erase else None
        reached = {slot for slot, found in spread.reached.items() if found} | set(
            erasure.derived if erasure else ()
        )
        readers = {*roots, *reached, *spread.derivations.readers(reached)}
        told = TakenDown(
            dry_run=True,
            reached=sorted(reached),
            copies=copies,
            erased=[each.checksum for each in erasure.erasures] if erasure else [],
            kept=erasure.kept if erasure else {},
            out_of_reach=self._out_of_reach(session, spread),
            running=[each for each in slots.running(session) if erasure and each in readers],
        )
        return told, spread, erasure

    def _erasure(self, holdings: Holdings, roots: Bytes) -> purge.Purge:
        derived = holdings.derived(roots)
        if self.earlier:
            # An incremental asset's head is built from its earlier versions.
            derived = {
                slot: rest
                for slot, found in derived.items()
                if (rest := found - holdings.current(slot) if slot in roots else found)
            }
        reached = merged(roots, derived)
        # The dataset's own bytes go wherever they are, unless they hold nothing or were one file of several.
        alone = {slot: found - holdings.among_several(slot) for slot, found in roots.items()}
        certain = set(checksums_in(alone)).difference(*map(holdings.empty, roots))
        kept = holdings.shared(reached, [each for each in checksums_in(reached) if each not in certain])
        erasures = holdings.erasures([each for each in checksums_in(reached) if each not in kept], derived)
        return purge.Purge(erasures, sorted(derived), kept, purge.runs_behind(holdings, reached))

    def _names(self, session: Session) -> list[str]:
        """All that the dataset may have had, the latest last."""
        dataset = self.target.dataset
        formerly = {name: each.formerly for name, each in slots.declared(session).items()}
        if dataset in self.definitions:
            formerly[dataset] = Terms.read(self.engine, session, self.definitions[dataset]).formerly
        names = {
            dataset,
            *formerly.get(dataset, ()),
            *(name for name, had in formerly.items() if dataset in had),
        }
        return sorted(names, key=lambda each: (each in self.definitions, len(formerly.get(each, ())), each))

    def _out_of_reach(self, session: Session, spread: Spread) -> list[str]:
        versions = [each.version for found in spread.reached.values() for each in found.values()]
        effects = sorted(
            {each.slot.dataset for each in versions if each.artifact and each.artifact.is_effect}
        )
        datasets = {self.target.dataset, *(each.slot.dataset for each in versions)}
        others = [each for each in self._names(session) if self.erase and each != self.target.dataset]
        sinks = [each for each in self.engine.receivers if isinstance(each, HeadSink)]
        return [
            *(
                f"the bytes of {each}, which may be this dataset under another name. Erase that too"
                for each in others
            ),
            *(f"what {each} wrote elsewhere" for each in effects),
            *(
                f"the copy of {name} in {each.copy_to}, which changes only when a run finds another head"
                for name, each in self.definitions.items()
                if each.copy_to and name in datasets
            ),
            *(f"{each}, which is stored elsewhere" for each in self.stored_elsewhere(datasets)),
            *checkout.holding(self.engine, datasets),
            *(f"the history of the sink {each.name}" for each in sinks if not isinstance(each, ExportSink)),
            *(
                f"the key records in {each.name}, which name versions and hold none of their data"
                for each in self.engine.receivers
                if isinstance(each, KeyRegistry)
            ),
            *(
                f"the former place {each.url}"
                for each, had in places.left(self.engine).items()
                if datasets & set(had)
            ),
        ]
