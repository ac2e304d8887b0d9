"""Sending events through openlineage-python, so that every failure is raised and only the outbox retries."""

from collections.abc import Iterable, Mapping
from typing import Any

from openlineage.client import OpenLineageClient
from openlineage.client.event_v2 import InputDataset, Job, OutputDataset, Run, RunEvent, RunState
from openlineage.client.transport import Transport, TransportFactory, get_default_factory
from openlineage.client.transport.http import HttpTransport

from kfm_dagster.model.errors import UsageError

_NO_RETRIES = {"total": 0, "status_forcelist": []}
# These hand an event to a background queue, and only log it if it is lost there.
_UNCONFIRMED = ("kafka", "msk-iam", "datadog", "gcplineage")


def send(events: Iterable[Mapping[str, Any]]) -> None:
    client = OpenLineageClient(factory=_Strict())
    try:
        if client.transport.kind == "console" and not (client.config.transport or {}).get("type"):
            raise UsageError(
                "The OpenLineage configuration cannot be read, or names no transport, so lineage waits in "
                "the outbox. Check OPENLINEAGE_CONFIG, openlineage.yml and the OPENLINEAGE__ variables."
            )
        # OPENLINEAGE_URL makes its transport without the factory.
        if isinstance(client.transport, HttpTransport):
            client.transport.config.retry = _NO_RETRIES
        for event in events:
            client.emit(_run_event(event))
    finally:
        client.close()


class _Strict(TransportFactory):
    def create(self, config: dict[str, Any] | None = None) -> Transport:
        return get_default_factory().create(_strict(config or {}))


def _strict(config: dict[str, Any]) -> dict[str, Any]:
    kind = config.get("type")
    if kind in _UNCONFIRMED:
        raise UsageError(
            f"OpenLineage's {kind} transport does not report a lost event, so lineage waits in the outbox. "
            "Use the http or file transport."
        )
    if kind in ("http", "async_http"):
        return config | {"type": "http", "retry": _NO_RETRIES}
    if kind == "transform":
        return config | {"transport": _strict(config["transport"])}
    if kind == "composite":
        parts = config["transports"]
        parts = [_strict(each) for each in (parts.values() if isinstance(parts, dict) else parts) if each]
        # A chain of fallbacks may pass over a failure, since it raises if all of its parts fail.
        fallbacks = config.get("continue_on_success") is False
        return config | {"transports": parts, "continue_on_failure": fallbacks}
    return config


def _run_event(event: Mapping[str, Any]) -> RunEvent:
    return RunEvent(
        eventType=RunState(event["eventType"]),
        eventTime=event["eventTime"],
        producer=event["producer"],
        run=Run(**event["run"]),
        job=Job(**event["job"]),
        inputs=[InputDataset(**each) for each in event["inputs"]],
        outputs=[OutputDataset(**each) for each in event["outputs"]],
    )
