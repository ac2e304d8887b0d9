"""The files behind a revision, be it of one file, of a glob or of a mapping of sources."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from kfm_dagster.model.members import Member
from kfm_dagster.model.records import Artifact, Revision
from kfm_dagster.model.urls import redacted


def parts(source: Revision | None) -> tuple[Revision, ...]:
    """The revision of each source that was declared. These are what the ledger has on record."""
    return (source.parts or (source,)) if source else ()


def joined(named: Mapping[str, Revision]) -> Revision:
    """One revision for those of a mapping's sources. A single source has no name, and stands for itself."""
    if "" in named:
        return named[""]
    found = tuple(replace(each, name=name) for name, each in named.items())
    return Revision(
        slot=found[0].slot,
        uri=", ".join(f"{each.name}={redacted(each.uri)}" for each in found),
        revision=", ".join(each.revision for each in found if each.revision),
        envelope=next((each.envelope for each in found if each.envelope), None),
        parts=found,
    )


def artifact_of(member: Member) -> Artifact | None:
    if member.checksum is None:
        return None
    return Artifact(member.checksum, member.size, "file", member.name.rpartition("/")[2])


def each_file(source: Revision | None) -> Iterator[Revision]:
    """Every file as a revision of its own."""
    for part in parts(source):
        if part.files is None:
            yield part
        for each in part.files or ():
            yield Revision(
                slot=part.slot, uri=part.root + each.name, snapshot=artifact_of(each), folder=part.folder
            )


def snapshots(source: Revision | None) -> list[Artifact]:
    found = (each for part in parts(source) for each in (part.snapshot, *map(artifact_of, part.files or ())))
    return [each for each in found if each]


def unstamped(part: Revision) -> Revision:
    """Without its stamps, each file is read again before its snapshot is trusted."""
    files = part.files and tuple(Member(each.name, each.size, each.checksum) for each in part.files)
    return replace(part, stamp=None, files=files)


def unread(source: Revision) -> Revision:
    """Only where it is, and nothing of what it holds."""
    return replace(source, snapshot=None, files=None, parts=())
