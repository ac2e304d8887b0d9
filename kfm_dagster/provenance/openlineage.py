"""Journal entries as OpenLineage run events. A run is one attempt at one slot."""

import json
import os
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from kfm_dagster.model.journal import Began, Entry, Run, Settled
from kfm_dagster.model.keys import normal_uri, recipe_event_key, sha256, source_content
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.records import Input, Operation, Outcome, Recipe, Revision, Slot
from kfm_dagster.model.snapshots import each_file, parts
from kfm_dagster.model.urls import redacted

Json = dict[str, Any]

PRODUCER = "urn:kfm-dagster"
_SPEC = "https://openlineage.io/spec"
_OURS = "urn:kfm-dagster:schemas:openlineage-facets:1"
_STANDARD = {
    "parent": ("1-2-0", "ParentRunFacet"),
    "errorMessage": ("1-0-1", "ErrorMessageRunFacet"),
    "version": ("1-0-1", "DatasetVersionDatasetFacet"),
    "schema": ("1-2-0", "SchemaDatasetFacet"),
    "outputStatistics": ("1-0-2", "OutputStatisticsOutputDatasetFacet"),
    "dataQualityAssertions": ("1-1-0", "DataQualityAssertionsDatasetFacet"),
}
_SCHEMAS = {
    **{key: f"{_SPEC}/facets/{v}/{name}.json#/$defs/{name}" for key, (v, name) in _STANDARD.items()},
    "kfm_run": f"{_OURS}#/$defs/KfmRunFacet",
    "kfm_dataset": f"{_OURS}#/$defs/KfmDatasetFacet",
}
_MOST_FILES = 200
_MOST_PARTITIONS = 16


def head_key(event: Settled) -> str | None:
    """The key of the operation that this event made the head, or confirmed as the head."""
    if event.publication:
        return event.publication.key
    return event.key if event.about and event.outcome.ok and event.outcome is not Outcome.REVOKED else None


def run_events(entry: Entry, head: Operation | None, namespace: str) -> list[Json]:
    """The entry's events. `head` is the operation that `head_key` names."""
    event = entry.event
    if not isinstance(event, Began | Settled):
        return []
    if isinstance(event, Began):
        return [_start(entry, event, event.recipe, namespace)]
    recipe = event.recipe or (event.operation.recipe if event.operation else None)
    end = _end(entry, event, recipe, head, namespace)
    return [end] if event.began else [_start(entry, event, recipe, namespace), end]


def _start(entry: Entry, event: Began | Settled, recipe: Recipe | None, namespace: str) -> Json:
    return {
        "eventType": "START",
        "eventTime": entry.at.isoformat(),
        "run": {
            "runId": event.attempt,
            "facets": _facets(parent=_parent(event.run, namespace), kfm_run=_run(entry, event, recipe)),
        },
        "job": {"namespace": namespace, "name": entry.slot.dataset},
        "inputs": _inputs(recipe, event.protection, namespace),
        "outputs": [_dataset(entry.slot, None, event.protection, namespace)],
        "producer": PRODUCER,
        "schemaURL": f"{_SPEC}/2-0-2/OpenLineage.json#/$defs/RunEvent",
    }


def _end(entry: Entry, event: Settled, recipe: Recipe | None, head: Operation | None, namespace: str) -> Json:
    end, ok = _start(entry, event, recipe, namespace), event.outcome.ok
    facets = end["run"]["facets"]
    facets["kfm_run"] |= {"outcome": event.outcome.value, "reason": event.reason}
    if head and head.branch:
        facets["kfm_run"] |= {"branch": head.branch}
    if not ok:
        facets |= _facets(errorMessage={"message": event.reason, "programmingLanguage": "python"})
    output = _output(entry.slot, event, head, namespace)
    return end | {"eventType": "COMPLETE" if ok else "FAIL", "outputs": [output]}


def _parent(run: Run, namespace: str) -> Json | None:
    if run.id is None:
        return None
    try:
        run_id = uuid.UUID(run.id)
    except ValueError:
        run_id = uuid.uuid5(uuid.NAMESPACE_URL, f"{PRODUCER}:{run.id}")
    return {"run": {"runId": str(run_id)}, "job": {"namespace": namespace, "name": run.job or "unnamed"}}


