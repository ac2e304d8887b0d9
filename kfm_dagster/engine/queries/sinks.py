"""The sinks, and what keeps each from going on."""

from datetime import UTC, datetime

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.queries import health, records
from kfm_dagster.model import clock
from kfm_dagster.model.errors import UsageError


def require_known(engine: Engine, sink: str | None) -> None:
    known = {each.name for each in engine.receivers}
    if sink is None or sink in known:
        return
    known |= {each.sink for each in records.outbox_queues(engine)}
    if sink not in known:
        raise UsageError(f"There is no sink named {sink}. There are: {', '.join(sorted(known))}.")


def event_of(row: records.Row) -> str:
    return row.announcement().event_name if row.announces else f"journal entry {row.position}"


def obstacles(engine: Engine, sink: str | None) -> list[str]:
    """For each sink that cannot go on by itself just now, why, and what to do."""
    queues = records.outbox_queues(engine, sink)
    declared = {each.name for each in engine.receivers}
    stopped = {each.sink for each in queues if each.failed}
    lines = []
    for name, breaker in sorted({each.sink: each.breaker for each in queues}.items()):
        if name not in declared:
            lines.append(f"{name} is not in the definitions. Put it back, or run: kfm outbox forget {name}")
            continue
        if breaker.open_until > clock.now().timestamp():
            until = datetime.fromtimestamp(breaker.open_until, UTC)
            lines.append(f"The breaker of {name} is open until {until:%H:%M:%S}Z. {breaker.last_error}")
        if name in stopped:
            lines.append(f"{name} has failed entries. Mend the cause, then run: kfm outbox retry")
            lines.append("To give one up instead, see: kfm outbox skip --help")
    for each in health.backlog(engine):
        if each.cause and each.sink in declared and sink in (None, each.sink):
            lines.append(f"{each.waits}, and will go on when the cause has ended. {each.cause}")
    return lines
