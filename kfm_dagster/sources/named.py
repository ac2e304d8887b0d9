"""A mapping of sources, and the ways to treat one source and several alike."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Revision
from kfm_dagster.sources.base import SourceKind
from kfm_dagster.sources.dimensions import Dimension
from kfm_dagster.sources.events import EventSource
from kfm_dagster.sources.fetch import Fetch
from kfm_dagster.sources.files import Files
from kfm_dagster.sources.located import Located
from kfm_dagster.sources.source import Source

Part = SourceKind | Files


@dataclass(frozen=True, slots=True)
class Named:
    """`parts` are in the order of their names."""

    parts: Mapping[str, Part]

    def describe(self) -> str:
        return ", ".join(f"{name}={each.describe()}" for name, each in self.parts.items())

    def within(self, folder: Path) -> "Named":
        return Named({name: each.within(folder) for name, each in self.parts.items()})


AnySource = Part | Named
# What a user may give as `source=`.
Given = Part | Mapping[str, Source | Files | EventSource]


def declared(given: object) -> AnySource | None:
    """Raises UsageError unless it is a source, or a mapping of them."""
    if given is None or isinstance(given, SourceKind | Files):
        return given
    if not isinstance(given, Mapping):
        raise UsageError(
            f"source= takes a kfm.Source(...), not a {type(given).__name__}. "
            "For several files, give a kfm.Files(...), or a mapping from names to sources."
        )
    if not given:
        raise UsageError("source= is an empty mapping. Name a source in it, or leave it out.")
    for name, each in given.items():
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise UsageError(f"The name of a source must be text on one line, not {name!r}.")
        if not isinstance(each, Source | Files | EventSource):
            alone = " Make it the only source of an asset that this one reads." * isinstance(each, Fetch)
            raise UsageError(
                f"The source {name!r} is a {type(each).__name__}, but a mapping holds only "
                f"kfm.Source, kfm.Files and kfm.EventSource.{alone}"
            )
    if sum(isinstance(each, EventSource) for each in given.values()) > 1:
        raise UsageError("An envelope names one file of a dataset, so source= may hold one kfm.EventSource.")
    return Named({name: given[name] for name in sorted(given)})


def parts_of(source: AnySource | None) -> Mapping[str, Part]:
    """A single source has no name."""
    if source is None:
        return {}
    return source.parts if isinstance(source, Named) else {"": source}


def partitioned(source: AnySource | None, dimensions: Sequence[Dimension]) -> AnySource | None:
    """The source of a dataset whose partitions have these dimensions."""
    parts = {
        name: each.partitioned(dimensions) if isinstance(each, Source | Files) else each
        for name, each in parts_of(source).items()
    }
    return Named(parts) if isinstance(source, Named) else parts.get("")


def patterns(source: AnySource | None) -> list[Located]:
    return [each for each in parts_of(source).values() if isinstance(each, Located)]


def event_source(source: AnySource | None) -> EventSource | None:
    return next((each for each in parts_of(source).values() if isinstance(each, EventSource)), None)


def notified(
    source: AnySource | None, dataset: str, uri: str, known: Collection[str] | None
) -> list[Revision]:
    """What a new object is to a dataset. `known` is its partitions, or None if a file may add one."""
    matching = (each for each in parts_of(source).values() if isinstance(each, Source | Files))
    return [found for each in matching for found in each.matches(dataset, uri, known=known)]
