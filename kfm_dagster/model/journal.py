"""The journal: everything that happens to a slot, in order. All else in the ledger can be rebuilt from it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Discriminator

from kfm_dagster.model import input_lists
from kfm_dagster.model.input_lists import NOWHERE, Lists, Part
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.labels import Label, Protection
from kfm_dagster.model.reads import Read
from kfm_dagster.model.records import About, Check, Envelope, Operation, Outcome, Publication, Recipe, Slot
from kfm_dagster.model.rules import Mark, Owner, Place, Quorum, Rules, Stood
from kfm_dagster.model.text import to_stored

# The slot whose journal holds the decisions that concern every slot: freezes, purges, takedowns, overrides.
CONTROLS = Slot("")


def declarations(dataset: str) -> Slot:
    """The slot whose journal holds what was declared for a dataset. Like CONTROLS, it never has a head."""
    return Slot("", dataset)


@dataclass(frozen=True, slots=True)
class Run:
    """The orchestrator's run that a step belongs to. All fields are None for an operator's command."""

    id: str | None = None
    job: str | None = None
    backfill: str | None = None

    @property
    def actor(self) -> str:
        return f"run {self.id}" if self.id else "the kfm command"


@dataclass(frozen=True, slots=True, kw_only=True)
class Waiting:
    """A result that was rejected or is held. Its operation is not in the ledger, so its key is still free.

    `grounds` are the codes of its holds. Format 1 has none, and gives them in the checks.
    """

    outcome: Outcome
    operation: Operation
    protection: Protection
    checks: tuple[Check, ...]
    grounds: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Replay:
    """How a second derivation of an operation compared with the first. `notes` fail nothing."""

    original_checksum: str
    replay_checksum: str
    reason: str
    divergences: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    care_label_changed: bool = False
    reads: tuple[Read, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Began:
    """A body is about to run. Exactly one `Settled` with the same `attempt` follows.

    `effect` tells whether it is expected to give None. Format 1 does not say.
    """

    kind: Literal["began"] = "began"
    attempt: str
    run: Run
    key: str
    recipe: Recipe
    protection: Protection
    replay: bool = False
    effect: bool | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Settled:
    """An attempt ended. `began` tells whether a `Began` came before it.

    `operation` is one that the ledger accepts, and `publication` a new head. `recipe` is given only where
    there is no operation to hold it. `moved` is true if the head's bytes changed, `relabelled` if its label
    did, and `withdraws` if public copies must go.
    """

    kind: Literal["settled"] = "settled"
    attempt: str
    run: Run
    outcome: Outcome
    reason: str
    began: bool = False
    key: str | None = None
    recipe: Recipe | None = None
    protection: Protection = field(default_factory=Protection)
    operation: Operation | None = None
    publication: Publication | None = None
    moved: bool = False
    relabelled: bool = False
    withdraws: bool = False
    waiting: Waiting | None = None
    checks: tuple[Check, ...] = ()
    about: About | None = None
    replay: Replay | None = None


Decision = Literal[
    "invalidate",
    "accept",
    "approve",
    "reject",
    "rollback",
    "withdraw",
    "purge",
    "unpurge",
    "freeze",
    "unfreeze",
    "override",
    "sign",
    "revoke",
    "takedown",
    "lift",
    "retire",
    "reinstate",
    "forget",
    "skip",
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Decided:
    """A governance event: who decided what, and why.

    `subject` is what it applies to, beyond the entry's slot: a checksum (approve, reject, rollback, purge),
    a dataset (freeze; None for all), a pipeline (override), a revision's id (withdraw), a key (accept), the
    run that forced an invalidation, a takedown's id (takedown, lift), a statement's digest (sign), a place
    (forget), or a sink and its entry (skip). `grounds` are the codes of the holds that an approval lifts, a
    takedown's flags, or the set of outputs that a rollback bars. `target` is the slot that a decision was
    asked for, where that is not the entry's own. `signatures` are SSH signatures of `statement`, and meet the
    `quorums`. `request` names the form and the run of the job that asked, so that a repeat is known.
    """

    kind: Literal["decided"] = "decided"
    action: Decision
    who: str
    reason: str
    at: datetime
    subject: str | None = None
    target: Slot | None = None
    label: Label | None = None
    grounds: tuple[str, ...] = ()
    until: datetime | None = None
    statement: str | None = None
    signatures: tuple[str, ...] = ()
    quorums: tuple[Quorum, ...] = ()
    request: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Received:
    """An envelope was put on record, or its label was made stricter."""

    kind: Literal["received"] = "received"
    envelope: Envelope


@dataclass(frozen=True, slots=True, kw_only=True)
class Declared:
    """What holds for a dataset from now on. `before` is given if that changes its rules.

    `rules` lag behind a looser declaration until that is approved. `epoch` counts tightenings and changes of
    approvers, so that no earlier approval covers a later loosening.
    `upstream` is what is declared for its inputs. `left` are
    places that may still have its copies. It is `retired` while no project declares it. `formerly` are the
    datasets that it may have replaced, since they were `made_from` the same source and inputs.
    """

    kind: Literal["declared"] = "declared"
    run: Run = field(default_factory=Run)
    rules: Rules = field(default_factory=Rules)
    before: Rules | None = None
    earlier: tuple[Stood, ...] = ()
    epoch: int = 0
    upstream: Protection = field(default_factory=Protection)
    owners: tuple[Owner, ...] = ()
    places: tuple[Place, ...] = ()
    left: tuple[Place, ...] = ()
    retired: bool = False
    made_from: str = ""
    formerly: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Protected:
    """Some of the slot's versions came under stricter protection."""

    kind: Literal["protected"] = "protected"
    run: Run
    reason: str
    mark: Mark


@dataclass(frozen=True, slots=True, kw_only=True)
class Copied:
    """A copy of the head to the resource `to` began or `ended`. `target` is a digest of its settings."""

    kind: Literal["copied"] = "copied"
    run: Run
    to: str
    target: str
    checksum: str | None
    invalidations: int
    ended: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Staged:
    """A result that a branch computed. Its key stays free until a run finds it and makes it its own.

    One that is not `offered` only shows what the others were built from, so that an erasure reaches those.
    """

    kind: Literal["staged"] = "staged"
    who: str
    reason: str
    operation: Operation
    offered: bool = True


Event = Began | Settled | Decided | Received | Declared | Protected | Copied | Staged


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """An event at its place in a slot's chain. Positions start at 1, where `previous` is empty.

    Entries with the same `group` moved several heads as one, and are mirrored as one.
    """

    format: Literal[1] = 1
    slot: Slot
    position: int
    previous: str
    at: datetime
    pipeline: str
    group: str | None = None
    event: Annotated[Event, Discriminator("kind")]


@dataclass(frozen=True, slots=True)
class Sealed:
    """An entry with the exact text that was hashed. The text is kept as it is, and never written anew."""

    entry: Entry
    text: str
    hash: str
    # The long lists of inputs that the text names. They go wherever it goes.
    lists: tuple[Part, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, entry: Entry) -> "Sealed":
        event, lists = input_lists.write(entry.event)
        # Defaults are left out, but a reader needs these two to know what the rest is.
        kind = f'"kind":"{entry.event.kind}"' + ("" if event == "{}" else ",")
        place = to_stored(entry, without="event")[1:-1]
        text = f'{{"format":{entry.format},{place},"event":{{{kind}{event[1:]}}}'
        return cls(entry, text, sha256(text), lists)

    @classmethod
    def parse(cls, text: str, lists: Lists = NOWHERE) -> "Sealed":
        entry, named = lists.read(Entry, text)
        return cls(entry, text, sha256(text), named)
