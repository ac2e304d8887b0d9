"""The records that the ledger keeps.

They are stored as JSON without their defaults. A field may be added, but its name and default never change.
"""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

from blake3 import blake3

from kfm_dagster.model.labels import Label, Protection
from kfm_dagster.model.members import Member
from kfm_dagster.model.reads import Read
from kfm_dagster.model.shared import Shared
from kfm_dagster.model.shared_lists import extended
from kfm_dagster.model.urls import Withheld, redacted

_NULL = f"blake3:{blake3(b'null').hexdigest()}"


@dataclass(frozen=True, slots=True, order=True)
class Slot:
    """A dataset and one of its partitions. The partition is empty if the dataset has none."""

    dataset: str
    partition: str = ""

    def __str__(self) -> str:
        return f"{self.dataset}[{self.partition}]" if self.partition else self.dataset

    def command(self, verb: str) -> str:
        """The `kfm` command that applies `verb` to this slot, quoted for a shell."""
        partition = ["--partition", self.partition] if self.partition else []
        return f"kfm {verb} {shlex.join([self.dataset, *partition])}"


class Outcome(StrEnum):
    REPLAYED = "replayed"
    SUPERSEDED = "superseded"
    REVOKED = "revoked"
    REBUILT = "rebuilt"
    RELABELLED = "relabelled"
    DUPLICATE = "duplicate"
    UNCHANGED = "unchanged"
    REUSED = "reused"
    PUBLISHED = "published"
    # An operator took the head back.
    ROLLED_BACK = "rolled_back"
    # These fail the step.
    REJECTED = "rejected"
    HELD = "held"
    FROZEN = "frozen"
    BLOCKED = "blocked"
    DIVERGED = "diverged"
    FAILED = "failed"

    @property
    def ok(self) -> bool:
        return self not in ("rejected", "held", "frozen", "blocked", "diverged", "failed")


@dataclass(frozen=True, slots=True)
class Artifact:
    """Immutable bytes, and the codec that reads them. `name` is a file's or directory's own name."""

    checksum: str
    size: int
    codec: str
    name: str = ""

    def same_content(self, other: "Artifact | None") -> bool:
        return other is not None and (self.checksum, self.codec) == (other.checksum, other.codec)

    @property
    def is_effect(self) -> bool:
        """A result of None: the work is somewhere else, and only the last run's is there."""
        return self.codec == "json" and self.checksum == _NULL


@dataclass(frozen=True, slots=True)
class Profile:
    """The shape of a table: its row count, and each column's name and type. It holds no value."""

    rows: int
    columns: tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Envelope:
    """A KFM event that names a revision of a source. `source_uri` is stored without its credentials."""

    dataset_id: str
    version: str
    source_uri: str
    partition: str = ""
    event_id: str | None = None
    event_type: str | None = None
    correlation_id: str | None = None
    pipeline: str | None = None
    care_label: Label | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    provenance: Mapping[str, Any] = field(default_factory=dict)
    withheld: Withheld | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Revision:
    """A source file that was seen, or named by an envelope.

    `stamp` is what the file's metadata said. On a revision with a `snapshot`, an equal stamp proves that
    the file still has the snapshot's bytes; it is None when nothing could prove that. `validator` is what a
    web server said of the file when it was last read, which shows a change but proves nothing. `folder` is
    where a relative `uri` started. In place of a snapshot, a glob has the `files` under its `root`, and a
    mapping of sources has `parts`, each with its `name`. `model/snapshots.py` looks through both.
    """

    slot: Slot
    uri: str
    revision: str = ""
    envelope: Envelope | None = None
    stamp: str | None = None
    snapshot: Artifact | None = None
    validator: str | None = None
    withheld: Withheld | None = None
    folder: str | None = field(default=None, compare=False)
    files: tuple[Member, ...] | None = None
    root: str = ""
    parts: tuple["Revision", ...] = ()
    name: str = ""

    @property
    def care_label(self) -> Label | None:
        return self.envelope.care_label if self.envelope else None


@dataclass(frozen=True, slots=True, kw_only=True)
class Input:
    """One slot that an operation reads. `argument` is empty for a dependency that the body reads by itself.

    In this ledger, `version` is the checksum of `artifact`, which publication `sequence` took from operation
    `key`. Elsewhere it is the orchestrator's version. It is None if the slot has none. Where the
    upstream's work is somewhere else, `effect` tells one doing of it from another, and `unfinished` that
    the last one has not ended well, or came before an erasure.
    `rejected` is true if today's gates reject the version. `behind` names
    the datasets in this ledger that an upstream elsewhere was built from.
    """

    argument: str
    slot: Slot
    version: str | None = None
    artifact: Artifact | None = None
    sequence: int = 0
    key: str | None = None
    effect: str | None = None
    unfinished: bool = False
    rejected: bool = False
    # Nothing is built until it has a version.
    required: bool = False
    behind: tuple[Slot, ...] = ()
    protection: Protection = field(default_factory=Protection)

    @property
    def is_pinned(self) -> bool:
        """Whether the body is handed exactly this version, whatever happens upstream meanwhile."""
        return bool(self.argument) and not self.effect


