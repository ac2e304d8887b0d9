"""What a gate is, and what it is shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

from kfm_dagster.model.records import Slot, Verdict


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A result that waits to be published, or a head under audit."""

    _slot: Slot
    # It may be given an annotation, which chooses how a table loads.
    _load: Callable[..., Any]
    _load_baseline: Callable[[], Any] | None = None
    checksum: str
    # Whether it is sensitive, restricted or sovereign, and the authorities that it stands under.
    guarded: bool
    sovereignty: tuple[str, ...]
    # Whether it would be copied to `public/`.
    public: bool
    # The protected areas of what it was built from, each as GeoJSON.
    _load_areas: Callable[[], Sequence[Any]] = tuple
    # Whether a verdict may quote its values, if it is public.
    _quotable: bool = False

    @property
    def dataset(self) -> str:
        return self._slot.dataset

    @property
    def partition(self) -> str | None:
        return self._slot.partition or None

    @cached_property
    def value(self) -> Any:
        """The value as a reader would load it. Each gate gets a copy of its own."""
        return self._load()

    @cached_property
    def baseline(self) -> Any:
        """The version that it would replace, or None if there is none."""
        return self._load_baseline() if self._load_baseline else None


@runtime_checkable
class Gate(Protocol):
    """A check that runs before the commit. Its messages give counts and names, never a value of the data."""

    @property
    def name(self) -> str:
        """The asset check's name: letters, digits and underscores."""

    def fingerprint(self) -> str:
        """Text that changes whenever the gate could judge the same bytes otherwise. Each step asks for it."""

    def check(self, candidate: Candidate) -> Verdict: ...
