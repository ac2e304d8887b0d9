"""Update a task's Airflow assets once for each new version."""

from datetime import timedelta
from typing import Any

from airflow.sdk import Asset

from kfm_dagster.airflow.internals import InletEventsAccessor
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.queries import versions
from kfm_dagster.engine.work import Result
from kfm_dagster.model.records import Publication

_PAGE = 200
# How far a worker's clock may be ahead of Airflow's. Beyond that, a version is told again.
_SKEW = timedelta(minutes=5)


def announce(engine: Engine, operator: Any, context: Any, result: Result) -> Publication | None:
    """Leave the task its outlets if Airflow has not heard of the head's bytes, and give that version.

    Airflow's own events are the record, since it writes them together with a task's success. So it also
    hears of a head whose task died after the commit, and of one that an approval or a rollback moved.
    """
    head = result.head
    change = versions.last_change(engine, head) if head and head.artifact else None
    if change is None or _was_told(change):
        operator.outlets = []
        return None
    for asset in (each for each in operator.outlets if isinstance(each, Asset)):
        context["outlet_events"][asset].extra.update(_named(change))
    return change


def _named(change: Publication) -> dict[str, Any]:
    return {
        "dataset_id": change.slot.dataset,
        "partition": change.slot.partition or None,
        "sequence": change.sequence,
        "published_at": change.at.isoformat(),
    }


def _was_told(change: Publication) -> bool:
    after, named = change.at - _SKEW, _named(change)
    while True:
        events = list(
            InletEventsAccessor(asset_name=change.slot.dataset).after(after.isoformat()).limit(_PAGE)
        )
        if any(named.items() <= (each.extra or {}).items() for each in events):
            return True
        if len(events) < _PAGE or events[-1].timestamp <= after:
            return False
        after = events[-1].timestamp
