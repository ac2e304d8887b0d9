"""What an orchestrator hands the engine, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.step import Step
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.journal import Run
from kfm_dagster.model.records import (
    Check,
    Input,
    Operation,
    Publication,
    Revision,
    Slot,
    Verdict,
)
from kfm_dagster.model.rules import Owner
from kfm_dagster.store.staged import Staged


@dataclass(frozen=True, slots=True, kw_only=True)
class Produced:
    """A body's result. `verdicts` are the checks that the body made itself, by name."""

    value: Any
    metadata: Mapping[str, Any] = field(default_factory=dict)
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    log_digest: str = ""
    # The local copy of a file lasts while its Path does, and the value may lie inside one of these.
    borrowed: object = None
    # What readers count, if the value is None.
    data_version: str | None = None
    named_by_chance: bool = False
    # The engine adds the value's bytes.
    staged: Staged | None = None
    # What a body of several outputs gave for each, by dataset.
    outputs: Mapping[str, "Produced"] | None = None


# A body gets the inputs to load and, in a replay, the recorded config.
Body = Callable[[Step, Sequence[Input], Mapping[str, Any] | None], Produced]


@dataclass(frozen=True, kw_only=True)
class Work:
    """One slot to bring up to date.

    `config` enters the key, and `recorded_config` is what may be stored of it. `default_config` is true
    if the run changed none of it. `force` names the run that
    asks for an invalidation. `retried_outside` is true if the orchestrator retries the step by itself.
    """

    definition: Definition
    partition: str = ""
    body: Body
    upstreams: Callable[[], Sequence[Upstream]] = tuple
    config: Mapping[str, Any] = field(default_factory=dict)
    default_config: bool = False
    recorded_config: Mapping[str, Any] = field(default_factory=dict)
    run: Run = field(default_factory=Run)
    owner: Owner | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    force: str | None = None
    replay: bool = False
    retried_outside: bool = False
    warn: Callable[[str], None] = lambda _: None
    # Calls the `Fetch`, and hands a value to the `copy_to` resource.
    fetch: Callable[[Step], Any] | None = None
    copy: Callable[[Any], None] | None = None
    # Why a stale earlier partition of its own stands in its way, if one does.
    stale: Callable[[], str | None] = lambda: None
    # Given the source's latest revision, the one to read. An incremental body may be due an earlier one.
    in_turn: Callable[[Revision], Revision] = lambda latest: latest
    # The same body's other outputs.
    others: Sequence["Work"] = ()

    @property
    def outputs(self) -> tuple["Work", ...]:
        return (self, *(replace(each, run=self.run, stale=self.stale) for each in self.others))

    @property
    def slot(self) -> Slot:
        return Slot(self.definition.dataset, self.partition)


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """How an attempt ended. `head` and `operation` are the slot's as it was left."""

    attempt: Attempt
    head: Publication | None = None
    operation: Operation | None = None
    checks: tuple[Check, ...] = ()
    error: Exception | None = None
