"""The local copies of its snapshots that a body reads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kfm_dagster.engine.core import Engine
from kfm_dagster.model.members import Member
from kfm_dagster.model.records import Revision
from kfm_dagster.model.snapshots import artifact_of, parts
from kfm_dagster.store.blobs import checked
from kfm_dagster.store.copies import room, safe_name

_THREADS = 8


def copies_of(engine: Engine, source: Revision | None, cleanup: ExitStack) -> dict[str, Any]:
    """A step's `source` and `sources`. A glob's folder lasts until `cleanup` ends."""
    copies = {
        each.name: _copy(engine, each, cleanup) for each in parts(source) if each.snapshot or each.files
    }
    if not copies:
        return {}
    only, *others = copies.values()
    return {
        "source": Path("<this asset has several sources, in step.sources>") if others else only,
        "sources": {name: each for name, each in copies.items() if name},
    }


def _copy(engine: Engine, part: Revision, cleanup: ExitStack) -> Path:
    if part.snapshot:
        copy: Path = engine.store.load(part.snapshot)
        return copy
    # Some formats are a folder, and are known by the end of its name.
    folder = cleanup.enter_context(room((engine.home / "scratch").absolute())) / safe_name(
        part.root.removesuffix("/")
    )

    def add(member: Member) -> None:
        artifact, path = artifact_of(member), folder / checked(member.name)
        assert artifact
        path.parent.mkdir(parents=True, exist_ok=True)
        engine.store.unpack(artifact, path)
        path.chmod(path.stat().st_mode & 0o444)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(add, part.files or ()))
    return folder
