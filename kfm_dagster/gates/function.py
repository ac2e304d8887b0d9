"""What users list as gates, made into gates: a function is one, and each has a name of its own."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from kfm_dagster.gates.base import GateError, gate_name
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.gate import Candidate, Gate
from kfm_dagster.model.records import Verdict


@dataclass(frozen=True)
class FunctionGate:
    name: str
    function: Callable[[Any], Any]

    def fingerprint(self) -> str:
        from kfm_dagster.versioning import code_version

        return code_version(self.function)

    def check(self, candidate: Candidate) -> Verdict:
        answer = self.function(candidate.value)
        if isinstance(answer, Verdict):
            rows = None if answer.failed_rows is None else int(answer.failed_rows)
            return Verdict(self._truth(answer.passed), answer.message, answer.action, rows)
        passed = self._truth(answer)
        return Verdict(passed, "" if passed else f"{self.name} returned False")

    def _truth(self, answer: Any) -> bool:
        numpy = sys.modules.get("numpy")
        if isinstance(answer, bool) or (numpy and isinstance(answer, numpy.bool_)):
            return bool(answer)
        raise GateError(
            f"The gate {self.name} answered with a {type(answer).__name__}. Return True, False or a Verdict."
        )


def as_gate(gate: Gate | Callable[[Any], Any]) -> Gate:
    """The gate itself, or one that calls the function with the value."""
    if isinstance(gate, type):
        raise UsageError(f"{gate.__name__} is a class, not a gate. Write {gate.__name__}(...).")
    if isinstance(gate, Gate):
        gate_name(gate.name)
        return gate
    if not callable(gate):
        raise UsageError(
            f"A {type(gate).__name__} is not a gate. Give a function of the value, "
            "or wrap expectations in kfm.Expectations([...])."
        )
    name = getattr(getattr(gate, "func", gate), "__name__", type(gate).__name__)
    return FunctionGate(re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_") or "gate", gate)


@dataclass(frozen=True)
class _Numbered:
    name: str
    gate: Gate

    def fingerprint(self) -> str:
        return self.gate.fingerprint()

    def check(self, candidate: Candidate) -> Verdict:
        return self.gate.check(candidate)


def named_apart(gates: Iterable[Gate]) -> tuple[Gate, ...]:
    """The second gate of one name becomes `<name>_2`, and so on."""
    seen: Counter[str] = Counter()
    found = []
    for gate in gates:
        seen[gate.name] += 1
        found.append(gate if seen[gate.name] == 1 else _Numbered(f"{gate.name}_{seen[gate.name]}", gate))
    return tuple(found)


def function_behind(gate: Gate) -> Callable[[Any], Any] | None:
    """The user's function, whose reads are watched. Any other gate answers for itself, by its fingerprint."""
    gate = gate.gate if isinstance(gate, _Numbered) else gate
    return gate.function if isinstance(gate, FunctionGate) else None
