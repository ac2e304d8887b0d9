"""Evaluate a result against today's gates and governance. Every path to a head goes through `evaluate`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kfm_dagster.engine.beside import CandidateAmongOthers, Others
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.inputs import Origin
from kfm_dagster.engine.terms import Terms
from kfm_dagster.governance.flow import Ruling, approved, stored_grounds
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.errors import ArtifactDamaged, Outage, describe
from kfm_dagster.model.gate import Candidate, Gate
from kfm_dagster.model.journal import Waiting
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.records import Action, Artifact, Check, Input, Operation, Outcome, Slot, Verdict
from kfm_dagster.model.state import APPROVAL, OUTPUTS, SlotState, rejects
from kfm_dagster.store.codecs import Unreadable
from kfm_dagster.telemetry import tracing
from kfm_dagster.versioning.reads.surroundings import Surroundings

# The name of a check that is no gate.
ROLLED_BACK = "rolled_back"
_BARRED = Verdict(False, "these bytes were rolled back once, and have come again from new inputs", "hold")


@dataclass(frozen=True, slots=True, kw_only=True)
class Evaluation:
    """What today's rules say of an operation's result.

    `grounds` are the codes that an approval would have to cover. `unknown` names the gates whose verdicts
    were not on record: they were run, unless the caller asked that none be.
    """

    terms: Terms
    operation: Operation
    inputs: tuple[Input, ...]
    ruling: Ruling
    areas: str | None
    checks: tuple[Check, ...]
    grounds: tuple[str, ...]
    unknown: tuple[str, ...]
    # The gates whose verdicts on record rest on something unwatched. Every step asks them again.
    doubtful: tuple[str, ...] = ()

    @property
    def refusal(self) -> Outcome | None:
        if any(check.fails("reject") for check in self.checks):
            return Outcome.REJECTED
        return Outcome.HELD if any(check.fails("hold") for check in self.checks) else None

    @property
    def validated(self) -> bool | None:
        return self.refusal is not Outcome.REJECTED if self.unknown else None

    @property
    def failures(self) -> str:
        action: Action = "reject" if self.refusal is Outcome.REJECTED else "hold"
        failing = (check for check in self.checks if check.fails(action))
        return "; ".join(f"{check.gate}: {verbatim(check.verdict.message.rstrip('.'))}" for check in failing)

    def is_head(self, state: SlotState) -> bool:
        """Whether publishing this would leave the head as it is."""
        head, wanted = (
            state.head,
            (self.operation.key, self.ruling.protection, self.ruling.public, self.areas),
        )
        same = head is not None and (head.key, head.protection, head.public, head.areas) == wanted
        return same and not (head and head.rejected)

    def is_of_head(self, state: SlotState) -> bool:
        """Whether the refusal is about bytes that are published already."""
        own = not any(each.gate == OUTPUTS for each in self.checks)
        return own and self.operation.artifact.same_content(state.artifact)

    def is_on_record(self, state: SlotState, definition: Definition) -> bool:
        """Whether the ledger says all of this already, so that a step would write nothing."""
        if self.refusal:
            waiting = state.waiting
            refused = waiting and (waiting.operation.key, waiting.outcome, waiting.protection)
            same = refused == (self.operation.key, self.refusal, self.ruling.protection)
            return same and not self.unknown and not self.unseen_in(state.waiting)
        said = (state.checks, state.about, state.waiting) == (self.checks, definition.about, None)
        return said and self.is_head(state)

    def unseen_in(self, shown: Waiting | None) -> bool:
        """Whether this is held for a cause that the waiting result did not show."""
        checks = {check.gate: check for check in (shown.checks if shown else ())}
        held = [check for check in self.checks if check.fails("hold")]
        for check in (each for each in held if each.fingerprint):
            then = checks.get(check.gate)
            if then is None:
                return True
            altered = then.fingerprint != check.fingerprint or then.reads not in (None, check.reads)
            # A rejection by an operator is added to the gate's own words.
            rejected = then.verdict.message.startswith(f"{check.verdict.message.rstrip('.')}, and ")
            if altered and then.verdict != check.verdict and not rejected:
                return True
        told = [checks[APPROVAL].verdict.message] if APPROVAL in checks else []
        seen = {*checks, *(shown.grounds if shown and shown.grounds else stored_grounds(told))}
        return bool(held) and not set(self.grounds) <= seen


def evaluate(
    terms: Terms,
    state: SlotState,
    operation: Operation,
    origin: Origin,
    *,
    load: Callable[..., Any] | None = None,
    staged: Mapping[Slot, Callable[..., Any]] | None = None,
    known: Sequence[Check] = (),
    run_gates: bool = True,
) -> Evaluation:
    """`load` gives a fresh copy of a value that is not in the store yet, and `staged` of the body's others.

    A gate whose verdict is `known`, or whose pass is on record, is not asked again. A failure on record is,
    unless no gate may run.
    """
    engine, definition = terms.engine, terms.definition
    artifact, slot = operation.artifact, operation.recipe.slot
    masked, own = operation.recipe.mask is not None, terms.kept_down(state, operation)
    ruling = terms.rule(slot, combined([origin.inherited, own]), origin.envelope, masked=masked)
    protection = ruling.protection
    inherited_areas = [each for each in protection.areas if each not in terms.declared.areas]
    baseline = _baseline(state, artifact)
    setting = repr(
        (protection.told, protection.areas, ruling.public, artifact.codec, baseline and baseline.checksum)
    )
    # A check may read the body's other outputs.
    setting += repr(operation.outputs) if operation.outputs else ""
    if run_gates:
        on_record = [each for each in state.checks if each.verdict.passed or each.verdict.action == "warn"]
        # A hold on record may have passed only by an approval that has been revoked since.
        on_record = [each for each in on_record if not (state.revocations and each.verdict.action == "hold")]
    else:
        on_record = [*(state.waiting.checks if state.waiting else ()), *state.checks]
    remembered = {(each.gate, each.checksum, each.fingerprint): each for each in (*on_record, *known)}
    checks, unknown, doubtful = list(operation.checks), [], []
    for gate in definition.all_gates:
        fingerprint = sha256(f"{definition.fingerprints[gate.name]} {setting}")
        reach = definition.gate_reaches.get(gate.name)
        around = engine.surroundings([reach], definition.ignore_reads, writes=run_gates) if reach else None
        around = around and replace(around, look_up=definition.look_up)
        check = remembered.get((gate.name, artifact.checksum, fingerprint))
        if check and (around is None or check in known or around.hold(check.reads)):
            doubts = around and check not in known and around.has_unwatched(check.reads or ())
            if not (doubts and run_gates):
                checks.append(check)
                doubtful += [gate.name] if doubts else []
                continue
        unknown.append(gate.name)
        if run_gates:
            candidate = CandidateAmongOthers(
                _slot=slot,
                _load=load or partial(engine.load, artifact),
                _load_baseline=lambda: _load_baseline(engine, baseline),
                checksum=artifact.checksum,
                guarded=ruling.protection.guarded,
                sovereignty=ruling.protection.sovereignty,
                public=ruling.public,
                _load_areas=lambda: [terms.outlines(each) for each in inherited_areas],
                _quotable=engine.preview and not ruling.grounds,
                _others=Others(engine, operation, staged or {}),
            )
            checks.append(_ask(gate, candidate, fingerprint, around))
    grounds = [*ruling.grounds, *(check.gate for check in checks if check.fails("hold"))]
    if definition.governance or ruling.grounds:
        verdict = Verdict(
            not ruling.grounds,
            " and ".join(dict.fromkeys(ruling.grounds.values())) or "None is needed.",
            "hold",
        )
        checks.append(Check(gate=APPROVAL, checksum=artifact.checksum, verdict=verdict))
    if state.bars(operation):
        # With the sequence number in it, no earlier answer covers this one.
        grounds.append(f"{ROLLED_BACK}:{state.sequence}")
        if not approved(state, artifact.checksum, protection, grounds):
            checks.append(Check(gate=ROLLED_BACK, checksum=artifact.checksum, verdict=_BARRED))
    if not run_gates and state.waiting and state.waiting.operation.key == operation.key:
        checks += [each for each in state.waiting.checks if each.gate == OUTPUTS]
    return Evaluation(
        terms=terms,
        operation=operation,
        inputs=origin.inputs,
        ruling=ruling,
        areas=definition.areas if ruling.public else None,
        checks=tuple(_decided(check, state, operation, protection, grounds) for check in checks),
        grounds=tuple(grounds),
        unknown=tuple(unknown),
        doubtful=tuple(doubtful),
    )


def explain(slot: Slot, evaluation: Evaluation, *, of_head: bool) -> str:
    """Why a result was refused, and what to do next. With `of_head`, the bytes are published already."""
    if evaluation.refusal is Outcome.HELD:
        return (
            f"{slot} is held for approval: {evaluation.failures}. The published version is untouched. "
            f"To publish it: {slot.command('approve')} --reason REASON"
        )
    if of_head:
        meanwhile = (
            "It has no public copy, and its readers wait," if rejects(evaluation.checks) else "It stays"
        )
        return (
            f"The published version of {slot} fails today's gates: {evaluation.failures}. {meanwhile} until "
            f"it passes or is replaced, or taken back with: {slot.command('rollback')} --reason REASON"
        )
    return (
        f"{slot} was rejected: {evaluation.failures}. The published version is untouched. "
        f"To inspect the result: {slot.command('get')} --rejected"
    )


def _baseline(state: SlotState, artifact: Artifact) -> Artifact | None:
    """The head that these bytes replace, or replaced. Bytes that were rolled back are no yardstick."""
    found = state.head.previous if state.head and artifact.same_content(state.artifact) else state.artifact
    return None if found is None or found.checksum in state.revoked else found


def _load_baseline(engine: Engine, baseline: Artifact | None) -> Any:
    with suppress(ArtifactDamaged, Unreadable):
        return baseline and engine.load(baseline)
    return None


def _ask(gate: Gate, candidate: Candidate, fingerprint: str, around: Surroundings | None) -> Check:
    broke, watch = False, around and around.watch()
    with tracing.span("kfm.gate", gate=gate.name), watch.running(sys._getframe()) if watch else nullcontext():
        try:
            verdict = gate.check(candidate)
        except Outage:
            raise
        except Exception as error:
            verdict, broke = (
                Verdict(False, f"the gate broke, which says nothing of the data: {describe(error)}"),
                True,
            )
    if not isinstance(verdict, Verdict) or verdict.action not in ("reject", "hold", "warn"):
        verdict, broke = Verdict(False, "the gate broke: it must answer with a kfm.Verdict"), True
    return Check(
        gate=gate.name,
        checksum=candidate.checksum,
        verdict=verdict,
        fingerprint=fingerprint,
        error=broke,
        reads=around.all_reads(watch) if around and watch else None,
    )


def _decided(
    check: Check, state: SlotState, operation: Operation, protection: Protection, grounds: Sequence[str]
) -> Check:
    """A hold that someone has already answered."""
    if not check.fails("hold") or check.gate == OUTPUTS:
        return check
    message = check.verdict.message.rstrip(".")
    if rejections := state.decisions("reject", operation.identity):
        said = f"{message}, and {rejections[-1].who} rejected it ({rejections[-1].reason})"
        return replace(check, verdict=replace(check.verdict, message=said, action="reject"), declined=True)
    if approved(state, check.checksum, protection, grounds):
        said = f"{message}, and {state.decisions('approve', check.checksum)[-1].who} approved it"
        return replace(check, verdict=replace(check.verdict, passed=True, message=said))
    return check
