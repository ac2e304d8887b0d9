"""What must hold before any body runs: names that the ledger can hold, and folders that are safe to use."""

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.work import Work
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.names import check_limits
from kfm_dagster.store.local import LocalBlobs

MOUNTS = Path("/proc/self/mounts")
_NETWORK = (
    *("nfs", "cifs", "smb", "9p", "ceph", "lustre", "gpfs", "beegfs", "panfs", "afs", "ocfs2", "gfs2"),
    *(
        "fuse.sshfs",
        "fuse.glusterfs",
        "fuse.ceph",
        "fuse.s3fs",
        "fuse.gcsfuse",
        "fuse.juicefs",
        "fuse.rclone",
    ),
)
_POSTGRES = "set KFM_LEDGER_URL to postgresql://USER@HOST/DATABASE, then run kfm restore if it has history"


def check(engine: Engine, works: Sequence[Work]) -> None:
    for work in works:
        check_limits(work.slot, work.definition.pipeline)
    for problem in unsafe_folders(engine):
        raise UsageError(problem)


def unsafe_folders(engine: Engine) -> Iterator[str]:
    """Each problem, with the setting that mends it."""
    ledger = Path(engine.ledger.removeprefix("sqlite:///")).absolute() if engine.embedded else None
    needed = [(engine.home, "KFM_HOME"), (engine.home / "scratch", "KFM_HOME")]
    if ledger:
        needed.append((ledger.parent, "KFM_LEDGER_URL" if engine.ledger_url else "KFM_HOME"))
    if isinstance(private := engine.store.private, LocalBlobs):
        needed.append((private.root, "KFM_STORE_URL" if engine.store_url else "KFM_HOME"))
    closed: dict[Path, str] = {}
    for folder, setting in needed:
        there = _nearest(folder)
        if not os.path.isdir(there) or not os.access(there, os.W_OK | os.X_OK):  # noqa: PTH112
            closed.setdefault(there, setting)
    if ledger and os.path.lexists(ledger) and not os.access(ledger, os.R_OK | os.W_OK):
        closed[ledger] = "KFM_LEDGER_URL"
    for there, setting in closed.items():
        yield f"This user cannot write to {there}. Grant that, or set {setting} to a place that it can write."
    if (
        ledger
        and engine.workers_share != "host"
        and (kind := _file_system(ledger, MOUNTS)).startswith(_NETWORK)
    ):
        yield (
            f"The ledger {ledger} is on a network file system ({kind}), where SQLite is corrupted if two "
            f"machines use it. Move KFM_HOME to a local disk, or {_POSTGRES}. If only one machine ever "
            "uses it, set KFM_WORKERS_SHARE=host."
        )


def not_shared(engine: Engine, remote: str) -> str | None:
    """The problem, if steps run on other machines. `remote` names what sends them there."""
    causes, shared = [], engine.workers_share
    if engine.embedded and shared != "host":
        causes.append(f"the ledger is SQLite ({_POSTGRES})")
    if not shared and any(
        isinstance(each, LocalBlobs) for each in (engine.store.private, engine.store.public)
    ):
        causes.append("the store is a folder (set KFM_STORE_URL, and any KFM_PUBLIC_URL, to s3://...)")
    if not causes:
        return None
    way_out = (
        "If all steps do run on one host and see the same folders, set KFM_WORKERS_SHARE=host."
        if engine.embedded
        else "If all workers mount the same folders, set KFM_WORKERS_SHARE=disk."
    )
    return (
        f"{remote} may run steps on other machines, but {' and '.join(causes)}. "
        f"Each machine would keep its own, and miss what the others publish. {way_out}"
    )


def _nearest(folder: Path) -> Path:
    # Unlike Path.exists, this does not raise behind a closed folder.
    while not os.path.lexists(folder) and folder != folder.parent:
        folder = folder.parent
    return folder


@lru_cache(maxsize=16)
def _file_system(path: Path, mounts: Path) -> str:
    """Empty where the system has no table of mounts."""
    lines = mounts.read_text(errors="replace").splitlines() if mounts.exists() else []
    kinds = {Path(line.split()[1].replace(r"\040", " ")): line.split()[2] for line in lines}
    real = Path(os.path.realpath(path))
    return next((kinds[each] for each in (real, *real.parents) if each in kinds), "")
