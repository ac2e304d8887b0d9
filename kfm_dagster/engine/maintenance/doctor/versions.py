"""The installed libraries, against those that this release and these definitions need."""

from collections.abc import Iterable, Iterator
from importlib import metadata

from packaging.requirements import Requirement

from kfm_dagster.engine.maintenance.doctor import Finding

_NAME = "kfm-dagster"
# The extra that each class needs. They are named, since importing some of them is slow.
_EXTRAS = {"H3Mask": "geo", "Bias": "bias", "LakeFSSink": "lakefs"}


def check_versions(used: Iterable[object]) -> Iterator[Finding]:
    """`used` are the gates, masks and sinks of the definitions."""
    needed = sorted({_EXTRAS[name] for each in used if (name := type(each).__name__) in _EXTRAS})
    faults = [
        Finding("versions", "fault", problem, f'In a clone of kfm_dagster, run: pip install "{target}"')
        for extra, target in [("", "."), *((each, f".[{each}]") for each in needed)]
        for problem in _unmet(extra)
    ]
    extras = metadata.metadata(_NAME).get_all("Provides-Extra", [])
    present = [each for each in extras if each not in ("all", "dev") and not any(_unmet(each))]
    summary = f"kfm_dagster {metadata.version(_NAME)}, with the extras: {', '.join(present) or 'none'}."
    yield from faults or [Finding("versions", "ok", summary)]


def _unmet(extra: str) -> Iterator[str]:
    for wanted in map(Requirement, metadata.requires(_NAME) or ()):
        if wanted.marker.evaluate({"extra": extra}) if wanted.marker else not extra:
            try:
                found = metadata.version(wanted.name)
            except metadata.PackageNotFoundError:
                yield f"{wanted.name} is needed, and is not installed."
                continue
            if not wanted.specifier.contains(found, prereleases=True):
                yield f"{wanted.name}{wanted.specifier} is needed, and {found} is installed."