@dataclass(frozen=True, slots=True, kw_only=True)
class MaskSettings:
    """All that decides a mask's result."""

    resolution: int
    latitude: str | None
    longitude: str | None
    keep: tuple[str, ...]
    min_count: int
    bounds: tuple[float, float, float, float] | None
    # Whether a `min_count` above 1 counts distinct positions. Older records counted rows.
    distinct: bool = False

    def satisfies(self, wanted: "MaskSettings") -> bool:
        """Whether data under this mask shows no more than `wanted` would."""
        return (
            self.resolution <= wanted.resolution
            and self.min_count >= wanted.min_count
            and set(self.keep) <= set(wanted.keep)
            and (self.latitude, self.longitude) == (wanted.latitude, wanted.longitude)
            and wanted.bounds in (None, self.bounds)
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """What an operation key is made from. `config` maps each field to a digest of its value."""

    slot: Slot
    dataset_version: str
    code_version: str
    config: Mapping[str, str] = field(default_factory=dict)
    source: Revision | None = None
    mask: MaskSettings | None = None
    invalidations: int = 0
    inputs: Annotated[tuple[Input, ...], Shared()] = ()
    # What the body read besides. None until it has run, and for a result whose reads nobody watched.
    reads: tuple[Read, ...] | None = None
    # The heads that it got with `load`.
    loaded: Annotated[tuple[Input, ...], Shared()] = ()
    # The slot's own earlier version, if the body used that.
    previous: Input | None = None
    # The result itself, where all the rest does not decide it.
    result: str | None = None

    @property
    def all_inputs(self) -> tuple[Input, ...]:
        return extended(self.inputs, (*self.loaded, self.previous) if self.previous else self.loaded)

    @property
    def envelope(self) -> Envelope | None:
        return self.source.envelope if self.source else None

    @property
    def care_label(self) -> Label | None:
        return self.source.care_label if self.source else None

    @property
    def version(self) -> str:
        return self.envelope.version if self.envelope else self.dataset_version

    @property
    def source_uri(self) -> str:
        return redacted(self.source.uri) if self.source else ""

    @property
    def parameters(self) -> Mapping[str, Any]:
        return self.envelope.parameters if self.envelope else {}


Action = Literal["reject", "hold", "warn"]


@dataclass(frozen=True, slots=True)
class Verdict:
    """A gate's answer. `action` is what a failure does: reject the result, hold it for approval, or warn."""

    passed: bool
    message: str = ""
    action: Action = "reject"
    failed_rows: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Check:
    """A verdict, with the gate that gave it and the bytes that it judged.

    `error` marks a gate that broke, which says nothing about the data but still blocks. `reads` are a
    function gate's. `declined` marks a hold that an operator turned down.
    """

    gate: str
    checksum: str
    verdict: Verdict
    fingerprint: str = ""
    error: bool = False
    declined: bool = False
    reads: tuple[Read, ...] | None = None

    def fails(self, action: Action) -> bool:
        return not self.verdict.passed and self.verdict.action == action


@dataclass(frozen=True, slots=True)
class Emitted:
    """An event of the user's own, from `step.emit`."""

    name: str
    payload: Mapping[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Operation:
    """A key, and the artifact that it gave.

    `config_file` names the config that a replay needs, in the private store; format 1 has it in `config`.
    `code` has a short digest for each function and constant behind the code version, so that a change can
    be named.
    `stable_code` is the code version without unstable globals and libraries' module paths. `effect` is
    what readers count, where the work is somewhere else. `recipe_key` is the key before reads and result
    entered it.
    """

    key: str
    event_key: str
    recipe: Recipe
    artifact: Artifact
    at: datetime
    seed: int
    seconds: float
    tools: Mapping[str, str]
    profile: Profile | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    config_file: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    emitted: tuple[Emitted, ...] = ()
    checks: tuple[Check, ...] = ()
    log_digest: str = ""
    code: Mapping[str, str] = field(default_factory=dict)
    # False for a body that the orchestrator ran by itself, which we cannot run again.
    replayable: bool = True
    stable_code: str = ""
    effect: str | None = None
    recipe_key: str = ""
    # False where the result is not expected to come again from the same recipe and reads.
    repeatable: bool | None = None
    # Where one body made several outputs: each one's dataset and checksum.
    outputs: tuple[tuple[str, str], ...] = ()
    # The branch on which its body ran, if it was staged from one.
    branch: str | None = None

    @property
    def identity(self) -> str:
        """What a rollback bars and a rejection turns down: the bytes, or all the outputs' as a set."""
        if not self.outputs:
            return self.artifact.checksum
        return f"outputs:{blake3(repr(self.outputs).encode()).hexdigest()}"

    @property
    def is_repeatable(self) -> bool:
        return self.replayable and self.recipe.result is None if self.repeatable is None else self.repeatable


@dataclass(frozen=True, slots=True, kw_only=True)
class About:
    """What a catalogue says of a dataset."""

    description: str = ""
    license: str | None = None
    steward: str | None = None
    publisher: str | None = None
    contact: str | None = None
    keywords: tuple[str, ...] = ()
    ai_model: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Publication:
    """A slot's head from `at` on. With no `artifact`, the slot has no head.

    `public` is true if the bytes belong under `public/`: they were declared public and passed their gates.
    `previous` is the last head that had other bytes. `areas` is a digest of the protected areas that the
    bytes were checked against. `rejected` is true if the gates have rejected the bytes since.
    """

    slot: Slot
    sequence: int
    at: datetime
    outcome: Outcome
    key: str | None = None
    artifact: Artifact | None = None
    previous: Artifact | None = None
    protection: Protection = field(default_factory=Protection)
    public: bool = False
    mask: MaskSettings | None = None
    areas: str | None = None
    sha256: str | None = None
    run_id: str | None = None
    rejected: bool = False
