"""What a body is told about the slot that it works on."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kfm_dagster.model import keys
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Emitted, Recipe
from kfm_dagster.outbox.announcements import OUR_EVENTS

# With our own fields around it, an event still fits in a message of SNS.
MAX_EVENT_BYTES = 200_000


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
    emitted: list[Emitted] = field(default_factory=list, init=False)

    @classmethod
    def of(cls, recipe: Recipe) -> "Step":
        """Without the source's snapshot."""
        return cls(
            source_uri=recipe.source_uri,
            partition=recipe.slot.partition or None,
            parameters=copy.deepcopy(recipe.parameters),
            seed=keys.seed(recipe.slot),
        )

    def emit(self, name: str, payload: Mapping[str, Any]) -> None:
        """Send an event of your own if, and only if, this result changes the head's bytes."""
        if not isinstance(name, str) or not name.strip() or name in OUR_EVENTS:
            raise UsageError(f"An event needs a name, other than {', '.join(OUR_EVENTS)}.")
        try:
            text = json.dumps({**payload}, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(
                f"The payload of event {name} must be a mapping of JSON values: {error}"
            ) from None
        if len(text) > MAX_EVENT_BYTES:
            raise UsageError(f"The payload of event {name} is larger than {MAX_EVENT_BYTES} bytes.")
        self.emitted.append(Emitted(name, json.loads(text)))
