"""Dagster assets that are safe to run twice. The names in `__all__` are public, and nothing else is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    # To a type checker, an untyped decorator would make every asset untyped.
    from kfm_dagster.plugin.decorator import asset as asset

# Each name's module is imported on first use, so that a step pays only for what it needs.
_HOMES = {
    "Bias": "gates.bias",
    "Candidate": "model.gate",
    "Continuity": "gates.continuity",
    "Drift": "gates.drift",
    "EventSource": "sources.events",
    "Expectations": "gates.expectations",
    "Gate": "model.gate",
    "Governance": "governance.policy",
    "H3Mask": "governance.mask",
    "IdempotentIOManager": "plugin.io_manager",
    "JsonSchema": "gates.json_schema",
    "KfmComponent": "plugin.component",
    "KfmError": "model.errors",
    "Retry": "model.retries",
    "Shacl": "gates.shacl",
    "Source": "sources.source",
    "Step": "engine.step",
    "TransientError": "model.errors",
    "Verdict": "model.records",
    "Within": "gates.bounds",
    "ExportSink": "outbox.sinks.export",
    "Inbox": "outbox.inbox",
    "JsonLinesSink": "outbox.sinks.json_lines",
    "LakeFSSink": "outbox.sinks.lakefs",
    "Objectives": "telemetry.objectives",
    "OutboxEntry": "model.delivery",
    "Sink": "outbox.receivers",
    "SnsSink": "outbox.sinks.sns",
    "SqsSink": "outbox.sinks.sqs",
    "WebhookSink": "outbox.sinks.webhook",
    "jobs": "plugin.jobs",
    "sensors": "plugin.sensors",
    "asset": "plugin.decorator",
    "event_key": "model.keys",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return __all__
