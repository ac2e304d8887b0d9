"""Public heads as files that stay in one place, for tools that remember a path."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.names import slot_path
from kfm_dagster.model.records import Artifact, Publication, Slot
from kfm_dagster.outbox.sinks.heads import HeadSink, stem
from kfm_dagster.store.local import sync, temporary_in
from kfm_dagster.store.store import Store


class ExportSink(HeadSink):
    """Keeps each public head at `<folder>/<dataset>/<partition>/<dataset>_<partition>.<suffix>`."""

    _local = True

    def __init__(self, folder: str | os.PathLike[str], *, name: str = "export") -> None:
        if "://" in os.fspath(folder):
            raise UsageError("ExportSink writes to a folder. For a bucket, set the IO manager's public_url.")
        self._given = Path(folder).expanduser()
        self.folder = self._given.absolute()
        self.name = name

    def within(self, folder: Path) -> "ExportSink":
        """The same sink, with a relative path starting at `folder`."""
        return ExportSink(folder / self._given, name=self.name)

    def hold(self, slot: Slot, head: Publication | None, store: Store) -> None:
        folder, kept = self.folder / slot_path(slot), None
        try:
            if head and head.artifact:
                kept = _write(head.artifact, folder / stem(slot), store)
        finally:
            # Also if the new head could not be written, since the old one may have been withdrawn.
            if folder.is_dir():
                _clear(folder, stem(slot), kept)


def _write(artifact: Artifact, bare: Path, store: Store) -> Path:
    path = bare if artifact.codec == "directory" else bare.with_name(bare.name + store.suffix(artifact))
    new = temporary_in(path.parent)
    store.export(artifact, new, public=True)
    if path.exists() and (path.is_dir() or new.is_dir()):
        path.rename(temporary_in(path.parent))
    return new.replace(path)


def _clear(folder: Path, name: str, kept: Path | None) -> None:
    """Files that others put there under other names stay."""
    for path in folder.iterdir():
        if path == kept or not (path.name.partition(".")[0] == name or path.name.startswith(".kfm-")):
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    sync(folder)
    with suppress(OSError):
        folder.rmdir()
