"""Timing two sides in turn, and showing the result."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles

HEADER = "| Work | Ours | Beside | Its figure | Ratio | At most | Result |\n|---|---|---|---|---|---|---|"

# A side is given the number of the round, and answers with its seconds.
Side = Callable[[int], float]


@dataclass(frozen=True)
class Bench:
    folder: Path
    quick: bool

    def size(self, full: int) -> int:
        return max(full // 10, 2) if self.quick else full


@dataclass(frozen=True)
class Row:
    """Figures are in seconds, in bytes or `counted`. Without a `limit`, the row is only for information."""

    work: str
    ours: Sequence[float]
    peer: str
    theirs: Sequence[float]
    limit: float | None
    in_bytes: bool = False
    counted: bool = False

    def __str__(self) -> str:
        ratio = median(self.ours) / median(self.theirs)
        verdict = ("", "")
        if self.limit is not None:
            verdict = (f"{self.limit:.3g}", "met" if ratio <= self.limit else "**missed**")
        cells = (
            self.work,
            self._shown(self.ours),
            self.peer,
            self._shown(self.theirs),
            f"{ratio:#.3g}".rstrip("."),
        )
        return f"| {' | '.join((*cells, *verdict))} |"

    def _shown(self, figures: Sequence[float]) -> str:
        """The median, and the quartiles around it."""
        middle = median(figures)
        if self.counted:
            return f"{middle:,.0f}"
        size = (1e-6, "MB") if middle >= 1e6 else (1e-3, "KB")
        scale, unit = size if self.in_bytes else (1, "s") if middle >= 1 else (1e3, "ms")
        shown = f"{_rounded(middle * scale)} {unit}"
        if len(figures) == 1:
            return shown
        low, _, high = quantiles(figures, method="inclusive")
        return f"{shown} ({_rounded(low * scale)} to {_rounded(high * scale)})"


def _rounded(figure: float) -> str:
    return f"{float(f'{figure:.3g}'):,g}"


def timed(function: Callable[[int], object]) -> Side:
    def side(number: int) -> float:
        started = time.perf_counter()
        function(number)
        return time.perf_counter() - started

    return side


def in_turn(rounds: int, *sides: Side, warm_up: int = 1) -> list[list[float]]:
    """Each side's seconds. They take turns at going first, so that a busy moment hits them all."""
    found: list[list[float]] = [[] for _ in sides]
    for number in range(warm_up + rounds):
        for turn in range(len(sides)):
            index = (number + turn) % len(sides)
            found[index].append(sides[index](number))
    return [each[warm_up:] for each in found]


def expect(found: object, wanted: object) -> None:
    """A time counts only if the work was what the row says."""
    if found != wanted:
        raise RuntimeError(f"The benchmark expected {wanted!r}, and got {found!r}.")
