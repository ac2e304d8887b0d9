"""Hand a branch's results to production. No head moves: ordinary runs find the results, and judge them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property

from kfm_dagster.engine import configs
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.branches import registry
from kfm_dagster.engine.branches.results import Result, built_from, known, results
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.maintenance.gc import erase_leftovers
from kfm_dagster.engine.terms import Terms
from kfm_dagster.ledger import journal, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock, failpoints, keys
from kfm_dagster.model.errors import ArtifactDamaged, Refused
from kfm_dagster.model.journal import Staged
from kfm_dagster.model.records import Operation
from kfm_dagster.model.snapshots import snapshots
from kfm_dagster.model.state import SlotState
from kfm_dagster.store.store import DIGEST_KEY

# Decisions wait while a batch is journalled.
_BATCH = 100
# A repeat after this long counts as a new staging, from which gc's period starts again.
_RENEWED_AFTER = timedelta(days=1)


@dataclass(frozen=True, slots=True)
class Handed:
    """One of the branch's latest results. It is `new` if this call staged it."""

    operation: Operation
    new: bool = False
    left_out: str | None = None


def stage(engine: Engine, name: str, definitions: Mapping[str, Definition], asked: Asked) -> list[Handed]:
    """Copy the bytes, then journal the results. A repeat finishes what a killed call left."""
    engine.require_production("Staging")
    return _Staging(engine, registry.existing(engine, name), definitions, asked).carry_out()


