"""Sending events through openlineage-python, so that every failure is raised and only the outbox retries."""

from collections.abc import Iterable, Mapping
from typing import Any

from openlineage.client import OpenLineageClient
from openlineage.client.event_v2 import InputDataset, Job, OutputDataset, Run, RunEvent, RunState
from openlineage.client.transport import (
    AsyncHttpTransport,
    CompositeTransport,
    DatadogTransport,
    GCPLineageTransport,
    HttpTransport,
    KafkaTransport,
    TransformTransport,
    Transport,
    TransportFactory,
    get_default_factory,
)
from openlineage.client.utils import import_from_string
from requests import HTTPError, Response

from kfm_dagster.model.errors import UsageError

_NO_RETRIES = {"total": 0, "status_forcelist": []}
# These hand an event to a background queue, and only log it if it is lost there.
_UNCONFIRMED = (AsyncHttpTransport, KafkaTransport, DatadogTransport, GCPLineageTransport)


def send(events: Iterable[Mapping[str, Any]]) -> None:
    client = OpenLineageClient(factory=_Strict())
    try:
        if client.transport.kind == "console" and not (client.config.transport or {}).get("type"):
            raise UsageError(
                "The OpenLineage configuration cannot be read, or names no transport, so lineage waits in "
                "the outbox. Check OPENLINEAGE_CONFIG, openlineage.yml and the OPENLINEAGE__ variables."
            )
        _watch(client.transport)
        for event in events:
            client.emit(_run_event(event))
    except RuntimeError as error:
        # A composite transport wraps its part's error, whose status and words are what the outbox needs.
        if isinstance(error.__cause__, UsageError | HTTPError):
            raise error.__cause__ from None
        raise
    finally:
        client.close()


def _watch(transport: Transport) -> None:
    """Done to the finished transports, since OPENLINEAGE_URL makes its own without the factory."""
    if isinstance(transport, HttpTransport):
        transport.config.retry = _NO_RETRIES
        transport.session.hooks["response"].append(_refuse_redirect)
    elif isinstance(transport, TransformTransport):
        _watch(transport.transport)
    elif isinstance(transport, CompositeTransport):
        for each in transport.transports:
            _watch(each)


def _refuse_redirect(response: Response, **_: Any) -> None:
    """Only 307 and 308 send the event on. After the others comes a GET, whose success means nothing."""
    status = response.status_code
    if 300 <= status < 400 and not (status in (307, 308) and response.is_redirect):
        response.close()
        raise UsageError(
            f"The OpenLineage server answered HTTP {status}, so lineage waits in the outbox. "
            "Give the client the final URL."
        )


class _Strict(TransportFactory):
    def create(self, config: dict[str, Any] | None = None) -> Transport:
        return get_default_factory().create(_strict(config or {}))


def _strict(config: dict[str, Any]) -> dict[str, Any]:
    name = config["type"]
    # A type is a registered name, or the path of a class.
    named = get_default_factory().transports.get(name, name)
    kind = import_from_string(named) if isinstance(named, str) else named
    if kind is AsyncHttpTransport:
        return config | {"type": "http"}
    if issubclass(kind, _UNCONFIRMED):
        raise UsageError(
            f"OpenLineage's {name} transport does not report a lost event, so lineage waits in the outbox. "
            "Use the http or file transport."
        )
    if issubclass(kind, TransformTransport):
        return config | {"transport": _strict(config["transport"])}
    if issubclass(kind, CompositeTransport):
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