def _run(entry: Entry, event: Began | Settled, recipe: Recipe | None) -> Json:
    return {
        "pipeline_id": entry.pipeline,
        "idempotency_key": event.key,
        "event_key": recipe_event_key(recipe) if recipe else None,
        "code_version": recipe.code_version if recipe else None,
        **_governed(entry.slot, event.protection),
    }


def _governed(slot: Slot | None, protection: Protection) -> Json:
    return {
        "partition": slot.partition or None if slot else None,
        "care_label": protection.label.value if protection.label else None,
        "sovereign": bool(protection.sovereignty),
        "sovereignty": list(protection.sovereignty),
    }


def _inputs(recipe: Recipe | None, protection: Protection, namespace: str) -> list[Json]:
    if recipe is None:
        return []
    read: dict[tuple[Slot, str | None], Input] = {
        (each.slot, each.version): each for each in recipe.all_inputs
    }
    by_dataset = defaultdict(list)
    for one in read.values():
        by_dataset[one.slot.dataset].append(one)
    return [
        *(_source(each, protection) for part in parts(recipe.source) for each in _named(part)),
        *(each for some in by_dataset.values() for each in _partitions(some, namespace)),
    ]


def _partitions(read: list[Input], namespace: str) -> list[Json]:
    """Many partitions of one dataset are named as the dataset, with a digest of their versions."""
    if len(read) <= _MOST_PARTITIONS:
        return [_dataset(each.slot, each.version, each.protection, namespace) for each in read]
    versions = sha256(json.dumps(sorted((each.slot.partition, each.version or "") for each in read)))
    protection = combined({each.protection for each in read})
    return [_dataset(Slot(read[0].slot.dataset), versions, protection, namespace)]


def _named(part: Revision) -> list[Revision]:
    """A glob with more files than an event has room for stands for them all."""
    return [part] if len(part.files or ()) > _MOST_FILES else list(each_file(part))


def _source(source: Revision, protection: Protection) -> Json:
    uri = source.uri if source.files else redacted(normal_uri(source.uri))
    scheme, separator, rest = uri.partition("://")
    host, _, path = rest.partition("/")
    if not separator:
        namespace, name = "file", os.path.normpath(Path(source.folder or "", source.uri).absolute())
    elif scheme == "file":
        namespace, name = "file", os.path.normpath(f"/{unquote(path)}")
    else:
        namespace, name = f"{scheme}://{host}", path
    # A file has no label of its own. What is public may come from a file that is not.
    label = source.care_label
    facets = _facets(
        version={"datasetVersion": content} if (content := source_content(source)) else None,
        kfm_dataset={
            "revision": source.revision or None,
            **_governed(None, Protection(label, protection.sovereignty)),
        },
    )
    return {"namespace": namespace, "name": name, "facets": facets}


def _dataset(slot: Slot, version: str | None, protection: Protection, namespace: str) -> Json:
    facets = _facets(
        version={"datasetVersion": version} if version else None, kfm_dataset=_governed(slot, protection)
    )
    return {"namespace": namespace, "name": slot.dataset, "facets": facets}


def _output(slot: Slot, event: Settled, head: Operation | None, namespace: str) -> Json:
    output = _dataset(slot, head.artifact.checksum if head else None, event.protection, namespace)
    profile = head.profile if head else None
    assertions = [
        {
            "assertion": check.gate,
            "success": check.verdict.passed,
            "severity": "warn" if check.verdict.action == "warn" else "error",
        }
        for check in event.checks
    ]
    fields = [{"name": name, "type": kind} for name, kind in profile.columns] if profile else None
    output["facets"] |= _facets(
        schema={"fields": fields} if fields else None,
        dataQualityAssertions={"assertions": assertions} if assertions else None,
    )
    if head:
        statistics = {"size": head.artifact.size, "rowCount": profile.rows if profile else None}
        output["outputFacets"] = _facets(outputStatistics=statistics)
    return output


def _facets(**facets: Json | None) -> Json:
    """The facets that are given, signed, and without nulls, which the client would drop anyway."""
    return {
        key: {"_producer": PRODUCER, "_schemaURL": _SCHEMAS[key]}
        | {name: value for name, value in fields.items() if value is not None}
        for key, fields in facets.items()
        if fields
    }
