"""What a materialization shows in the UI."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.queries import pages
from kfm_dagster.engine.work import Result
from kfm_dagster.model.errors import Outage, UsageError
from kfm_dagster.model.names import listed
from kfm_dagster.model.nesting import is_deeper
from kfm_dagster.model.records import Artifact
from kfm_dagster.outbox.public import published_uri
from kfm_dagster.plugin.declaration import DATASET_ID, protection_metadata
from kfm_dagster.plugin.event_log import CHECKSUM, PUBLIC_COPY, SEQUENCE
from kfm_dagster.store.tables import as_pandas

_SERIALIZED = "kfm/dagster"
_DEEPEST = 100
_PREVIEW_ROWS = 5
_PREVIEW_BYTES = 8 << 20


def recorded(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A body's own metadata as JSON, so that a duplicate can show it again and a replay can compare it."""
    for name, value in metadata.items():
        if is_deeper(value.data if isinstance(value, dg.JsonMetadataValue) else value, _DEEPEST):
            raise UsageError(f"The metadata {name} nests deeper than {_DEEPEST} levels. Flatten it.")
    values = dg.AssetMaterialization("any", metadata=metadata).metadata if metadata else {}
    return {name: _plain(value) for name, value in values.items()}


def _plain(value: dg.MetadataValue[Any]) -> Any:
    simple = isinstance(value, dg.TextMetadataValue | dg.IntMetadataValue | dg.BoolMetadataValue)
    if simple or (isinstance(value, dg.FloatMetadataValue) and math.isfinite(value.value or 0)):
        return value.value
    return {_SERIALIZED: dg.serialize_value(value)}  # type: ignore[arg-type]


def of_slots(engine: Engine, results: Sequence[Result]) -> list[dict[str, Any]]:
    absent = pages.absent_copies(engine, [each.head for each in results if each.head])
    return [_of_slot(engine, each, absent.get(each.attempt.slot)) for each in results]


def _of_slot(engine: Engine, result: Result, no_copy: str | None) -> dict[str, Any]:
    attempt, head, operation = result.attempt, result.head, result.operation
    shown: dict[str, Any] = {
        "kfm/outcome": attempt.outcome.value,
        "kfm/reason": attempt.reason,
        "kfm/key": attempt.key or "",
        DATASET_ID: attempt.slot.dataset,
        **({"kfm/branch": engine.branch} if engine.branch else {}),
    }
    if not (head and head.artifact and operation):
        return shown
    shown |= {
        CHECKSUM: head.artifact.checksum,
        "kfm/uri": engine.store.uri(head.artifact)
        if no_copy or engine.branch
        else published_uri(head, engine.store),
        **({PUBLIC_COPY: no_copy} if no_copy else {}),
        SEQUENCE: head.sequence,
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
            with suppress(Outage):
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
    """What each slot of a range says of the whole step. Nothing for a single slot."""
    if len(results) == 1:
        return {}
    counts = Counter(result.attempt.outcome.value for result in results)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    ran = sum(result.attempt.body_ran for result in results)
    return {
        "kfm/range": f"Of {len(results)} partitions, the body ran for {ran}: {summary}.",
        "kfm/outcomes": dict(counts),
    }


def data_version(result: Result) -> str:
    """The head's checksum. That of an effect never changes, so its runs count."""
    assert result.operation
    effect = result.operation.effect if result.operation.artifact.is_effect else None
    return effect.removeprefix("version ") if effect else result.operation.artifact.checksum


def warnings(results: Sequence[Result], shown: Sequence[Mapping[str, Any]]) -> list[str]:
    """One line for each cause of an absent public copy."""
    slots = defaultdict(list)
    for result, each in zip(results, shown, strict=True):
        if PUBLIC_COPY in each:
            slots[each[PUBLIC_COPY]].append(str(result.attempt.slot))
    return [f"{listed(names)}: published in the private store. {why}" for why, names in slots.items()]
