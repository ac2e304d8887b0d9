"""What a materialization shows in the UI."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.work import Result
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.labels import combined
from kfm_dagster.model.records import Artifact
from kfm_dagster.outbox.public import published_uri
from kfm_dagster.plugin.declaration import DATASET_ID, protection_metadata
from kfm_dagster.plugin.event_log import CHECKSUM
from kfm_dagster.store.tables import as_pandas

_SERIALIZED = "kfm/dagster"
_PREVIEW_ROWS = 5
_PREVIEW_BYTES = 8 << 20


def recorded(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A body's own metadata as JSON, so that a duplicate can show it again and a replay can compare it."""
    values = dg.AssetMaterialization("any", metadata=metadata).metadata if metadata else {}
    return {name: _plain(value) for name, value in values.items()}


def _plain(value: dg.MetadataValue[Any]) -> Any:
    simple = isinstance(value, dg.TextMetadataValue | dg.IntMetadataValue | dg.BoolMetadataValue)
    if simple or (isinstance(value, dg.FloatMetadataValue) and math.isfinite(value.value or 0)):
        return value.value
    return {_SERIALIZED: dg.serialize_value(value)}  # type: ignore[arg-type]


def of_slot(engine: Engine, result: Result) -> dict[str, Any]:
    attempt, head, operation = result.attempt, result.head, result.operation
    shown: dict[str, Any] = {
        "kfm/outcome": attempt.outcome.value,
        "kfm/reason": attempt.reason,
        "kfm/key": attempt.key or "",
        DATASET_ID: attempt.slot.dataset,
    }
    if not (head and head.artifact and operation):
        return shown
    shown |= {
        CHECKSUM: head.artifact.checksum,
        "kfm/uri": published_uri(head, engine.store),
        "kfm/sequence": head.sequence,
        "kfm/bytes": head.artifact.size,
        **protection_metadata(head.protection),
    }
    if not attempt.body_ran:
        shown["kfm/seconds_saved"] = round(attempt.saved_seconds, 3)
    if profile := operation.profile:
        columns = [dg.TableColumn(name, kind) for name, kind in profile.columns]
        shown |= {"dagster/row_count": profile.rows, "dagster/column_schema": dg.TableSchema(columns)}
        # Only where the table's library is loaded anyway.
        shows = engine.preview and head.public and attempt.body_ran
        if shows and profile.rows and head.artifact.size <= _PREVIEW_BYTES:
            shown["kfm/preview"] = _preview(engine, head.artifact)
    own = {
        name: dg.deserialize_value(value[_SERIALIZED]) if isinstance(value, dict) else value
        for name, value in operation.metadata.items()
    }
    return own | shown


def _preview(engine: Engine, artifact: Artifact) -> dg.TableMetadataValue:
    frame = as_pandas(engine.load(artifact))
    assert frame is not None
    names = [str(name) for name in frame.columns]
    rows = frame.head(_PREVIEW_ROWS).itertuples(index=False, name=None)
    records = [
        dg.TableRecord({name: str(cell)[:200] for name, cell in zip(names, row, strict=True)}) for row in rows
    ]
    return dg.MetadataValue.table(
        records, dg.TableSchema([dg.TableColumn(name) for name in dict.fromkeys(names)])
    )


def of_range(results: Sequence[Result]) -> dict[str, Any]:
    """Counts by outcome, and a digest of the slots' checksums."""
    counts = Counter(result.attempt.outcome.value for result in results)
    ordered = sorted((each.attempt for each in results), key=lambda attempt: attempt.slot)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    ran = sum(attempt.body_ran for attempt in ordered)
    return {
        "kfm/outcome": next(iter(counts)) if len(counts) == 1 else "mixed",
        "kfm/reason": f"Of {len(results)} partitions, the body ran for {ran}: {summary}.",
        "kfm/outcomes": dict(counts),
        "kfm/key": sha256(" ".join(attempt.key or "" for attempt in ordered)),
        CHECKSUM: sha256(" ".join(attempt.checksum or "" for attempt in ordered)),
        "kfm/seconds_saved": round(sum(attempt.saved_seconds for attempt in ordered), 3),
        DATASET_ID: ordered[0].slot.dataset,
        **protection_metadata(combined(attempt.protection for attempt in ordered)),
    }


def data_version(results: Sequence[Result]) -> str | None:
    """What Dagster is told of effects, whose checksum never changes. None if there is no effect."""
    operations = [each.operation for each in results if each.operation]
    if not any(each.artifact.is_effect and each.effect for each in operations):
        return None
    versions = [(each.effect or each.artifact.checksum).removeprefix("version ") for each in operations]
    return versions[0] if len(versions) == 1 else sha256(" ".join(versions))


def of_step(engine: Engine, results: Sequence[Result]) -> dict[str, Any]:
    return of_slot(engine, results[0]) if len(results) == 1 else of_range(results)
