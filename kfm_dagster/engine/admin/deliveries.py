"""What an operator can do about entries in the outbox."""

from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import outbox
from kfm_dagster.model.errors import UsageError
from kfm_dagster.outbox.sinks.heads import HeadSink


def retry(engine: Engine, sink: str | None, *, heads: bool) -> int:
    """Give failed entries their attempts back. With `heads`, also send every head to its sinks again."""
    holders = [
        each.name for each in engine.receivers if isinstance(each, HeadSink) and sink in (None, each.name)
    ]
    if heads and not holders:
        raise UsageError("--heads is for an ExportSink or a LakeFSSink. Add one, or name it with --sink.")
    with engine.session() as session:
        queued = outbox.retry(session, sink)
        return queued + sum(outbox.owe_every_slot(session, name) for name in (holders if heads else ()))


def forget(engine: Engine, sink: str) -> int:
    """Drop what is owed to a sink that is no longer defined."""
    if any(each.name == sink for each in engine.receivers):
        raise UsageError(f"The sink {sink} is in use, so its entries stay. Take it out of `sinks` first.")
    with engine.session() as session:
        return outbox.forget_sink(session, sink)
