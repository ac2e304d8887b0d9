"""What a slot's journal adds up to."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime

from kfm_dagster.model.journal import (
    Began,
    Copied,
    Decided,
    Decision,
    Declared,
    Protected,
    Received,
    Sealed,
    Settled,
    Staged,
    Waiting,
)
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.records import About, Artifact, Check, Operation, Outcome, Publication
from kfm_dagster.model.rules import Mark

# A retry of a forced run is recognised among this many of the slot's latest forced runs.
_FORCES_REMEMBERED = 32
# A step looks among this many of the slot's latest staged results.
_OFFERS_REMEMBERED = 16
_LIFTS = {
    "unfreeze": "freeze",
    "unpurge": "purge",
    "override": "override",
    "approve": "reject",
    "revoke": "approve",
    "lift": "takedown",
}
# The name of the check that holds a result for its governance.
APPROVAL = "approval"
# And of the one that makes an output wait, because another from the same body was held or rejected.
OUTPUTS = "other_outputs"


@dataclass(frozen=True, slots=True, kw_only=True)
class Offer:
    """A staged result that no run has published. The journal has it at `position`."""

    key: str
    recipe_key: str
    checksum: str
    position: int
    at: datetime


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotState:
    position: int = 0
    hash: str = ""
    pipeline: str = ""
    invalidations: int = 0
    forced: tuple[str, ...] = ()
    # The latest publication, even if it took the head away.
    latest: Publication | None = None
    # No publication up to this sequence number may have a public copy.
    withdrawn_through: int = 0
    # The gates' latest word on the head.
    checks: tuple[Check, ...] = ()
    about: About | None = None
    waiting: Waiting | None = None
    # A body that has begun and not ended.
    running: Began | None = None
    # The key of the last body's result: empty if it gave none, and None if only the journal can tell.
    ran: str | None = None
    # An effect's last body has not ended well, or an input has been rolled back since.
    unfinished: bool = False
    revoked: tuple[str, ...] = ()
    # Those of them that went only because an input or another output did. They may come again.
    revoked_with_input: tuple[str, ...] = ()
    # The sets of outputs that were rolled back. Their checksums are barred only together.
    revoked_sets: tuple[str, ...] = ()
    copied: Copied | None = None
    # Approvals, signatures and rejections; in the CONTROLS slot, freezes, purges, takedowns and overrides.
    standing: tuple[Decided, ...] = ()
    # How many approvals were revoked. It is part of what is signed, so no signature can be used again.
    revocations: int = 0
    marks: tuple[Mark, ...] = ()
    # No project declares the dataset any more.
    retired: bool = False
    # Only in a dataset's `declarations` slot.
    declared: Declared | None = None
    # Oldest first.
    offers: tuple[Offer, ...] = ()
    # It is known only because a result was staged for it, so it does not count as tried.
    only_staged: bool = False

    @property
    def head(self) -> Publication | None:
        return self.latest if self.latest and self.latest.artifact else None

    @property
    def artifact(self) -> Artifact | None:
        return self.latest.artifact if self.latest else None

    @property
    def sequence(self) -> int:
        return self.latest.sequence if self.latest else 0

    @property
    def undecided(self) -> Waiting | None:
        """The held or rejected result, unless an operator has turned it down."""
        waiting = self.waiting
        return None if waiting and self.decisions("reject", waiting.operation.identity) else waiting

    @property
    def is_taken_back(self) -> bool:
        """Whether it has no head, or one that a rollback put in place."""
        return self.head is None or self.head.outcome is Outcome.ROLLED_BACK

    @property
    def fails_gates(self) -> bool:
        """Whether the gates' latest word rejects the head."""
        return self.head is not None and rejects(self.checks)

    def marked(self, sequence: int, artifact: Artifact | None = None) -> Protection:
        """The protection that has come to a version since it was published."""
        checksum = artifact and artifact.checksum
        return combined(
            each.protection for each in self.marks if each.has(sequence) or checksum in each.checksums
        )

    def decisions(self, action: Decision, *subjects: str | None) -> list[Decided]:
        """The standing decisions of one kind that apply to any of the subjects."""
        return [each for each in self.standing if each.action == action and each.subject in subjects]

    def bars(self, operation: Operation) -> bool:
        """Whether a run may not publish this result, since it was rolled back."""
        artifact = operation.artifact
        revoked = artifact.checksum in self.revoked and artifact.checksum not in self.revoked_with_input
        return (revoked and not artifact.is_effect) or operation.identity in self.revoked_sets

    def copy_is_behind(self, to: str) -> bool:
        """Whether the resource `to` lacks the head, or still has a version that was taken back."""
        copied, checksum = self.copied, self.artifact.checksum if self.artifact else None
        if self.latest is None or self.latest.rejected or (copied is None and checksum is None):
            return False
        return copied is None or (copied.to, copied.checksum, copied.ended) != (to, checksum, True)

    def exposes(self, publication: Publication) -> bool:
        """Whether this publication of the slot may have a public copy now."""
        return (
            publication.public
            and publication.artifact is not None
            and publication.sequence > self.withdrawn_through
            and not self.retired
            and not any(each.has(publication.sequence) for each in self.marks)
            and publication.artifact.checksum not in self.revoked
            and not self.decisions("purge", publication.artifact.checksum)
        )

    def after(self, sealed: Sealed) -> "SlotState":
        entry = sealed.entry
        state = replace(self, position=entry.position, hash=sealed.hash, pipeline=entry.pipeline)
        if self.only_staged and isinstance(entry.event, Began | Settled | Received):
            state = replace(state, only_staged=False)
        match entry.event:
            case Staged():
                state = replace(state, only_staged=self.only_staged or not self.position)
                return _staged(state, entry.event, entry.at)
            case Began(effect=bool(effect)):
                return replace(state, running=entry.event, ran="", unfinished=effect)
            case Began():
                return replace(state, running=entry.event)
            case Settled():
                return _settled(state, entry.event)
            case Decided():
                return _decided(state, entry.event)
            case Protected(mark=mark):
                return replace(state, marks=(*state.marks, mark))
            case Copied():
                return replace(state, copied=entry.event)
            case Declared():
                return replace(state, declared=entry.event)
        return state


