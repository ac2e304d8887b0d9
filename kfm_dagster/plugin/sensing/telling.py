"""What a tick says: which slots wait and why, and what it could not do."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from kfm_dagster.engine.plan import Action, Plan
from kfm_dagster.model.errors import KfmError
from kfm_dagster.model.names import counted, listed
from kfm_dagster.model.records import Slot

_MOST_WAITS, _MOST_PROBLEMS = 20, 5


class TickFailed(KfmError):
    """A sensor could not do all its work."""


class Wait(Enum):
    """Why a slot that is due gets no run yet."""

    TERMINATED = (
        "Its run {run} was terminated. It is asked for again when something changes, or run it yourself."
    )
    OTHER_CONFIG = (
        "Its last run failed with another config than its published version has, and nothing else has "
        "changed. See: {why}"
    )
    BACKOFF = "Its last run left work to do, and is repeated after {until:%H:%M:%S} UTC. See: {why}"
    ARRIVING = "Its files may still be arriving. It runs once two ticks have seen them the same."
    CHECK = "Its input {input} failed the blocking check {check} when that last ran."
    RUNNING = "A run of it is queued or at work."
    INPUT = "Its inputs are built first."


@dataclass
class Notes:
    """Slots of one dataset that wait for the same cause share a line."""

    left_alone: Sequence[str] = ()
    _problems: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    _first: dict[tuple[str, object], tuple[Slot, str]] = field(default_factory=dict)
    _counts: Counter[tuple[str, object]] = field(default_factory=Counter)

    def problem(self, dataset: str, text: str) -> None:
        self._problems[dataset][text] = None

    def wait(self, slot: Slot, why: Wait, **details: object) -> None:
        self._add(slot, why, why.value.format(why=slot.command("why"), **details))

    def not_due(self, plan: Plan) -> None:
        """Note the slot if it is not up to date, though no run would help."""
        failed = plan.last is not None and not plan.last.outcome.ok and plan.runs_body
        if plan.blocked_by or failed or plan.action in (Action.RUN, Action.REUSE):
            text, last = " ".join(plan.reasons), plan.last
            if failed and last and not plan.blocked_by and last.reason not in text:
                text += f" Its last attempt failed: {last.reason}"
            self._add(plan.slot, plan.blocked_by or failed, text)

    def _add(self, slot: Slot, cause: object, text: str) -> None:
        self._first.setdefault((slot.dataset, cause), (slot, text))
        self._counts[slot.dataset, cause] += 1

    @property
    def problems(self) -> list[str]:
        return [
            f"{dataset}: {each}"
            for dataset, texts in self._problems.items()
            for each in list(texts)[:_MOST_PROBLEMS]
        ]

    @property
    def waits(self) -> list[str]:
        """Those that only wait for a run come last."""
        causes = sorted(self._first, key=lambda each: each[1] in (Wait.RUNNING, Wait.INPUT))
        lines = []
        for cause in causes[:_MOST_WAITS]:
            (slot, text), more = self._first[cause], self._counts[cause] - 1
            lines.append(f"{slot} {f'and {more:,} more wait' if more else 'waits'}. {text}")
        if rest := sum(self._counts[each] for each in causes[_MOST_WAITS:]):
            lines.append(f"That leaves out {counted(rest, 'slot')}. See: kfm status")
        return lines

    def text(self) -> str:
        alone = f"Left to a schedule, an automation condition or a person: {listed(self.left_alone)}."
        return "\n".join(
            [*([*self.problems, *self.waits] or ["Nothing is due."]), *([alone] if self.left_alone else [])]
        )
