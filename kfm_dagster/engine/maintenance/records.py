"""The part of gc that tidies records rather than data, and its account of what has to stay."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.retained import Retained
from kfm_dagster.ledger import folding, maintenance, space
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.outbox import rotation
from kfm_dagster.outbox.list_files import LISTS_PREFIX
from kfm_dagster.outbox.mirror import KEYS_PREFIX, WAL_PREFIX
from kfm_dagster.outbox.sinks.json_lines import JsonLinesSink
from kfm_dagster.store.blobs import Blob

# A deadline is judged from the one before it, which may lie a year before the window.
_BEYOND_WINDOWS = timedelta(days=400)
_LONGEST_SPAN = timedelta(days=36_500)
_LOCK_WAIT = 600
_REASONS = {
    "journal": "It is the history of every slot, and is never dropped.",
    "audit log": "It says who decided what and why, and is never dropped.",
    "history": "Keys, rollbacks and replays need every operation, publication and revision.",
    "attempts": "They are young, a slot's last, or the counts behind the objectives.",
    "outbox": "They are young, or not yet delivered. See: kfm outbox list",
    "WAL": "kfm restore rebuilds a lost ledger from it.",
    "key records": "Other tools look keys up in them.",
    "versions": "They are published versions and their sources. --keep-versions removes older ones.",
    "other artifacts": "They are young, staged, held for approval, or in use by a run or a revision.",
    "JSON Lines": "Their readers may not have read them yet. Delete the .gz files when they have.",
}


@dataclass(frozen=True, slots=True)
class Tidied:
    attempts: int = 0
    outbox_rows: int = 0
    lock_files: int = 0
    rotated: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Kept:
    """`count` is of rows or files. The `size` of rows is that of their records, without any index."""

    kind: str
    count: int
    size: int
    reason: str


def tidy(
    engine: Engine, session: Session, since: datetime, active_runs: Collection[str], *, remove: bool
) -> Tidied:
    spans = (each.window + each.allowance for each in engine.objectives)
    horizon = clock.now() - _BEYOND_WINDOWS - min(max(spans, default=timedelta(0)), _LONGEST_SPAN)
    attempts = folding.fold(session, since, horizon, active_runs, remove=remove)
    rows = (maintenance.delete_delivered if remove else maintenance.count_delivered)(session, since)
    with session.locked(["the rotation of files"], _LOCK_WAIT):
        rotated = tuple(str(path) for path in _logs(engine) if rotation.due(path))
        for path in _logs(engine) if remove else ():
            rotation.rotate(path)
    if remove and (attempts or rows):
        space.compact(engine.ledger)
    return Tidied(attempts, rows, space.idle_locks(engine.ledger, remove=remove), rotated)


def kept(engine: Engine, session: Session, needs: Retained, artifacts: Mapping[str, Blob]) -> list[Kept]:
    """`artifacts` are those that stay."""
    private = engine.store.private
    logs = [each for path in _logs(engine) for each in (path, *rotation.archives(path)) if each.is_file()]
    found = space.held(session) | {
        "WAL": _sum(blob.size for prefix in (WAL_PREFIX, LISTS_PREFIX) for blob in private.list(prefix)),
        "key records": _sum(blob.size for blob in private.list(KEYS_PREFIX)),
        "versions": _sum(blob.size for name, blob in artifacts.items() if name in needs.versions),
        "other artifacts": _sum(blob.size for name, blob in artifacts.items() if name not in needs.versions),
        "JSON Lines": _sum(each.stat().st_size for each in logs),
    }
    return [Kept(kind, count, size, _REASONS[kind]) for kind, (count, size) in found.items() if count]


def _sum(sizes: Iterable[int]) -> tuple[int, int]:
    found = list(sizes)
    return len(found), sum(found)


def _logs(engine: Engine) -> list[Path]:
    own = [engine.home / name for name in ("events.jsonl", "openlineage.jsonl")]
    sinks = [each.path for each in engine.receivers if isinstance(each, JsonLinesSink)]
    return sorted({each.resolve() for each in (*own, *sinks)})