def rejects(checks: Iterable[Check]) -> bool:
    """A gate's own error, and a hold that was turned down, say nothing against the data."""
    return any(
        each.fails("reject") and not (each.error or each.declined or each.gate == APPROVAL) for each in checks
    )


def withdraws_past(old: Publication | None, new: Publication) -> bool:
    """Whether `new` ends every earlier public copy. Copies under two masks together say more than either."""
    return not new.public or (old is not None and old.mask != new.mask)


def result_of(ending: Settled) -> str:
    """The key of the result that a body gave, published or not. Empty if it gave none."""
    return ending.key or "" if ending.outcome.ok or ending.waiting else ""


def _staged(state: SlotState, event: Staged, at: datetime) -> SlotState:
    if not event.offered:
        return state
    made = event.operation
    offer = Offer(
        key=made.key,
        recipe_key=made.recipe_key,
        checksum=made.artifact.checksum,
        position=state.position,
        at=at,
    )
    others = (each for each in state.offers if each.key != made.key)
    return replace(state, offers=(*others, offer)[-_OFFERS_REMEMBERED:])


def _settled(state: SlotState, event: Settled) -> SlotState:
    if state.running and state.running.attempt == event.attempt:
        if state.running.effect is not None:
            state = replace(state, ran=result_of(event), unfinished=state.unfinished and not event.outcome.ok)
        state = replace(state, running=None)
    if new := event.publication:
        restored = new.artifact.checksum if new.artifact and event.moved else None
        state = replace(
            state,
            latest=new,
            offers=tuple(each for each in state.offers if each.key != new.key),
            unfinished=state.unfinished and new.key != state.ran,
            withdrawn_through=new.sequence - 1
            if withdraws_past(state.latest, new)
            else state.withdrawn_through,
            checks=() if event.moved else state.checks,
            revoked=tuple(checksum for checksum in state.revoked if checksum != restored),
            revoked_with_input=tuple(each for each in state.revoked_with_input if each != restored),
        )
        if event.operation and event.operation.outputs:
            identity = event.operation.identity
            state = replace(
                state,
                revoked_sets=tuple(each for each in state.revoked_sets if each != identity),
                standing=tuple(each for each in state.standing if each.subject != identity),
            )
    if event.checks and state.artifact and event.checks[0].checksum == state.artifact.checksum:
        state = replace(state, checks=event.checks)
    # Only a step's or an approval's own result carries `about`; a tightened label or a replay does not.
    if event.about and event.outcome.ok:
        state = replace(state, about=event.about, waiting=None, checks=event.checks)
    return replace(state, waiting=event.waiting) if event.waiting else state


def _decided(state: SlotState, event: Decided) -> SlotState:
    lifted = (_LIFTS.get(event.action), event.subject)
    standing = tuple(each for each in state.standing if (each.action, each.subject) != lifted)
    match event.action:
        case "accept":
            return replace(state, ran=event.subject, unfinished=False)
        case "invalidate" if event.target:
            return replace(state, ran="", unfinished=True)
        case "invalidate":
            forced = (*state.forced, event.subject)[-_FORCES_REMEMBERED:] if event.subject else state.forced
            return replace(state, invalidations=state.invalidations + 1, forced=forced, offers=())
        case "rollback":
            gone = (event.subject,) if event.subject else ()
            return replace(
                state,
                revoked=state.revoked + gone,
                revoked_with_input=state.revoked_with_input + (gone if event.target or event.grounds else ()),
                revoked_sets=state.revoked_sets + event.grounds,
            )
        case "reject" if state.waiting:
            waiting = replace(state.waiting, outcome=Outcome.REJECTED)
            return replace(state, waiting=waiting, standing=(*standing, event))
        case "retire" | "reinstate":
            return replace(state, retired=event.action == "retire")
        case "revoke":
            return replace(state, standing=standing, revocations=state.revocations + 1)
        case "approve" | "lift" if event.statement:
            unsigned = tuple(
                each for each in standing if (each.action, each.statement) != ("sign", event.statement)
            )
            return replace(state, standing=unsigned if event.action == "lift" else (*unsigned, event))
        case "approve" | "freeze" | "purge" | "override" | "sign" | "takedown":
            return replace(state, standing=(*standing, event))
    return replace(state, standing=standing)
