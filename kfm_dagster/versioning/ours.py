"""How our own classes and functions count in a user's code version, wherever we keep them."""

_PACKAGE = "kfm_dagster"
# Stored keys hold the module that each of these had in format 1. Any other name counts by the package.
_STORED = {
    "engine.step": "Step",
    "engine.work": "Definition",
    "gates.bias": "Bias",
    "gates.bounds": "Within",
    "gates.continuity": "Continuity",
    "gates.drift": "Drift",
    "gates.expectations": "Expectations",
    "gates.json_schema": "JsonSchema",
    "gates.shacl": "Shacl",
    "governance.mask": "H3Mask",
    "governance.policy": "Governance",
    "model.delivery": "OutboxEntry",
    "model.errors": "KfmError TransientError",
    "model.gate": "Candidate Gate",
    "model.keys": "event_key",
    "model.records": "Verdict",
    "model.retries": "Retry",
    "outbox.inbox": "Inbox",
    "outbox.receivers": "Sink",
    "outbox.sinks.export": "ExportSink",
    "outbox.sinks.json_lines": "JsonLinesSink",
    "outbox.sinks.lakefs": "LakeFSSink",
    "outbox.sinks.sns": "SnsSink",
    "outbox.sinks.sqs": "SqsSink",
    "outbox.sinks.webhook": "WebhookSink",
    "plugin.component": "KfmComponent",
    "plugin.decorator": "asset _Asset _build",
    "plugin.io_manager": "IdempotentIOManager",
    "plugin.jobs": "jobs",
    "plugin.sensing.sensors": "sensors",
    "sources.events": "EventSource",
    "sources.source": "Source",
    "telemetry.objectives": "Objectives",
    "testing": "assert_idempotent",
}
_MODULES = {name: f"{_PACKAGE}.{module}" for module, names in _STORED.items() for name in names.split()}
# The classes that have been renamed since, with the names that they had.
_FORMER_NAMES = {f"{_PACKAGE}.plugin.building.Asset": "_Asset"}


def counted_name(kind: type) -> str:
    return _FORMER_NAMES.get(f"{kind.__module__}.{kind.__name__}", kind.__name__)


def counted_module(module: str | None, qualified_name: str) -> str | None:
    """The module that a library's class or function counts by."""
    if str(module).partition(".")[0] != _PACKAGE:
        return module
    return _MODULES.get(qualified_name.partition(".")[0], _PACKAGE)