@dataclass(frozen=True)
class _Staging:
    engine: Engine
    branch: Engine
    definitions: Mapping[str, Definition]
    asked: Asked

    def carry_out(self) -> list[Handed]:
        with self.branch.session() as own:
            found = results(own)
        with self.engine.session() as session:
            self.engine.check_pair(session)
            theirs = {each.key: each for each in known(session, [each.operation.key for each in found])}
            wanted = [each for each in found if each.operation.key not in theirs]
            erased = self._erased(session, wanted)
            self._share_digest_key()
            wanted = [self._copied(each) for each in wanted if each.operation.key not in erased]
            failpoints.reached("stage.copied")
            new, erased_since = self._journal(session, wanted)
        if erased_since:
            erase_leftovers(self.engine)
        # The WAL hears of it now, so that a restore has it.
        self.engine.deliver({each.operation.recipe.slot for each in wanted})
        erased |= erased_since
        return [
            Handed(each.operation, each.operation.key in new, _left_out(each, theirs, erased))
            for each in found
            if each.latest
        ]

    def _erased(self, session: Session, wanted: Sequence[Result]) -> dict[str, str]:
        """Why production may not hold some results, by key: they are, or come from, erased data."""
        purged = {each.subject for each in slots.controls(session).standing if each.action == "purge"}
        terms = {
            name: Terms.read(self.engine, session, self.definitions.get(name) or Definition(dataset=name))
            for name in {each.operation.recipe.slot.dataset for each in wanted}
        }
        found: dict[str, str] = {}
        for operation in (each.operation for each in wanted):
            recipe = operation.recipe
            used = (operation.artifact, *snapshots(recipe.source), *(e.artifact for e in recipe.all_inputs))
            if why := terms[recipe.slot.dataset].why_erased(recipe.slot):
                found[operation.key] = why
            elif (
                any(each and each.checksum in purged for each in used) or built_from(operation) & found.keys()
            ):
                found[operation.key] = "It is, or was built from, data that production has erased."
        return found

    def _copied(self, result: Result) -> Result:
        """The result as production's journal is to have it, once production's store has what it names."""
        operation = replace(result.operation, branch=self.branch.branch, config_file=None)
        slot, artifact, store = operation.recipe.slot, operation.artifact, self.engine.store
        if not _is_offered(result):
            return replace(result, operation=operation)
        try:
            if (operation.key, operation.recipe_key) != (
                keys.operation_key(operation.recipe),
                keys.recipe_key(operation.recipe),
            ):
                raise ArtifactDamaged("Its key does not follow from its recipe.")
            if not store.intact(artifact, deep=True):
                with store.stage_stream(self.branch.store.chunks(artifact), "") as copy:
                    store.keep(copy)
            config = configs.of(self.branch, result.operation)
            file = result.operation.config_file
            if file and self._has_one_key and store.keyed_digest(config, create=False) not in file:
                raise ArtifactDamaged("Its config is not the one that it was built with.")
        except (ArtifactDamaged, ValueError) as error:
            raise ArtifactDamaged(
                f"The branch {self.branch.branch} is damaged in {slot}, so nothing was staged. {error} "
                "Materialize it on the branch again, or delete the branch and build it anew."
            ) from None
        failpoints.reached("stage.one_copied")
        return replace(result, operation=replace(operation, config_file=configs.keep(self.engine, config)))

    def _share_digest_key(self) -> None:
        """Reads and configs have keyed digests. If production had needed no key, the branch has made one."""
        if self._own_key:
            self.engine.store.private.put(DIGEST_KEY, self._own_key)

    @cached_property
    def _own_key(self) -> bytes | None:
        private = self.branch.store.private
        return private.read(DIGEST_KEY) if private.exists(DIGEST_KEY) else None

    @cached_property
    def _has_one_key(self) -> bool:
        """False if production has made a key of its own since, so that a config's name proves nothing."""
        return self._own_key is None or self._own_key == self.engine.store.private.read(DIGEST_KEY)

    def _journal(self, session: Session, wanted: Sequence[Result]) -> tuple[set[str], dict[str, str]]:
        """Gives the keys that were staged, and the results that an erasure has overtaken."""
        new, erased, seen = set[str](), dict[str, str](), -1
        for start in range(0, len(wanted), _BATCH):
            # A purge and gc exclude this transaction, so what it checks holds to its end.
            with session.transaction():
                if seen != (seen := slots.controls(session).position):
                    erased |= self._erased(session, wanted)
                batch = (each for each in wanted[start : start + _BATCH] if each.operation.key not in erased)
                for result in sorted(batch, key=lambda each: each.operation.recipe.slot):
                    new |= {result.operation.key} if self._append(session, result) else set()
                failpoints.reached("stage.before_commit")
            failpoints.reached("stage.committed")
        return new, erased

    def _append(self, session: Session, result: Result) -> bool:
        operation, offered = result.operation, _is_offered(result)
        slot = operation.recipe.slot
        if offered and not self.engine.store.exists(operation.artifact):
            raise Refused(
                f"The result of {slot} was removed from the store while it was staged. Stage again."
            )
        state = slots.for_update(session, slot)
        if _has_offer(state, operation) if offered else _has_record(session, operation):
            return False
        event = Staged(
            who=self.asked.who, reason=self.asked.reason.strip(), operation=operation, offered=offered
        )
        declared = self.definitions.get(slot.dataset)
        self.engine.append(session, slot, state, event, declared.pipeline if declared else None)
        return offered


def _is_offered(result: Result) -> bool:
    return result.latest and not result.unfit


def _has_offer(state: SlotState, operation: Operation) -> bool:
    same = (operation.key, operation.artifact.checksum)
    return any(
        (each.key, each.checksum) == same and clock.now() - each.at < _RENEWED_AFTER for each in state.offers
    )


def _has_record(session: Session, operation: Operation) -> bool:
    events = (each.entry.event for each in journal.entries(session, operation.recipe.slot, kind="staged"))
    had = (each.operation for each in events if isinstance(each, Staged))
    return any((each.key, each.artifact) == (operation.key, operation.artifact) for each in had)


def _left_out(result: Result, theirs: Mapping[str, Operation], erased: Mapping[str, str]) -> str | None:
    operation = result.operation
    if (own := theirs.get(operation.key)) and not own.artifact.same_content(operation.artifact):
        return "Production has computed other bytes from the same code and data, and keeps those."
    return erased.get(operation.key) or result.unfit
