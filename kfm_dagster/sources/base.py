"""What the engine and the sensors ask of a source."""

from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from kfm_dagster.model.errors import SourceError, TransientError
from kfm_dagster.model.records import Revision, Slot

CHUNK = 1 << 20


class Closable(Protocol):
    def close(self) -> None: ...


# Whatever the store makes of a stream of bytes and a file name.
Staged = TypeVar("Staged", bound=Closable)
Stage = Callable[[Iterable[bytes], str], Staged]
S3Client = Callable[[], Any]


class SourceUnavailable(SourceError, TransientError):
    """A source cannot be read just now: it is being written, or its server is in trouble."""


class SourceChanged(SourceUnavailable):
    """A source was written to while it was being read."""


@runtime_checkable
class SourceKind(Protocol):
    def describe(self) -> str:
        """The declaration, without credentials."""

    def scan(
        self,
        dataset: str,
        partitions: Collection[str] | None,
        s3_client: S3Client,
        *,
        known: Collection[str] = (),
    ) -> list[Revision]:
        """Every revision that exists now, found without reading content.

        `partitions` is None to discover them, and `[""]` for a dataset that has none. `known` names the
        dataset's other partitions, so that `a_b_1.csv` is left to `a_b` when only `a` is asked for.
        A stamp from here shows change. Only one from `read` may be kept beside a snapshot.
        """

    def probe(self, revision: Revision, s3_client: S3Client) -> str | None:
        """A cheap token that changes with the file, or None if there is none. Raises SourceGone."""

    def choose(self, slot: Slot, on_record: Sequence[Revision], listed: Collection[str]) -> Revision:
        """The greatest revision that fits this source. `listed` are the URIs that a scan has just found.

        Raises NoSource if there is none, and SourceError if there is no single one.
        """

    def within(self, folder: Path) -> "SourceKind":
        """The same source, with relative paths starting at `folder`."""

    def read(
        self, revision: Revision, stage: Stage[Staged], s3_client: S3Client
    ) -> tuple[str | None, Staged | None]:
        """A stamp that may be trusted later, and the staged file: None if the snapshot is still good."""


def trusted_stamp(revision: Revision) -> str | None:
    return revision.stamp if revision.snapshot else None
