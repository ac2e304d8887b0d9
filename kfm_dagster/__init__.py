"""Dagster assets that are safe to run twice.

The names in `__all__` and those in `kfm_dagster.testing` are public, and nothing else is.
"""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kfm_dagster import testing as testing
    from kfm_dagster.engine.step import Step as Step
    from kfm_dagster.gates.bias import Bias as Bias
    from kfm_dagster.gates.bounds import Within as Within
    from kfm_dagster.gates.continuity import Continuity as Continuity
    from kfm_dagster.gates.drift import Drift as Drift
    from kfm_dagster.gates.expectations import Expectations as Expectations
    from kfm_dagster.gates.interpretability import Interpretability as Interpretability
    from kfm_dagster.gates.json_schema import JsonSchema as JsonSchema
    from kfm_dagster.gates.shacl import Shacl as Shacl
    from kfm_dagster.governance.mask import H3Mask as H3Mask
    from kfm_dagster.governance.policy import Governance as Governance
    from kfm_dagster.model.codec import Codec as Codec
    from kfm_dagster.model.delivery import OutboxEntry as OutboxEntry
    from kfm_dagster.model.errors import KfmError as KfmError
    from kfm_dagster.model.errors import TransientError as TransientError
    from kfm_dagster.model.gate import Candidate as Candidate
    from kfm_dagster.model.gate import Gate as Gate
    from kfm_dagster.model.keys import event_key as event_key
    from kfm_dagster.model.records import Verdict as Verdict
    from kfm_dagster.model.retries import Retry as Retry
    from kfm_dagster.outbox.inbox import Inbox as Inbox
    from kfm_dagster.outbox.receivers import Sink as Sink
    from kfm_dagster.outbox.sinks.aws import SnsSink as SnsSink
    from kfm_dagster.outbox.sinks.aws import SqsSink as SqsSink
    from kfm_dagster.outbox.sinks.export import ExportSink as ExportSink
    from kfm_dagster.outbox.sinks.json_lines import JsonLinesSink as JsonLinesSink
    from kfm_dagster.outbox.sinks.lakefs import LakeFSSink as LakeFSSink
    from kfm_dagster.outbox.sinks.registry import KeyRegistry as KeyRegistry
    from kfm_dagster.outbox.sinks.webhook import WebhookSink as WebhookSink
    from kfm_dagster.plugin.component import KfmComponent as KfmComponent
    from kfm_dagster.plugin.decorator import asset as asset
    from kfm_dagster.plugin.io_manager import IdempotentIOManager as IdempotentIOManager
    from kfm_dagster.plugin.jobs import jobs as jobs
    from kfm_dagster.plugin.multi import multi_asset as multi_asset
    from kfm_dagster.plugin.sensing.sensors import sensors as sensors
    from kfm_dagster.sources.events import EventSource as EventSource
    from kfm_dagster.sources.fetch import Fetch as Fetch
    from kfm_dagster.sources.files import Files as Files
    from kfm_dagster.sources.source import Source as Source
    from kfm_dagster.telemetry.objectives import Objectives as Objectives

# Each name's module is imported on first use, so that a step pays only for what it needs.
_HOMES = {
    "Bias": "gates.bias",
    "Candidate": "model.gate",
    "Codec": "model.codec",
    "Continuity": "gates.continuity",
    "Drift": "gates.drift",
    "EventSource": "sources.events",
    "Expectations": "gates.expectations",
    "ExportSink": "outbox.sinks.export",
    "Fetch": "sources.fetch",
    "Files": "sources.files",
    "Gate": "model.gate",
    "Governance": "governance.policy",
    "H3Mask": "governance.mask",
    "IdempotentIOManager": "plugin.io_manager",
    "Inbox": "outbox.inbox",
    "Interpretability": "gates.interpretability",
    "JsonLinesSink": "outbox.sinks.json_lines",
    "JsonSchema": "gates.json_schema",
    "KeyRegistry": "outbox.sinks.registry",
    "KfmComponent": "plugin.component",
    "KfmError": "model.errors",
    "LakeFSSink": "outbox.sinks.lakefs",
    "Objectives": "telemetry.objectives",
    "OutboxEntry": "model.delivery",
    "Retry": "model.retries",
    "Shacl": "gates.shacl",
    "Sink": "outbox.receivers",
    "SnsSink": "outbox.sinks.aws",
    "Source": "sources.source",
    "SqsSink": "outbox.sinks.aws",
    "Step": "engine.step",
    "TransientError": "model.errors",
    "Verdict": "model.records",
    "WebhookSink": "outbox.sinks.webhook",
    "Within": "gates.bounds",
    "asset": "plugin.decorator",
    "event_key": "model.keys",
    "jobs": "plugin.jobs",
    "multi_asset": "plugin.multi",
    "sensors": "plugin.sensing.sensors",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module(f"{__name__}.testing")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found = getattr(_imported(f"{__name__}.{_HOMES[name]}"), name)
    return found


def _imported(module: str) -> Any:
    """Our classes last, so the collector need not walk them. It would take a tenth of a step's process."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return import_module(module)
    finally:
        if collects:
            # This files all objects as old, where they stay collectable. Another's freeze must not be undone.
            if not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def __dir__() -> list[str]:
    return __all__
