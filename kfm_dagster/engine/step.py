"""What a body is told about the slot that it works on."""

import copy
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from kfm_dagster.model import keys
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.nesting import holds_more, is_deeper
from kfm_dagster.model.records import Emitted, Recipe
from kfm_dagster.outbox.announcements import OUR_EVENTS

# With our own fields around it, an event still fits in a message of SNS.
MAX_EVENT_BYTES = 200_000


class Later:
    """A value that is made when it is first asked for."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.get = cache(make)

    @property
    def was_asked_for(self) -> bool:
        return self.get.cache_info().misses > 0


class _Lazy:
    """A field that may be given a `Later`."""

    def __init__(self, default: Callable[[], Any]) -> None:
        self._default = default

    def __set_name__(self, _: type, name: str) -> None:
        self._name = f"_{name}"

    def __get__(self, step: object, _: type) -> Any:
        value = self if step is None else vars(step)[self._name]
        return value.get() if isinstance(value, Later) else value

    def __set__(self, step: object, value: Any) -> None:
        vars(step)[self._name] = Later(self._default) if value is self else value

    def __repr__(self) -> str:
        return "..."


def _lazy(default: Callable[[], Any]) -> Any:
    return field(default=_Lazy(default), repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Step:
    """Given to the argument that is annotated with it. In a unit test, make one yourself."""

    # A local, read-only snapshot with the original file's name. Without a source, it names nothing.
    source: Path = Path("<this asset has no source>")
    # The same for each of a mapping of sources. That of a `Files` is a folder.
    sources: Mapping[str, Path] = field(default_factory=dict)
    source_uri: str = ""
    partition: str | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    # The value of the slot's own head, or None. With several outputs, a dict of them by name.
    previous: Any = _lazy(lambda: None)  # noqa: RUF009
    # An empty folder, which is removed after the commit.
    scratch: Path = _lazy(lambda: Path(mkdtemp(prefix="kfm-")))  # noqa: RUF009
    emitted: list[Emitted] = field(default_factory=list, init=False)

    @classmethod
    def of(cls, recipe: Recipe, **more: Any) -> "Step":
        """Without the source's snapshot."""
        return cls(
            source_uri=recipe.source_uri,
            partition=recipe.slot.partition or None,
            parameters=copy.deepcopy(recipe.parameters),
            seed=keys.seed(recipe.slot),
            **more,
        )

    def emit(self, name: str, payload: Mapping[str, Any]) -> None:
        """Send an event of your own if, and only if, this result changes the head's bytes."""
        if not isinstance(name, str) or not name.strip() or name in OUR_EVENTS:
            raise UsageError(f"An event needs a name, other than {', '.join(OUR_EVENTS)}.")
        if is_deeper(payload, keys.MAX_DEPTH):
            raise UsageError(
                f"The payload of event {name} nests deeper than {keys.MAX_DEPTH} levels. Flatten it."
            )
        too_large = UsageError(
            f"The payload of event {name} is larger than {MAX_EVENT_BYTES} bytes. Send less."
        )
        if holds_more(payload, MAX_EVENT_BYTES):
            raise too_large
        try:
            text = json.dumps({**payload}, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The payload of event {name} must be a mapping of JSON values: {error}"
            ) from None
        if len(text) > MAX_EVENT_BYTES:
            raise too_large
        self.emitted.append(Emitted(name, json.loads(text)))
