"""Putting a result, or a head, before its gates."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.work import Definition
from kfm_dagster.governance.flow import Ruling, rule
from kfm_dagster.model.errors import ArtifactDamaged, describe
from kfm_dagster.model.gate import Candidate, Gate
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.labels import Label, Protection
from kfm_dagster.model.records import Action, Artifact, Check, Operation, Outcome, Slot, Verdict
from kfm_dagster.model.state import SlotState
from kfm_dagster.telemetry import tracing

APPROVAL = "approval"


@dataclass(frozen=True, slots=True)
class Judgment:
    """`grounds` are what an approval would have to cover. `ran` is false if every answer was remembered."""

    ruling: Ruling
    checks: tuple[Check, ...]
    grounds: tuple[str, ...]
    ran: bool

    @property
    def refusal(self) -> Outcome | None:
        if any(check.fails("reject") for check in self.checks):
            return Outcome.REJECTED
        return Outcome.HELD if any(check.fails("hold") for check in self.checks) else None

    @property
    def validated(self) -> bool | None:
        return self.refusal is not Outcome.REJECTED if self.ran else None

    @property
    def faults(self) -> str:
        action: Action = "reject" if self.refusal is Outcome.REJECTED else "hold"
        failing = (check for check in self.checks if check.fails(action))
        return "; ".join(f"{check.gate}: {check.verdict.message.rstrip('.')}" for check in failing)


def judge(
    engine: Engine,
    definition: Definition,
    state: SlotState,
    operation: Operation,
    inherited: Protection,
    envelope: Label | None,
    load: Callable[[], Any] | None = None,
) -> Judgment:
    """`load` gives a fresh copy of a value that is not in the store yet."""
    artifact, slot = operation.artifact, operation.recipe.slot
    ruling = rule(definition.protection, inherited, envelope, masked=operation.recipe.mask is not None)
    baseline = _baseline(state, artifact)
    setting = f"{ruling.protection} {ruling.public} {artifact.codec} {baseline and baseline.checksum}"
    remembered = {
        (check.gate, check.checksum, check.fingerprint): check
        for check in state.checks
        if check.verdict.passed or check.verdict.action == "warn"
    }
    checks, ran = list(operation.checks), False
    for gate in definition.all_gates:
        fingerprint = sha256(f"{definition.fingerprints[gate.name]} {setting}")
        check = remembered.get((gate.name, artifact.checksum, fingerprint))
        if check is None:
            candidate = Candidate(
                _slot=slot,
                _load=load or (lambda: engine.load(artifact)),
                _load_baseline=lambda: _load_baseline(engine, baseline),
                checksum=artifact.checksum,
                guarded=ruling.protection.guarded,
                sovereignty=ruling.protection.sovereignty,
                public=ruling.public,
            )
            check, ran = _ask(gate, candidate, fingerprint), True
        checks.append(check)
    grounds = (*ruling.grounds, *(check.gate for check in checks if check.fails("hold")))
    if definition.governance:
        verdict = Verdict(not ruling.grounds, " and ".join(ruling.grounds) or "None is needed.", "hold")
        checks.append(Check(gate=APPROVAL, checksum=artifact.checksum, verdict=verdict))
    decided = (_decided(check, state, ruling.protection.label, grounds) for check in checks)
    return Judgment(ruling, tuple(decided), grounds, ran)


def approved(state: SlotState, checksum: str, label: Label | None, grounds: Sequence[str]) -> bool:
    """An approval binds the slot, the bytes and the label, and covers only what its giver was shown."""
    given = (each.grounds for each in state.decisions("approve", checksum) if each.label == label)
    return set(grounds) <= set().union(*given)


def explain(slot: Slot, judgment: Judgment, *, of_head: bool) -> str:
    """Why a result was refused, and what to do next. With `of_head`, the bytes are published already."""
    if judgment.refusal is Outcome.HELD:
        return (
            f"{slot} is held for approval: {judgment.faults}. The published version is untouched. "
            f"To publish it: {slot.command('approve')} --reason REASON"
        )
    if of_head:
        return (
            f"The published version of {slot} fails today's gates: {judgment.faults}. It stays until it is "
            f"replaced, or taken back with: {slot.command('rollback')} --reason REASON"
        )
    return (
        f"{slot} was rejected: {judgment.faults}. The published version is untouched. "
        f"To inspect the result: {slot.command('get')} --rejected"
    )


def _baseline(state: SlotState, artifact: Artifact) -> Artifact | None:
    """The head that these bytes replace, or replaced. Bytes that were rolled back are no yardstick."""
    found = state.head.previous if state.head and artifact.same_content(state.artifact) else state.artifact
    return None if found is None or found.checksum in state.revoked else found


def _load_baseline(engine: Engine, baseline: Artifact | None) -> Any:
    with suppress(ArtifactDamaged):
        return baseline and engine.load(baseline)
    return None


def _ask(gate: Gate, candidate: Candidate, fingerprint: str) -> Check:
    broke = False
    with tracing.span("kfm.gate", gate=gate.name):
        try:
            verdict = gate.check(candidate)
        except Exception as error:
            verdict, broke = (
                Verdict(False, f"the gate broke, which says nothing of the data: {describe(error)}"),
                True,
            )
    if not isinstance(verdict, Verdict) or verdict.action not in ("reject", "hold", "warn"):
        verdict, broke = Verdict(False, "the gate broke: it must answer with a kfm.Verdict"), True
    return Check(
        gate=gate.name, checksum=candidate.checksum, verdict=verdict, fingerprint=fingerprint, error=broke
    )


def _decided(check: Check, state: SlotState, label: Label | None, grounds: Sequence[str]) -> Check:
    """A hold that someone has already answered."""
    if not check.fails("hold"):
        return check
    message = check.verdict.message.rstrip(".")
    if rejections := state.decisions("reject", check.checksum):
        said = f"{message}, and {rejections[-1].who} rejected it ({rejections[-1].reason})"
        return replace(check, verdict=replace(check.verdict, message=said, action="reject"))
    if approved(state, check.checksum, label, grounds):
        said = f"{message}, and {state.decisions('approve', check.checksum)[-1].who} approved it"
        return replace(check, verdict=replace(check.verdict, passed=True, message=said))
    return check
